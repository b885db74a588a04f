//! A tiny model of every architecture, through the whole job.

use std::collections::BTreeSet;

use ortq_testing::Architecture;

use super::quantize;
use crate::sandbox::Sandbox;

/// Four in each of the two layers, and the head.
const MATMULS: u64 = 9;

/// About 1.5 times the gate's KL on an AVX2 processor. The default limit is 0.03.
fn kl_limit(architecture: Architecture) -> f64 {
    match architecture {
        Architecture::Opt => 0.0012,
        Architecture::Gpt2 => 0.0017,
        Architecture::Gemma
        | Architecture::Gemma2
        | Architecture::Gemma3
        | Architecture::Gemma3Multimodal => 0.0036,
        Architecture::Qwen2 => 0.009,
        Architecture::Llama | Architecture::Mistral | Architecture::Qwen3 | Architecture::Phi3 => {
            0.0048
        }
        // In random routers and gates a near tie decides much, so these vary more by processor.
        _ => 0.015,
    }
}

/// A random model's greedy reply is one token over and over, whatever its cache holds, so this samples.
fn sampled_reply(sandbox: &Sandbox, more: &[&str]) -> Vec<u64> {
    let args =
        "generate out -p Why --temperature 2 --seed 1 --max-new-tokens 24 --ignore-eos --json";
    let args: Vec<_> = args.split(' ').chain(more.iter().copied()).collect();
    serde_json::from_value(sandbox.run(&args).succeeds().json()["token_ids"].clone()).unwrap()
}

#[test]
fn every_architecture_is_quantized_statically_and_generates_with_and_without_its_cache() {
    for &architecture in Architecture::ALL {
        // Shown if anything below fails.
        println!("{architecture:?}");
        let sandbox = Sandbox::new();
        architecture.write(sandbox.path("tiny"));
        let limit = kl_limit(architecture).to_string();
        let mut args =
            vec!["tiny", "-o", "out", "--max-kl", &limit, "--set", "compare.speed=false", "--json"];
        // Random weights are over the usual target, and would have sites promoted for it.
        args.extend(["--set", "target_kl=0.015"]);
        let report = quantize(&sandbox, &args).succeeds().json();

        assert_eq!(report["passed"], true);
        assert_eq!(report["gate"]["decode"]["cached"]["positions"], 16);
        // All are static on AVX2, but some so narrowly that another processor may spare one.
        let kernels = &report["kernels"];
        assert!(kernels["integer"].as_u64().unwrap() >= MATMULS - 1, "{kernels}");
        assert_eq!(kernels["integer"], kernels["static_written"]);
        assert!(report["static_share"].as_f64().unwrap() > 0.8);

        let cached = sampled_reply(&sandbox, &[]);
        assert!(cached.iter().collect::<BTreeSet<_>>().len() > 8, "{cached:?}");
        assert_eq!(cached, sampled_reply(&sandbox, &["--no-cache"]));
    }
}

#[test]
fn the_worst_tokens_are_traced_through_every_architecture() {
    for &architecture in Architecture::ALL {
        let sandbox = Sandbox::new();
        architecture.write(sandbox.path("tiny"));
        let strict =
            "--preset minmax --set gate.max_token_kl=1e-7 --set compare.speed=false --json";
        let args: Vec<_> = ["tiny", "-o", "out"].into_iter().chain(strict.split(' ')).collect();
        let report = quantize(&sandbox, &args).exits(3).json();
        assert_eq!(report["gate"]["worst_tokens"][0]["traced"], true, "{architecture:?}");
    }
}
