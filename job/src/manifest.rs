//! `.ortq.json`: the files that ortq wrote in a directory, with their checksums.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path};

use ortq_graph::digest;
use serde::{Deserialize, Serialize};

pub const MANIFEST_FILE: &str = ".ortq.json";
pub const VERSION: u32 = 1;

/// Name prefixes of the files that users may edit or remove: documents, and generation settings.
/// The gate's figures depend on every other file.
const EDITABLE_FILES: [&str; 12] = [
    "readme",
    "licen",
    "notice",
    "copying",
    "use_policy",
    "report.",
    "job.yaml",
    "fingerprint.json",
    "generation_config.json",
    "genai_config.json",
    "chat_template.",
    "additional_chat_templates/",
];

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    pub files: BTreeSet<String>,
    /// A digest of all that a job's result was made from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub made_from: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sha256: BTreeMap<String, String>,
}

impl Manifest {
    /// `None` if `directory` has no manifest of this version.
    pub fn read(directory: &Path) -> Option<Self> {
        let bytes = fs::read(directory.join(MANIFEST_FILE)).ok()?;
        let manifest: Self = serde_json::from_slice(&bytes).ok()?;
        (manifest.version == VERSION).then_some(manifest)
    }
}

/// The model's files that are missing or differ from their checksums. `None` if none are recorded.
pub fn find_mismatched_files(model_directory: &Path) -> Option<Vec<String>> {
    let checksums = read_checksums(model_directory)?;
    let is_mismatched = |(name, expected): &(String, String)| {
        let path = model_directory.join(name);
        !(path.is_file() && digest::of_file(path).is_ok_and(|found| found == *expected))
    };
    let verified = checksums.into_iter().filter(|(name, _)| {
        let is_inside =
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        is_inside && !EDITABLE_FILES.iter().any(|prefix| name.to_lowercase().starts_with(prefix))
    });
    Some(verified.filter(is_mismatched).map(|(name, _)| name).collect())
}

/// From the directory's own manifest or, for the model of a bundle, from the bundle's.
fn read_checksums(model_directory: &Path) -> Option<BTreeMap<String, String>> {
    let from_bundle = || {
        let directory = model_directory.canonicalize().ok()?;
        let prefix = format!("{}/", directory.file_name()?.to_str()?);
        let entries = Manifest::read(directory.parent()?)?.sha256.into_iter();
        let strip = |(name, sum): (String, _)| Some((name.strip_prefix(&prefix)?.to_owned(), sum));
        Some(entries.filter_map(strip).collect())
    };
    let checksums = Manifest::read(model_directory).map(|manifest| manifest.sha256);
    checksums.or_else(from_bundle).filter(|checksums| !checksums.is_empty())
}
