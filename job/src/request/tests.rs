use std::fs;
use std::path::Path;

use ortq_calibrate::Source;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::paths::beside;
use super::*;

fn read(contents: impl AsRef<[u8]>) -> Result<JobFile, String> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("job.yaml");
    fs::write(&path, contents).unwrap();
    let prefix = folder.path().join("").display().to_string();
    JobFile::read(&path, |_| Ok(())).map_err(|error| error.to_string().replace(&prefix, ""))
}

fn jobs(contents: impl AsRef<[u8]>) -> Value {
    Value::Object(
        read(contents).unwrap().jobs.into_iter().map(|(name, job)| (name, json!(job))).collect(),
    )
}

fn names(contents: &str) -> Vec<String> {
    read(contents).unwrap().jobs.into_iter().map(|(name, _)| name).collect()
}

#[test]
fn every_example_parses() {
    let examples: Vec<_> =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../configs")).unwrap().collect();
    let examples = examples.into_iter().map(|example| example.unwrap().path());
    let jobs: Vec<_> = examples.filter(|path| path.extension() == Some("yaml".as_ref())).collect();
    assert!(jobs.len() >= 4);
    for example in jobs {
        assert!(!JobFile::read(&example, |_| Ok(())).unwrap().jobs.is_empty());
    }
}

#[test]
fn the_shipped_schema_is_current_and_has_every_key() {
    let shipped: Value =
        serde_json::from_str(include_str!("../../../configs/job.schema.json")).unwrap();
    assert!(shipped == job_schema(), "run `ortq schema > configs/job.schema.json`");
    let keys = &shipped["definitions"]["job"]["properties"];
    for (key, default) in Job::shape() {
        assert!(keys[&key].is_object(), "{key}");
        for inner in default.as_object().into_iter().flat_map(Map::keys) {
            assert!(keys[&key]["properties"][inner].is_object(), "{key}.{inner}");
        }
    }
}

#[test]
fn an_id_is_a_data_set_unless_it_could_be_a_path() {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("mine")).unwrap();
    let read = |text: &str| {
        let mut source = Source::path(text);
        recognize_dataset(&mut source, folder.path());
        source.to_string()
    };
    assert_eq!(read("yahma/alpaca-cleaned"), "hf:yahma/alpaca-cleaned");
    assert_eq!(read("org/set-v1.5:en:test"), "hf:org/set-v1.5:en:test");
    for path in ["mine/chats", "other/chats.JSONL", "./a", "a/b/c", "a/*", "/a", "chats"] {
        assert_eq!(read(path), path);
    }
}

#[test]
fn a_job_overrides_defaults_key_by_key() {
    let jobs = jobs(
        "defaults: {model: org/a, exclude: [x, y], calibration: {samples: 3, max_tokens: 9}, gate: {max_kl: 0.5}}\n\
         jobs:\n- {name: kept, calibration: {samples: 4}}\n- {name: cleared, exclude: z, gate: ~}",
    );
    assert_eq!(jobs["kept"]["calibration"]["samples"], 4);
    assert_eq!(jobs["kept"]["calibration"]["max_tokens"], 9);
    assert_eq!(jobs["kept"]["exclude"], json!(["x", "y"]));
    assert_eq!(jobs["kept"]["gate"]["max_kl"], 0.5);
    assert_eq!(jobs["cleared"]["exclude"], json!(["z"]));
    assert_eq!(jobs["cleared"]["gate"]["max_kl"], Value::Null);
}

#[test]
fn lists_expand_into_jobs_named_by_their_choices() {
    let sweep = "model: [org/a, org/b]\npreset: [w8a8, w4]\nexclude: [x, y]";
    assert_eq!(names(sweep), ["a-w8a8", "a-w4", "b-w8a8", "b-w4"]);
    assert_eq!(jobs(sweep)["b-w4"]["model"], "org/b");
    let nested = "{name: n, model: a, target: arm64, calibration: {samples: [8, 64]}}";
    assert_eq!(names(nested), ["n-samples-8", "n-samples-64"]);
    assert_eq!(jobs(nested)["n-samples-64"]["calibration"]["samples"], 64);
    assert_eq!(names("jobs: [{model: a}, {model: a, target: arm64}]"), ["a-w8a8", "a-w8a8-arm64"]);
}

#[test]
fn own_keys_beat_merged_ones_and_earlier_merges_beat_later_ones() {
    let jobs = jobs(
        "x-one: &one {model: a, preset: w4}\nx-two: &two {<<: *one, model: b, target: arm64}\n\
         jobs:\n- {preset: w8, <<: [*one, *two]}",
    );
    assert_eq!(jobs["a-w8-arm64"]["model"], "a");
}

