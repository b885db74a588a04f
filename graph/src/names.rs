//! The names that Optimum gives a model's inputs and outputs, which ortq writes and expects.

/// Token ids, `[batch, new tokens]`.
pub const INPUT_IDS: &str = "input_ids";
/// One for each real token and zero for padding, `[batch, cached and new tokens]`.
pub const ATTENTION_MASK: &str = "attention_mask";
/// Each new token's position in its own sequence, `[batch, new tokens]`.
pub const POSITION_IDS: &str = "position_ids";
/// Each new token's position in the cache, `[new tokens]`.
pub const CACHE_POSITION: &str = "cache_position";
/// Chooses the branch of a merged decoder: false for the prompt, true for cached steps.
pub const USE_CACHE_BRANCH: &str = "use_cache_branch";
/// How many of the last tokens get logits; zero for all.
pub const NUM_LOGITS_TO_KEEP: &str = "num_logits_to_keep";
/// The name that later versions of transformers give [`NUM_LOGITS_TO_KEEP`].
pub const LOGITS_TO_KEEP: &str = "logits_to_keep";
/// Each row's last index in the cache, new tokens included, `[batch]`. This and the next two are
/// never stored: they replace the mask and [`NUM_LOGITS_TO_KEEP`] in a graph that is loaded on CUDA.
pub const LAST_SLOTS: &str = "ortq/last_slots";
/// An upper bound on every row's length, new tokens included; a scalar.
pub const TOTAL_LENGTH: &str = "ortq/total_length";
/// A vector with one element for each of the last tokens that get logits. Only its size is read.
pub const KEPT_POSITIONS: &str = "ortq/kept_positions";
/// The scores of the next token, `[batch, new tokens, vocabulary]`.
pub const LOGITS: &str = "logits";
/// Which text of a pair each token of an encoder's input belongs to, `[batch, tokens]`.
pub const TOKEN_TYPE_IDS: &str = "token_type_ids";
/// How many of each text's first tokens an embedder leaves out of its pooling; zero by default.
pub const PROMPT_LENGTH: &str = "prompt_length";
/// An encoder's vector for each token, `[batch, tokens, channels]`.
pub const LAST_HIDDEN_STATE: &str = "last_hidden_state";
/// The name that sentence-transformers' exports give [`LAST_HIDDEN_STATE`].
pub const TOKEN_EMBEDDINGS: &str = "token_embeddings";
/// An embedder's vector for each text, `[batch, channels]`.
pub const SENTENCE_EMBEDDING: &str = "sentence_embedding";
/// For each token, the logit of an answer starting there, `[batch, tokens]`.
pub const START_LOGITS: &str = "start_logits";
/// For each token, the logit of an answer ending there, `[batch, tokens]`.
pub const END_LOGITS: &str = "end_logits";
/// [`START_LOGITS`] and [`END_LOGITS`] in one tensor, `[batch, tokens, 2]`. Only ortq writes it.
pub const SPAN_LOGITS: &str = "span_logits";

const PAST_KEY_VALUES: &str = "past_key_values";
const PAST: &str = "past";
const PRESENT: &str = "present";

/// The input that holds one layer's cache. `part` is `key` or `value`.
pub fn past(layer: usize, part: &str) -> String {
    format!("{PAST_KEY_VALUES}.{layer}.{part}")
}

/// The input that holds a layer's state of a fixed size. `kind` is `conv` or `recurrent`.
pub fn past_state(layer: usize, kind: &str) -> String {
    format!("{PAST}.{layer}.{kind}")
}

/// The output that continues [`past`] or [`past_state`] with the new tokens.
pub fn present(layer: usize, part: &str) -> String {
    format!("{PRESENT}.{layer}.{part}")
}

/// Whether an input of this name takes state from the pass before, in any exporter's spelling.
pub fn is_past(name: &str) -> bool {
    name.starts_with(PAST)
}

/// Whether an output of this name leaves state for the next pass.
pub fn is_present(name: &str) -> bool {
    name.starts_with(PRESENT)
}

/// What the output that continues this input may be called, the likeliest first.
pub(crate) fn presents_of(past: &str) -> [String; 2] {
    [PAST_KEY_VALUES, PAST].map(|prefix| past.replacen(prefix, PRESENT, 1))
}
