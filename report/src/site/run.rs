//! `/run/HASH` and `/compare/`: a run's report, with what has changed since another run.

use maud::{Html, html};
use rockrun_record::Record;
use rockrun_registry::{Digest, IoResultExt};

use super::{
    Content, PageError, Query, Result, Site,
    catalog::{Catalog, Published},
    nights::{HISTORY, Night},
    tag::shortfall,
    trend::Trend,
    window::{NIGHTS, Row, Window},
};
use crate::{
    Since, Subject,
    html::{
        layout::{more, outcome_tone},
        links::{self, Venue},
        run::{body, title},
    },
    printable,
};

/// This many flaky cases are named.
const LISTED: usize = 10;

/// The nights of a run's tag and target.
#[derive(Default)]
pub(super) struct Surroundings {
    pub tag: Option<String>,
    nights: Vec<Night>,
    is_cut: bool,
    /// The position of the run's own night, or of that of the run it was merged into.
    position: Option<usize>,
}

impl Surroundings {
    pub fn of(catalog: &Catalog, run: &Published) -> Self {
        let Some(tag) = catalog.tag_of(&[run.digest, run.bundle]) else {
            return Self::default();
        };
        let mut timeline = catalog.timeline(tag, HISTORY);
        let nights = timeline.targets.remove(run.target()).unwrap_or_default();
        let holds_run = |night: &Night| {
            night
                .runs
                .iter()
                .any(|own| own.parts.contains(&run.parts[0]))
        };
        Self {
            tag: Some(tag.name.clone()),
            position: nights.iter().position(holds_run),
            is_cut: timeline.is_cut,
            nights,
        }
    }

    /// The nights of the grid on which the run stands.
    pub fn window<'a>(&'a self, site: &'a Site) -> Window<'a> {
        let all = self.nights.len();
        let newer_nights = self.position.map_or(0, |position| all - 1 - position);
        let newer_grids = newer_nights / NIGHTS;
        let end = all - newer_grids * NIGHTS;
        Window::new(site, &self.nights[..end], self.is_cut)
    }

    /// The last run before this night with the same cases; or if there is none, the night before.
    fn baseline(&self, run: &Published) -> Option<Digest> {
        let earlier = || self.nights[..self.position.unwrap_or(0)].iter().rev();
        let alike = earlier().flat_map(|night| &night.runs).find(|other| {
            other.summary.selection == run.summary.selection && other.summary.shard.is_none()
        });
        Some(alike.or(earlier().find_map(Night::main_run))?.digest)
    }

    /// The other runs of the night, and what it lacks.
    fn rest_of_night(&self, run: &Published) -> Html {
        let Some(night) = self.position.map(|position| &self.nights[position]) else {
            return html! {};
        };
        let others = Vec::from_iter(night.runs.iter().filter(|other| other.digest != run.digest));
        html! {
            @if !night.missing_shards().is_empty() {
                div .night { "That night is incomplete:" (shortfall(night)) }
            }
            @if !others.is_empty() { div .night {
                "That night also has:"
                @for other in others {
                    @let summary = &other.summary;
                    a .chip.(outcome_tone(summary.outcome)) href=(links::run_page(other.digest)) {
                        (summary.outcome.title()) " "
                        @match summary.shard {
                            Some(shard) => { "shard " (shard) },
                            None => { "run " (other.digest.short()) },
                        }
                    }
                }
                } }
        }
    }

    /// A comparison of two nights cannot tell that a case which changed between them is flaky.
    fn flaky_cases(&self, catalog: &Catalog, run: &Published) -> Html {
        let window = self.window(catalog.site);
        let Some(own) = window
            .columns
            .iter()
            .position(|column| column.night.has(run.digest))
        else {
            return html! {};
        };
        let notable = window.notable_rows();
        let mut rows = Vec::from_iter(notable.iter());
        rows.retain(|row| {
            let has_changed = matches!(row.cells[..=own], [.., before, now]
                if before.mark.is_failure() != now.mark.is_failure() && now.run == Some(run.digest));
            has_changed && row.course.trend == Trend::Flaky
        });
        html! { @if !rows.is_empty() {
            div .card {
                span .chip.warn { "flaky" } " By their history, these are neither newly broken nor fixed:"
                @for Row { case, .. } in rows.iter().take(LISTED) {
                    div { a href=(links::case_page(run.digest, &case.suite, &case.name)) {
                        (links::case_name(&case.suite, &case.name))
                    } }
                }
                (more(rows.len(), LISTED))
            }
        } }
    }
}

fn report(catalog: &Catalog, run: Digest, baseline: Option<Digest>) -> Result<Html> {
    let name = match baseline {
        Some(baseline) => format!("{run}-{baseline}.html"),
        None => format!("{run}.html"),
    };
    let bytes = catalog.site.cache.file(&name, |fetcher| {
        let record = Record::open(fetcher, run)?;
        let earlier = baseline
            .map(|digest| Record::open(fetcher, digest))
            .transpose()?;
        let mut subject = Subject::new(Some(run), &record);
        if let Some((digest, earlier)) = baseline.zip(earlier.as_ref()) {
            let mut since = Since::new(digest, earlier, &record);
            since.compare_bundles(fetcher, &record);
            subject.since = Some(since);
        }
        let body = body(&subject, Venue::Server(run)).doing(|| "write a page")?;
        Ok(body.into_string().into_bytes())
    })?;
    Ok(Html::from_already_escaped(
        String::from_utf8_lossy(&bytes).into_owned(),
    ))
}

/// Makes the slow part of a run's page.
pub(super) fn prepare(catalog: &Catalog, run: &Published) -> Result<Html> {
    report(
        catalog,
        run.digest,
        Surroundings::of(catalog, run).baseline(run),
    )
}

pub(super) fn page(catalog: &Catalog, run: &Published) -> Result<Content> {
    let surroundings = Surroundings::of(catalog, run);
    let baseline = surroundings.baseline(run);
    let report = match report(catalog, run.digest, baseline) {
        // It may be the other run that is damaged.
        Err(PageError::Unreadable(why)) if baseline.is_some() => html! {
            p .dim { "It cannot be compared with the night before: " (printable(&why)) }
            (report(catalog, run.digest, None)?)
        },
        other => other?,
    };
    Ok(Content {
        title: title(run.summary.outcome, &run.summary.bundle_name),
        body: html! { (surroundings.rest_of_night(run)) (surroundings.flaky_cases(catalog, run)) (report) },
        tag: surroundings.tag,
    })
}

pub(super) fn comparison(catalog: &Catalog, query: &Query) -> Result<Content> {
    let from = catalog.find_run(query.get("from"))?;
    let to = catalog.find_run(query.get("to"))?;
    let tag = catalog.tag_of(&[to.digest, to.bundle]);
    Ok(Content {
        title: format!("From {} to {}", from.digest.short(), to.digest.short()),
        tag: tag.map(|tag| tag.name.clone()),
        body: report(catalog, to.digest, Some(from.digest))?,
    })
}
