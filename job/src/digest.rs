//! Digests of values, and of files that need not be read again.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use ortq_graph::digest::of_bytes;
pub use ortq_graph::digest::of_file;
use serde_json::Value;

use crate::files;

/// Smaller files are read faster than a note about them is.
const SMALLEST_NOTED: u64 = 4 << 20;
/// A file that changed this recently could change again under the same time stamp.
const SETTLED: Duration = Duration::from_secs(2);

pub fn of_value(value: &Value) -> String {
    of_bytes(value.to_string())
}

pub fn is_digest(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A folder of notes on large files, so that an unchanged one is read once and not by every job.
pub struct Notes(pub Option<PathBuf>);

impl Notes {
    pub fn of_file(&self, path: &Path) -> io::Result<String> {
        let metadata = fs::metadata(path)?;
        let is_settled = metadata.modified()?.elapsed().is_ok_and(|age| age > SETTLED);
        let Some(folder) =
            self.0.as_ref().filter(|_| metadata.len() >= SMALLEST_NOTED && is_settled)
        else {
            return of_file(path);
        };
        let note = folder.join(of_value(&path.canonicalize()?.to_string_lossy().into()));
        let stamp = stamp(&metadata);
        let noted = fs::read_to_string(&note).unwrap_or_default();
        if let Some(digest) = noted.strip_prefix(&stamp).filter(|digest| is_digest(digest)) {
            return Ok(digest.to_owned());
        }
        let digest = of_file(path)?;
        // A note that is lost only costs reading the file again.
        let _ = files::replace(&note, &(stamp + &digest));
        Ok(digest)
    }
}

/// What changes whenever the content does. Tools can set the modification time, but not `ctime`.
pub fn stamp(metadata: &fs::Metadata) -> String {
    #[cfg(unix)]
    let identity = {
        use std::os::unix::fs::MetadataExt;
        (metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
    };
    #[cfg(not(unix))]
    let identity = metadata.created().ok();
    format!("{} {:?} {identity:?}\n", metadata.len(), metadata.modified().ok())
}

#[cfg(all(test, unix))]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn a_note_does_not_outlive_a_change_that_keeps_size_and_time() {
        let folder = tempfile::tempdir().unwrap();
        let (path, notes) = (folder.path().join("big"), Notes(Some(folder.path().join("notes"))));
        for byte in [1, 2] {
            // Longer than a tick of the file system's clock.
            std::thread::sleep(Duration::from_millis(20));
            fs::write(&path, vec![byte; SMALLEST_NOTED as usize]).unwrap();
            fs::File::open(&path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
            assert_eq!(notes.of_file(&path).unwrap(), of_file(&path).unwrap());
        }
        assert_eq!(fs::read_dir(folder.path().join("notes")).unwrap().count(), 1);
    }
}
