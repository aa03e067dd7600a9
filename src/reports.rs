//! The report files that were asked for.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
};

use rockrun_record::Record;
use rockrun_registry::{Digest, Fetcher};
use rockrun_report::{Since, Subject};
use rockrun_runner::{Error, Result};

use crate::{app::App, args::ReportArgs, summary, terminal};

type Writer = fn(&Subject, &mut dyn Write) -> io::Result<()>;

/// Report files, checked before any test runs.
pub struct Reports<'a> {
    files: Vec<(&'a Path, Writer)>,
    /// Other steps write there too, so it is added to.
    step_summary: Option<&'a Path>,
    baseline: Option<(Digest, Record)>,
    /// Only that report lists the files that have changed since the baseline.
    has_html: bool,
    fetcher: Fetcher<'a>,
}

fn create_empty(path: &Path) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder)?;
    }
    File::create(path)?;
    Ok(())
}

impl<'a> Reports<'a> {
    /// Empties each file, so that a run that cannot start leaves no earlier run's results there.
    pub fn prepare(app: &'a App, args: &'a ReportArgs) -> Result<Self> {
        let wanted: [(_, Writer); 3] = [
            (&args.json, rockrun_report::write_json),
            (&args.junit, rockrun_report::write_junit),
            (&args.html, rockrun_report::write_html),
        ];
        let files: Vec<(&Path, Writer)> = wanted
            .into_iter()
            .filter_map(|(path, writer)| Some((path.as_deref()?, writer)))
            .collect();
        for (at, (path, _)) in files.iter().enumerate() {
            if files[..at].iter().any(|(earlier, _)| earlier == path) {
                return Err(Error::input(format!(
                    "two reports cannot both go to {}",
                    path.display()
                )));
            }
        }
        for &(path, _) in &files {
            if path != "-" {
                create_empty(path).map_err(|why| {
                    Error::input(format!("cannot write {}: {why}", path.display()))
                })?;
            }
        }
        let step_summary = args
            .step_summary
            .as_deref()
            .filter(|path| !path.is_empty())
            .map(Path::new);
        Ok(Self {
            files,
            step_summary,
            has_html: args.html.is_some(),
            fetcher: app.fetcher(),
            baseline: app.earlier_record(args.baseline.as_ref())?,
        })
    }

    /// Whether stdout is free for people to read.
    pub fn leaves_stdout(&self) -> bool {
        self.files.iter().all(|(path, _)| *path != "-")
    }

    pub fn subject<'s>(&'s self, digest: Option<Digest>, record: &'s Record) -> Subject<'s> {
        let mut subject = Subject::new(digest, record);
        if let Some((digest, baseline)) = &self.baseline {
            let mut since = Since::new(*digest, baseline, record);
            if self.has_html {
                since.compare_bundles(&self.fetcher, record);
            }
            subject.since = Some(since);
        }
        subject
    }

    /// Tries every report, so that one that cannot be written does not cost the others.
    pub fn write(&self, subject: &Subject) -> Result<()> {
        let mut outcomes = Vec::new();
        for &(path, writer) in &self.files {
            let write = |file: &mut dyn Write| {
                let mut file = BufWriter::with_capacity(1 << 16, file);
                writer(subject, &mut file).and_then(|()| file.flush())
            };
            if path == "-" {
                terminal::note_write(write(&mut io::stdout().lock()));
            } else {
                outcomes.push((
                    path,
                    File::create(path).and_then(|mut file| write(&mut file)),
                ));
            }
        }
        if let Some(path) = self.step_summary {
            let file = File::options().create(true).append(true).open(path);
            outcomes.push((
                path,
                file.and_then(|mut file| rockrun_report::write_step_summary(subject, &mut file)),
            ));
        }
        for (path, outcome) in outcomes {
            if let Err(why) = outcome
                && why.kind() != io::ErrorKind::BrokenPipe
            {
                return Err(Error::cannot_run(format!(
                    "cannot write {}: {why}",
                    path.display()
                )));
            }
        }
        Ok(())
    }

    /// Prints the results, and writes the files.
    pub fn deliver(&self, digest: Option<Digest>, record: &Record) -> Result<()> {
        let subject = self.subject(digest, record);
        if self.leaves_stdout() {
            summary::print(&subject);
        }
        self.write(&subject)
    }
}
