//! `genai_config.json`, which onnxruntime-genai reads in place of the other configs.

use std::path::Path;

use serde_json::{Value, json};

use crate::error::Result;
use crate::files::{self, Object, known_size};
use crate::token_ids::{TokenIds, distinct};

pub(crate) const FILE: &str = "genai_config.json";

/// For a model whose context neither its config nor its architecture gives.
const MODEST_CONTEXT: usize = 2048;
/// genai fills a shared buffer for `max_length` tokens before the first one. A cache that would
/// take more bytes than this grows with the text instead.
const LARGEST_SHARED_BUFFER: f64 = (2u64 << 30) as f64;
/// transformers' default.
const TOP_K: u64 = 50;

/// A model's `genai_config.json`. Its sizes and stop tokens are part of [`Config`](crate::Config).
#[derive(Clone, Debug, Default)]
pub struct GenaiConfig {
    /// Null if there is no such file.
    json: Value,
}

/// What the companion files must say about the graph that they are written beside.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GraphLayout {
    /// The graph's path within the folder.
    pub file: String,
    /// The width of the logits, if the graph declares it.
    pub vocabulary: Option<usize>,
    /// The KV cache. Without one of known sizes genai cannot run the graph, and gets no config.
    pub cache: Option<CacheLayout>,
}

/// The sizes of a graph's KV cache.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CacheLayout {
    /// How many layers keep keys and values.
    pub layers: usize,
    /// The key-value heads of each.
    pub heads: usize,
    /// The channels of one head.
    pub head_size: usize,
    /// Whether attention can write the new keys and values into the buffer of the past ones.
    pub in_place: bool,
    /// The length past which LongRoPE needs the cache filled again.
    pub rotary_switch: Option<usize>,
}

impl CacheLayout {
    /// genai runs all three alike, but fills the cache again after 4,096 tokens only for the type
    /// `phi3`, and after 8,192 for `phi3small`.
    fn model_type(self) -> &'static str {
        match self.rotary_switch {
            None => "decoder",
            Some(8192) => "phi3small",
            Some(_) => "phi3",
        }
    }

    fn bytes(self, tokens: usize) -> f64 {
        let factors = [2, self.layers, self.heads, self.head_size, tokens, size_of::<f32>()];
        factors.iter().map(|&factor| factor as f64).product()
    }
}

/// What a new file takes from the model's other configs.
pub(crate) struct Inherited {
    pub context: Option<usize>,
    pub vocabulary: Option<usize>,
    /// The first of these to name a token decides, but every stop token counts.
    pub tokens: Vec<TokenIds>,
    pub sampling: Object,
}

impl GenaiConfig {
    /// Reads the file in `folder`, if there is one.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { json: files::object_or_null(&folder.as_ref().join(FILE))? })
    }

    /// Whether `folder` has such a file, sound or not.
    pub fn exists(folder: impl AsRef<Path>) -> bool {
        folder.as_ref().join(FILE).exists()
    }

    /// The path of the decoder's graph within the folder.
    pub fn graph_file(&self) -> Option<&str> {
        self.decoder()["filename"].as_str()
    }

    pub(crate) fn context_length(&self) -> Option<usize> {
        known_size(&self.json["model"]["context_length"])
    }

    pub(crate) fn key_value_heads(&self) -> Option<usize> {
        known_size(&self.decoder()["num_key_value_heads"])
    }

    pub(crate) fn head_size(&self) -> Option<usize> {
        known_size(&self.decoder()["head_size"])
    }

    pub(crate) fn token_ids(&self) -> TokenIds {
        TokenIds::read(&self.json["model"])
    }

    fn decoder(&self) -> &Value {
        &self.json["model"]["decoder"]
    }

    /// The same config for another graph file, unless it names none.
    pub(crate) fn pointed_at(&self, file: &str) -> Option<Self> {
        let mut json = self.json.clone();
        *json.pointer_mut("/model/decoder/filename")? = json!(file);
        Some(Self { json })
    }

    /// A new config, or `None` if genai cannot run the graph.
    pub(crate) fn describing(graph: &GraphLayout, inherited: Inherited) -> Option<Self> {
        let cache = graph.cache?;
        let tokens = |list: fn(&TokenIds) -> &[u32]| distinct(inherited.tokens.iter().map(list));
        let stops = tokens(|ids| &ids.eos);
        let or_stop = |ids: Vec<u32>| ids.first().or(stops.first()).copied().unwrap_or(0);
        let context = inherited.context.unwrap_or(MODEST_CONTEXT);
        let vocabulary = graph.vocabulary.or(inherited.vocabulary)?;
        let mut model = json!({
            "type": cache.model_type(),
            "context_length": context,
            "vocab_size": vocabulary,
            "bos_token_id": or_stop(tokens(|ids| &ids.bos)),
            "pad_token_id": or_stop(tokens(|ids| &ids.pad)),
            "decoder": {
                "filename": graph.file,
                "head_size": cache.head_size,
                "num_key_value_heads": cache.heads,
                "num_hidden_layers": cache.layers,
            },
        });
        if !stops.is_empty() {
            model["eos_token_id"] = json!(stops);
        }
        let mut search = sampling(inherited.sampling, vocabulary);
        let shares = cache.in_place && cache.bytes(context) <= LARGEST_SHARED_BUFFER;
        search.insert("max_length".into(), context.into());
        search.insert("past_present_share_buffer".into(), shares.into());
        Some(Self { json: json!({"model": model, "search": search}) })
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        files::write_json(&folder.join(FILE), &self.json)
    }
}

/// transformers' settings, within the ranges that genai accepts.
fn sampling(mut given: Object, vocabulary: usize) -> Object {
    // Configs turn the filter off with null, -1 or 0; genai takes only 0, and nothing above the vocabulary.
    let top_k = given.get("top_k").map_or(TOP_K, |top_k| top_k.as_f64().unwrap_or(0.0) as u64);
    given.retain(|_, value| value.is_number() || value.is_boolean());
    given.insert("top_k".into(), top_k.min(vocabulary as u64).into());
    // genai's own default is 0, with which a `top_k` of 0 leaves nothing to sample from.
    given.entry("top_p").or_insert(1.0.into());
    given
}
