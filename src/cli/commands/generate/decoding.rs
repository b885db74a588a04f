//! The flags that override a model's generation settings.

use std::hash::{BuildHasher, RandomState};

use crate::{EarlyStopping, GenerationSettings};

#[derive(clap::Args)]
#[command(next_help_heading = "Decoding (defaults come from the model's generation_config.json)")]
pub struct DecodingArgs {
    /// Never sample
    #[arg(long, conflicts_with_all = ["sample", "top_k", "top_p", "min_p"])]
    greedy: bool,
    /// Draw tokens at random; the next four flags imply it
    #[arg(long)]
    sample: bool,
    /// Flatten (above 1) or sharpen the distribution; 0 is greedy
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Draw from the N likeliest tokens; 0 for all
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Draw from the likeliest tokens that together reach this probability
    #[arg(long, value_name = "X")]
    top_p: Option<f64>,
    /// Draw from tokens at least X times as likely as the likeliest
    #[arg(long, value_name = "X")]
    min_p: Option<f64>,
    /// The seed of sampling [default: a new one, which is reported]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Weaken the tokens of the prompt and the reply so far; 1 does nothing
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f64>,
    /// Take X from a token's logit for each time it is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f64>,
    /// Take X from the logit of each token in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f64>,
    /// Let no run of N tokens come twice
    #[arg(long, value_name = "N")]
    no_repeat_ngram_size: Option<usize>,
    /// Search with N beams
    #[arg(long, value_name = "N")]
    beams: Option<usize>,
    /// Above 0, favour longer beams
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    length_penalty: Option<f64>,
    /// Whether beam search ends as soon as N beams have; as in transformers
    #[arg(long, value_name = "WHEN", value_parser = ["true", "false", "never"], num_args = 0..=1, default_missing_value = "true")]
    early_stopping: Option<String>,
    /// Read the whole sequence again for each token
    #[arg(long)]
    no_cache: bool,
    /// Read a long prompt N tokens at a time [default: 256]
    #[arg(long, value_name = "N")]
    prefill_chunk_size: Option<usize>,

    /// End the reply after N tokens [default: the model's, else 256]
    #[arg(long, value_name = "N", help_heading = "Stopping")]
    max_new_tokens: Option<usize>,
    /// Forbid stop tokens before N tokens
    #[arg(long, value_name = "N", help_heading = "Stopping")]
    min_new_tokens: Option<usize>,
    /// End the reply before this text; repeatable
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Stopping")]
    stop: Vec<String>,
    /// End the reply at this token too; repeatable
    #[arg(long, value_name = "ID", help_heading = "Stopping")]
    stop_token: Vec<u32>,
    /// End the reply when it loops, rather than only warn
    #[arg(long, help_heading = "Stopping")]
    stop_on_loop: bool,
    /// Go on past the model's own stop tokens
    #[arg(long, help_heading = "Stopping")]
    ignore_eos: bool,
}

impl DecodingArgs {
    pub fn over(&self, model: &GenerationSettings) -> GenerationSettings {
        let shapes_sampling = self.temperature.is_some()
            || self.top_k.is_some()
            || self.top_p.is_some()
            || self.min_p.is_some();
        GenerationSettings {
            do_sample: !self.greedy && (model.do_sample || self.sample || shapes_sampling),
            // Short enough to retype, and exact in any reader of JSON.
            seed: self.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 32),
            temperature: self.temperature.unwrap_or(model.temperature),
            top_k: self.top_k.unwrap_or(model.top_k),
            top_p: self.top_p.unwrap_or(model.top_p),
            min_p: self.min_p.unwrap_or(model.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(model.repetition_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(model.frequency_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(model.presence_penalty),
            no_repeat_ngram_size: self.no_repeat_ngram_size.unwrap_or(model.no_repeat_ngram_size),
            suppress_tokens: model.suppress_tokens.clone(),
            num_beams: self.beams.unwrap_or(if self.greedy { 1 } else { model.num_beams }),
            length_penalty: self.length_penalty.unwrap_or(model.length_penalty),
            early_stopping: self.early_stopping.as_deref().map_or(model.early_stopping, |when| {
                match when {
                    "true" => EarlyStopping::Eager,
                    "never" => EarlyStopping::Never,
                    _ => EarlyStopping::Heuristic,
                }
            }),
            use_cache: !self.no_cache,
            prefill_chunk_size: self.prefill_chunk_size.unwrap_or(model.prefill_chunk_size),
            max_new_tokens: self.max_new_tokens.unwrap_or(model.max_new_tokens),
            min_new_tokens: self.min_new_tokens.unwrap_or(model.min_new_tokens),
            stop_strings: [&model.stop_strings[..], &self.stop].concat(),
            stop_tokens: [&model.stop_tokens[..], &self.stop_token].concat(),
            stop_on_loop: self.stop_on_loop,
            ignore_eos: self.ignore_eos,
        }
    }
}
