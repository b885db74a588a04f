use std::path::Path;

use ortq_testing::TinyModel;
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::{ModelFiles, Runtime};

const PROMPT: [u32; 3] = [72, 105, 33];
const REPLY: [u32; 4] = [10, 20, 30, 40];

fn load(directory: &Path) -> Result<Decoder> {
    Decoder::load(&Runtime::load()?, ModelFiles::locate(directory)?, &SessionOptions::default())
}

/// A model whose fingerprint records its own logits, from one uncached pass.
fn write_model(seed: u64) -> TempDir {
    let directory = TempDir::new().unwrap();
    let graph = TinyModel { seed, ..TinyModel::default() }.write_onnx(directory.path());
    let tokens = [&PROMPT[..], &REPLY[..3]].concat();
    let logits = load(directory.path()).unwrap().logits(&tokens, Keep::All).unwrap();
    let top = logits.rows().skip(PROMPT.len() - 1).map(|row| {
        let log_total = row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        (0u32..).zip(row).map(|(token, logit)| (token, logit - log_total)).collect::<Vec<_>>()
    });
    let record = json!({
        "setting": {"model": Model::load(&graph).unwrap().content_hash().unwrap()},
        "probes": [{"prompt_tokens": PROMPT, "greedy_tokens": REPLY, "top": top.collect::<Vec<_>>()}],
    });
    fs::write(directory.path().join(FINGERPRINT_FILE), record.to_string()).unwrap();
    directory
}

/// Loads `model`'s files, but computes with `broken`'s weights under the options that `is_broken` accepts.
fn load_with_fault(
    model: &TempDir,
    broken: &TempDir,
    is_broken: fn(&SessionOptions) -> bool,
) -> Result<Decoder> {
    let load_faulty = |options: &SessionOptions| {
        let weights = load(if is_broken(options) { broken } else { model }.path())?;
        Ok(Decoder { main: weights.main, ..load(model.path())? })
    };
    load_verified(load_faulty, &SessionOptions::default())
}

#[test]
fn a_wrong_rewrite_falls_back_to_the_file_and_a_wrong_kernel_is_an_error() {
    let (model, broken) = (write_model(0), write_model(1));
    assert_eq!(load_with_fault(&model, &broken, |_| false).unwrap().kernel_fallback(), None);

    let mut decoder = load_with_fault(&model, &broken, |options| !options.stock_kernels).unwrap();
    assert!(decoder.kernel_fallback().unwrap().contains(FINGERPRINT_FILE));
    assert_eq!(find_mismatch(&mut decoder).unwrap(), None);

    let error = load_with_fault(&model, &broken, |_| true).err().unwrap().to_string();
    assert!(error.contains("cannot run on CUDA") && error.contains("limit 0.05"), "{error}");
}

#[test]
fn a_fingerprint_of_other_weights_is_not_applied_and_a_damaged_one_is_named() {
    let (model, other) = (write_model(0), write_model(1));
    let path = model.path().join(FINGERPRINT_FILE);
    fs::copy(other.path().join(FINGERPRINT_FILE), &path).unwrap();
    assert_eq!(find_mismatch(&mut load(model.path()).unwrap()).unwrap(), None);

    fs::write(&path, "{").unwrap();
    let error = find_mismatch(&mut load(model.path()).unwrap()).unwrap_err();
    assert!(error.to_string().contains("not a fingerprint"));
}

#[test]
fn coarse_kl_merges_the_unrecorded_tokens() {
    // (1/2, 1/2) against (1/4, 1/4 + 1/2), from logits that are not normalized.
    let kl = compute_coarse_kl(&[(0, 0.5f32.ln())], &[7.0, 7.0, 7.0 + 2f32.ln()]);
    assert!((kl - 0.5 * (4f64 / 3.0).ln()).abs() < 1e-6);
    assert!(compute_coarse_kl(&[(0, -1.0)], &[f32::NAN, 0.0]).is_nan());
}
