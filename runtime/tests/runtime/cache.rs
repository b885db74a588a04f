//! Cached, chunked and uncached passes agree.

use ortq_runtime::{Decoder, GenerationSettings, Keep};
use ortq_testing::TinyModel;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::{
    assert_fails, exported, ids, largest_difference, open, options, reply, runtime, with_long_rope,
};
use crate::table::{Form, Table};

#[test]
fn any_chunks_in_a_cache_of_any_capacity_give_the_logits_of_one_pass() {
    let decoder = Decoder::open(&runtime(), exported(TinyModel::default()), &options()).unwrap();
    let decoder = std::cell::RefCell::new(decoder);
    let config = Config {
        cases: 40,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let chunks = prop::collection::vec(prop::collection::vec(0..259u32, 1..6), 1..8);
    let agree = |(chunks, capacity): (Vec<Vec<u32>>, usize)| {
        let mut decoder = decoder.borrow_mut();
        let whole = decoder.logits(&chunks.concat(), Keep::All).unwrap();
        let mut cache = decoder.cache(capacity);
        // Held together, to show that a later pass does not write over an earlier one's logits.
        let parts: Vec<_> = chunks
            .iter()
            .map(|chunk| decoder.feed(&mut cache, chunk, Keep::All).unwrap())
            .collect();
        let joined: Vec<_> =
            parts.iter().flat_map(|part| part.as_slice().iter().copied()).collect();
        prop_assert!(largest_difference(&joined, whole.as_slice()) < 1e-4);
        let last = decoder.logits(cache.tokens(), Keep::Last).unwrap();
        prop_assert!(largest_difference(last.as_slice(), whole.last()) < 1e-4);
        Ok(())
    };
    TestRunner::new(config).run(&(chunks, 0..40usize), agree).unwrap();
}

#[test]
fn every_graph_form_gives_the_logits_worked_out_by_hand() {
    let (table, tokens) = (Table::recorded(), [3, 1, 4, 1, 5, 9, 2]);
    let expected: Vec<_> =
        (1..=tokens.len()).flat_map(|length| table.logits(&tokens[..length])).collect();
    for form in [Form::Concat, Form::NoCache, Form::Pair, Form::Merged, Form::Narrow, Form::Half] {
        let mut decoder = Decoder::open(&runtime(), table.write(form), &options()).unwrap();
        assert_eq!(decoder.has_cache(), form != Form::NoCache);
        let mut cache = decoder.cache(0);
        let mut feed =
            |chunk| decoder.feed(&mut cache, chunk, Keep::All).unwrap().as_slice().to_vec();
        let cached = [feed(&tokens[..3]), feed(&tokens[3..4]), feed(&tokens[4..])].concat();
        let limit = if form == Form::Half { 1e-2 } else { 1e-5 };
        assert!(largest_difference(&cached, &expected) < limit, "{form:?}");
        let last = decoder.logits(&tokens, Keep::Last).unwrap();
        assert!(largest_difference(last.as_slice(), &table.logits(&tokens)) < limit, "{form:?}");
    }
}

#[test]
fn the_second_graph_of_a_pair_runs_with_its_sibling_or_alone() {
    let table = Table::recorded();
    let folder = table.write(Form::Pair);
    for alone in [false, true] {
        if alone {
            std::fs::remove_file(folder.path().join("decoder_model.onnx")).unwrap();
        }
        let mut decoder = Decoder::open(
            &runtime(),
            folder.path().join("decoder_with_past_model.onnx"),
            &options(),
        )
        .unwrap();
        assert!(
            largest_difference(
                decoder.logits(&[2, 7, 1], Keep::Last).unwrap().last(),
                &table.logits(&[2, 7, 1])
            ) < 1e-5
        );
    }
}

#[test]
fn resuming_reads_only_what_is_new_and_changes_nothing() {
    let folders = [
        exported(TinyModel::default()),
        Table::recorded().write(Form::Concat),
        Table::recorded().write(Form::Pair),
    ];
    for folder in folders {
        let (mut generator, mut fresh) = (open(&folder), open(&folder));
        let settings = GenerationSettings {
            max_new_tokens: 4,
            suppress_tokens: (12..259).collect(),
            ..Default::default()
        };
        let first = reply(&mut generator, &[1, 2, 3], &settings);
        let longer = [&[1, 2, 3], &first.token_ids[..], &[5, 6]].concat();
        for (prompt, kept) in [(&longer[..], 6), (&[1, 2, 9, 9], 2), (&[1, 2, 9, 9], 3), (&[7], 0)]
        {
            let resumed = generator.resume(prompt, &settings).unwrap().finish().unwrap();
            assert_eq!(
                (resumed.cached_tokens, resumed.token_ids),
                (kept, reply(&mut fresh, prompt, &settings).token_ids)
            );
        }
    }
}

#[test]
fn the_cache_is_read_again_where_long_rope_switches() {
    let mut decoder = Decoder::open(&runtime(), with_long_rope(), &options()).unwrap();
    let mut cache = decoder.cache(16);
    for token in ids("over the switch") {
        let cached = decoder.feed(&mut cache, &[token], Keep::All).unwrap();
        let uncached = decoder.logits(cache.tokens(), Keep::Last).unwrap();
        assert!(
            largest_difference(cached.as_slice(), uncached.as_slice()) < 1e-4,
            "at {}",
            cache.tokens().len()
        );
    }
}

#[test]
fn what_cannot_be_fed_is_refused_and_leaves_the_cache_usable() {
    let folder = exported(TinyModel { context: 8, ..TinyModel::default() });
    let [mut decoder, other] =
        [(); 2].map(|()| Decoder::open(&runtime(), &folder, &options()).unwrap());
    let mut cache = decoder.cache(usize::MAX);
    assert_fails(decoder.feed(&mut cache, &[], Keep::Last), "no tokens");
    assert_fails(decoder.feed(&mut cache, &[1, 259], Keep::Last), "token id 259");
    assert_fails(decoder.feed(&mut cache, &[1; 9], Keep::Last), "context of 8");
    assert_fails(decoder.feed(&mut other.cache(4), &[1], Keep::Last), "this decoder made");
    assert_eq!(decoder.feed(&mut cache, &[1; 8], Keep::All).unwrap().rows().len(), 8);
}
