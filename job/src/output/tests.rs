use tempfile::TempDir;

use super::*;

fn staged(destination: &Path, contents: &str) -> Staging {
    let staging = Staging::begin(destination, &Progress::default()).unwrap();
    create_folder(&staging.folder().join("onnx")).unwrap();
    fs::write(staging.folder().join("onnx/model"), contents).unwrap();
    fs::write(staging.scratch().join("spill"), "large").unwrap();
    staging
}

fn model(folder: &Path) -> String {
    fs::read_to_string(folder.join("onnx/model")).unwrap()
}

fn entries(folder: &TempDir) -> usize {
    fs::read_dir(folder).unwrap().count()
}

fn refusal(destination: &Path) -> String {
    Staging::begin(destination, &Progress::default()).err().unwrap().to_string()
}

#[test]
fn only_publishing_changes_the_output() {
    let root = TempDir::new().unwrap();
    let out = root.path().join("v1.5");
    drop(staged(&out, "abandoned"));
    assert_eq!(entries(&root), 0);

    staged(&out, "first").publish().unwrap();
    drop(staged(&out, "abandoned"));
    staged(&out, "bad").publish_failed().unwrap();
    assert_eq!([model(&out), model(&root.path().join("v1.5.failed"))], ["first", "bad"]);

    staged(&root.path().join("v1.5/"), "second").publish().unwrap();
    assert_eq!((model(&out).as_str(), entries(&root)), ("second", 2));
}

#[test]
fn a_file_that_someone_else_wrote_is_never_replaced() {
    let root = TempDir::new().unwrap();
    let out = root.path().join("out");
    staged(&out, "first").publish().unwrap();
    let running = staged(&out, "second");
    fs::write(out.join("onnx/notes.txt"), "mine").unwrap();

    assert!(running.publish().is_err());
    assert!(refusal(&out).contains("onnx/notes.txt"));
    assert!(refusal(&out.join("onnx")).contains("did not write"));
    assert!(refusal(&out.join("onnx/notes.txt")).contains("is a file"));
    assert_eq!((model(&out).as_str(), entries(&root)), ("first", 1));
}

#[test]
fn a_second_run_on_the_same_output_waits_for_the_first() {
    let root = TempDir::new().unwrap();
    let out = root.path().join("out");
    let first = staged(&out, "first");
    std::thread::scope(|scope| {
        let second = scope.spawn(|| (staged(&out, "second"), model(&out)).1);
        std::thread::sleep(std::time::Duration::from_millis(100));
        first.publish().unwrap();
        assert_eq!(second.join().unwrap(), "first");
    });
    assert_eq!(entries(&root), 1);
}

#[test]
fn a_run_killed_between_its_two_renames_loses_nothing() {
    let root = TempDir::new().unwrap();
    let (out, work) = (root.path().join("out"), root.path().join(".out.ortq-work"));
    staged(&out, "first").publish().unwrap();
    create_folder(&work.join("replaced")).unwrap();
    create_folder(&work.join("staged/half-written")).unwrap();
    fs::rename(&out, work.join("replaced/out")).unwrap();

    let staging = Staging::begin(&out, &Progress::default()).unwrap();
    assert_eq!(model(&out), "first");
    assert!(!staging.folder().join("half-written").exists());
}

#[cfg(unix)]
#[test]
fn an_output_reached_through_a_link_keeps_the_link() {
    let root = TempDir::new().unwrap();
    let (real, link) = (root.path().join("real"), root.path().join("link"));
    create_folder(&real).unwrap();
    std::os::unix::fs::symlink(&real, &link).unwrap();
    staged(&link, "first").publish().unwrap();
    assert!(link.is_symlink());
    assert_eq!(model(&real), "first");
}
