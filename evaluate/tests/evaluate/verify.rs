use std::path::Path;

use ndarray::{Array2, s};
use ortq_evaluate::{
    CacheDifference, Error, KernelCheck, TokenScores, Verification, VerificationText, mean_kl,
    uncached_reply_agrees, verify, verify_tokens,
};
use ortq_graph::Model;
use ortq_runtime::{Decoder, GenerationSettings, Generator, Keep, Runtime, SessionOptions};
use ortq_testing::{TinyModel, VOCABULARY};
use tempfile::TempDir;

fn open_file(path: &Path) -> Decoder {
    let options = SessionOptions { threads: Some(1), ..SessionOptions::default() };
    Decoder::open(&Runtime::load().unwrap(), path, &options).unwrap()
}

fn open(model: TinyModel) -> (Decoder, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    (open_file(&model.write_onnx(&folder)), folder)
}

fn text() -> VerificationText {
    let tokens = |length: u32| (0..length).map(|at| (at * at + length) % 251).collect::<Vec<_>>();
    let windows = [("prose", 70), ("code", 60), ("prose", 2)]
        .map(|(name, length)| (name.to_owned(), tokens(length)));
    VerificationText { windows: windows.into(), long_window: tokens(450), decode_steps: 50 }
}

fn logits(model: TinyModel) -> Vec<Array2<f32>> {
    let (mut decoder, _folder) = open(model);
    let pass = |tokens: &Vec<u32>| {
        let logits = decoder.logits(tokens, Keep::All).unwrap();
        Array2::from_shape_vec((tokens.len(), VOCABULARY), logits.as_slice().to_vec()).unwrap()
    };
    text().sequences().iter().map(pass).collect()
}

fn verify_file(path: &Path, reference: &[Array2<f32>]) -> Verification {
    verify::<Error>(&mut open_file(path), &text(), |index| Ok(reference[index].clone()), &|_, _| {})
        .unwrap()
}

fn verified(reference: &[Array2<f32>]) -> Verification {
    let folder = tempfile::tempdir().unwrap();
    verify_file(&TinyModel::default().write_onnx(&folder), reference)
}

#[test]
fn a_model_passes_against_itself_on_every_path() {
    let verification = verified(&logits(TinyModel::default()));
    assert_eq!(verification.failures(1e-6), [""; 0]);
    let positions: Vec<_> =
        verification.passes().map(|(_, divergence)| divergence.positions).collect();
    assert_eq!(positions, [132, 50, 450]);
    let sources: Vec<_> =
        verification.sources.iter().map(|one| (&*one.source, one.divergence.positions)).collect();
    assert_eq!(sources, [("prose", 72), ("code", 60)]);
    assert_eq!(verification.kl_histogram[0].positions, 132);
}

#[test]
fn another_model_fails_by_the_same_amount_cached_or_not() {
    let (own, other) =
        (logits(TinyModel::default()), logits(TinyModel { seed: 1, ..TinyModel::default() }));
    let verification = verified(&other);
    assert_eq!(verification.failures(0.03).len(), 3);
    assert!(
        (verification.sources[1].divergence.kl - mean_kl(other[1].view(), own[1].view())).abs()
            < 1e-5
    );
    assert!((verification.long.unwrap().kl - mean_kl(other[3].view(), own[3].view())).abs() < 1e-4);
    let decode = verification.decode.unwrap();
    assert!((decode.cached.kl - decode.prompt.kl).abs() < 1e-4, "{decode:?}");
}

#[test]
fn a_fault_late_in_the_long_window_fails_that_pass_alone() {
    let mut reference = logits(TinyModel::default());
    reference[3].slice_mut(s![400.., ..]).mapv_inplace(|logit| -3.0 * logit);
    let failures = verified(&reference).failures(0.03);
    assert!(matches!(&failures[..], [only] if only.starts_with("long window: KL")), "{failures:?}");
}

