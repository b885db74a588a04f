use ortq_evaluate::{Error, Workload, measure_speed, time_generation};
use ortq_runtime::{Generator, Runtime, SessionOptions};
use ortq_testing::TinyModel;
use tempfile::TempDir;

fn with_context_of_16() -> (Generator, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let path = TinyModel { context: 16, ..TinyModel::default() }.write_onnx(&folder);
    let options = SessionOptions { threads: Some(1), ..SessionOptions::default() };
    (Generator::open(&Runtime::load().unwrap(), &path, &options).unwrap(), folder)
}

#[test]
fn timing_fits_itself_to_a_short_context() {
    let (mut generator, _folder) = with_context_of_16();
    let decoder = generator.decoder_mut();
    assert_eq!(measure_speed(decoder, &[1, 2, 3]).unwrap().prompt_tokens, 8);
    assert!(matches!(measure_speed(decoder, &[]), Err(Error::NothingScored)));

    let timing = time_generation(&mut generator, Workload::new(256, 64, 100), || {}).unwrap();
    assert_eq!((timing.prompt_tokens, timing.new_tokens), (8, 7));
    assert!(timing.uncached_tokens_per_second.is_some());
}

#[test]
fn uncached_decoding_can_be_skipped() {
    let ((mut generator, _folder), mut told) = (with_context_of_16(), false);
    let timing = time_generation(&mut generator, Workload::new(5, 3, 0), || told = true).unwrap();
    assert_eq!((timing.prompt_tokens, timing.new_tokens, told), (5, 3, true));
    assert!(timing.decode_tokens_per_second.is_some());
    assert_eq!(timing.uncached_tokens_per_second, None);
}
