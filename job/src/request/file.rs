//! A job file: read, expanded into named jobs, and checked whole before any of them starts.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::job::Job;
use super::keys::{self, KeyPath, Mistake, Step};
use super::lines::line_of;
use super::matrix::{self, MAX_JOBS, MAX_JOBS_BYTES, Variant};
use super::paths::{beside, fits_a_name};
use super::ship::ShipLimits;
use crate::error::Error;
use crate::yaml;

const VERSION: u64 = 1;
const MAX_BYTES: u64 = 1 << 20;
const FILE_KEYS: [&str; 5] = ["version", "output", "ship", "defaults", "jobs"];

pub struct JobFile {
    /// The folder that the file asks for.
    pub output: Option<PathBuf>,
    /// Each job with the name of its folder.
    pub jobs: Vec<(String, Job)>,
    pub ship: Option<ShipLimits>,
}

#[derive(Deserialize)]
struct Document {
    output: Option<PathBuf>,
    ship: Option<ShipLimits>,
    defaults: Option<Map<String, Value>>,
    jobs: Option<Vec<Map<String, Value>>>,
}

/// A check of one job beyond its keys, such as that its files exist.
pub type Check = fn(&Job) -> Result<(), Mistake>;

impl JobFile {
    pub fn read(path: &Path, check: Check) -> Result<Self, Error> {
        let refuse = |why: String| Error::usage(format!("{}: {why}", path.display()));
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| refuse(format!("cannot read the job file: {error}")))?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(refuse(format!("a job file may be at most {} MB", MAX_BYTES >> 20)));
        }
        let text = yaml::decode(&bytes).map_err(refuse)?;
        let document = yaml::parse(&text).map_err(|why| refuse(why + &no_break_space(&text)))?;
        let folder = path.parent().unwrap_or(Path::new(""));
        Self::from_document(document, folder, check).map_err(|mistake| {
            let line = line_of(&text, &mistake.path).map(|line| format!(":{line}"));
            Error::usage(format!(
                "{}{}: {mistake}{}",
                path.display(),
                line.unwrap_or_default(),
                no_break_space(&text)
            ))
        })
    }

    /// A job file that repeats `job`, with every default spelt out.
    pub fn write(job: &Job) -> anyhow::Result<String> {
        yaml::write(&json!({"version": VERSION, "jobs": [job]}))
    }

    fn from_document(document: Value, folder: &Path, check: Check) -> Result<Self, Mistake> {
        let Value::Object(mut top) = document else {
            return Err(Mistake::at(
                &[],
                "this is no job file; it needs at least the line `model: MODEL`",
            ));
        };
        if let Some(version) = top
            .get("version")
            .filter(|version| version.to_string().trim_matches('"') != VERSION.to_string())
        {
            let message = format!("this ortq reads job files of version {VERSION}, not {version}");
            return Err(Mistake::at(&["version"], message));
        }
        // `x-` keys are a place for anchors.
        top.retain(|key, _| !key.starts_with("x-"));
        let (own, loose): (Map<_, _>, Map<_, _>) =
            top.into_iter().partition(|(key, _)| FILE_KEYS.contains(&&**key));
        let document: Document = keys::deserialize(own.into())?;
        let defaults = document.defaults.unwrap_or_default();

        let (mut jobs, mut names) = (Vec::new(), HashSet::new());
        for (path, entry) in entries(document.jobs, loose)? {
            let locate = |mistake| locate(mistake, &path, &entry, &defaults);
            for (name, job) in resolve(&entry, &defaults, folder, check).map_err(locate)? {
                // Some file systems ignore case.
                if !names.insert(name.to_lowercase()) {
                    let message = format!(
                        "two jobs would write the folder `{name}`; give each its own `name`"
                    );
                    return Err(Mistake { path, message });
                }
                jobs.push((name, job));
            }
            if jobs.iter().map(|(_, job)| job.as_written.len()).sum::<usize>() > MAX_JOBS_BYTES {
                return Err(matrix::too_large(KeyPath::of(&["jobs"])));
            }
            if jobs.len() > MAX_JOBS {
                return Err(Mistake::at(
                    &["jobs"],
                    format!("a file may hold at most {MAX_JOBS} jobs"),
                ));
            }
        }
        let ship = document.ship;
        ship.iter().try_for_each(|ship| ship.check(jobs.iter().map(|(_, job)| job)))?;
        Ok(Self { output: document.output.map(|output| beside(folder, &output)), jobs, ship })
    }
}

