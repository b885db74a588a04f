//! Which files go beside a graph, and where they may come from.

use std::fs;

use ortq_folder::{companion_files, is_companion};
use serde_json::json;

use crate::text_support::{byte_folder, copy_companions};

const VARIANT: &str = "additional_chat_templates/rag.jinja";

#[test]
fn named_templates_are_companions_and_reach_the_output() {
    let folder = byte_folder(json!({}));
    fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
    fs::write(folder.path().join(VARIANT), "documents").unwrap();
    assert_eq!(companion_files(&folder).unwrap()[0], folder.path().join(VARIANT));
    let output = copy_companions(folder.path()).unwrap();
    assert_eq!(fs::read_to_string(output.path().join(VARIANT)).unwrap(), "documents");
    assert!(is_companion(VARIANT));
    assert!(!is_companion("additional_chat_templates/../../rag.jinja"));
    assert!(!is_companion("additional_chat_templates/notes.md"));
}

#[cfg(unix)]
#[test]
fn a_side_file_may_link_within_its_folder_or_to_the_caches_blobs_and_nowhere_else() {
    use std::os::unix::fs::symlink;

    use crate::text_support::assert_fails;

    let cache = tempfile::tempdir().unwrap();
    let create = |name: &str| {
        let path = cache.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, "{}").unwrap();
        path
    };
    let inner = create("models--a--b/snapshots/1/inner/file");
    let (shared, private) = (create("blobs/ab/abcd"), create("private/rag.jinja"));
    let own = create("models--a--b/blobs/own");
    symlink(&shared, own.with_file_name("shared")).unwrap();
    symlink(&private, own.with_file_name("private")).unwrap();
    let snapshot = inner.ancestors().nth(2).unwrap();
    let linking = |folder: &std::path::Path, name: &str, target: &str| {
        symlink(target, folder.join(name)).unwrap();
        let results = (companion_files(folder), copy_companions(folder));
        fs::remove_file(folder.join(name)).unwrap();
        results
    };

    for target in ["inner/file", "../../blobs/own", "../../blobs/shared"] {
        let (files, output) = linking(snapshot, "tokenizer.model", target);
        assert_eq!(files.unwrap(), [snapshot.join("tokenizer.model")]);
        assert_eq!(fs::read(output.unwrap().path().join("tokenizer.model")).unwrap(), b"{}");
    }
    let refused = [
        (snapshot, "tokenizer.model", "../../../private/rag.jinja"),
        (snapshot, "config.json", "../../blobs/private"),
        (snapshot, "additional_chat_templates", "../../../private"),
        (private.parent().unwrap(), "tokenizer.model", "../blobs/ab/abcd"),
    ];
    for (folder, name, target) in refused {
        let (files, output) = linking(folder, name, target);
        assert_fails(files, "outside the model's folder");
        assert_fails(output, name);
    }
}
