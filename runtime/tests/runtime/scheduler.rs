use std::collections::HashMap;
use std::path::Path;

use ortq_runtime::{GenerationSettings, Keep, Reply, Request, Scheduler, Ticket, Update};
use ortq_testing::{Architecture, TinyModel};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::TempDir;

use crate::support::{assert_fails, exported, ids, open, reply, with_long_rope};
use crate::table::{Form, Table};

fn request(prompt: &[u32], tokens: usize, seed: u64) -> Request {
    let settings = GenerationSettings {
        max_new_tokens: tokens,
        do_sample: true,
        seed,
        ignore_eos: true,
        ..Default::default()
    };
    Request::new(prompt.to_vec(), settings)
}

fn finish(scheduler: &mut Scheduler, request: Request) -> (Reply, Vec<Update>) {
    scheduler.submit(request).unwrap();
    let mut updates = Vec::new();
    while !scheduler.is_idle() {
        updates.extend(scheduler.step().into_iter().map(|(_, update)| update));
    }
    match updates.pop() {
        Some(Update::Finished(reply)) => (reply, updates),
        other => panic!("{other:?}"),
    }
}

/// Requests come, share starts and are cancelled at random. Gives the prompt tokens that were reused.
fn check_traffic(folder: &Path, requests: u64, longest: usize) -> usize {
    let (mut alone, mut scheduler) = (open(folder), Scheduler::new(open(folder), 4, 1 << 20));
    let mut random = ChaCha8Rng::seed_from_u64(requests);
    let (mut texts, mut sent, mut reused) = (vec![Vec::new()], 0, 0);
    let mut expected: HashMap<Ticket, (Reply, String)> = HashMap::new();
    let mut tickets = Vec::new();
    while sent < requests || !scheduler.is_idle() {
        if sent < requests && random.random_ratio(1, 6) {
            let mut prompt: Vec<u32> = texts[random.random_range(0..texts.len())].clone();
            prompt.truncate(random.random_range(0..=2 * prompt.len()).min(longest));
            let more = random.random_range(1..longest);
            prompt.extend((0..more).map(|_| random.random_range(32..127)));
            let request = request(&prompt, random.random_range(1..longest), sent);
            let own = reply(&mut alone, &prompt, &request.settings);
            texts.push([prompt, own.token_ids.clone()].concat());
            tickets.push(scheduler.submit(request).unwrap());
            expected.insert(tickets[sent as usize], (own, String::new()));
            sent += 1;
        }
        if sent > 0 && random.random_ratio(1, 25) {
            let ticket =
                tickets[random.random_range(tickets.len().saturating_sub(6)..tickets.len())];
            scheduler.cancel(ticket);
            expected.remove(&ticket);
        }
        for (ticket, update) in scheduler.step() {
            match update {
                Update::Token(piece, _) => expected.get_mut(&ticket).unwrap().1 += &piece.text,
                Update::Finished(reply) => {
                    let (own, streamed) = expected.remove(&ticket).unwrap();
                    assert_eq!((&reply.token_ids, &reply.text), (&own.token_ids, &streamed));
                    reused += reply.cached_tokens;
                }
                other => panic!("{other:?}"),
            }
        }
        assert!(scheduler.running() <= 4);
    }
    assert!(expected.is_empty());
    reused
}

#[test]
fn whatever_runs_beside_it_a_reply_is_what_it_is_alone() {
    assert!(check_traffic(exported(TinyModel::default()).path(), 60, 300) > 500);
    check_traffic(with_long_rope().path(), 30, 6);
}

#[test]
fn every_architecture_can_share_its_passes() {
    for &architecture in Architecture::ALL {
        let folder = TempDir::new().unwrap();
        architecture.write_onnx(&folder);
        println!("{architecture:?}");
        check_traffic(folder.path(), 10, 18);
    }
}

#[test]
fn a_second_turn_reads_only_what_is_new() {
    let folder = exported(TinyModel::default());
    for (cache_bytes, cached) in [(1 << 20, 104), (0, 0)] {
        let mut scheduler = Scheduler::new(open(&folder), 2, cache_bytes);
        let (first, _) = finish(&mut scheduler, request(&[97; 100], 5, 0));
        let longer = [vec![97; 100], first.token_ids, ids("more")].concat();
        assert_eq!(finish(&mut scheduler, request(&longer, 5, 0)).0.cached_tokens, cached);
    }
}

#[test]
fn a_long_prompt_holds_up_neither_replies_nor_short_prompts() {
    let mut scheduler = Scheduler::new(open(exported(TinyModel::default())), 3, 0);
    let running = scheduler.submit(request(&ids("a"), 100, 0)).unwrap();
    scheduler.step();
    let long = scheduler.submit(request(&[98; 1500], 1, 0)).unwrap();
    let short = scheduler.submit(request(&ids("c"), 100, 0)).unwrap();
    let heard: Vec<_> = (0..10).flat_map(|_| scheduler.step()).map(|(ticket, _)| ticket).collect();
    let count = |ticket| heard.iter().filter(|own| **own == ticket).count();
    assert!(count(running) == 10 && count(short) >= 9 && count(long) == 0, "{heard:?}");
}

