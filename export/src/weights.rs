//! Hands out a checkpoint's tensors by name, checking each shape, and notices any that the graph left out.

use std::collections::BTreeSet;

use crate::checkpoint::{Element, Stored, Tensors, insert_once};
use crate::error::{Error, Result};
use crate::names::HEAD;

/// Modules and buffers that follow from the config, and the parts of a multimodal model that text never reaches.
const DERIVED: [&str; 12] = [
    "rotary_emb",
    "rotary_emb_local",
    "masked_bias",
    "causal_mask",
    "position_ids",
    "_extra_state",
    "vision_tower",
    "multi_modal_projector",
    "visual",
    "audio_tower",
    "embed_vision",
    "embed_audio",
];
/// GPT-2's causal mask.
const MASK: &str = ".attn.bias";
/// The heads that training for another task adds. A model saved bare has them beside its layers.
const OTHER_HEADS: [&str; 7] =
    ["mtp", "score", "classifier", "qa_outputs", "multiple_choice_head", "v_head", "value_head"];
/// GPT-2 runs these only on an encoder's output.
const CROSS_ATTENTION: [&str; 2] = ["crossattention", "ln_cross_attn"];

/// Whether the user has nothing to learn from this tensor's being left out.
pub(crate) fn is_derived(name: &str) -> bool {
    name.ends_with(MASK) || name.split('.').any(|part| DERIVED.contains(&part))
}

pub(crate) struct Weights {
    tensors: Tensors,
    used: BTreeSet<String>,
}

impl Weights {
    pub fn new(tensors: Tensors) -> Self {
        Self { tensors, used: BTreeSet::new() }
    }

    /// Whether there is a head that is not a copy of the token `table`.
    pub fn has_own_head(&self, table: &str) -> Result<bool> {
        match (self.tensors.get(table), self.tensors.get(&format!("{HEAD}.weight"))) {
            (Some(table), Some(head)) => Ok(!table.same_values(head)?),
            (table, _) => Ok(table.is_some() && self.has(&format!("{HEAD}.qweight"))),
        }
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|stored| stored.shape.as_slice())
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        self.take(name, shape, Element::is_float, "floating point")
    }

    pub fn words(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        self.take(name, shape, |element| *element == Element::I32, "32-bit integers")
    }

    fn take(
        &mut self,
        name: &str,
        shape: &[usize],
        fits: fn(&Element) -> bool,
        kind: &str,
    ) -> Result<Stored> {
        let stored = self.tensors.get(name).ok_or_else(|| Error::tensor(name, "is missing"))?;
        if !fits(&stored.element) {
            let found = if let Element::Other(name) = &stored.element {
                name
            } else {
                &format!("{:?}", stored.element)
            };
            return Err(Error::tensor(name, format!("is {found}, where {kind} is needed")));
        }
        if stored.shape != shape {
            return Err(Error::tensor(
                name,
                format!("has shape {:?}, but config.json implies {shape:?}", stored.shape),
            ));
        }
        self.used.insert(name.to_owned());
        Ok(stored.clone())
    }

    /// Makes each matrix of the stack `name` a tensor of its own, named by `each` from its number.
    pub fn unstack(
        &mut self,
        name: &str,
        shape: [usize; 3],
        each: impl Fn(usize) -> String,
    ) -> Result<()> {
        let stack = self.floats(name, &shape)?;
        (0..shape[0]).try_for_each(|index| {
            insert_once(&mut self.tensors, each(index), stack.unstacked(index))
        })
    }

    /// The first of these names that is stored, or else the first, for the error to name.
    pub fn stored_name(&self, layer: &str, names: &[&str]) -> String {
        let mut names = names.iter().map(|name| format!("{layer}.{name}"));
        let first = names.clone().next().unwrap_or_default();
        names.find(|name| self.has(name)).unwrap_or(first)
    }

    pub fn ignore(&mut self, name: &str) {
        self.used.insert(name.to_owned());
    }

    /// The unused tensors that belong to another task. Any other weight that the graph does not
    /// use may mean that the graph is not this model, and is refused.
    pub fn unused(&self, root: &str) -> Result<Vec<String>> {
        let mut others = Vec::new();
        for (name, stored) in &self.tensors {
            if self.used.contains(name) || is_derived(name) {
                continue;
            }
            let inside = name.strip_prefix(root).unwrap_or(name);
            let module = inside.split('.').next().unwrap_or_default();
            if OTHER_HEADS.contains(&module)
                || inside.split('.').any(|part| CROSS_ATTENTION.contains(&part))
            {
                others.push(inside.to_owned());
                continue;
            }
            let is_bias = name.ends_with(".bias") && stored.element.is_float();
            if !is_bias || stored.floats()?.iter().any(|&value| value != 0.0) {
                let problem = "has no place in the model that config.json describes";
                return Err(Error::tensor(name, problem));
            }
        }
        Ok(others)
    }
}
