//! From a sweep to a folder that can be published, and to a bundle for another platform.

use std::fs;
use std::io::Write;

use ortq_testing::TinyModel;
use walkdir::WalkDir;

use super::{DEFAULTS, prose, quantize, weights, with_model};
use crate::sandbox::Sandbox;

#[test]
fn limits_name_the_variant_to_ship_and_new_ones_redo_no_job() {
    let sandbox = with_model(TinyModel::default());
    let run = |ship: &str| {
        sandbox.write(
            "jobs/job.yaml",
            format!("{DEFAULTS}{ship}\njobs: [{{preset: [w8, w4], gate: {{max_kl: 1}}}}]"),
        );
        sandbox.run(&["run", "jobs/job.yaml", "-o", "out"])
    };
    run("").succeeds();
    let jobs = sandbox.read_json("out/summary.json")["jobs"].take();
    assert!(sandbox.read("out/summary.html").contains("2 of 2 variants passed"));

    let between = (jobs[0]["kl"].as_f64().unwrap() + jobs[1]["kl"].as_f64().unwrap()) / 2.0;
    for (limit, name) in [(1.0, "tiny-w4"), (between, "tiny-w8")] {
        let stdout = run(&format!("ship: {{max_kl: {limit}}}")).succeeds().stdout;
        assert!(
            stdout.contains(&format!("Ship {name}.")) && stdout.matches("up to date").count() == 2
        );
        assert_eq!(sandbox.read_json("out/summary.json")["ship"]["job"], name);
        assert!(sandbox.read("out/summary.html").contains(&format!("<h1>Ship {name}</h1>")));
    }
    sandbox.write("out/summary.html", "mine");
    let none = run("ship: {max_size_mb: 0.001}").succeeds();
    assert!(none.stdout.contains("No variant") && none.stderr.contains("ortq did not write it"));
    assert_eq!(sandbox.read("out/summary.html"), "mine");
    run("ship: {min_task_score: 0.5}").fails(2, &["ship.min_task_score", "gate.task"]);
    run("ship: {max_size: 1}").fails(2, &["did you mean `max_size_mb`"]);
}

#[test]
fn a_stored_job_names_far_files_by_checksum_and_finds_them_again() {
    let (sandbox, far) = (with_model(TinyModel::default()), tempfile::tempdir().unwrap());
    let (data, folder) =
        (far.path().join("mine.txt"), far.path().file_name().unwrap().to_str().unwrap());
    fs::write(&data, prose(400)).unwrap();
    quantize(&sandbox, &["tiny", "--preset", "w8", "--data", data.to_str().unwrap(), "-o", "out"])
        .succeeds();
    // Where the temporary folder is in the sandbox's own project, the way to it is kept.
    if sandbox.path("").components().take(3).ne(far.path().components().take(3)) {
        for file in
            WalkDir::new(sandbox.path("out")).into_iter().map(|entry| entry.unwrap().into_path())
        {
            assert!(
                !String::from_utf8_lossy(&fs::read(&file).unwrap_or_default()).contains(folder),
                "{file:?}"
            );
        }
    }
    let job = sandbox.read("out/job.yaml");
    assert!(
        job.contains(&format!("{}  mine.txt", ortq_graph::digest::of_file(&data).unwrap())),
        "{job}"
    );
    sandbox.run(&["run", "out/job.yaml", "-o", "here"]).succeeds();

    let other = Sandbox::new();
    TinyModel::default().write(other.path("tiny"));
    other.write("downloaded/job.yaml", job);
    drop(far);
    let rerun = || other.run(&["run", "downloaded/job.yaml", "-o", "out"]);
    rerun().fails(2, &["mine.txt"]);
    other.write("mine.txt", prose(400));
    assert!(
        !rerun().succeeds().stderr.contains("sha256")
            && weights(&other, "out") == weights(&sandbox, "out")
    );
    other.write("mine.txt", prose(300));
    assert!(
        rerun()
            .succeeds()
            .stdout
            .contains("mine.txt is not the file that the job's `sha256` records")
    );
}

#[test]
fn a_bundle_takes_its_program_and_its_platform_from_a_wheel_or_an_archive() {
    let sandbox = with_model(TinyModel::default());
    sandbox.write("tiny/LICENSE", "Terms");
    quantize(&sandbox, &["tiny", "--preset", "w8", "-o", "made"]).succeeds();
    let program = [&b"\x7fELF"[..], &[0; 14], &[183, 0], b"for ARM64"].concat();
    let mut wheel = zip::ZipWriter::new(fs::File::create(sandbox.path("a.whl")).unwrap());
    wheel.start_file("ortq/bin/ortq", zip::write::SimpleFileOptions::default()).unwrap();
    wheel.write_all(&program).unwrap();
    wheel.finish().unwrap();
    let mut archive =
        tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
    let mut header = tar::Header::new_gnu();
    header.set_size(program.len() as u64);
    archive.append_data(&mut header, "ortq-edge/ortq", &program[..]).unwrap();
    sandbox.write("a.tar.gz", archive.into_inner().unwrap().finish().unwrap());
    sandbox.write("libonnxruntime.so", "");

    let bundle = |more: &[&str]| {
        sandbox.run(
            &[
                &["bundle", "made", "-o", "out", "--json", "--ort-library", "libonnxruntime.so"],
                more,
            ]
            .concat(),
        )
    };
    for name in ["a.whl", "a.tar.gz"] {
        assert_eq!(bundle(&["--binary", name]).succeeds().json()["platform"], "linux-aarch64");
        assert_eq!(
            (fs::read(sandbox.path("out/ortq")).unwrap(), sandbox.read("out/model/LICENSE")),
            (program.clone(), "Terms".into())
        );
    }
    bundle(&["--binary", "a.whl", "--platform", "linux-x86_64"])
        .fails(2, &["a.whl is not a program for linux on x86_64"]);
    sandbox.write("cut.whl", "PK");
    bundle(&["--binary", "cut.whl"]).fails(2, &["cut.whl: cannot unpack it"]);
}
