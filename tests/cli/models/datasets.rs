//! Calibration data from the Hub.

use std::fs;

use ortq_testing::TinyModel;

use super::mock_dataset::MockDataset;
use super::mock_hub::TOKEN;
use crate::jobs::{quantize_args, weights, with_model};
use crate::sandbox::{Run, Sandbox};

const PARQUET: &[u8] = include_bytes!("../../../fuzz/seeds/snappy.parquet");

fn quantize(sandbox: &Sandbox, hub: &MockDataset, data: &str, variables: &[(&str, &str)]) -> Run {
    let mut command = sandbox.command(&quantize_args(&["tiny", "-o", "out", "--data", data]));
    command.env_remove("HF_HUB_OFFLINE").env_remove("HF_HUB_CACHE").env("NO_PROXY", "127.0.0.1");
    command
        .env("HF_HOME", sandbox.path("home"))
        .env("HF_ENDPOINT", &hub.endpoint)
        .env("HF_TOKEN", TOKEN);
    Run::of(command.envs(variables.iter().copied()))
}

#[test]
fn a_split_on_the_last_page_is_fetched_alone_and_reads_like_its_file() {
    let names = [
        "README.md",
        "de/train/0000.parquet",
        "en/test/0000.parquet",
        "en/train/0000.parquet",
        "en/validation/0000.parquet",
    ];
    let hub = MockDataset::serve(
        "refs/convert/parquet",
        names.map(|name| (name, PARQUET.to_vec())).into(),
    );
    let sandbox = with_model(TinyModel::default());
    quantize(&sandbox, &hub, "hf:owner/rows", &[]).fails(1, &["config", "de, en"]);
    quantize(&sandbox, &hub, "hf:owner/rows:en:dev", &[]).fails(1, &["split `dev`", "validation"]);
    quantize(&sandbox, &hub, "hf:owner/rows:en:validation", &[]).succeeds();
    assert_eq!(*hub.downloads.lock().unwrap(), ["en/validation/0000.parquet"]);
    quantize(&sandbox, &hub, "hf:owner/rows:en:validation", &[("HF_HUB_OFFLINE", "1")]).succeeds();
    for uncached in ["hf:owner/rows:en", "hf:owner/rows:en:test"] {
        quantize(&sandbox, &hub, uncached, &[("HF_HUB_OFFLINE", "1")])
            .fails(1, &["not in the Hugging Face cache"]);
    }
    // As in a cache that another program filled.
    fs::remove_dir_all(sandbox.path("home/hub/datasets--owner--rows/ortq-trees")).unwrap();
    quantize(&sandbox, &hub, "hf:owner/rows:en", &[("HF_HUB_OFFLINE", "1")])
        .fails(1, &["no split `train`"]);

    let from_hub = weights(&sandbox, "out");
    sandbox.write("rows.parquet", PARQUET);
    quantize(&sandbox, &hub, "rows.parquet", &[]).succeeds();
    assert!(weights(&sandbox, "out") == from_hub);
}

#[test]
fn an_unconverted_data_set_is_read_from_its_own_files_and_no_token_is_written_anywhere() {
    let rows = include_bytes!("../../../fuzz/seeds/alpaca.json").to_vec();
    let hub =
        MockDataset::serve("main", vec![("README.md", Vec::new()), ("alpaca data.json", rows)]);
    let sandbox = with_model(TinyModel::default());
    let refused = quantize(&sandbox, &hub, "hf:owner/rows", &[("HF_TOKEN", "hf_wrong")]);
    assert!(!refused.stderr.contains("hf_wrong"));
    refused.fails(1, &["gated", "datasets/owner/rows"]);

    let run = quantize(&sandbox, &hub, "hf:owner/rows", &[]).succeeds();
    let files = sandbox
        .list("out")
        .into_iter()
        .flat_map(|name| fs::read_to_string(sandbox.path("out").join(name)));
    let written: String = files.chain([run.stdout, run.stderr]).collect();
    assert!(written.contains("owner/rows") && !written.contains(TOKEN));
}