#[test]
fn a_graph_that_spoils_its_cache_passes_only_the_prompt_pass() {
    let folder = tempfile::tempdir().unwrap();
    let path = TinyModel::default().write_onnx(&folder);
    let mut model = Model::load(&path).unwrap();
    let graph = &mut model.graph;
    let past = graph.find_value("past_key_values.0.value").unwrap();
    let attention = graph.sole_consumer(past).unwrap();
    let slot = (0..8).find(|&slot| graph.node(attention).input(slot) == Some(past)).unwrap();
    let negated = graph.op("Neg", "fault", [past], []);
    graph.set_input(attention, slot, negated);
    let spoilt = path.with_file_name("spoilt.onnx");
    model.save(&spoilt).unwrap();

    let failures = verify_file(&spoilt, &logits(TinyModel::default())).failures(1e-3);
    let passes: Vec<_> = failures.iter().filter_map(|failure| failure.split(':').next()).collect();
    assert_eq!(passes, ["cached decode steps", "long window"]);
}

#[test]
fn a_non_finite_pass_fails_any_limit() {
    let mut verification = verified(&logits(TinyModel::default()));
    let cached = &mut verification.decode.as_mut().unwrap().cached;
    (cached.kl, cached.non_finite) = (f64::INFINITY, 2);
    let expected = "cached decode steps: NaN or infinite logits at 2 of 50 positions";
    assert_eq!(verification.failures(f64::INFINITY), [expected]);
}

#[test]
fn a_verification_reads_back_from_its_json() {
    let verification = verified(&logits(TinyModel { seed: 1, ..TinyModel::default() }));
    let text = serde_json::to_string(&verification).unwrap();
    assert_eq!(serde_json::from_str::<Verification>(&text).unwrap(), verification);
}

#[test]
fn kernels_are_blamed_only_where_the_stock_ones_do_better() {
    let (text, reference) = (text(), logits(TinyModel::default()));
    let failures = |stock_seed, own_seed| {
        let [(mut stock, _a), (mut own, _b)] =
            [stock_seed, own_seed].map(|seed| open(TinyModel { seed, ..TinyModel::default() }));
        let (mut scores, float) = (TokenScores::default(), |at: usize| Ok(reference[at].clone()));
        verify_tokens::<Error>(&mut stock, &text, float, &|_, _| {}, &mut scores).unwrap();
        let window = ("prose", &*text.windows[0].1);
        let checks = KernelCheck::run(&mut own, window, reference[0].view(), true, &mut scores);
        checks.unwrap().iter().filter_map(|check| check.failure(1e-4)).collect::<Vec<_>>()
    };
    let sound = TinyModel::default().seed;
    assert_eq!([failures(sound, sound), failures(sound + 1, sound + 1)], [[""; 0]; 2]);
    let failures = failures(sound, sound + 1);
    assert!(failures[0].starts_with("prompt on ortq's kernels: KL"), "{failures:?}");
    assert!(failures[1].starts_with("cached steps on ortq's kernels: KL"), "{failures:?}");
}

#[test]
fn replies_that_part_where_both_ways_give_the_same_logits_are_a_near_tie() {
    let (decoder, _folder) = open(TinyModel::default());
    let (mut generator, prompt) = (Generator::new(decoder).unwrap(), [72, 105]);
    let settings = GenerationSettings { max_new_tokens: 6, ignore_eos: true, ..Default::default() };
    let reply = generator.generate(&prompt, &settings).unwrap().finish().unwrap();
    let mut other = reply.clone();
    other.token_ids[3] ^= 1;

    let mut agrees =
        |reply| uncached_reply_agrees(generator.decoder_mut(), &prompt, reply).unwrap();
    assert_eq!([agrees(&reply), agrees(&other)], [true, false]);
    assert!(CacheDifference::find(&mut generator, &prompt, &reply, &reply).unwrap().is_none());
    let found = CacheDifference::find(&mut generator, &prompt, &reply, &other).unwrap().unwrap();
    assert!(found.token == 4 && found.margin < 1e-3 && found.near_tie, "{found:?}");
}
