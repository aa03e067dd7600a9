//! HTML views. maud escapes every value, and each page's policy lets only our own script run.

mod grid;
mod layout;
mod pages;
mod run;
mod search;
mod timeline;

pub use self::{pages::registry_page, run::write_html};
