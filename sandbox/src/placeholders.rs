//! Words that stand for what only the sandbox knows. [`ROOT`](rockrun_bundler::ROOT) is one more.

pub const OUTPUT: &str = "${ROCKRUN_OUTPUT}";
pub const IO: &str = "${ROCKRUN_IO}";
pub const HOME: &str = "${ROCKRUN_TEST_HOME}";
pub const TMP: &str = "${ROCKRUN_TMP}";
/// The folder of [`Settings::host_files`](crate::Settings::host_files).
pub const DRIVER: &str = "${ROCKRUN_DRIVER}";
pub const PORT: &str = "${ROCKRUN_PORT}";

/// Each placeholder with what it stands for, in the order in which they are replaced.
pub(crate) struct Placeholders(pub Vec<(String, String)>);

impl Placeholders {
    pub fn expand(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for (from, to) in &self.0 {
            if text.contains(from) {
                text = rockrun_bundler::replace_path(&text, from, to);
            }
        }
        text
    }
}
