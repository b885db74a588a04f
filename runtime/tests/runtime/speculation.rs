//! Speculative decoding gives the replies of plain decoding.

use std::path::Path;

use ortq_runtime::{Drafter, GenerationSettings, Generator, Reply, Speculated, StopReason};
use ortq_testing::TinyModel;
use serde_json::{Value, json};

use crate::support::{
    amend, assert_fails, exported, ids, open, options, parse, reply, runtime, with_long_rope,
};
use crate::table::{Form, Table};

fn drafter(folder: impl AsRef<Path>) -> Drafter {
    Drafter::open(&runtime(), folder, &options()).unwrap()
}

fn speculating(folder: impl AsRef<Path>, drafter: Drafter) -> Generator {
    let mut generator = open(folder);
    generator.set_drafter(drafter).unwrap();
    generator
}

/// Asserts that both give the same reply, and returns it with what came of the guesses.
#[track_caller]
fn same_reply(pair: &mut [Generator; 2], prompt: &[u32], settings: &Value) -> (Reply, Speculated) {
    let [plain, mut guessed] = pair.each_mut().map(|one| reply(one, prompt, &parse(settings)));
    let speculated = guessed.speculated.take().unwrap();
    assert_eq!(guessed, plain, "{settings}");
    (plain, speculated)
}

#[test]
fn every_way_of_choosing_tokens_gives_the_same_reply() {
    let model = exported(TinyModel::default());
    let (stranger, prompt) =
        (exported(TinyModel { seed: 1, ..TinyModel::default() }), ids("abcabcab"));
    let cases = [
        json!({}),
        json!({"repetition_penalty": 1.05, "min_new_tokens": 20}),
        json!({"no_repeat_ngram_size": 6, "frequency_penalty": 0.1, "presence_penalty": 0.2}),
        json!({"do_sample": true, "top_k": 2, "seed": 3}),
        json!({"do_sample": true, "temperature": 0.3, "top_p": 0.8, "min_p": 0.1, "top_k": 0}),
    ];
    for drafter in [Drafter::ngrams(), drafter(&model), drafter(&stranger)] {
        let (mut pair, mut guessed, mut accepted) =
            ([open(&model), speculating(&model, drafter)], 0, 0);
        for mut settings in cases.clone() {
            settings["max_new_tokens"] = json!(48);
            let (_, speculated) = same_reply(&mut pair, &prompt, &settings);
            (guessed, accepted) = (guessed + speculated.guessed, accepted + speculated.accepted);
        }
        assert!(0 < accepted && accepted < guessed, "{accepted} of {guessed}");
    }
}

#[test]
fn a_draft_model_that_shares_the_distribution_draws_the_same_tokens() {
    let model = exported(TinyModel::default());
    let mut pair = [open(&model), speculating(&model, drafter(&model))];
    let settings = json!({"do_sample": true, "temperature": 50, "top_k": 0, "max_new_tokens": 8});
    let (_, Speculated { guessed, accepted, .. }) = same_reply(&mut pair, &ids("Hi"), &settings);
    assert!(guessed > 0 && accepted == guessed, "{accepted} of {guessed}");
}

#[test]
fn a_reply_stops_among_accepted_guesses_and_leaves_its_cache_as_usual() {
    let alphabet = ids("abcdefghijklmnopqrstuvwxyza");
    let model = Table::reciting(&alphabet).write(Form::Concat);
    amend(model.path().join("config.json"), json!({"max_position_embeddings": 120}));
    let mut pair = [open(&model), speculating(&model, Drafter::ngrams())];
    for (settings, reason) in [
        (json!({}), StopReason::ContextLength),
        (json!({"stop_on_loop": true}), StopReason::Loop),
        (json!({"max_new_tokens": 21}), StopReason::MaxNewTokens),
        (json!({"stop_tokens": [b't']}), StopReason::StopToken),
        (json!({"stop_strings": ["stu"]}), StopReason::StopString),
    ] {
        let (reply, speculated) = same_reply(&mut pair, &alphabet, &settings);
        assert_eq!(reply.stop_reason, reason);
        assert!(2 * speculated.accepted > reply.token_ids.len(), "{speculated:?}");
    }
    let (next_turn, settings) = (ids(&"abcdefghijklmnopqrstuvwxyz".repeat(3)), parse(&json!({})));
    let [plain, guessed] =
        pair.each_mut().map(|one| one.resume(&next_turn, &settings).unwrap().finish().unwrap());
    assert_eq!((guessed.cached_tokens, guessed.text), (plain.cached_tokens, plain.text));
}

#[test]
fn guesses_do_not_reach_across_the_switch_of_long_rope() {
    let model = with_long_rope();
    let mut pair = [open(&model), speculating(&model, drafter(&model))];
    let settings = json!({"presence_penalty": 99, "max_new_tokens": 3});
    let guessed = ["abcd", "abcde", "abcdef"]
        .map(|prompt| same_reply(&mut pair, &ids(prompt), &settings).1.guessed);
    assert_eq!(guessed, [1, 0, 1]);
}

#[test]
fn a_draft_model_with_a_short_context_stops_guessing() {
    let model = exported(TinyModel::default());
    let short = exported(TinyModel { context: 6, ..TinyModel::default() });
    let mut pair = [open(&model), speculating(&model, drafter(&short))];
    let settings = json!({"presence_penalty": 99, "max_new_tokens": 12});
    assert!(same_reply(&mut pair, &ids("abcd"), &settings).1.guessed > 0);
    assert_eq!(same_reply(&mut pair, &ids("abcdefgh"), &settings).1.guessed, 0);
}

#[test]
fn what_cannot_speculate_says_why() {
    let (table, model) = (Table::recorded(), exported(TinyModel::default()));
    for (form, reason) in [(Form::NoCache, "has no KV cache"), (Form::Pair, "reads only one token")]
    {
        let unfit = table.write(form);
        assert_fails(open(&unfit).set_drafter(Drafter::ngrams()), &format!("the model {reason}"));
        assert_fails(open(&model).set_drafter(drafter(&unfit)), &format!("draft model {reason}"));
    }
    let beams = GenerationSettings { num_beams: 2, ..GenerationSettings::default() };
    assert_fails(speculating(&model, Drafter::ngrams()).generate(&[1], &beams), "one beam");

    let other = exported(TinyModel::default());
    let path = other.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    for id in tokenizer["model"]["vocab"].as_object_mut().unwrap().values_mut() {
        *id = json!(id.as_u64().map(|id| if id < 256 { 255 - id } else { id }));
    }
    amend(path, tokenizer);
    assert_fails(open(&model).set_drafter(drafter(&other)), "needs the same tokenizer");
}
