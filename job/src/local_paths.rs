//! Keeping this machine's folders out of results, which people publish and copy to devices.

use std::path::{Component, MAIN_SEPARATOR_STR, Path, PathBuf};

/// The folders that some paths lie in, to be cut from any text that names a file in them.
pub struct LocalFolders(Vec<String>);

impl LocalFolders {
    pub fn of<P: AsRef<Path>>(paths: impl IntoIterator<Item = P>) -> Self {
        let is_plain = |folder: &&Path| {
            !folder.to_string_lossy().contains(['*', '?', '[', '{']) || folder.exists()
        };
        let folder = |path: P| {
            let folder = path.as_ref().ancestors().skip(1).find(is_plain)?;
            (folder.is_absolute() && folder.parent().is_some())
                .then(|| format!("{}{MAIN_SEPARATOR_STR}", folder.display()))
        };
        let mut folders: Vec<_> = paths.into_iter().filter_map(folder).collect();
        folders.sort_by_key(|folder| std::cmp::Reverse(folder.len()));
        Self(folders)
    }

    pub fn cut_from(&self, text: &mut String) {
        self.0.iter().for_each(|folder| *text = text.replace(folder, ""));
    }
}

/// Whether the way from the real folder `start` to `path` stays inside one project, and so does not
/// spell out a top-level folder such as a user's home.
pub fn are_near(path: &Path, start: &Path) -> bool {
    let up = relative(path, start);
    let steps = up.components().take_while(|step| *step == Component::ParentDir).count();
    let Some(shared) = start.ancestors().nth(steps).filter(|_| up.is_relative()) else {
        return false;
    };
    let is_current = || std::env::current_dir().is_ok_and(|current| current == shared);
    shared.parent().is_some_and(|above| above.parent().is_some() || is_current())
}

/// The way from the real folder `start` to the absolute `path`. It begins with `.` or `..`, so it is
/// never read as a Hub id. Across Windows' drives there is none, and `path` stays as it is.
pub fn relative(path: &Path, start: &Path) -> PathBuf {
    // `..` leaves a link's target and not the link. A file's own link stays, as in the Hub's cache.
    let real = path
        .ancestors()
        .skip(1)
        .find_map(|folder| Some(folder.canonicalize().ok()?.join(path.strip_prefix(folder).ok()?)));
    let path = real.as_deref().unwrap_or(path);
    let shared = path.components().zip(start.components()).take_while(|(a, b)| a == b).count();
    if shared == 0 {
        return path.to_owned();
    }
    let up = start.components().skip(shared).map(|_| Component::ParentDir);
    let here = (start.components().count() == shared).then_some(Component::CurDir);
    here.into_iter().chain(up).chain(path.components().skip(shared)).collect()
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_text_keeps_the_names_and_loses_the_folders() {
        let folders =
            LocalFolders::of(["/home/a/model", "/home/a/data/**/*.txt", "/top", "near/by"]);
        let mut text = "/home/a/data/x/1.txt, /home/a/model and near/by: 1/2".to_owned();
        folders.cut_from(&mut text);
        assert_eq!(text, "x/1.txt, model and near/by: 1/2");
    }

    #[test]
    fn only_paths_in_one_project_are_near() {
        let near = |path: &str| are_near(Path::new(path), Path::new("/no-home/ann/project/out"));
        assert!(
            near("/no-home/ann/project/data/a.txt")
                && !near("/no-home/bob/a.txt")
                && !near("/mnt/a.txt")
        );
    }

    #[test]
    fn a_relative_path_leads_back_to_the_file_even_past_a_link() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path().canonicalize().unwrap();
        std::fs::create_dir_all(root.join("real/out")).unwrap();
        std::os::unix::fs::symlink(root.join("real"), root.join("link")).unwrap();
        assert_eq!(
            relative(&root.join("link/model"), &root.join("real/out")),
            Path::new("../model")
        );
        assert_eq!(relative(&root.join("a/b"), &root).to_str(), Some("./a/b"));
    }
}
