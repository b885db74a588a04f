//! Turns a Hugging Face checkpoint into a compact ONNX decoder or encoder.
//!
//! An architecture is a short description (`families/`) that lists layers, each a token mixer and
//! a feed-forward part (`layer/`). Exporting reads only the checkpoint's headers: each weight is
//! converted when the model is saved, so memory follows the largest tensor and not the model.
//!
//! ```no_run
//! use std::path::Path;
//!
//! # fn main() -> Result<(), ortq_export::Error> {
//! let checkpoint = Path::new("SmolLM2-135M-Instruct");
//! let model = ortq_export::export(checkpoint)?;
//! ortq_export::write_folder(checkpoint, &model, Path::new("out"))?;
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod activation;
mod architecture;
mod builder;
mod checkpoint;
mod decoder;
mod deferred;
mod encoder;
mod error;
mod families;
mod fine_tune;
mod frequencies;
mod heads;
mod layer;
mod linear;
mod mask;
mod names;
mod norm;
mod output;
mod per_layer;
mod prequantized;
mod released;
mod rotary;
mod source;
mod weights;
mod wrappers;

use std::path::Path;

use ortq_folder::{Config, EncoderConfig};
use ortq_graph::{Graph, Model};

use crate::architecture::{Architecture, Outline};
use crate::encoder::EncoderSource;
pub use crate::error::Error;
use crate::error::Result;
pub use crate::fine_tune::FineTune;
pub use crate::output::{GRAPH_FILE, write_companions, write_folder};
pub use crate::released::{is_companion, weight_shards, weights_file};
use crate::source::{Description, Source};

/// The model of a checkpoint folder, in float32. AWQ and GPTQ weights keep their integers.
pub fn export(folder: &Path) -> Result<Model> {
    let mut model = Model::new(build(folder)?.0);
    model.record_runtime_need();
    Ok(model)
}

/// Gives another tool's embedder the `sentence_embedding` output, by the sentence-transformers
/// modules in `folder`, and its question-answering model the `span_logits` output. `model` must be
/// normalized. Any other model is left as it is.
pub fn add_pooling(model: &mut Model, folder: &Path) -> Result<()> {
    if ortq_graph::Signature::of(&model.graph).unpooled().is_some() {
        encoder::add_pooling(&mut model.graph, &encoder::read_config(folder)?)?;
    }
    encoder::add_span_logits(&mut model.graph)
}

/// The modules of a head that [`export`] cannot build, such as a masked language model's, if
/// leaving them out makes an embedder of an encoder that is not saved as one.
pub fn find_dropped_head(folder: &Path) -> Result<Vec<String>> {
    EncoderSource::read(folder)?.map_or(Ok(Vec::new()), |encoder| encoder.find_dropped_head(folder))
}

/// The graph, and the notes for the user.
fn build(folder: &Path) -> Result<(Graph, Vec<String>)> {
    if let Some(encoder) = EncoderSource::read(folder)? {
        return encoder.build(folder);
    }
    check_config(folder)?;
    if EncoderConfig::declares_head(folder).map_err(Error::Folder)? {
        return encoder::build_from_decoder(folder, &encoder::read_config(folder)?);
    }
    let config = Config::of_checkpoint(folder)?;
    let fields = config.fields();
    if let Some(class) =
        fields.get::<Vec<String>>("architectures").ok().flatten().unwrap_or_default().first()
        && let Some((_, task)) = class.rsplit_once("For")
        && !["LM", "Generation"].iter().any(|generates| task.contains(generates))
    {
        return Err(fields
            .error("architectures", format!("names {class:?}, whose head is not supported"))
            .into());
    }
    Source::open(folder)?.build()
}

/// What a user should be told of how [`export`] reads this checkpoint, one line each: a wrapper's
/// prefix that is dropped, tensors that are left out, a stored head that overrides a tied config,
/// and config keys that have no effect. It fails where [`export`] does.
pub fn notes(folder: &Path) -> Result<Vec<String>> {
    Ok(build(folder)?.1)
}

/// Fails as [`export`] would on this folder's config, without needing its weights.
pub fn check_config(folder: &Path) -> Result<()> {
    match (EncoderSource::read(folder)?, Description::read(folder)) {
        (None, Err(Error::UnknownArchitecture { found, supported })) => {
            let supported = encoder::model_types().fold(supported, |all, name| all + ", " + name);
            Err(Error::UnknownArchitecture { found, supported })
        }
        (None, Err(error)) => Err(error),
        _ => Ok(()),
    }
}

/// A model's size, as its config gives it.
#[derive(Clone, Copy, Debug)]
pub struct Dimensions {
    /// How many weights the matrices hold, with a tied table counted once.
    pub parameters: f64,
    /// The width of the residual stream.
    pub hidden: usize,
    /// How many tokens the model knows.
    pub vocabulary: usize,
    /// The most channels that any linear layer reads.
    pub widest: usize,
}

/// The size of the model in a checkpoint folder, for which only its config is needed.
pub fn dimensions(folder: &Path) -> Result<Dimensions> {
    if let Some(encoder) = EncoderSource::read(folder)? {
        return Ok(encoder.dimensions());
    }
    let Architecture { outline, layers, .. } = Description::read(folder)?.architecture;
    let Outline { hidden, vocabulary, tied, .. } = outline;
    let embedded = || outline.per_layer.map(|tables| tables.size(hidden, layers.len()));
    let parts = || layers.iter().flat_map(|layer| layer.sizes(hidden)).chain(embedded());
    let tables = hidden as f64 * vocabulary as f64 * if tied { 1.0 } else { 2.0 };
    let parameters = tables + parts().map(|part| part.parameters).sum::<f64>();
    let widest = parts().map(|part| part.widest).max().unwrap_or(hidden);
    Ok(Dimensions { parameters, hidden, vocabulary, widest })
}

/// Whether the checkpoint's weights are already in AWQ or GPTQ form.
pub fn is_prequantized(folder: &Path) -> bool {
    Description::read(folder).is_ok_and(|description| description.quantization.is_some())
}
