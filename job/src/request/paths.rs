//! The paths and names in a job, as its file or the command line means them.

use std::path::{Path, PathBuf};

use ortq_calibrate::{Origin, Source};

use crate::files::from_user_home;

/// Takes `owner/name[:config[:split]]` as a data set on the Hub, unless it could be a path here.
pub fn recognize_dataset(source: &mut Source, folder: &Path) {
    const FILE_ENDINGS: [&str; 8] =
        ["txt", "json", "jsonl", "ndjson", "csv", "tsv", "parquet", "gz"];
    let Origin::Path(path) = &source.origin else { return };
    let text = path.to_string_lossy();
    let Some((owner, name)) = text.split(':').next().and_then(|id| id.split_once('/')) else {
        return;
    };
    let is_name =
        |part: &str| part.starts_with(char::is_alphanumeric) && part.chars().all(fits_a_name);
    let is_file =
        name.rsplit_once('.').is_some_and(|(_, end)| FILE_ENDINGS.contains(&&*end.to_lowercase()));
    if is_name(owner)
        && is_name(name)
        && !is_file
        && !folder.join(owner).exists()
        && let Ok(dataset) = format!("hf:{text}").parse::<Source>()
    {
        source.origin = dataset.origin;
    }
}

/// The absolute form of a path that is written relative to `folder`, or from `~`.
pub fn beside(folder: &Path, path: &Path) -> PathBuf {
    let path = folder.join(from_user_home(path.to_owned()));
    let path = std::path::absolute(&path).unwrap_or(path);
    // Only up to the last `..`: past it may be links that must stay, as in the Hub's cache.
    let upwards = path.ancestors().find(|ancestor| ancestor.ends_with(".."));
    let direct = upwards.and_then(|upwards| {
        let rest = path.strip_prefix(upwards).ok()?;
        Some(upwards.canonicalize().ok()?.components().chain(rest.components()).collect())
    });
    direct.unwrap_or(path)
}

pub fn fits_a_name(character: char) -> bool {
    character.is_alphanumeric() || ".-_+@".contains(character)
}

pub fn is_folder_name(name: &str) -> bool {
    !name.is_empty()
        && name.chars().all(fits_a_name)
        && !name.starts_with('.')
        && !name.ends_with(".failed")
}
