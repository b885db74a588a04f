//! CUDA gives what the processor gives. A process loads one ONNX Runtime, so these run alone:
//! `cargo test -p ortq-runtime --test runtime -- --ignored cuda`.

use std::path::Path;

use ortq_graph::Model;
use ortq_runtime::{
    Decoder, FINGERPRINT_FILE, GenerationSettings, Generator, Keep, Provider, Runtime,
    SessionOptions,
};
use ortq_testing::{Family, TinyModel};
use serde_json::json;
use tempfile::TempDir;

use crate::support::{amend, assert_fails, exported, ids, largest_difference, options, reply};
use crate::table::{Form, Table};

/// Of the largest logit. Attention runs in float16 there.
const TOLERANCE: f32 = 0.02;

fn on_both<T>(open: impl Fn(&Runtime, &SessionOptions) -> ortq_runtime::Result<T>) -> [T; 2] {
    let runtime = Runtime::load_with(None, Provider::Cuda, &|_| {}).unwrap();
    [Provider::Cpu, Provider::Cuda]
        .map(|provider| open(&runtime, &SessionOptions { provider, ..options() }).unwrap())
}

fn assert_logits_agree(folder: &Path) {
    let tokens = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8];
    let [mut cpu, mut cuda] = on_both(|runtime, options| Decoder::open(runtime, folder, options));
    assert_eq!(cuda.kernel_fallback(), None);
    let expected = cpu.logits(&tokens, Keep::All).unwrap();
    let limit = TOLERANCE * expected.as_slice().iter().fold(0.0f32, |most, x| most.max(x.abs()));

    let uncached = cuda.logits(&tokens, Keep::All).unwrap().as_slice().to_vec();
    // Too small, so that it has to grow on the device.
    let mut cache = cuda.cache(4);
    let chunks = [&tokens[..3], &tokens[3..4], &tokens[4..5], &tokens[5..11], &tokens[11..]];
    let cached = chunks.map(|chunk| cuda.feed(&mut cache, chunk, Keep::All).unwrap());
    let cached = cached.each_ref().map(|logits| logits.as_slice()).concat();
    for (way, logits) in [("uncached", uncached), ("cached", cached)] {
        let difference = largest_difference(&logits, expected.as_slice());
        assert!(difference < limit, "{way}: {difference} against a limit of {limit}");
    }
}

fn assert_replies_agree(folder: &Path, prompts: &[Vec<u32>], settings: GenerationSettings) {
    let settings = GenerationSettings { max_new_tokens: 5, ignore_eos: true, ..settings };
    let beams = GenerationSettings { num_beams: 3, ..settings.clone() };
    let [cpu, cuda] = on_both(|runtime, options| {
        let mut generator = Generator::open(runtime, folder, options)?;
        let mut replies = generator.generate_batch(prompts, &settings)?;
        replies.push(reply(&mut generator, &prompts[0], &beams));
        replies.push(reply(&mut generator, &prompts[0], &settings));
        replies.push(generator.resume(&prompts[1], &settings)?.finish()?);
        Ok(replies.into_iter().map(|reply| reply.token_ids).collect::<Vec<_>>())
    });
    assert_eq!(cuda, cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn every_architecture_gives_the_processors_logits() {
    // Relative to the package, so that the test program also runs on another machine.
    let fixtures = Path::new("../export/tests/fixtures");
    let agrees = |checkpoint: &Path| {
        let folder = tempfile::tempdir().unwrap();
        let model = ortq_export::export(checkpoint).unwrap();
        ortq_export::write_folder(checkpoint, &model, folder.path()).unwrap();
        assert_logits_agree(folder.path());
    };
    let checkpoints: Vec<_> =
        fixtures.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    let fails =
        |checkpoint: &&std::path::PathBuf| std::panic::catch_unwind(|| agrees(checkpoint)).is_err();
    let failed: Vec<_> = checkpoints.iter().filter(fails).collect();
    assert!(!checkpoints.is_empty() && failed.is_empty(), "{failed:#?}");
}

#[test]
#[ignore = "needs a GPU"]
fn fused_attention_keeps_its_cache_through_batches_beams_and_turns() {
    let prompts = ["Two words", "Two more words than that", "a"].map(ids);
    // The wider one has heads of 64, which take CUDA's fastest kernels.
    for (family, hidden) in [(Family::Llama, 64), (Family::Llama, 256), (Family::Gpt2, 64)] {
        let folder = exported(TinyModel { family, hidden, ..TinyModel::default() });
        assert_logits_agree(folder.path());
        assert_replies_agree(folder.path(), &prompts, GenerationSettings::default());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn two_threads_capture_graphs_at_the_same_time() {
    let directory = exported(TinyModel::default());
    let generate_replies = || {
        let [cpu, cuda] = on_both(|runtime, options| {
            let mut generator = Generator::open(runtime, directory.path(), options)?;
            let settings =
                GenerationSettings { max_new_tokens: 3, ignore_eos: true, ..Default::default() };
            // Each row count is another capture.
            let batches = (1..=12).map(|row_count| vec![ids("Two words"); row_count]);
            let replies = batches.map(|prompts| generator.generate_batch(&prompts, &settings));
            let replies = replies.collect::<Result<Vec<_>, _>>()?.into_iter().flatten();
            Ok(replies.map(|reply| reply.token_ids).collect::<Vec<_>>())
        });
        assert_eq!(cuda, cpu);
    };
    std::thread::scope(|scope| {
        scope.spawn(generate_replies);
        generate_replies();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_model_that_does_not_match_its_fingerprint_is_refused() {
    let directory = TempDir::new().unwrap();
    let graph = TinyModel::default().write_onnx(&directory);
    let record = json!({
        "setting": {"model": Model::load(graph).unwrap().content_hash().unwrap()},
        "probes": [{"prompt_tokens": [1, 2], "greedy_tokens": [77], "top": [[[77, 0.0]]]}],
    });
    amend(directory.path().join(FINGERPRINT_FILE), record);
    let [cpu, cuda] = on_both(|runtime, options| Ok(Decoder::open(runtime, &directory, options)));
    assert!(cpu.is_ok());
    assert_fails(cuda, "the first probe of fingerprint.json");
}

#[test]
#[ignore = "needs a GPU"]
fn other_exporters_forms_keep_theirs_too() {
    for form in [Form::Concat, Form::NoCache, Form::Pair, Form::Merged, Form::Narrow, Form::Half] {
        let folder = Table::recorded().write(form);
        assert_logits_agree(folder.path());
        let known =
            GenerationSettings { suppress_tokens: (12..259).collect(), ..Default::default() };
        assert_replies_agree(folder.path(), &[vec![1, 2, 3], vec![1, 2, 9, 9]], known);
    }
}
