use ortq_data::Selector;

use super::{Desk, read};

#[test]
fn a_glob_takes_matching_files_and_folders_and_nothing_else() {
    let desk = Desk::new();
    for name in ["d [1]/a.txt", "d [1]/b.md", "d [1]/x/c.txt", "d [1]/x/y/d.txt"] {
        desk.file(name, &name[name.rfind('/').unwrap() + 1..]);
    }
    let glob =
        |pattern| read(&desk.folder.path().join("d [1]").join(pattern), Selector::Recognized);
    assert_eq!(glob("*.txt").unwrap().texts, ["a.txt"]);
    assert_eq!(glob("*/*.txt").unwrap().texts, ["c.txt"]);
    assert_eq!(glob("**/*.txt").unwrap().texts, ["a.txt", "c.txt", "d.txt"]);
    assert_eq!(glob("{x,b.md}").unwrap().texts, ["b.md", "c.txt", "d.txt"]);
    assert!(glob("*.csv").unwrap_err().to_string().contains("no file matches"));
}

#[test]
fn a_folder_is_read_in_name_order_without_what_is_hidden_in_it() {
    let desk = Desk::new();
    for name in ["b.txt", "a/z.txt", "a.txt", "B.txt", ".git/c.txt", "a/.d.txt", "LICENSE.txt"] {
        desk.file(&format!(".set/{name}"), name);
    }
    let found = read(&desk.folder.path().join(".set"), Selector::Recognized).unwrap();
    assert_eq!(found.texts, ["B.txt", "a/z.txt", "a.txt", "b.txt"]);
}

#[cfg(unix)]
#[test]
fn links_are_followed_to_each_folder_once_and_a_broken_one_is_named() {
    let desk = Desk::new();
    let set = desk.file("set/a.txt", "own").with_file_name("");
    desk.file("other/b.txt", "in a linked folder");
    desk.file("c.txt", "a linked file");
    let link = |name, target| std::os::unix::fs::symlink(target, set.join(name)).unwrap();
    link("first", "../other");
    link("second", "../other");
    link("loop", ".");
    link("z.txt", "../c.txt");
    link(".#a.txt", "an editor's lock");
    let expected = ["own", "in a linked folder", "a linked file"];
    assert_eq!(read(&set, Selector::Recognized).unwrap().texts, expected);

    link("gone.csv", "nowhere");
    assert!(read(&set, Selector::Recognized).unwrap_err().to_string().contains("gone.csv"));
    assert_eq!(read(&set.join("a*"), Selector::Recognized).unwrap().texts, ["own"]);
}

/// The files are those of `Dataset.save_to_disk` and `DatasetDict.save_to_disk`, shortened.
#[test]
fn a_folder_saved_by_the_datasets_library_is_refused_with_a_remedy() {
    let desk = Desk::new();
    let state = r#"{"_data_files": [{"filename": "data-00000-of-00001.arrow"}], "_split": null}"#;
    desk.file("set/dataset_dict.json", r#"{"splits": ["train"]}"#);
    desk.file("set/train/dataset_info.json", "{}");
    desk.file("set/train/data-00000-of-00001.arrow", b"\xFF\xFF\xFF\xFF\xF0\0\0\0");
    desk.file("set/train/state.json", state);
    for name in ["set", "set/train", "set/*/*"] {
        let error = read(&desk.folder.path().join(name), Selector::Recognized).unwrap_err();
        assert!(error.to_string().contains("load_from_disk(FOLDER).to_parquet"), "{error}");
    }
    assert_eq!(desk.read("state.json", r#"{"text": "Ohio"}"#), ["Ohio"]);
}

#[test]
fn a_warning_that_every_file_gives_is_cut_short() {
    let desk = Desk::new();
    for number in 0..9 {
        desk.file(&format!("{number}.csv"), "code,review\nA1,Very good");
    }
    let warnings = read(desk.folder.path(), Selector::Recognized).unwrap().warnings;
    assert!(warnings.len() == 4 && warnings[3].contains("6 more"), "{warnings:?}");
}
