//! Views of a record. Names and output are text in all of them, whatever bytes they hold.

mod export;
mod failures;
mod html;
mod json;
mod junit;
mod site;
mod step_summary;
mod subject;
mod text;

pub use self::{
    export::export,
    failures::Group,
    html::write_html,
    json::write_json,
    junit::write_junit,
    site::Site,
    step_summary::write_step_summary,
    subject::{Since, Subject},
    text::{consumption, date, printable, printable_lines, seconds},
};