#[test]
fn encodings_and_line_ends_give_the_same_job() {
    let text = "model: org/a\ncompare:\n  prompt: Grüße 🙂\n";
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(unit).collect::<Vec<_>>()
    };
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for bytes in [
        marked.clone().into_bytes(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(text, u16::to_le_bytes),
        utf16(text, u16::to_be_bytes),
    ] {
        assert_eq!(jobs(bytes)["a-w8a8"]["compare"]["prompt"], "Grüße 🙂");
    }
    assert!(read(b"model: a\n# caf\xe9").err().unwrap().contains("line 2 is not UTF-8"));
}

#[test]
fn paths_start_from_the_job_file() {
    let folder = TempDir::new().unwrap();
    fs::create_dir_all(folder.path().join("models/local")).unwrap();
    let text = "output: out\nmodel: [models/local, org/hub]\ncalibration: {data: [a.txt, builtin]}";
    fs::write(folder.path().join("job.yaml"), text).unwrap();
    let file = JobFile::read(&folder.path().join("job.yaml"), |_| Ok(())).unwrap();
    assert_eq!(file.output, Some(folder.path().join("out")));
    assert_eq!(Path::new(&file.jobs[0].1.model), folder.path().join("models/local"));
    assert_eq!(file.jobs[1].1.model, "org/hub");
    assert_eq!(
        file.jobs[1].1.calibration.data,
        [Source::path(folder.path().join("a.txt")), Source::builtin()]
    );
}

#[test]
fn a_stored_path_does_not_lead_through_the_job_files_folder() {
    let folder = TempDir::new().unwrap();
    let root = folder.path().canonicalize().unwrap();
    fs::create_dir(root.join("jobs")).unwrap();
    assert_eq!(beside(&root.join("jobs"), Path::new("../data/a.txt")), root.join("data/a.txt"));
}

#[cfg(unix)]
#[test]
fn a_path_that_is_not_utf8_can_be_reported() {
    use std::os::unix::ffi::OsStrExt;
    let stats = Some(std::ffi::OsStr::from_bytes(b"caf\xe9").into());
    assert!(JobFile::write(&Job { stats, ..Job::default() }).unwrap().contains("stats: caf"));
}

#[test]
fn a_resolved_job_reads_back_the_same() {
    let (_, job) =
        &read("{model: org/a, preset: w4, exclude: '*x*', gate: {data: a.txt}}").unwrap().jobs[0];
    let resolved = job.resolved();
    assert_eq!(jobs(JobFile::write(&resolved).unwrap())["a-w4"], json!(resolved));
}

