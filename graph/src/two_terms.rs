//! A static activation in two terms: its rounded value, and what that rounding left, magnified and
//! rounded to the same grid. Together they have nearly 16 bits, with no scale found at run time.
//!
//! The terms are stacked along the first axis, so one integer MatMul reads its weights once for both.

use crate::{
    Attribute, Graph, Node, NodeId, QuantizedMatMul, QuantizedOperand, Result, Scope,
    StaticQuantizer, Tensor, ValueId,
};

/// The grid's middle. A remainder is at most half a step, which [`GAIN`] makes 127 steps.
const ZERO_POINT: u8 = 128;
const GAIN: f32 = 254.0;

/// The nodes around a MatMul that [multiplies two terms](Graph::quantize_in_two_terms).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct TwoTerms {
    /// The grid of both terms, with the activation before either is taken from it.
    pub quantizer: StaticQuantizer,
    /// The first term, in float.
    pub rounded: ValueId,
    /// What the remainder is multiplied by, and its product divided by.
    pub gain: f32,
    /// The Add of the two products.
    pub sum: NodeId,
    /// What that writes.
    pub output: ValueId,
}

impl Graph {
    /// Passes both terms of an activation through uint8 with one static scale. Each MatMul that
    /// reads the result must be given to [`Graph::add_two_terms`].
    pub fn quantize_in_two_terms(&mut self, name: &str, x: ValueId, scale: f32) -> ValueId {
        let step = |step: &str| format!("{name}/{step}");
        let rounded = self.quantize_activation(&step("first_term"), x, scale, ZERO_POINT);
        let remainder = self.op("Sub", &step("remainder"), [x, rounded], []);
        let gain = self.constant(&step("gain"), Tensor::scalar(GAIN));
        let magnified = self.op("Mul", &step("second_term"), [remainder, gain], []);
        let both = self.op("Concat", &step("terms"), [x, magnified], [("axis", Attribute::Int(0))]);
        self.quantize_activation(name, both, scale, ZERO_POINT)
    }

    /// Adds up the products of a MatMul that reads two terms, into the value that it wrote.
    /// It needs operator set 18.
    pub fn add_two_terms(&mut self, matmul: NodeId) -> Result<()> {
        let node = self.node(matmul).clone();
        let (name, outputs) = (node.name.clone(), node.outputs.clone());
        let step = |step: &str| format!("{name}/{step}");
        let [both, first, second] =
            ["products", "first_product", "second_product"].map(|part| self.add_value(&step(part)));
        self.replace_node(matmul, node.with_outputs([both]))?;
        let split = Node::new("Split", &step("split_terms"))
            .with_attribute("axis", Attribute::Int(0))
            .with_attribute("num_outputs", Attribute::Int(2));
        self.add_node(split.with_inputs([both]).with_outputs([first, second]))?;
        let loss = self.constant(&step("loss"), Tensor::scalar(GAIN.recip()));
        let second = self.op("Mul", &step("reduce"), [second, loss], []);
        let sum = Node::new("Add", &step("add_terms")).with_inputs([first, second]);
        self.add_node(sum.with_outputs(outputs)).map(drop)
    }
}

impl QuantizedMatMul<'_> {
    /// Its two terms, if it has just the form that [`Graph::quantize_in_two_terms`] writes.
    pub fn two_terms(&self) -> Option<TwoTerms> {
        let graph = self.graph;
        let is = |node: &Node, op_type: &str| node.op_type == op_type && node.domain.is_empty();
        let operands = |value: ValueId, op_type: &str| {
            let node = graph.producer(value).filter(|node| is(node, op_type))?;
            let [Some(first), Some(second)] = node.inputs[..] else { return None };
            node.int("axis").is_none_or(|axis| axis == 0).then_some((first, second))
        };
        let scalar = |value| {
            graph.constant_value(value).filter(|tensor| tensor.dims().is_empty())?;
            graph.constant_scalar(value)
        };
        let stacked = self.activation.as_ref()?.static_quantizer()?;
        let (x, magnified) = operands(stacked.input, "Concat")?;
        let (remainder, gain) = operands(magnified, "Mul")?;
        let (_, rounded) = operands(remainder, "Sub").filter(|(whole, _)| *whole == x)?;
        let quantizer =
            QuantizedOperand::behind(&Scope::root(graph), rounded)?.static_quantizer()?;

        let split = graph.node(graph.sole_consumer(self.output)?);
        let [Some(first), Some(second)] = split.outputs[..] else { return None };
        let halves = is(split, "Split") && split.input(1).is_none() && split.int("axis") == Some(0);
        let sum = graph.sole_consumer(first).filter(|_| halves)?;
        let output = graph.node(sum).output(0)?;
        let (_, reduced) = operands(output, "Add").filter(|(left, _)| *left == first)?;
        let (_, loss) = operands(reduced, "Mul").filter(|(product, _)| *product == second)?;
        let gain = scalar(gain).filter(|gain| Some(gain.recip()) == scalar(loss))?;
        (quantizer == StaticQuantizer { input: x, ..stacked }).then_some(TwoTerms {
            quantizer,
            rounded,
            gain,
            sum,
            output,
        })
    }
}
