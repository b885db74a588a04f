//! Turns an encoder's checkpoint into a graph with the signature that optimum's exports have.

mod attention;
mod body;
mod description;
mod families;
mod head;
mod pooled_decoder;
mod sentence;
mod tensors;

use std::path::Path;

use ortq_folder::{Config, EncoderConfig, EncoderHead};
use ortq_graph::Graph;

use self::description::Encoder;
pub(crate) use self::families::model_types;
pub(crate) use self::head::add_span_logits;
pub(crate) use self::pooled_decoder::build as build_from_decoder;
pub(crate) use self::sentence::add_pooling;
use crate::Dimensions;
use crate::builder::Builder;
use crate::error::{Error, Result};
use crate::layer::FeedForward;
use crate::source::{STALE_QUANTIZATION_NOTE, has_only_float_weights};

/// A checkpoint of one of the encoder families, as its configs describe it.
pub(crate) struct EncoderSource {
    encoder: Encoder,
    config: EncoderConfig,
    notes: Vec<String>,
}

/// Keeps the name of the file at fault, which need not be `config.json`.
pub(crate) fn read_config(folder: &Path) -> Result<EncoderConfig> {
    EncoderConfig::read(folder).map_err(Error::Folder)
}

impl EncoderSource {
    /// `None` if the folder's `model_type` is no encoder's.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let model_config = Config::of_checkpoint(folder)?;
        let Some((mut encoder, mut notes)) = families::describe(&model_config)? else {
            return Ok(None);
        };
        if let Err(error) = model_config.fields().refuse(&["quantization_config"]) {
            if !has_only_float_weights(folder) {
                return Err(error.into());
            }
            notes.push(STALE_QUANTIZATION_NOTE.to_owned());
        }
        let config = read_config(folder)?;
        if let EncoderHead::LogitScore { .. } = config.head {
            let problem =
                "is an encoder's, but a LogitScore module needs a language model".to_owned();
            return Err(Error::Config { field: "model_type".to_owned(), problem });
        }
        if let Some(types) = &mut encoder.token_types {
            types.is_input |= config.token_types && types.rows > 1;
        }
        Ok(Some(Self { encoder, config, notes }))
    }

    /// The graph, and the notes for the user.
    pub fn build(self, folder: &Path) -> Result<(Graph, Vec<String>)> {
        let Self { encoder, config, mut notes } = self;
        let (weights, left_out) = tensors::open(folder, &encoder, config.head)?;
        if !left_out.is_empty() {
            let modules: Vec<_> = left_out.iter().map(|module| format!("{module:?}")).collect();
            notes.push(format!(
                "tensors of another task's head were left out: {}",
                modules.join(", ")
            ));
        }
        let mut builder = Builder::new(Graph::new("encoder"), weights, encoder.hidden);
        let hidden = body::build(&mut builder, &encoder)?;
        head::build(&mut builder, &encoder, &config, hidden)?;
        let Builder { weights, mut graph, .. } = builder;
        weights.unused("")?;
        notes.extend(add_pooling(&mut graph, &config)?);
        graph.prune();
        Ok((graph, notes))
    }

    /// The head modules that are left out of a model that nothing declares to be an embedder.
    pub fn find_dropped_head(&self, folder: &Path) -> Result<Vec<String>> {
        if self.config.head != EncoderHead::Embedding || self.config.pooling.is_some() {
            return Ok(Vec::new());
        }
        Ok(tensors::open(folder, &self.encoder, self.config.head)?.1)
    }

    pub fn dimensions(&self) -> Dimensions {
        let Encoder { hidden, vocabulary, mlp, ref layers, .. } = self.encoder;
        let (mlp, width) = (mlp.size(hidden), hidden as f64);
        let in_layers = layers.len() as f64 * (4.0 * width * width + mlp.parameters);
        let parameters = width * vocabulary as f64 + in_layers;
        Dimensions { parameters, hidden, vocabulary, widest: mlp.widest.max(hidden) }
    }
}
