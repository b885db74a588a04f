//! A job as it is stored with its result: it names the same inputs on any machine, and no folder of this one.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::job::Job;
use crate::cache::StageCache;
use crate::local_paths::{are_near, relative};
use crate::{digest, files};

impl Job {
    /// For the real folder `output`. A path in the same project starts from there. Any other is cut
    /// to its name, and `cache` notes where it led.
    pub(crate) fn stored_in(&self, output: &Path, cache: &StageCache) -> Self {
        let (mut job, mut names) = (self.resolved(), Vec::new());
        job.change_paths(|path| {
            if !path.is_absolute() {
                return None;
            }
            if are_near(path, output) {
                return Some(relative(path, output));
            }
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            if !names.iter().any(|(_, known)| known == path) {
                names.push((name.clone(), path.to_owned()));
            }
            let namesakes = names.iter().filter(|(own, _)| *own == name);
            let stored = match namesakes.take_while(|(_, known)| known != path).count() {
                0 => Path::new(".").join(name),
                earlier => Path::new(".").join(format!("{}-{name}", earlier + 1)),
            };
            // Without the note, the file has to be put where the job looks.
            let _ = self
                .note_on(&stored, cache)
                .map(|note| files::replace(&note, &path.to_string_lossy()));
            Some(stored)
        });
        job
    }

    /// Finds the files of a stored job that are not in `folder`: in the current folder, or where
    /// they were when this machine ran it.
    pub(super) fn relocate(&mut self, folder: &Path) {
        if self.sha256.is_empty() {
            return;
        }
        let (stored, cache) = (self.clone(), StageCache::from_environment().ok());
        self.change_paths(|path| {
            if !path.starts_with(".") && !path.starts_with("..") || folder.join(path).exists() {
                return None;
            }
            let here = std::path::absolute(path.file_name()?).ok().filter(|here| here.exists());
            let note = cache.as_ref().and_then(|cache| stored.note_on(path, cache));
            here.or_else(|| std::fs::read_to_string(note?).ok().map(PathBuf::from))
        });
    }

    /// A warning for each checksum in the job that no file among `found` has.
    pub(crate) fn changed_files(&self, found: &[String]) -> Vec<String> {
        let sum = |line: &'_ String| line.split_whitespace().next().map(str::to_lowercase);
        let changed =
            self.sha256.iter().filter(|line| !found.iter().any(|own| sum(own) == sum(line)));
        let warning = |line: &String| {
            let name = line.split_once(' ').map_or(line.as_str(), |(_, name)| name.trim());
            format!(
                "{name} is not the file that the job's `sha256` records, so this is not the same model"
            )
        };
        changed.map(warning).collect()
    }

    fn note_on(&self, stored: &Path, cache: &StageCache) -> Option<PathBuf> {
        Some(
            cache
                .notes()
                .0?
                .join(digest::of_value(&json!([stored.to_string_lossy(), self.sha256]))),
        )
    }

    fn change_paths(&mut self, mut change: impl FnMut(&Path) -> Option<PathBuf>) {
        for model in self.models() {
            change(Path::new(model)).inspect(|path| *model = path.to_string_lossy().into_owned());
        }
        for path in self.paths() {
            change(path).inspect(|changed| path.clone_from(changed));
        }
    }
}
