//! Lengths of time, as people and CTest write them.

use std::time::Duration;

/// Reads seconds, which may be fractional, or a text such as `90s` or `10m`. Zero is accepted.
pub fn parse_duration(text: &str) -> Option<Duration> {
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    }
}

/// A time limit as CTest takes it: anything but a positive number of seconds means no limit.
pub(crate) fn ctest_time_limit(seconds: f64) -> Duration {
    match Duration::try_from_secs_f64(seconds) {
        Ok(limit) if !limit.is_zero() => limit,
        _ => Duration::MAX,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_seconds_or_has_units() {
        assert_eq!(parse_duration("90"), Some(Duration::from_secs(90)));
        assert_eq!(parse_duration("0.25"), Some(Duration::from_millis(250)));
        assert_eq!(parse_duration("1m 30s"), Some(Duration::from_secs(90)));
        assert_eq!(parse_duration("0"), Some(Duration::ZERO));
        assert_eq!(parse_duration("0s"), Some(Duration::ZERO));
        for text in ["", "soon", "-1", "inf", "NaN", "1e30"] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }
}
