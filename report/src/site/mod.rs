//! The read-only pages of `rockrun serve`.
//!
//! Opening a run of a million cases takes seconds, so no page does that twice: what it needs of a run
//! is kept in the [`cache`], and made ahead of time for the newest nights.

mod bundle;
mod cache;
mod case;
mod catalog;
mod grid;
mod home;
mod index;
mod memo;
mod nights;
mod run;
mod statistics;
mod tag;
mod trend;
mod window;

use std::{collections::BTreeMap, sync::Arc, thread, time::Duration};

use foldhash::HashSet;
use maud::{Html, html};
use rockrun_record::shell_word;
use rockrun_registry::{
    Digest, Store,
    remote::Remote,
    server::{Page, PageRequest},
};

use self::{
    cache::Cache,
    catalog::{Catalog, Memory},
    window::{KnownRows, NIGHTS, Window},
};
use crate::html::layout::{self, REGISTRY_SLOT};

/// The pages of this many tags are made ahead of time.
const PREPARED_TAGS: usize = 20;

/// How long to wait between looks for new runs.
const PAUSE: Duration = Duration::from_secs(30);

pub struct Site {
    registry: Arc<dyn Remote>,
    memory: Memory,
    rows: KnownRows,
    cache: Cache,
}

/// Why there is no page.
enum PageError {
    NotFound(String),
    Unreadable(String),
}

type Result<T> = std::result::Result<T, PageError>;

impl From<rockrun_registry::Error> for PageError {
    fn from(error: rockrun_registry::Error) -> Self {
        Self::Unreadable(error.to_string())
    }
}

impl From<rockrun_record::Error> for PageError {
    fn from(error: rockrun_record::Error) -> Self {
        Self::Unreadable(error.to_string())
    }
}

/// A page, less its frame.
struct Content {
    title: String,
    /// The tag that it belongs to.
    tag: Option<String>,
    body: Html,
}

struct Query(BTreeMap<String, String>);

impl Query {
    /// A parameter that is not given is empty.
    fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }
}

impl Site {
    /// Only what `registry` holds is shown. `store` lends its disk.
    pub fn new(registry: Arc<dyn Remote>, store: Arc<Store>) -> Self {
        Self {
            memory: Memory::default(),
            rows: KnownRows::default(),
            cache: Cache::new(registry.clone(), store),
            registry,
        }
    }

    pub fn answer(&self, request: &PageRequest) -> Page {
        let (status, title, why) = match self.route(request) {
            Ok(page) => return page,
            Err(PageError::NotFound(why)) => (404, "Not found", why),
            Err(PageError::Unreadable(why)) => (500, "Cannot be shown", why),
        };
        let content = Content {
            title: title.into(),
            tag: None,
            body: html! { h1 { (title) } p { (crate::printable(&why)) } },
        };
        framed(request, status, content)
    }

    fn route(&self, request: &PageRequest) -> Result<Page> {
        let pairs = form_urlencoded::parse(request.query.as_bytes());
        let query = Query(pairs.into_owned().collect());
        let catalog = Catalog::new(self)?;
        let content = match request.path.split_once('/') {
            None if request.path.is_empty() => home::page(&catalog),
            Some(("tag", name)) => tag::page(&catalog, name, &query)?,
            Some(("bundle", hash)) => bundle::page(&catalog, hash)?,
            Some(("run", hash)) => run::page(&catalog, &*catalog.find_run(hash)?)?,
            Some(("compare", "")) => run::comparison(&catalog, &query)?,
            Some(("case", hash)) => case::page(&catalog, hash, &query)?,
            Some(("cases", hash)) => {
                return Ok(Page {
                    status: 200,
                    content_type: "application/gzip",
                    body: self
                        .cache
                        .searchable_cases(catalog.find_run(hash)?.digest)?,
                });
            }
            _ => return Err(PageError::NotFound("There is no such page.".into())),
        };
        Ok(framed(request, 200, content))
    }

    /// Makes the pages of new runs before anyone asks for them. It never returns.
    pub fn keep_prepared(&self) -> ! {
        let mut prepared = HashSet::default();
        loop {
            // Whatever goes wrong here is shown to whoever asks for that page.
            if let Ok(catalog) = Catalog::new(self) {
                prepare(&catalog, &mut prepared);
            }
            thread::sleep(PAUSE);
        }
    }
}

fn prepare(catalog: &Catalog, prepared: &mut HashSet<Digest>) {
    let mut new_runs = Vec::new();
    for tag in catalog.tags.iter().take(PREPARED_TAGS) {
        for nights in catalog.timeline(tag, nights::HISTORY).targets.values() {
            let shown = nights
                .iter()
                .rev()
                .take(NIGHTS)
                .flat_map(|night| &night.runs);
            let new = Vec::from_iter(shown.filter(|run| prepared.insert(run.digest)).cloned());
            if !new.is_empty() {
                Window::new(catalog.site, nights, false).notable_rows();
            }
            new_runs.extend(new);
        }
    }
    // Grids go before any run's own page. A shard is mostly merged soon, and then few look at it.
    new_runs.retain(|run| run.summary.shard.is_none());
    new_runs.sort_by_key(|run| std::cmp::Reverse(run.summary.started));
    for run in &new_runs {
        let _ = run::prepare(catalog, run);
    }
}

fn framed(request: &PageRequest, status: u16, content: Content) -> Page {
    let root = match request.path.matches('/').count() {
        0 => "./".to_owned(),
        depth => "../".repeat(depth),
    };
    let registry = html! { span .registry { " --registry " (shell_word(&request.origin)) } };
    let body = content.body.into_string();
    let body = body.replace(REGISTRY_SLOT, &registry.into_string());
    let body = html! {
        nav {
            a href=(root) { "All tags" }
            @if let Some(tag) = &content.tag { " / " a href={ (root) "tag/" (tag) } { (tag) } }
        }
        (Html::from_already_escaped(body))
    };
    Page {
        status,
        content_type: "text/html; charset=utf-8",
        body: layout::page(&content.title, body).into(),
    }
}
