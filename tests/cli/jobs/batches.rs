//! Parts of a job file, on one machine or several, and their one summary.

use ortq_testing::TinyModel;

use super::{DEFAULTS, with_model};
use crate::sandbox::{Run, Sandbox};

fn with_three_jobs() -> Sandbox {
    let sandbox = with_model(TinyModel::default());
    let jobs = "jobs: [{name: a}, {name: b, preset: w8}, {name: c, gate: {max_kl: 1e-9}}]";
    sandbox.write("jobs/job.yaml", format!("{DEFAULTS}{jobs}"));
    sandbox
}

fn statuses(sandbox: &Sandbox) -> Vec<String> {
    let summary = sandbox.read_json("out/job/summary.json");
    summary["jobs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|job| job["status"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn shards_from_a_flag_slurm_and_kubernetes_merge_into_one_summary() {
    let sandbox = with_three_jobs();
    let command = || sandbox.command(&["run", "jobs/job.yaml"]);
    Run::of(command().envs([("JOB_COMPLETION_INDEX", "2"), ("ORTQ_SHARDS", "3")])).exits(3);
    assert_eq!(statuses(&sandbox), ["pending", "pending", "missed_gate"]);
    let slurm = [("ID", "2"), ("MIN", "1"), ("MAX", "3"), ("COUNT", "3")];
    Run::of(command().envs(slurm.map(|(name, value)| (format!("SLURM_ARRAY_TASK_{name}"), value))))
        .succeeds();
    assert_eq!(statuses(&sandbox), ["pending", "passed", "missed_gate"]);
    assert_eq!(sandbox.read_json("out/job/summary.json")["complete"], false);
    Run::of(command().args(["--shard", "0/3"])).succeeds();

    let summary = sandbox.read_json("out/job/summary.json");
    assert!(summary["complete"] == true && summary["exit_code"] == 3, "{summary}");
    assert_eq!(summary["jobs"][1]["kl"], sandbox.read_json("out/job/b/report.json")["kl"]);
    assert_eq!(summary["jobs"][2]["folder"], "c.failed");
}

#[test]
fn only_runs_the_named_jobs_and_an_edited_job_is_pending_again() {
    let sandbox = with_three_jobs();
    sandbox.run(&["run", "jobs/job.yaml", "--only", "d"]).fails(2, &["--only d", "no job"]);
    sandbox.run(&["run", "jobs/job.yaml", "--only", "[ab]"]).succeeds();
    assert_eq!(statuses(&sandbox), ["passed", "passed", "pending"]);
    sandbox
        .write("jobs/job.yaml", sandbox.read("jobs/job.yaml").replace("preset: w8", "preset: w4"));
    sandbox.run(&["run", "jobs/job.yaml", "--only", "a"]).succeeds();
    assert_eq!(statuses(&sandbox), ["passed", "pending", "pending"]);
}

#[test]
fn someone_elses_summary_is_not_replaced() {
    let sandbox = with_three_jobs();
    sandbox.write("out/job/summary.json", "{}");
    sandbox.run(&["run", "jobs/job.yaml"]).fails(2, &["summary.json", "did not write"]);
    assert_eq!(sandbox.read("out/job/summary.json"), "{}");
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn a_batch_with_both_providers_loads_the_gpu_build_for_all_its_jobs() {
    let sandbox = with_model(TinyModel::default());
    sandbox.write("jobs/both.yaml", format!("{DEFAULTS}jobs:\n  - provider: [cpu, cuda]\n"));
    // The processor's build plays the GPU's, in a cache that has no other.
    let real = ortq::Runtime::fetch("linux", "x86_64", ortq::Provider::Cpu, &|_| {}).unwrap();
    let build = real.parent().unwrap().file_name().unwrap().to_str().unwrap();
    let build = build.replace("onnxruntime", "onnxruntime-gpu");
    let folder = sandbox.path("cache").join(&build);
    std::fs::create_dir_all(&folder).unwrap();
    std::os::unix::fs::symlink(&real, folder.join(real.file_name().unwrap())).unwrap();

    let mut command = sandbox.command(&["run", "jobs/both.yaml", "-o", "out", "--json"]);
    command.env("ORTQ_CACHE", sandbox.path("cache")).env_remove("ORT_DYLIB_PATH");
    let result = Run::of(&mut command).exits(1).json();
    assert_eq!(result["jobs"][0]["exit_code"], 0);
    assert!(result["jobs"][1]["error"].as_str().unwrap().contains("cannot run on CUDA"));
    assert_eq!(sandbox.list("cache"), [build]);
}