#[test]
fn logprobs_are_the_softmax_of_the_logits_whatever_the_bias() {
    let folder = exported(TinyModel::default());
    let mut asked = request(&ids("Some words"), 3, 0);
    (asked.logprobs, asked.scores_prompt, asked.logit_bias) = (Some(2), true, vec![(120, 100.0)]);
    asked.settings.prefill_chunk_size = 4;
    let (reply, updates) = finish(&mut Scheduler::new(open(&folder), 1, 0), asked);
    assert_eq!((reply.text.as_str(), updates.len()), ("xxx", 12));
    let tokens = ids("Some wordsxxx");
    let logits = open(&folder).decoder_mut().logits(&tokens, Keep::All).unwrap();
    for ((update, logits), &token) in updates.into_iter().zip(logits.rows()).zip(&tokens[1..]) {
        let (Update::PromptToken(own) | Update::Token(_, Some(own))) = update else { panic!() };
        let total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        assert_eq!((own.chosen.0, own.top.len()), (token, 2));
        assert!((own.chosen.1 - (logits[token as usize] - total)).abs() < 1e-3);
        assert!((own.top[0].1 - (best - total)).abs() < 1e-3 && own.top[0].1 >= own.top[1].1);
    }
}

#[test]
fn a_bad_request_is_refused_before_it_can_fail_a_batch() {
    let mut scheduler = Scheduler::new(open(exported(TinyModel::default())), 2, 0);
    assert_fails(scheduler.submit(request(&[9999], 1, 0)), "token id 9999");
    assert_fails(scheduler.submit(request(&[], 1, 0)), "no tokens");
    assert_fails(scheduler.submit(request(&[97; 2048], 1, 0)), "context of 2048");
    assert!(scheduler.is_idle());
}

/// Steps until idle. Returns the last update of each request, and the peak of the caches' memory.
fn run_until_idle(scheduler: &mut Scheduler) -> (HashMap<Ticket, Update>, usize) {
    let (mut last_updates, mut peak_bytes) = (HashMap::new(), 0);
    while !scheduler.is_idle() {
        last_updates.extend(scheduler.step());
        peak_bytes = peak_bytes.max(scheduler.cache_bytes());
    }
    (last_updates, peak_bytes)
}

#[test]
fn prefixes_are_shared_only_within_a_scope_and_an_opt_out_stores_nothing() {
    let mut scheduler = Scheduler::new(open(exported(TinyModel::default())), 4, 1 << 24);
    let build_request = |scope: &str, reuses_cache, token_count| {
        let mut request = request(&[97; 100], token_count, 0);
        (request.cache_scope, request.reuses_cache) = (scope.to_owned(), reuses_cache);
        request
    };
    finish(&mut scheduler, build_request("a", false, 2));
    assert_eq!(scheduler.cache_bytes(), 0);
    for (scope, expected) in [("a", 0), ("b", 0), ("a", 99), ("b", 99)] {
        assert_eq!(finish(&mut scheduler, build_request(scope, true, 2)).0.cached_tokens, expected);
    }
    // The same holds for the cache of a request that is still running.
    for (first, second, reuses_cache, expected) in
        [("c", "d", true, 0), ("e", "e", false, 0), ("f", "f", true, 99)]
    {
        scheduler.submit(build_request(first, reuses_cache, 50)).unwrap();
        scheduler.step();
        let ticket = scheduler.submit(build_request(second, true, 2)).unwrap();
        let Update::Finished(reply) = &run_until_idle(&mut scheduler).0[&ticket] else { panic!() };
        assert_eq!(reply.cached_tokens, expected, "{first} then {second}");
    }
}

#[test]
fn requests_over_the_memory_limit_wait_and_their_replies_are_unchanged() {
    let directory = exported(TinyModel::default());
    let run_with_limit = |max_bytes| {
        let mut scheduler = Scheduler::new(open(&directory), 8, usize::MAX);
        scheduler.set_memory_limit(max_bytes, 1000);
        let requests = (0..6).map(|seed| request(&vec![97; 20 + 50 * seed], 700, seed as u64));
        let tickets: Vec<_> = requests.map(|request| scheduler.submit(request).unwrap()).collect();
        let (updates, peak_bytes) = run_until_idle(&mut scheduler);
        let replies = tickets.iter().map(|ticket| match &updates[ticket] {
            Update::Finished(reply) => reply.token_ids.clone(),
            other => panic!("{other:?}"),
        });
        (replies.collect::<Vec<_>>(), peak_bytes)
    };
    let (expected, unlimited_bytes) = run_with_limit(usize::MAX);
    for max_bytes in [unlimited_bytes / 2, unlimited_bytes / 5] {
        let (replies, peak_bytes) = run_with_limit(max_bytes);
        assert!(peak_bytes <= max_bytes, "{peak_bytes} bytes under a limit of {max_bytes}");
        assert!(replies == expected);
    }
    assert!(run_with_limit(0).0 == expected);
}

#[test]
fn a_nan_in_one_row_fails_only_that_request() {
    let mut table = Table::reciting(&ids("aa"));
    // The 20th token after `A` is `U`, whose cache entry is NaN.
    (65..85).for_each(|token| table.last[token][token + 1] = 20.0);
    table.seen[85].fill(f32::NAN);
    let mut scheduler = Scheduler::new(open(table.write(Form::Concat)), 2, 0);
    let submit = |scheduler: &mut Scheduler, prompt: &str| {
        let mut request = request(&ids(prompt), 60, 0);
        request.settings.do_sample = false;
        scheduler.submit(request).unwrap()
    };
    let (neighbour, failing) = (submit(&mut scheduler, "aaaa"), submit(&mut scheduler, "A"));
    let mut updates = (0..30).flat_map(|_| scheduler.step());
    assert!(
        updates.any(|(ticket, update)| ticket == failing && matches!(update, Update::Failed(_)))
    );
    // The successor takes the vacant row a step later, so the NaN lies in its padding.
    let successor = submit(&mut scheduler, "a");
    let (updates, _) = run_until_idle(&mut scheduler);
    for ticket in [neighbour, successor] {
        assert!(
            matches!(&updates[&ticket], Update::Finished(reply) if reply.text == "a".repeat(60)),
            "{:?}",
            updates[&ticket]
        );
    }
}
