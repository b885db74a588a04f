//! Nothing of the user's is lost, leaked or left behind.

use std::fs;

use ortq::{Context, Event, Job, StageCache};
use ortq_testing::TinyModel;
use serde_json::json;
use walkdir::WalkDir;

use super::{DEFAULTS, prose, weights, with_model};
use crate::sandbox::{Run, Sandbox};

fn with_job() -> Sandbox {
    let sandbox = with_model(TinyModel { layers: 1, hidden: 32, ..TinyModel::default() });
    sandbox.write("jobs/job.yaml", format!("{DEFAULTS}jobs: [{{preset: minmax}}]"));
    sandbox
}

fn run(sandbox: &Sandbox, more: &[&str]) -> Run {
    sandbox.run(&[&["run", "jobs/job.yaml", "-o", "out"], more].concat())
}

fn cached(sandbox: &Sandbox, stage: &str) -> Vec<std::path::PathBuf> {
    let entries = StageCache::new(sandbox.stage_cache(), 1).list().entries.into_iter();
    entries.filter(|entry| entry.stage == stage).map(|entry| entry.path).collect()
}

#[test]
fn a_checkpoint_that_is_replaced_during_a_job_fails_it_and_is_not_cached() {
    for moment in ["calibrating and rounding", "verifying"] {
        let sandbox = with_job();
        let keys = json!({"model": sandbox.path("tiny"), "preset": "minmax", "calibration": {"samples": 2, "max_tokens": 32}, "gate": {"tokens": 32, "long_window": 0}});
        TinyModel { layers: 1, hidden: 32, seed: 1, ..TinyModel::default() }
            .write(sandbox.path("other"));
        let [from, to] =
            ["other", "tiny"].map(|folder| sandbox.path(folder).join("model.safetensors"));
        let replace = move |event: Event| {
            if matches!(event, Event::Progress { stage, .. } if stage == moment) {
                let _ = fs::rename(&from, &to);
            }
        };
        let context = Context::new()
            .with_stage_cache(StageCache::new(sandbox.stage_cache(), 1 << 30))
            .with_observer(replace);
        let error =
            ortq::quantize(&Job::from_keys(&keys, &[]).unwrap(), sandbox.path("out"), &context)
                .unwrap_err();
        assert!(error.to_string().contains("model.safetensors changed"), "{error}");
        assert_eq!(sandbox.list(""), ["jobs", "other", "tiny"]);
        // By the gate, the model had been made from the old weights alone.
        assert_eq!(
            (cached(&sandbox, "quantize").len(), cached(&sandbox, "export").len()),
            (usize::from(moment == "verifying"), 0)
        );
    }
}

#[test]
fn a_fresh_run_replaces_what_is_cached() {
    let sandbox = with_job();
    run(&sandbox, &[]).succeeds();
    let stale = cached(&sandbox, "quantize")[0].join("onnx/model.onnx_data");
    fs::write(&stale, "stale").unwrap();
    run(&sandbox, &["--fresh"]).succeeds();
    assert!(fs::read(stale).unwrap() == weights(&sandbox, "out"));
}

#[test]
fn each_edit_to_an_output_outlives_a_rerun() {
    let sandbox = with_job();
    let commands = [&["run", "jobs/job.yaml", "-o", "out"][..], &["export", "tiny", "-o", "out"]];
    sandbox.run(commands[0]).succeeds();
    for (index, kept) in ["out.edited", "out.edited-2", "out.edited-3"].into_iter().enumerate() {
        sandbox.write("out/generation_config.json", kept);
        assert!(sandbox.run(commands[index % 2]).succeeds().stderr.contains(kept));
        assert_eq!(sandbox.list(kept), ["generation_config.json"]);
        assert_eq!(sandbox.read(&format!("{kept}/generation_config.json")), kept);
    }
    sandbox.run(commands[1]).succeeds();
    assert!(!sandbox.path("out.edited-4").exists());
}

#[test]
fn no_result_names_a_local_folder_and_its_job_file_still_runs() {
    let sandbox = with_job();
    sandbox.write("data/rows.txt", prose(20));
    sandbox.write("jobs/few.txt", prose(3).replace("Parcel", "Crate"));
    sandbox.write("jobs/empty.txt", "");
    let jobs = "jobs:
  - {name: good, preset: minmax, calibration: {data: '../data/*.txt'}, gate: {max_kl: 9, data: few.txt}}
  - {name: bad, calibration: {data: empty.txt}}";
    sandbox.write("jobs/job.yaml", format!("{DEFAULTS}{jobs}"));
    run(&sandbox, &[]).exits(1);
    let [float, quantized, text] =
        ["tiny", "out/good", "jobs/few.txt"].map(|name| sandbox.path(name).display().to_string());
    sandbox
        .run(&[
            "compare",
            &float,
            &quantized,
            "--data",
            &text,
            "--no-speed",
            "--max-new-tokens=0",
            "-o",
            "out/compared",
        ])
        .succeeds();

    let folder = sandbox.path("").file_name().unwrap().to_str().unwrap().to_owned();
    for file in
        WalkDir::new(sandbox.path("out")).into_iter().map(|entry| entry.unwrap().into_path())
    {
        let text = fs::read(&file).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&text).contains(&folder), "{}", file.display());
    }
    sandbox.run(&["run", "out/good/job.yaml", "--fresh", "-o", "again"]).succeeds();
    assert!(weights(&sandbox, "again") == weights(&sandbox, "out/good"));
}

