//! How to decode. The names are those of transformers' `generation_config.json`.

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;

use crate::{Error, Result};

/// How tokens are chosen and when a reply ends.
///
/// Start from [`Generator::defaults`](crate::Generator::defaults), which holds the model's own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GenerationSettings {
    /// The most tokens that a reply may have.
    pub max_new_tokens: usize,
    /// Stop tokens are forbidden before this many new tokens.
    pub min_new_tokens: usize,
    /// Draw tokens at random. Temperature 0 is greedy all the same.
    pub do_sample: bool,
    /// Seeds the random draws: the same seed gives the same reply.
    pub seed: u64,
    /// Logits are divided by this before sampling: below 1 favours likely tokens, above 1 evens them out.
    pub temperature: f64,
    /// Sample from this many of the likeliest tokens; 0 keeps every token.
    pub top_k: usize,
    /// Sample from the fewest likeliest tokens whose probabilities add up to this; 1 keeps every token.
    pub top_p: f64,
    /// Drop tokens less likely than this share of the likeliest; 0 keeps every token.
    pub min_p: f64,
    /// Weakens every token of the prompt and the reply so far; 1 does nothing.
    pub repetition_penalty: f64,
    /// Taken from a token's logit for each time it is in the reply.
    pub frequency_penalty: f64,
    /// Taken from a token's logit if it is in the reply.
    pub presence_penalty: f64,
    /// No run of this many tokens comes twice, counting the prompt; 0 allows any.
    pub no_repeat_ngram_size: usize,
    /// Tokens never chosen.
    pub suppress_tokens: Vec<u32>,
    /// How many replies beam search follows at once; 1 turns it off.
    pub num_beams: usize,
    /// A finished beam's log-probability is divided by its length to this power.
    pub length_penalty: f64,
    /// When beam search ends.
    pub early_stopping: EarlyStopping,
    /// Tokens that end the reply, besides the model's own.
    pub stop_tokens: Vec<u32>,
    /// Texts that end the reply, and are left out of it.
    #[serde(deserialize_with = "one_or_many")]
    pub stop_strings: Vec<String>,
    /// Go on past the model's own stop tokens.
    pub ignore_eos: bool,
    /// End the reply at a [`Loop`](crate::Loop), which is reported in any case.
    pub stop_on_loop: bool,
    /// Keep the KV cache between tokens. Without it, each token reads the whole sequence again.
    pub use_cache: bool,
    /// How many tokens of a prompt one cached pass reads.
    pub prefill_chunk_size: usize,
}

/// When beam search ends, once `num_beams` replies are finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EarlyStopping {
    /// At once: transformers' `true`.
    Eager,
    /// When no running beam scores better at its present length: transformers' `false`.
    #[default]
    Heuristic,
    /// When no running beam could score better at any length.
    Never,
}

impl Default for GenerationSettings {
    fn default() -> Self {
        Self {
            max_new_tokens: 256,
            min_new_tokens: 0,
            do_sample: false,
            seed: 0,
            temperature: 1.0,
            top_k: 50,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            no_repeat_ngram_size: 0,
            suppress_tokens: Vec::new(),
            num_beams: 1,
            length_penalty: 1.0,
            early_stopping: EarlyStopping::default(),
            stop_tokens: Vec::new(),
            stop_strings: Vec::new(),
            ignore_eos: false,
            stop_on_loop: false,
            use_cache: true,
            prefill_chunk_size: 256,
        }
    }
}

impl GenerationSettings {
    /// These settings with neither sampling nor beams. Penalties stay.
    pub fn greedy(&self) -> Self {
        Self { do_sample: false, num_beams: 1, ..self.clone() }
    }

    /// Whether the seed matters.
    pub fn samples(&self) -> bool {
        self.do_sample && self.temperature > 0.0
    }

    /// Names the first setting that is out of range.
    pub fn validate(&self) -> Result<()> {
        let within = |value: f64, low, high| (low..=high).contains(&value);
        let rules = [
            ("temperature", "from 0 to 1000", within(self.temperature, 0.0, 1e3)),
            ("top_p", "from 0 to 1", within(self.top_p, 0.0, 1.0)),
            ("min_p", "from 0 to 1", within(self.min_p, 0.0, 1.0)),
            (
                "repetition_penalty",
                "from 0.001 to 1000",
                within(self.repetition_penalty, 1e-3, 1e3),
            ),
            ("frequency_penalty", "from -1000 to 1000", within(self.frequency_penalty, -1e3, 1e3)),
            ("presence_penalty", "from -1000 to 1000", within(self.presence_penalty, -1e3, 1e3)),
            ("length_penalty", "from -10 to 10", within(self.length_penalty, -10.0, 10.0)),
            ("num_beams", "from 1 to 256", (1..=256).contains(&self.num_beams)),
            ("prefill_chunk_size", "at least 1", self.prefill_chunk_size > 0),
            (
                "a stop string",
                "at least one character long",
                self.stop_strings.iter().all(|text| !text.is_empty()),
            ),
        ];
        match rules.into_iter().find(|(_, _, holds)| !holds) {
            Some((name, requirement, _)) => Err(Error::Setting { name, requirement }),
            None => Ok(()),
        }
    }
}

impl<'de> Deserialize<'de> for EarlyStopping {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            value if value == true || value == "eager" => Ok(Self::Eager),
            value if value == false || value == "heuristic" => Ok(Self::Heuristic),
            value if value == "never" => Ok(Self::Never),
            value => {
                Err(de::Error::custom(format!("expected true, false or \"never\", found {value}")))
            }
        }
    }
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(text) => Ok(vec![text]),
        list => Vec::deserialize(list).map_err(de::Error::custom),
    }
}
