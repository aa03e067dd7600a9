//! Imports CTest's tests, from build trees and install trees.

mod declarations;
mod evaluate;
mod folders;
mod import;
mod paths;
mod properties;
mod relocation;
mod values;

pub(crate) use self::{
    evaluate::Evaluator,
    folders::{build_aliases, project_name, source_folder, test_folders},
    import::Importer,
};
