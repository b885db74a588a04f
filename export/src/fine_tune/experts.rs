//! LoRA on fused experts, which PEFT saves for `target_parameters`.
//!
//! transformers holds a layer's experts as two stacks, `[experts, outputs, inputs]`, and PEFT adapts
//! each stack with one pair of matrices. Here both are split by expert, so that merging one expert
//! reads no other expert's weights.

use std::sync::{Arc, Mutex, PoisonError};

use ortq_folder::Adapter;

use super::entries::{Entries, base_tensor, check_shape, matrix_shape};
use super::update::LowRank;
use crate::checkpoint::{Stored, Tensors};
use crate::error;

type Result<T> = std::result::Result<T, String>;

/// One of a layer's two stacks.
#[derive(Clone, Copy)]
struct Stack {
    /// The parameter's name in the `experts` module of transformers 5.
    parameter: &'static str,
    /// The sibling of `experts` that holds it in Granite's checkpoints and in transformers 4.
    granite_module: &'static str,
    /// The modules of one expert, whose outputs it concatenates.
    projections: &'static [&'static str],
}

/// In the order in which PEFT wraps them, so the first is the inner wrapper, `base_layer`.
const STACKS: [Stack; 2] = [
    Stack {
        parameter: "gate_up_proj",
        granite_module: "input_linear",
        projections: &["gate_proj", "up_proj"],
    },
    Stack { parameter: "down_proj", granite_module: "output_linear", projections: &["down_proj"] },
];

/// An adapter's module that wraps a stack.
pub(super) struct ExpertTarget {
    stack: Stack,
    /// The name that `rank_pattern` and `alpha_pattern` match.
    parameter_name: String,
    /// The module that contains `experts`.
    pub block: String,
}

/// The most recently read `lora_B`, with its parameter's name. It interleaves the experts, which
/// are merged consecutively, so without this each expert would read the whole matrix.
#[derive(Clone, Default)]
pub(super) struct UpCache(Arc<Mutex<Option<NamedValues>>>);

type NamedValues = (String, Vec<f32>);

impl ExpertTarget {
    /// Returns `None` unless `target_parameters` names a stack of `module`.
    pub fn find(adapter: &Adapter, module: &str) -> Option<Self> {
        let wrapped_module = module.strip_suffix(".base_layer");
        let module = wrapped_module.unwrap_or(module);
        let (block, leaf) = module.rsplit_once('.')?;
        let mut targets = STACKS.into_iter().filter_map(|stack| {
            let parameter_name = match leaf {
                "experts" => format!("{module}.{}", stack.parameter),
                _ if leaf == stack.granite_module => format!("{module}.weight"),
                _ => return None,
            };
            let is_target = adapter.targets_parameter(&parameter_name);
            is_target.then(|| Self { stack, parameter_name, block: block.to_owned() })
        });
        let outer = targets.next_back();
        if wrapped_module.is_some() { targets.next_back() } else { outer }
    }

    /// Adds the low-rank product to each expert of `block`, which is named as in `tensors`.
    pub fn merge(
        &self,
        tensors: &mut Tensors,
        block: &str,
        entries: &Entries,
        adapter: &Adapter,
        cache: &UpCache,
    ) -> Result<()> {
        let (name, projections) = (&self.parameter_name, self.stack.projections);
        let [down, up] = entries.get_plain_factors(name)?;
        STACKS.iter().try_for_each(|stack| stack.split_by_expert(tensors, block))?;
        let has_expert = |expert: &usize| {
            tensors.contains_key(&build_weight_name(block, *expert, projections[0]))
        };
        let expert_count = (0..).take_while(has_expert).count();
        let first_name = build_weight_name(block, 0, projections[0]);
        let [rows, inputs] = matrix_shape(&first_name, &base_tensor(tensors, &first_name)?)?;
        if rows == 0 || inputs == 0 {
            return Err(format!("the base's {first_name:?} is empty"));
        }
        let outputs = rows.saturating_mul(projections.len());
        let is_transposed = match inputs == outputs {
            true => adapter.transposes_experts(),
            false => down.shape.last() == Some(&outputs),
        };
        let [down_width, up_height] =
            if is_transposed { [outputs, inputs] } else { [inputs, outputs] };
        let total_rank = adapter.rank(name).max(1).saturating_mul(expert_count);
        check_shape(name, "lora_A", down, &[total_rank, down_width])?;
        check_shape(name, "lora_B", up, &[up_height, total_rank])?;

        let scaling = adapter.scaling(name);
        for expert in 0..expert_count {
            let down = down.part(0, expert, expert_count);
            let up = cache.select_expert(name, up, expert, expert_count);
            for (index, projection) in projections.iter().enumerate() {
                let (down, up) = match is_transposed {
                    true => (down.part(1, index, projections.len()), up.clone()),
                    false => (down.clone(), up.part(0, index, projections.len())),
                };
                let weight_name = build_weight_name(block, expert, projection);
                let weight = base_tensor(tensors, &weight_name)?;
                check_shape(&weight_name, "the base's weight", &weight, &[rows, inputs])?;
                let low_rank = LowRank { down, up, scaling, magnitudes: None, is_transposed };
                tensors.insert(weight_name, low_rank.added_to(weight));
            }
        }
        Ok(())
    }
}

impl Stack {
    /// Replaces the stack, if the checkpoint stores one, with a matrix per expert and projection.
    fn split_by_expert(self, tensors: &mut Tensors, block: &str) -> Result<()> {
        let names = [
            format!("{block}.experts.{}", self.parameter),
            format!("{block}.{}.weight", self.granite_module),
        ];
        let Some(name) = names.iter().find(|name| tensors.contains_key(*name)) else {
            return Ok(());
        };
        let (stack, part_count) = (base_tensor(tensors, name)?, self.projections.len());
        let expert_count = match stack.shape[..] {
            [count @ (1..), rows @ (1..), (1..)] if rows.is_multiple_of(part_count) => count,
            _ => return Err(format!("the base's {name:?} is not a stack of experts")),
        };
        tensors.remove(name);
        for expert in 0..expert_count {
            for (index, projection) in self.projections.iter().enumerate() {
                let matrix = stack.unstacked(expert).part(0, index, part_count);
                tensors.insert(build_weight_name(block, expert, projection), matrix);
            }
        }
        Ok(())
    }
}

impl UpCache {
    /// Returns one expert's `[outputs, rank]` matrix of `up`, which is `[outputs, rank, experts]`.
    fn select_expert(&self, name: &str, up: &Stored, expert: usize, expert_count: usize) -> Stored {
        let (cache, name, all_experts) = (self.0.clone(), name.to_owned(), up.clone());
        let read_expert = move |_: &Stored| -> error::Result<Vec<f32>> {
            let mut slot = cache.lock().unwrap_or_else(PoisonError::into_inner);
            let entry = match slot.take().filter(|(cached_name, _)| *cached_name == name) {
                Some(entry) => entry,
                None => (name.clone(), all_experts.floats()?),
            };
            let (_, values) = slot.insert(entry);
            Ok(values.iter().skip(expert).step_by(expert_count).copied().collect())
        };
        // The part only provides the shape.
        up.part(1, 0, expert_count).changed(read_expert)
    }
}

fn build_weight_name(block: &str, expert: usize, projection: &str) -> String {
    format!("{block}.experts.{expert}.{projection}.weight")
}
