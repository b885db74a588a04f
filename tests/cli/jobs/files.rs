use ortq_testing::TinyModel;

use super::{DEFAULTS, with_model};

#[test]
fn a_failed_job_does_not_stop_the_rest_and_sets_the_exit_code() {
    let sandbox = with_model(TinyModel::default());
    sandbox.write("jobs/empty.txt", "");
    let jobs = "jobs:
  - {name: no-data, calibration: {data: empty.txt}}
  - {name: strict, gate: {max_kl: 1e-9}}
  - {preset: [w8a8, w8]}
";
    sandbox.write("jobs/all.yaml", format!("{DEFAULTS}{jobs}"));
    let run = sandbox.run(&["run", "jobs/all.yaml"]).exits(1);
    assert_eq!(
        sandbox.list("out/all"),
        [".ortq-results", "strict.failed", "summary.html", "summary.json", "tiny-w8", "tiny-w8a8"]
    );
    let table: Vec<_> = run.stdout.lines().rev().take(4).collect();
    for (line, verdict) in table.iter().zip(["passed", "passed", "missed its gate", "empty.txt"]) {
        assert!(line.contains(verdict), "{}", run.stdout);
    }
}

#[test]
fn json_is_one_value_for_all_jobs() {
    let sandbox = with_model(TinyModel::default());
    sandbox.write(
        "jobs/two.yaml",
        format!("{DEFAULTS}output: made\njobs: [{{name: n, gate: {{max_kl: [1e-9, 1]}}}}]"),
    );
    let result = sandbox.run(&["run", "jobs/two.yaml", "--json"]).exits(3).json();
    assert_eq!([&result["jobs"][0]["exit_code"], &result["jobs"][1]["exit_code"]], [3, 0]);
    assert_eq!(result["jobs"][1]["report"], sandbox.read_json("jobs/made/n-max_kl-1/report.json"));
}

#[test]
fn a_mistake_in_the_last_job_stops_the_first_from_starting() {
    let sandbox = with_model(TinyModel::default());
    sandbox.write("taken/b/notes.txt", "mine");
    let cases = [
        (
            "presett: w4",
            "out",
            &["jobs/bad.yaml:8", "jobs[1].presett", "did you mean `preset`"][..],
        ),
        (
            "calibration: {data: absent.txt}",
            "out",
            &["jobs/bad.yaml:8", "absent.txt does not exist"],
        ),
        ("model: ./absent", "out", &["absent does not exist"]),
        ("min_static_share: 7", "out", &["min_static_share"]),
        ("exclude: '[a'", "out", &["[a"]),
        ("preset: w4", "taken", &["taken/b", "notes.txt"]),
    ];
    for (keys, output, words) in cases {
        sandbox.write(
            "jobs/bad.yaml",
            format!("{DEFAULTS}jobs:\n- {{name: a}}\n- {{name: b, {keys}}}"),
        );
        sandbox.run(&["run", "jobs/bad.yaml", "-o", output]).fails(2, words);
    }
    sandbox.run(&["run", "absent.yaml"]).fails(2, &["absent.yaml"]);
    assert_eq!((sandbox.list("").len(), sandbox.list("taken").len()), (3, 1));
}

#[test]
fn a_dry_run_lists_the_jobs_and_writes_nothing() {
    let sandbox = with_model(TinyModel::default());
    sandbox.write("job.yaml", "model: tiny\npreset: [w8, w4]");
    let run = sandbox.run(&["run", "job.yaml", "--dry-run"]).succeeds();
    assert!(run.stdout.contains("tiny-w8") && run.stdout.contains("tiny-w4"), "{}", run.stdout);
    assert_eq!(sandbox.list(""), ["job.yaml", "tiny"]);
}