/// A remark for an error in text copied from a web page. YAML reads such a key and its value as one
/// word, and often stumbles only on a later line.
fn no_break_space(text: &str) -> String {
    let is_at_key =
        |line: &str| line.trim_start_matches(' ').starts_with('\u{a0}') || line.contains(":\u{a0}");
    let remark = |index: usize| {
        format!("; line {} has a no-break space at its key: type a plain space", index + 1)
    };
    text.lines().position(is_at_key).map(remark).unwrap_or_default()
}

type Entry = Map<String, Value>;

/// The entries under `jobs`, or else the one job whose keys stand `loose` at the top of the file.
fn entries(jobs: Option<Vec<Entry>>, loose: Entry) -> Result<Vec<(KeyPath, Entry)>, Mistake> {
    let shape = Job::shape();
    for key in loose.keys() {
        if shape.get(key).is_none() {
            let valid: Vec<_> =
                FILE_KEYS.into_iter().chain(shape.keys().map(String::as_str)).collect();
            return Err(Mistake::unknown_key(key, &valid));
        }
        if jobs.is_some() {
            return Err(Mistake::at(
                &[key],
                "beside `jobs`, this key belongs under `defaults` or in a job",
            ));
        }
    }
    let path = |index| KeyPath::of(&["jobs"]).then([Step::Index(index)]);
    match jobs {
        None => Ok(vec![(KeyPath::default(), loose)]),
        Some(jobs) if jobs.is_empty() => Err(Mistake::at(&["jobs"], "the list is empty")),
        Some(jobs) => {
            Ok(jobs.into_iter().enumerate().map(|(index, entry)| (path(index), entry)).collect())
        }
    }
}

fn resolve(
    entry: &Entry,
    defaults: &Entry,
    folder: &Path,
    check: Check,
) -> Result<Vec<(String, Job)>, Mistake> {
    let mut merged = Map::new();
    matrix::overlay(&mut merged, defaults);
    matrix::overlay(&mut merged, entry);
    let named_job = |Variant { keys, choices }| {
        let mut job = Job::from_variant(keys)?;
        job.relocate(folder);
        job.anchor_paths(folder);
        check(&job)?;
        Ok((folder_name(&job, &choices), job))
    };
    matrix::expand(&merged, &Job::shape().into(), &KeyPath::default())?
        .into_iter()
        .map(named_job)
        .collect()
}

/// Turns a path within a merged job into the place in the file where the value was written.
fn locate(mistake: Mistake, entry_path: &KeyPath, entry: &Entry, defaults: &Entry) -> Mistake {
    let mut keys = mistake.path;
    keys.0.retain(|step| matches!(step, Step::Key(_)));
    let holds = |map: &Entry| keys.find(&map.clone().into()).is_some();
    let owner =
        if !holds(entry) && holds(defaults) { &KeyPath::of(&["defaults"]) } else { entry_path };
    Mistake { path: owner.then(keys.0), message: mistake.message }
}

/// The job's `name`, or its model, preset and any target but the default; then whatever else it
/// took from a list.
fn folder_name(job: &Job, choices: &[(String, Value)]) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let chosen = |key| choices.iter().any(|(name, _)| name == key);
    let (keys, unnamed) = (json!(job), job.name.is_none());
    let mut parts = Vec::from_iter(job.name.clone());
    if unnamed || chosen("model") {
        parts.push(
            job.model
                .trim_end_matches(['/', '\\'])
                .rsplit(['/', '\\'])
                .next()
                .unwrap_or_default()
                .to_owned(),
        );
    }
    if unnamed || chosen("preset") {
        parts.push(text(&keys["preset"]));
    }
    if unnamed && keys["target"] != Job::shape()["target"] || chosen("target") {
        parts.push(text(&keys["target"]));
    }
    let others = choices
        .iter()
        .filter(|(key, _)| !["name", "model", "preset", "target"].contains(&key.as_str()));
    parts.extend(others.map(|(key, value)| format!("{key}-{}", text(value))));
    let name = parts.join("-").replace(|character| !fits_a_name(character), "_");
    name.trim_start_matches('.').to_owned()
}