#[test]
fn a_mistake_is_named_with_its_line_and_a_remedy() {
    let cases = [
        ("model: a\npresett: w4", "job.yaml:2: presett: unknown key; did you mean `preset`?"),
        ("model: a\npresett:", "job.yaml:2: presett: unknown key"),
        (
            "jobs:\n- model: a\n  gate:\n    maxkl: 1",
            "job.yaml:4: jobs[0].gate.maxkl: unknown key; did you mean `max_kl`?",
        ),
        (
            "defaults:\n  Target: arm64\njobs:\n- model: a",
            "job.yaml:2: defaults.Target: unknown key; did you mean `target`?",
        ),
        (
            "x-a: &a\n  zzz: 1\njobs:\n- {<<: *a, model: a}",
            "job.yaml:2: jobs[0].zzz: unknown key; expected one of: name, model",
        ),
        (
            "model: a\npreset: [w4, w8a9]",
            "job.yaml:2: preset: unknown value `w8a9`; did you mean `w8a8`?",
        ),
        ("model: a\ncalibration: {samples: -1}", "calibration.samples: expected a whole number"),
        ("model: a\ncalibration: {samples: 0}", "calibration.samples: must be at least 1"),
        ("model: a\ngate: 0.03", "gate: expected keys and values"),
        ("model: a\ngate: {max_kl: .nan}", "not a finite number at line 2"),
        ("model: a\npreset: w4\npreset: w8", "key `preset` is not allowed here at line 3"),
        ("model: a\npreset: []", "an empty list makes no jobs"),
        ("model: a\nname: ../up", "job.yaml:2: name: use letters"),
        ("preset: w4", "model: missing"),
        ("preset: w4\njobs: [{model: a}]", "belongs under `defaults`"),
        ("jobs: [{model: a}, {model: org/A}]", "jobs[1]: two jobs would write the folder"),
        ("jobs: []", "the list is empty"),
        ("version: 2\nmodel: a\nfuture: key", "of version 1, not 2"),
        ("gate:\n\tmax_kl: 1", "indent with spaces"),
        ("model: a\nexclude: [*head*]", "in quotes"),
        ("model: a\nexclude: !head", "exclude: expected a string"),
        ("model: a\n---\nmodel: b", "multiple found at line 3"),
        ("model: a\npreset:\u{a0}w4", "line 2 has a no-break space"),
        ("gate:\u{a0}{}\nmodel: a", "line 1 has a no-break space"),
        ("model: a\ngate:\n  tokens:\u{a0}64", "line 3 has a no-break space"),
        ("```yaml\nmodel: a\n```", "remove the ``` lines"),
        ("", "no job file"),
    ];
    let wrong: Vec<_> = cases
        .iter()
        .map(|(text, expected)| (text, expected, read(text).err().unwrap_or_default()))
        .filter(|(_, expected, error)| !error.contains(*expected))
        .collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn brackets_in_text_and_comments_are_not_nesting() {
    let prompt = "[{".repeat(400);
    let text = format!("# {prompt}\nmodel: a\ncompare: {{prompt: '{prompt}'}}");
    assert_eq!(jobs(text)["a-w8a8"]["compare"]["prompt"], prompt);
}

#[test]
fn what_the_first_release_read_beyond_the_standard_still_opens() {
    let text = "x-é: &a {target: arm64}#é\nmodel: 'a'#one\n'<<': *a\nexclude: !!python/tuple [x]#two\nx-b: !!set {1, ~}";
    let job = &jobs(text)["a-w8a8-arm64"];
    assert_eq!((&job["model"], &job["exclude"]), (&json!("a"), &json!(["x"])));
}

/// The core schema of YAML 1.2, section 10.3.2, has none of YAML 1.1's looser forms.
#[test]
fn words_that_older_yaml_takes_for_other_types_are_text_both_ways() {
    for word in ["no", "On", "y", "1_000", "007", "12:30", "2026-01-02", "inf", "nan"] {
        let text = format!("model: a\ncompare:\n  prompt: {word}");
        assert_eq!(jobs(&text)["a-w8a8"]["compare"]["prompt"], word);
    }
    for prompt in ["true", "1.5", "~", "a: b\n c\n", " # x", "*y", "\u{a0}\u{85}\t"] {
        let mut job = Job::new("a");
        job.compare.prompt = format!("{prompt}{}", if prompt.trim().is_empty() { "z" } else { "" });
        assert_eq!(
            jobs(JobFile::write(&job).unwrap())["a-w8a8"]["compare"]["prompt"],
            job.compare.prompt
        );
    }
}

#[test]
fn a_transform_under_the_fields_name_overrides_the_same_one_under_its_key() {
    let jobs = jobs(
        "defaults: {model: a, transforms: {smooth: true}}\njobs: [{transforms: {smoothquant: false}}]",
    );
    assert_eq!(jobs["a-w8a8"]["transforms"]["smooth"], false);
}

#[test]
fn files_built_to_explode_are_refused() {
    let list = |item: &str, count| format!("[{}]", vec![item; count].join(","));
    let level =
        |depth: usize| format!("x-{depth}: &a{depth} {}\n", list(&format!("*a{}", depth - 1), 9));
    let deep = format!("x-0: &a0 text\n{}", (1..12).map(level).collect::<String>());
    let wide = format!("x-0: &a {}\nx-1: {}", "t".repeat(100_000), list("*a", 50_000));
    let matrix = format!(
        "model: a\ngate: {{tokens: {0}, decode_steps: {0}, long_window: {0}}}",
        list("99", 500)
    );
    let long =
        format!("defaults: {{model: a, compare: {{prompt: {}}}}}\njobs: ", "t".repeat(900_000));
    let named: Vec<_> = (0..20).map(|name| format!("{{name: n{name}}}")).collect();
    let cases = [
        (format!("{long}[{{gate: {{tokens: {}}}}}]", list("99", 1000)), "over the limit of 16 MB"),
        (format!("{long}[{}]", named.join(",")), "over the limit of 16 MB"),
        (deep, "limit"),
        (wide, "limit"),
        ("&a [*a]".into(), "Recursive"),
        ("[".repeat(500_000), "limit"),
        // Each quoted bracket would close one that a count of brackets took for open.
        ("[']',".repeat(150_000), "limit"),
        ("- ".repeat(400_000), "limit"),
        (matrix, "more than 1000 jobs"),
        ("#".repeat(2 << 20), "at most 1 MB"),
    ];
    for (text, expected) in cases {
        let error = read(text).err().unwrap();
        assert!(error.contains(expected), "{error}");
    }
}
