//! An adapter's tensors, by the module that each changes and the part that it plays.

use std::collections::BTreeMap;

use ortq_folder::Adapter;

use super::update::{self, LowRank};
use crate::checkpoint::{Stored, Tensors};

/// What does not fit, as the rest of a sentence.
type Misfit = String;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    /// LoRA's A and B of a linear layer, and B's bias.
    Down,
    Up,
    UpBias,
    /// The same two of a table, which is stored the other way round.
    TableDown,
    TableUp,
    /// DoRA's length of each output.
    Magnitudes,
    /// New values for a few rows of a table.
    Tokens,
    /// The base's own weight, as it was in training. It is saved if the vocabulary may have grown.
    BaseWeight,
    /// Trained whole.
    Weight,
    Bias,
}

/// The endings of PEFT's names. The first that fits counts.
const ENDINGS: [(&str, Part); 16] = [
    (".lora_A.weight", Part::Down),
    (".lora_B.weight", Part::Up),
    (".lora_B.bias", Part::UpBias),
    (".lora_embedding_A", Part::TableDown),
    (".lora_embedding_B", Part::TableUp),
    (".lora_magnitude_vector", Part::Magnitudes),
    (".lora_magnitude_vector.weight", Part::Magnitudes),
    (".token_adapter.trainable_tokens_delta", Part::Tokens),
    (".token_adapter.base_layer.weight", Part::BaseWeight),
    (".base_layer.weight", Part::BaseWeight),
    (".original_module.weight", Part::BaseWeight),
    (".base_layer.bias", Part::Bias),
    (".modules_to_save.weight", Part::Weight),
    (".modules_to_save.bias", Part::Bias),
    (".weight", Part::Weight),
    (".bias", Part::Bias),
];
/// Copies of what the base or another entry already holds.
const REDUNDANT: [&str; 3] =
    [".original_module.bias", ".trainable_tokens_original", ".tied_adapter."];

/// What an adapter holds for one module.
#[derive(Default)]
pub(super) struct Entries(BTreeMap<Part, Stored>);

/// By the modules' names in the base model.
pub(super) fn by_module(tensors: Tensors) -> Result<BTreeMap<String, Entries>, Misfit> {
    let mut modules = BTreeMap::<_, Entries>::new();
    for (name, stored) in tensors {
        if REDUNDANT.iter().any(|part| name.contains(part)) {
            continue;
        }
        // A state dict that was saved by hand still has the adapter's name in it.
        let parts = name.split('.').filter(|part| !["default", "_orig_mod"].contains(part));
        let plain = parts.collect::<Vec<_>>().join(".");
        let plain = plain.strip_prefix("base_model.model.").unwrap_or(&plain);
        let split = |(ending, part): &(&str, Part)| Some((plain.strip_suffix(ending)?, *part));
        let (module, part) = (ENDINGS.iter().find_map(split))
            .filter(|_| stored.element.is_float())
            .ok_or_else(|| format!("its tensor {name:?} is no floating-point part of LoRA"))?;
        modules.entry(module.to_owned()).or_default().0.insert(part, stored);
    }
    Ok(modules)
}

impl Entries {
    /// The tensors of a module of this name that it may change.
    pub fn targets(&self, name: &str) -> impl Iterator<Item = String> {
        [format!("{name}.weight"), format!("{name}.bias")].into_iter()
    }

    pub fn has_trained_tokens(&self) -> bool {
        self.0.contains_key(&Part::Tokens)
    }

    /// The weight that a module tied to this one takes too. `is_copy` says that [`Part::Weight`] is not it.
    pub fn shared_weight(&self, is_copy: bool) -> Option<&Stored> {
        self.0.get(&Part::BaseWeight).or(self.0.get(&Part::Weight).filter(|_| !is_copy))
    }

    /// Puts in the tensors that are stored whole. Only a module with a row for each token may resize.
    pub fn replace(&self, tensors: &mut Tensors, name: &str, resizes: bool) -> Result<(), Misfit> {
        let weight = self.0.get(&Part::Weight).or(self.0.get(&Part::BaseWeight));
        for (name, new) in self.targets(name).zip([weight, self.0.get(&Part::Bias)]) {
            let Some(new) = new else { continue };
            let old = base_tensor(tensors, &name)?;
            let mut shape = old.shape.clone();
            if let (true, Some(rows), Some(&new_rows @ 1..)) =
                (resizes, shape.first_mut(), new.shape.first())
            {
                *rows = new_rows;
            }
            check_shape(&name, "its copy", new, &shape)?;
            tensors.insert(name, new.clone());
        }
        Ok(())
    }

