//! A checkpoint folder as transformers would load it, with what the user should know of that.

use std::path::Path;

use ortq_folder::{Config, Quantization};
use ortq_graph::Graph;

use crate::architecture::{Architecture, Outline};
use crate::error::Result;
use crate::names::HEAD;
use crate::weights::{Weights, is_derived};
use crate::wrappers::{Located, locate};
use crate::{checkpoint, decoder, families};

pub(crate) const STALE_QUANTIZATION_NOTE: &str =
    "every weight is floating point, so the checkpoint's `quantization_config` is ignored";

/// What the config says. It needs no weights.
pub(crate) struct Description {
    pub architecture: Architecture,
    pub quantization: Option<Quantization>,
    notes: Vec<String>,
}

impl Description {
    pub fn read(folder: &Path) -> Result<Self> {
        let config = Config::of_checkpoint(folder)?;
        let (architecture, idle_keys) = families::describe(&config)?;
        let model_type = config.model_type()?;
        let note = |key: &String| families::describe_idle_key(key, &model_type);
        let mut notes: Vec<_> = idle_keys.iter().map(note).collect();
        notes.extend(config.multimodal().map(|_| {
            format!("{model_type} is multimodal; only its text model is taken, so the output reads no images or sound")
        }));
        let mut quantization = config.quantization();
        // Merging a QLoRA adapter gives float weights, and keeps the config of the 4-bit base.
        if !matches!(quantization, Ok(None)) && has_only_float_weights(folder) {
            quantization = Ok(None);
            notes.push(STALE_QUANTIZATION_NOTE.to_owned());
        }
        Ok(Self { architecture, quantization: quantization?, notes })
    }
}

/// False also if the weights are not downloaded yet.
pub(crate) fn has_only_float_weights(directory: &Path) -> bool {
    checkpoint::open(directory).is_ok_and(|tensors| {
        tensors.iter().all(|(name, stored)| stored.element.is_float() || is_derived(name))
    })
}

/// A description with its weights.
pub(crate) struct Source {
    description: Description,
    weights: Weights,
    /// The tensors that lie outside the model.
    outside: Vec<String>,
    /// Whether the config says that the head is tied, and the weights say otherwise.
    pub overrides_tie: bool,
}

impl Source {
    pub fn open(folder: &Path) -> Result<Self> {
        Self::open_with(folder, |_, _| Ok(Vec::new()))
    }

    /// `change` may edit the tensors and the outline to match, and gives notes of its own.
    pub fn open_with(
        folder: &Path,
        change: impl FnOnce(&mut Located, &mut Outline) -> Result<Vec<String>>,
    ) -> Result<Self> {
        let mut description = Description::read(folder)?;
        let Description { architecture: Architecture { outline, .. }, notes, .. } =
            &mut description;
        let mut located = locate(checkpoint::open(folder)?, outline)?;
        notes.extend(change(&mut located, outline)?);
        let Located { tensors, mut outside, dropped } = located;
        outside.retain(|name| !is_derived(name));
        let note = |prefix| format!("a wrapper's {prefix:?} was dropped from the tensors' names");
        notes.extend(dropped.iter().map(note));

        let weights = Weights::new(tensors);
        let table = format!("{}.weight", outline.in_body(outline.names.tokens));
        let overrides_tie = outline.tied && weights.has_own_head(&table)?;
        if overrides_tie {
            outline.tied = false;
            notes.push(format!(
                "config.json ties `{HEAD}` to the token table, but the checkpoint stores another; the stored head is used, as in transformers 5"
            ));
        }
        Ok(Self { description, weights, outside, overrides_tie })
    }

    pub fn outline(&self) -> &Outline {
        &self.description.architecture.outline
    }

    /// The graph, and the notes for the user.
    pub fn build(self) -> Result<(Graph, Vec<String>)> {
        let Description { architecture, quantization, mut notes } = self.description;
        let (graph, mut left_out) = decoder::build(&architecture, self.weights, quantization)?;
        left_out.extend(self.outside);
        if let Some(first) = left_out.first() {
            let more = match left_out.len() - 1 {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            notes.push(format!(
                "tensors that text generation does not use, such as a training head's, were left out: {first:?}{more}"
            ));
        }
        Ok((graph, notes))
    }
}
