//! What a generation gives.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::loops::Loop;

/// One new token.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// Its id in the vocabulary.
    pub token: u32,
    /// The text that this token settles. It is empty while a character is incomplete, or while the
    /// text may be the start of a stop string. The pieces join to [`Reply::text`].
    pub text: String,
}

/// A finished generation: its text, its tokens and why it ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reply {
    /// With any special tokens spelt out, but without the token or string that stopped it.
    pub text: String,
    /// The new tokens, including the one that stopped the reply.
    pub token_ids: Vec<u32>,
    /// Why no more tokens were generated.
    pub stop_reason: StopReason,
    /// The first loop in the reply.
    #[serde(rename = "loop")]
    pub repetition: Option<Loop>,
    /// The length of the prompt, in tokens.
    pub prompt_tokens: usize,
    /// How many of the prompt's tokens were already in the cache.
    pub cached_tokens: usize,
    /// What came of speculative decoding, if it was used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub speculated: Option<Speculated>,
}

/// The guesses of speculative decoding in one reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Speculated {
    /// How many tokens were guessed and checked.
    pub guessed: usize,
    /// How many of those the model chose too. Each saved a pass.
    pub accepted: usize,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StopReason {
    /// The model chose an end-of-sequence token, or one of the settings' stop tokens.
    StopToken,
    /// The text reached one of the settings' stop strings.
    StopString,
    /// The reply is as long as `max_new_tokens` allows.
    MaxNewTokens,
    /// The prompt and the reply fill the model's context.
    ContextLength,
    /// The reply began to repeat itself, and `stop_on_loop` is set.
    Loop,
    /// The generator's interrupt flag was set, or a step failed.
    Interrupted,
    /// The reply has the form that its constraint asks for, and nothing may follow.
    Complete,
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::StopToken => "a stop token",
            Self::StopString => "a stop string",
            Self::MaxNewTokens => "the limit on new tokens",
            Self::ContextLength => "the end of the model's context",
            Self::Loop => "a loop",
            Self::Interrupted => "an interruption",
            Self::Complete => "the end of its constraint",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_reads_back_from_its_json() {
        let json = r#"{"text":"ab","token_ids":[97,98],"stop_reason":"max_new_tokens","loop":{"start":1,"period":2},"prompt_tokens":5,"cached_tokens":3}"#;
        let reply: Reply = serde_json::from_str(json).unwrap();
        assert_eq!(reply.stop_reason, StopReason::MaxNewTokens);
        assert_eq!(reply.repetition, Some(Loop { start: 1, period: 2 }));
        assert_eq!(serde_json::to_string(&reply).unwrap(), json);
    }
}