    /// Returns LoRA's A and B, which must be the only entries.
    pub fn get_plain_factors(&self, module: &str) -> Result<[&Stored; 2], Misfit> {
        match (self.0.get(&Part::Down), self.0.get(&Part::Up), self.0.len()) {
            (Some(down), Some(up), 2) => Ok([down, up]),
            _ => Err(format!("for {module:?}, it must hold lora_A and lora_B and nothing else")),
        }
    }

    /// Replaces the rows of the trained tokens, if there are any, in the module `name`.
    pub fn replace_tokens(
        &self,
        tensors: &mut Tensors,
        name: &str,
        (adapter, module): (&Adapter, &str),
    ) -> Result<(), Misfit> {
        let Some(rows) = self.0.get(&Part::Tokens) else { return Ok(()) };
        let weight_name = format!("{name}.weight");
        let table = base_tensor(tensors, &weight_name)?;
        let [tokens, width] = matrix_shape(&weight_name, &table)?;
        let indices =
            adapter.trained_tokens(module).filter(|all| all.iter().all(|index| *index < tokens));
        let indices = indices.ok_or_else(|| {
            format!("`trainable_token_indices` does not name rows among the {tokens} of {module:?}")
        })?;
        check_shape(module, "the trained tokens", rows, &[indices.len(), width])?;
        tensors.insert(weight_name, update::with_rows(table, indices, rows.clone()));
        Ok(())
    }

    /// Adds the low-rank product. `is_transposed` says that a linear layer of this name is stored
    /// as `[inputs, outputs]`.
    pub fn update(
        &self,
        tensors: &mut Tensors,
        name: &str,
        (adapter, module): (&Adapter, &str),
        is_transposed: bool,
    ) -> Result<(), Misfit> {
        let (weight_name, part) = (format!("{name}.weight"), |part| self.0.get(&part).cloned());
        // LoRA on a parameter ignores the module's layout, and patterns match the parameter's name.
        let parameter_name = format!("{module}.weight");
        let is_parameter = adapter.targets_parameter(&parameter_name);
        let pattern_key = if is_parameter { &parameter_name } else { module };
        let is_transposed = is_transposed && !is_parameter;
        let pairs = [[Part::Down, Part::Up], [Part::TableDown, Part::TableUp]];
        let (down, up, is_transposed) = match pairs.map(|pair| pair.map(part)) {
            [[Some(down), Some(up)], [None, None]] => (down, up, is_transposed),
            [[None, None], [Some(down), Some(up)]] => (down, up, true),
            [[None, None], [None, None]]
                if part(Part::Magnitudes).or(part(Part::UpBias)).is_none() =>
            {
                return Ok(());
            }
            _ => return Err(format!("it lacks one of LoRA's two matrices for {module:?}")),
        };
        let weight = base_tensor(tensors, &weight_name)?;
        let [rows, columns] = matrix_shape(&weight_name, &weight)?;
        let [outputs, inputs] = if is_transposed { [columns, rows] } else { [rows, columns] };
        let (rank, scaling) = (adapter.rank(pattern_key).max(1), adapter.scaling(pattern_key));
        check_shape(module, "lora_A", &down, &[rank, inputs])?;
        check_shape(module, "lora_B", &up, &[outputs, rank])?;
        let magnitudes = part(Part::Magnitudes);
        if magnitudes.is_some() != adapter.is_dora() {
            return Err(format!("`use_dora` and the tensors of {module:?} disagree"));
        }
        magnitudes
            .iter()
            .try_for_each(|all| check_shape(module, "the magnitudes", all, &[outputs]))?;
        let low_rank = LowRank { down, up, scaling, magnitudes, is_transposed };
        tensors.insert(weight_name, low_rank.added_to(weight));

        if let Some(change) = part(Part::UpBias) {
            let name = format!("{name}.bias");
            let bias = base_tensor(tensors, &name)?;
            check_shape(module, "lora_B's bias", &change, &bias.shape)?;
            tensors.insert(name, update::with_added(bias, change, scaling));
        }
        Ok(())
    }
}

pub(super) fn base_tensor(tensors: &Tensors, name: &str) -> Result<Stored, Misfit> {
    let found = tensors.get(name).filter(|stored| stored.element.is_float());
    found.cloned().ok_or_else(|| format!("the base model has no floating-point {name:?}"))
}

pub(super) fn matrix_shape(name: &str, stored: &Stored) -> Result<[usize; 2], Misfit> {
    stored.shape.as_slice().try_into().map_err(|_| format!("the base's {name:?} is not a matrix"))
}

pub(super) fn check_shape(
    module: &str,
    part: &str,
    stored: &Stored,
    shape: &[usize],
) -> Result<(), Misfit> {
    let found = &stored.shape;
    (found == shape).then_some(()).ok_or_else(|| {
        format!("for {module:?}, {part} has shape {found:?}, where the base model and adapter_config.json imply {shape:?}")
    })
}
