//! The gate's tail: the worst tokens in words, and the verdict on them.

use std::path::Path;

use anyhow::Result;
use ortq_calibrate::Workspace;
use ortq_evaluate::{ScoredToken, TokenScores};
use ortq_folder::Tokenizer;
use ortq_graph::Model;

use super::clipping;
use crate::report::{FollowUp, WorstToken};

const LISTED: usize = 5;
const CONTEXT_TOKENS: usize = 12;
/// Shares of `max_token_kl`. Under the first, a token's KL is that of ordinary rounding.
const TRACED_SHARE: f64 = 0.05;
const WARNED_SHARE: f64 = 0.5;

/// Worst first, and not yet traced.
pub fn describe(scores: &TokenScores, tokenizer: &Tokenizer) -> Result<Vec<WorstToken>> {
    let describe = |scored: ScoredToken| {
        let position = scored.tokens.len().saturating_sub(1);
        let shown = &scored.tokens[position.saturating_sub(CONTEXT_TOKENS)..];
        let before = &shown[..shown.len().saturating_sub(1)];
        let (whole, context) = (tokenizer.decode_all(shown)?, tokenizer.decode_all(before)?);
        // A token's text depends on what is before it: a leading space, or part of a character.
        let shared = whole.chars().zip(context.chars()).take_while(|(a, b)| a == b);
        let (context, token) = whole.split_at(shared.map(|(same, _)| same.len_utf8()).sum());
        let [float_next, quantized_next] = scored.top_tokens.map(|id| tokenizer.decode_all(&[id]));
        Ok(WorstToken {
            kl: scored.kl,
            pass: scored.pass.to_owned(),
            source: scored.source.to_owned(),
            position,
            context: context.to_owned(),
            token: token.to_owned(),
            float_next: float_next?,
            quantized_next: quantized_next?,
            traced: false,
            clipped: None,
        })
    };
    scores.worst(LISTED).into_iter().map(describe).collect()
}

/// Finds where those of `worst` that stand out were clipped. It loads `graph` a block at a time.
pub fn trace(
    worst: &mut [WorstToken],
    scores: &TokenScores,
    max_token_kl: f64,
    graph: &Path,
    workspace: &Workspace,
) -> Result<()> {
    let stands_out = |token: &ScoredToken| token.kl > TRACED_SHARE * max_token_kl;
    let traced = scores.worst(worst.len()).into_iter().take_while(stands_out);
    let texts: Vec<_> = traced.map(|token| token.tokens.to_vec()).collect();
    if !texts.is_empty() {
        let found = clipping::trace(&Model::load(graph)?, &texts, workspace)?;
        for (token, clipped) in worst.iter_mut().zip(found.into_iter().flatten()) {
            (token.traced, token.clipped) = (true, clipped);
        }
    }
    Ok(())
}

/// What the worst tokens mean for the gate.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    Good,
    Warning(String),
    Failure(String),
}

/// The token over `limit`, if exactly one text has one and its KL is finite.
pub fn find_lone_outlier(scores: &TokenScores, limit: f64) -> Option<ScoredToken<'_>> {
    let mut over_limit = scores.worst(2);
    over_limit.retain(|token| token.kl > limit);
    over_limit.pop().filter(|token| over_limit.is_empty() && token.kl.is_finite())
}

/// `worst` has one token for each text, worst first, and includes the texts of `follow_up`.
///
/// Rounding can move one token of a sound model across a threshold, such as whether it becomes an
/// attention sink. So one token over `limit` passes if enough follow-up text has no other.
pub fn judge(worst: &[WorstToken], limit: f64, follow_up: Option<&FollowUp>) -> Verdict {
    let Some(first) = worst.first() else { return Verdict::Good };
    let over_limit_count = worst.iter().filter(|token| token.kl > limit).count();
    let describe = |relation| describe_token(first, relation, limit);
    match (over_limit_count, follow_up) {
        (0, _) if first.kl > WARNED_SHARE * limit => Verdict::Warning(describe("is over half of")),
        (0, _) => Verdict::Good,
        (_, None) => Verdict::Failure(describe("is over")),
        (1, Some(FollowUp { tokens, required_tokens, .. })) if tokens < required_tokens => {
            Verdict::Failure(format!(
                "{}; showing that it is an outlier takes {required_tokens} more tokens of that \
                 source, which has {tokens}",
                describe("is over")
            ))
        }
        (1, Some(FollowUp { tokens, .. })) => Verdict::Warning(format!(
            "{}; no other is, in {tokens} more tokens of that kind",
            describe("is over")
        )),
        (_, Some(FollowUp { tokens, .. })) => Verdict::Failure(format!(
            "{}; it recurred in {tokens} more tokens of that kind",
            describe("is over")
        )),
    }
}

/// Gives the token's position and not its text, since the sentence is published.
fn describe_token(worst: &WorstToken, relation: &str, limit: f64) -> String {
    let cause = worst.cause().map(|cause| format!("; {cause}")).unwrap_or_default();
    let fault = match worst.kl {
        kl if kl.is_finite() => format!("KL {kl:.5} {relation} max_token_kl {limit}"),
        _ => "NaN or infinite logits".to_owned(),
    };
    format!("worst token: {fault}, at position {} in {}{cause}", worst.position, worst.source)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge_kls(kls: &[f64], follow_up_tokens: Option<usize>) -> &'static str {
        let token = |kl: &f64| {
            let token = serde_json::json!({
                "kl": kl, "pass": "", "source": "", "position": 0, "context": "", "token": "",
                "float_next": "", "quantized_next": "", "traced": false,
            });
            serde_json::from_value(token).unwrap()
        };
        let follow_up = follow_up_tokens.map(|tokens| FollowUp {
            source: String::new(),
            tokens,
            required_tokens: 512,
            kl_max: None,
        });
        match judge(&kls.iter().map(token).collect::<Vec<_>>(), 5.2, follow_up.as_ref()) {
            Verdict::Good => "good",
            Verdict::Warning(_) => "warning",
            Verdict::Failure(_) => "failure",
        }
    }

    #[test]
    fn a_token_over_the_limit_passes_only_if_enough_follow_up_text_has_no_other() {
        assert_eq!(judge_kls(&[2.0, 2.0], None), "good");
        assert_eq!(judge_kls(&[4.0, 4.0], None), "warning");
        assert_eq!(judge_kls(&[6.8, 0.6], Some(512)), "warning");
        assert_eq!(judge_kls(&[6.8, 0.6], Some(511)), "failure");
        assert_eq!(judge_kls(&[6.8, 0.6], None), "failure");
        assert_eq!(judge_kls(&[6.8, 5.3], Some(512)), "failure");
        assert_eq!(judge_kls(&[f64::INFINITY], None), "failure");
    }
}
