//! The graph under construction, with the checkpoint that its weights come from.

use ortq_folder::Quantization;
use ortq_graph::{Attribute, DataType, Dim, Graph, Node, Tensor, TensorType, ValueId, names};

use crate::checkpoint::Stored;
use crate::deferred::deferred_floats;
use crate::error::Result;
use crate::weights::Weights;

/// transformers.js recognizes the batch axis by exactly this name.
pub(crate) const BATCH: &str = "batch_size";
pub(crate) const NEW_TOKENS: &str = "sequence_length";
pub(crate) const PAST_TOKENS: &str = "past_sequence_length";
pub(crate) const ALL_TOKENS: &str = "past_sequence_length + sequence_length";

/// `linear` and `mask` add the methods that build linear layers and the attention mask.
pub(crate) struct Builder {
    pub graph: Graph,
    pub weights: Weights,
    /// Set if the checkpoint's linear layers may be AWQ's or GPTQ's.
    pub quantization: Option<Quantization>,
    /// The width of the residual stream.
    pub hidden: usize,
    /// Whether matrices are stored as [inputs, outputs], like GPT-2's, and not the other way round.
    pub inputs_first: bool,
}

impl Builder {
    /// For float weights whose matrices are stored as [outputs, inputs].
    pub fn new(graph: Graph, weights: Weights, hidden: usize) -> Self {
        Self { graph, weights, quantization: None, hidden, inputs_first: false }
    }

    /// A stored tensor as it is, plus `offset`.
    pub fn parameter(&mut self, name: &str, shape: &[usize], offset: f32) -> Result<ValueId> {
        let tensor = as_float(self.weights.floats(name, shape)?, offset)?;
        Ok(self.graph.constant(name, tensor))
    }

    /// An operator whose second input is a constant.
    pub fn with_constant(
        &mut self,
        op_type: &str,
        name: &str,
        x: ValueId,
        constant: Tensor,
    ) -> ValueId {
        let constant = self.graph.constant(&format!("{name}/constant"), constant);
        self.graph.op(op_type, name, [x, constant], [])
    }

    /// Gives each token of `[batch, tokens, ...]` this shape.
    pub fn reshape_tokens(&mut self, name: &str, x: ValueId, shape: &[usize]) -> ValueId {
        // A zero copies the dimension that is there.
        let shape: Vec<i64> = [0, 0].iter().chain(shape).map(|&size| size as i64).collect();
        self.with_constant("Reshape", name, x, Tensor::vector(shape))
    }

    /// Cuts the last axis into parts of these widths.
    pub fn split(&mut self, name: &str, x: ValueId, widths: &[usize]) -> Result<Vec<ValueId>> {
        let outputs = self.outputs(name, widths.len());
        let widths: Vec<i64> = widths.iter().map(|&width| width as i64).collect();
        let widths = self.graph.constant(&format!("{name}/widths"), Tensor::vector(widths));
        let split = Node::new("Split", name).with_inputs([x, widths]).with_outputs(outputs.clone());
        self.graph.add_node(split.with_attribute("axis", Attribute::Int(-1)))?;
        Ok(outputs)
    }

    /// New values for the node `name` to write.
    pub fn outputs(&mut self, name: &str, count: usize) -> Vec<ValueId> {
        (0..count).map(|part| self.graph.add_value(&format!("{name}/output_{part}"))).collect()
    }

    /// Changes each element of a float constant as it is read.
    pub fn edit_parameter(
        &mut self,
        value: ValueId,
        edit: impl Fn(f32) -> f32 + Send + Sync + 'static,
    ) -> Result<()> {
        let Some(old) = self.graph.constant_value(value).cloned() else { return Ok(()) };
        let dims = old.dims().to_vec();
        let new = deferred_floats(dims, move || Ok(old.to_f32()?.into_iter().map(&edit).collect()));
        self.graph.set_initializer(value, new?);
        Ok(())
    }

    /// The graph's input and output for a state of layer `index` that has `shape` for each sequence.
    pub fn fixed_state(
        &mut self,
        index: usize,
        kind: &str,
        shape: &[usize],
    ) -> Result<[ValueId; 2]> {
        let dims = shape.iter().map(|&size| Dim::Fixed(size));
        let declared = TensorType::new(DataType::F32, [Dim::named(BATCH)].into_iter().chain(dims));
        let past = self.graph.add_input(&names::past_state(index, kind), declared.clone());
        let name = names::present(index, kind);
        let present = self.graph.add_value(&name);
        self.graph.add_output(present, &name, declared)?;
        Ok([past, present])
    }

    /// Adds a node whose first output is new, and returns that output.
    pub fn add(&mut self, mut node: Node) -> Result<ValueId> {
        let output = self.graph.add_value(&format!("{}/output", node.name));
        node.outputs.insert(0, Some(output));
        self.graph.add_node(node)?;
        Ok(output)
    }
}

pub(crate) fn integer(value: usize) -> Attribute {
    Attribute::Int(value as i64)
}

pub(crate) fn cast_to(dtype: DataType) -> (&'static str, Attribute) {
    ("to", Attribute::Int(dtype.0.into()))
}

pub(crate) fn as_float(stored: Stored, offset: f32) -> Result<Tensor> {
    deferred_floats(stored.shape.clone(), move || {
        let mut values = stored.floats()?;
        if offset != 0.0 {
            values.iter_mut().for_each(|value| *value += offset);
        }
        Ok(values)
    })
}