#[cfg(unix)]
#[test]
fn nothing_is_written_or_removed_through_a_link_in_the_work_folder() {
    let sandbox = with_job();
    sandbox.write("mine/inner/notes.txt", "mine");
    for (link, target) in [
        ("", "mine"),
        ("/lock", "mine/inner/notes.txt"),
        ("/staged", "mine"),
        ("/scratch", "mine"),
        ("/replaced", "mine"),
    ] {
        let link = sandbox.path(format!(".out.ortq-work{link}"));
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(sandbox.path(target), link).unwrap();
        sandbox.run(&["export", "tiny", "-o", "out"]).succeeds();
        assert_eq!(
            (sandbox.list("mine"), sandbox.read("mine/inner/notes.txt")),
            (vec!["inner".into()], "mine".into())
        );
    }
}

#[cfg(unix)]
#[test]
fn a_bundle_takes_no_file_from_outside_the_models_folder() {
    let sandbox = Sandbox::new();
    TinyModel::default().write_onnx(sandbox.path("tiny"));
    sandbox.write("secret", "mine");
    std::os::unix::fs::symlink(sandbox.path("secret"), sandbox.path("tiny/NOTICE.txt")).unwrap();
    sandbox.run(&["bundle", "tiny", "-o", "device"]).fails(1, &["NOTICE.txt", "outside"]);
    assert_eq!(sandbox.list(""), ["secret", "tiny"]);
}

#[test]
fn tools_that_calibration_cannot_pass_on_are_not_lost_unsaid() {
    let sandbox = with_job();
    // The server would refuse these arguments, so the tools are not written into the messages.
    let call = json!({"role": "assistant", "tool_calls": [{"function": {"name": "track", "arguments": "{"}}]});
    let chat = |number| json!({"messages": [{"role": "user", "content": format!("Track parcel {number}")}, call], "tools": [{"name": "track"}]});
    sandbox.write(
        "chats.jsonl",
        (0..16).map(|number| format!("{}\n", chat(number))).collect::<String>(),
    );
    let arguments = [
        "calibrate",
        "tiny",
        "--data",
        "chats.jsonl",
        "--samples",
        "4",
        "--max-tokens",
        "64",
        "-o",
        "stats",
    ];
    assert!(sandbox.run(&arguments).succeeds().stderr.contains("`tools` of some chats"));
}

#[test]
fn a_task_with_no_job_says_why() {
    let sandbox = with_job();
    let task = |id: &str| {
        let array = [("ID", id), ("MIN", "1"), ("MAX", "2"), ("COUNT", "2")];
        let array = array.map(|(name, value)| (format!("SLURM_ARRAY_TASK_{name}"), value));
        Run::of(sandbox.command(&["run", "jobs/job.yaml", "-o", "out"]).envs(array)).succeeds()
    };
    assert!(task("2").stderr.contains("the others run them") && !sandbox.path("out").exists());
    assert!(
        !task("1").stderr.contains("nothing to do") && sandbox.path("out/report.json").exists()
    );
}

#[cfg(target_os = "linux")]
mod signals {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Child, Command, Stdio};

    use nix::sys::signal::{Signal, kill};
    use nix::unistd::Pid;

    use super::*;

    const CHAT: [&str; 5] = ["generate", "tiny", "--chat", "--max-new-tokens", "1"];

    /// Returns once the chat has replied, and waits for another line.
    fn start_chat(command: &mut Command) -> Child {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.as_mut().unwrap().write_all(b"Hello\n").unwrap();
        let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("ended by")));
        child
    }

    #[test]
    fn the_next_run_sweeps_what_a_killed_one_left_in_the_temporary_folder() {
        let sandbox = with_job();
        fs::create_dir(sandbox.path("tmp")).unwrap();
        let export = || {
            Run::of(
                sandbox
                    .command(&["export", "tiny", "-o", "out"])
                    .env("TMPDIR", sandbox.path("tmp")),
            )
            .succeeds()
        };
        let mut chat = start_chat(sandbox.command(&CHAT).env("TMPDIR", sandbox.path("tmp")));
        export();
        chat.kill().unwrap();
        chat.wait().unwrap();
        assert_eq!(sandbox.list("tmp").len(), 1);
        export();
        assert_eq!(sandbox.list("tmp").len(), 0);
    }

    #[test]
    fn a_containers_first_process_ends_on_sigterm_with_the_usual_code() {
        let isolated = || {
            let mut command = Command::new("unshare");
            command.args(["--user", "--map-root-user", "--pid", "--fork"]);
            command
        };
        if !isolated().arg("true").status().is_ok_and(|status| status.success()) {
            // Past the test harness, which hides what a passing test prints.
            return writeln!(
                std::io::stderr(),
                "SKIPPED: `unshare` cannot make a PID namespace here"
            )
            .unwrap();
        }
        let sandbox = with_job();
        let (ortq, mut command) = (sandbox.command(&CHAT), isolated());
        command.arg(ortq.get_program()).args(ortq.get_args()).current_dir(sandbox.path(""));
        let mut parent = start_chat(command.env("ORT_DISABLE_TELEMETRY", "1"));
        let first =
            fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent.id())).unwrap();
        let _open = parent.stdin.take();
        kill(Pid::from_raw(first.trim().parse().unwrap()), Signal::SIGTERM).unwrap();
        assert_eq!(parent.wait().unwrap().code(), Some(128 + 15));
    }
}
