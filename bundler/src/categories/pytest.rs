//! The pytest dialect: each category is a command line.

use super::{Categories, Table};
use crate::{ARCH, Entry, EnvChange, ROOT, Result, Suite};

const KEYS: [&str; 4] = ["test_paths", "pytest_markers", "exclude_markers", "pytest_args"];

fn arguments(run: &Table) -> Result<Vec<String>> {
    let texts = |key| {
        Result::<Vec<String>>::Ok(
            run.get(key)
                .texts()?
                .iter()
                .map(|text| text.replace("{ROCM_PATH}", ROOT).replace("{AMDGPU_TARGETS}", ARCH))
                .collect(),
        )
    };
    let wanted = texts("pytest_markers")?.iter().map(|marker| format!("({marker})")).collect::<Vec<_>>().join(" or ");
    let unwanted =
        texts("exclude_markers")?.into_iter().chain([format!("skip-{ARCH}")]).map(|marker| format!("not ({marker})"));
    let markers = (!wanted.is_empty())
        .then(|| format!("({wanted})"))
        .into_iter()
        .chain(unwanted)
        .collect::<Vec<_>>()
        .join(" and ");
    Ok([texts("test_paths")?, vec!["-m".into(), markers], texts("pytest_args")?].concat())
}

impl Categories {
    /// A suite for each distinct command line, with an entry for each category that runs it.
    pub fn pytest_suites(&self, template: &Suite) -> Result<Vec<Suite>> {
        let (categories, mut suites) = (self.categories(false)?, Vec::<Suite>::new());
        for (name, category) in &categories {
            category.allow(&[KEYS.as_slice(), &["labels", "runs"]].concat())?;
            let runs = category.get("runs");
            let runs: Vec<Table> =
                runs.value.as_array().into_iter().flatten().map(|value| Table { value, ..runs.clone() }).collect();
            runs.iter().try_for_each(|run| run.allow(&KEYS))?;
            // Here a tier is a category's name, so a label must not pass for another category.
            let own = category
                .get("labels")
                .texts()?
                .into_iter()
                .filter(|label| categories.iter().all(|(other, _)| other != label));
            let labels: Vec<String> = own.chain([(*name).to_owned()]).collect();
            for run in if runs.is_empty() { std::slice::from_ref(category) } else { &runs } {
                let command = [template.command.clone(), arguments(run)?].concat();
                let entry = [vec![template.name.clone(), (*name).into()], run.get("name").texts()?].concat().join("_");
                let at = suites.iter().position(|suite| suite.command == command).unwrap_or(suites.len());
                if at == suites.len() {
                    let name = if at == 0 { template.name.clone() } else { format!("{}:{entry}", template.name) };
                    let env = self
                        .environment()?
                        .into_iter()
                        .map(|(name, value)| EnvChange::set(name, value.replace("{ROCM_PATH}", ROOT)));
                    suites.push(Suite {
                        name,
                        command,
                        env: env.chain(template.env.clone()).collect(),
                        ..template.clone()
                    });
                }
                suites[at].entries.push(Entry {
                    name: entry,
                    labels: labels.clone(),
                    timeout: self.timeout(name, None)?,
                    ..Entry::default()
                });
            }
        }
        Ok(suites)
    }
}
