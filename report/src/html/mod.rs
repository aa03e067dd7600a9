//! The page of one run, and the parts that it shares with the server's other pages. maud escapes
//! every value, and each page's policy lets only our own script run.

mod changes;
pub(crate) mod layout;
pub(crate) mod links;
pub(crate) mod run;
pub(crate) mod search;
mod timeline;

pub use self::run::write_html;
