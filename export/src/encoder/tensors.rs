//! Finds an encoder and its head among a checkpoint's tensors.

use std::collections::BTreeSet;
use std::path::Path;

use ortq_folder::EncoderHead;

use super::description::Encoder;
use crate::checkpoint::{self, Tensors, insert_once};
use crate::error::Result;
use crate::weights::Weights;
use crate::wrappers::WRAPPERS;

/// Buffers that follow from the config.
const DERIVED: [&str; 2] = ["embeddings.position_ids", "embeddings.token_type_ids"];
/// The first BERT checkpoints name a norm's vectors as TensorFlow did.
const OLDER_NAMES: [(&str, &str); 2] = [(".gamma", ".weight"), (".beta", ".bias")];

/// The tensors of the body and of `head`, without the body's prefix, and the names of the
/// modules that were left out.
pub(super) fn open(
    folder: &Path,
    encoder: &Encoder,
    head: EncoderHead,
) -> Result<(Weights, Vec<String>)> {
    let stored = checkpoint::open(folder)?.into_iter().map(|(name, tensor)| (plain(&name), tensor));
    let stored: Vec<_> = stored.collect();
    let table = format!("{}.weight", encoder.names.tokens);
    let prefix = stored.iter().find_map(|(name, _)| name.strip_suffix(&table)).unwrap_or_default();

    let classifier = encoder.classifier;
    let mut expected = vec!["embeddings", top_module(encoder.names.layers)];
    expected.extend(encoder.final_norm);
    if let Some(output) = classifier.output_module(head) {
        expected.push(top_module(output));
        expected.extend(classifier.has_hidden_layer(head).then(|| top_module(classifier.dense)));
    }
    let (mut tensors, mut left_out) = (Tensors::new(), BTreeSet::new());
    for (name, tensor) in &stored {
        let name = name.strip_prefix(prefix).unwrap_or(name);
        match top_module(name) {
            _ if DERIVED.contains(&name) => {}
            module if expected.contains(&module) => {
                insert_once(&mut tensors, name.to_owned(), tensor.clone())?;
            }
            // Nearly every embedder carries a pooler that nothing reads.
            "pooler" => {}
            module => drop(left_out.insert(module.to_owned())),
        }
    }
    Ok((Weights::new(tensors), Vec::from_iter(left_out)))
}

fn plain(name: &str) -> String {
    let name =
        name.split('.').filter(|part| !WRAPPERS.contains(part)).collect::<Vec<_>>().join(".");
    let renamed = |(older, newer)| Some(format!("{}{newer}", name.strip_suffix(older)?));
    OLDER_NAMES.into_iter().find_map(renamed).unwrap_or(name)
}

fn top_module(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}
