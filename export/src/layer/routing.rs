//! Sends each token to its chosen experts, and brings their answers back.
//!
//! The pairs of a token and an expert are sorted by expert, so one Split hands every expert its
//! rows, which may be none, and one Concat collects them. All but the experts' own MatMuls then runs
//! once for all of them, and an idle expert costs two empty nodes.

use ortq_graph::{Attribute, DataType, Node, Tensor, ValueId};

use crate::builder::{Builder, cast_to};
use crate::error::Result;

/// Sorted rows are `[1, pairs, channels]`. With two axes, ONNX Runtime would merge a MatMul and its
/// bias into a float Gemm before it looks for integer kernels.
const ROWS: (&str, Attribute) = ("axis", Attribute::Int(1));

/// The `count` largest along the last axis, or the smallest, in order, and where they were.
pub(super) fn top(
    builder: &mut Builder,
    name: &str,
    x: ValueId,
    count: ValueId,
    largest: bool,
) -> Result<[ValueId; 2]> {
    let outputs = builder.outputs(name, 2);
    let node = Node::new("TopK", name).with_inputs([x, count]).with_outputs(outputs.clone());
    builder.graph.add_node(node.with_attribute("largest", Attribute::Int(largest.into())))?;
    Ok([outputs[0], outputs[1]])
}

pub(super) struct Routing {
    name: String,
    experts: usize,
    /// For each sorted row, its token.
    tokens: ValueId,
    /// For each expert, how many rows it has.
    counts: ValueId,
    /// For each token and each of its choices, the sorted row.
    rows: ValueId,
}

impl Routing {
    /// `chosen` is `[batch, tokens, each]`, and holds numbers under `experts`.
    pub fn new(
        builder: &mut Builder,
        name: &str,
        chosen: ValueId,
        [each, experts]: [usize; 2],
    ) -> Result<Self> {
        let step = |step: &str| format!("{name}/{step}");
        let flat =
            builder.with_constant("Reshape", &step("pairs"), chosen, Tensor::vector([-1i64]));
        let pairs = builder.graph.op("Shape", &step("pair_count"), [flat], []);
        let [_, order] = top(builder, &step("sort"), flat, pairs, false)?;
        let tokens =
            builder.with_constant("Div", &step("tokens"), order, Tensor::scalar(each as i64));
        let [_, rows] = top(builder, &step("unsort"), order, pairs, false)?;
        let shape = builder.graph.op("Shape", &step("shape"), [chosen], []);
        let rows = builder.graph.op("Reshape", &step("rows"), [rows, shape], []);

        let numbers = Tensor::from_values([experts, 1], (0..experts as i64).collect())?;
        let hits = builder.with_constant("Equal", &step("is_chosen"), flat, numbers);
        let hits = builder.graph.op("Cast", &step("hits"), [hits], [cast_to(DataType::I64)]);
        let axis = builder.graph.constant(&step("pair_axis"), Tensor::vector([1i64]));
        let flatten = ("keepdims", Attribute::Int(0));
        let counts = builder.graph.op("ReduceSum", &step("counts"), [hits, axis], [flatten]);
        Ok(Self { name: name.to_owned(), experts, tokens, counts, rows })
    }

    fn step(&self, step: &str) -> String {
        format!("{}/{step}", self.name)
    }

    /// The sorted rows of `x`, which is `[batch, tokens, hidden]`.
    pub fn dispatch(&self, builder: &mut Builder, x: ValueId) -> ValueId {
        let shape = Tensor::vector([1, -1, builder.hidden as i64]);
        let all = builder.with_constant("Reshape", &self.step("all_tokens"), x, shape);
        builder.graph.op("Gather", &self.step("dispatch"), [all, self.tokens], [ROWS])
    }

    /// Gives each expert's rows to `apply` with the expert's number, and joins the results.
    pub fn each_expert(
        &self,
        builder: &mut Builder,
        step: &str,
        sorted: ValueId,
        mut apply: impl FnMut(&mut Builder, usize, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let name = self.step(&format!("{step}_split"));
        let parts = builder.outputs(&name, self.experts);
        let split = Node::new("Split", &name).with_inputs([sorted, self.counts]);
        builder.graph.add_node(split.with_outputs(parts.clone()).with_attribute(ROWS.0, ROWS.1))?;
        let results = parts.into_iter().enumerate().map(|(expert, x)| apply(builder, expert, x));
        let results = results.collect::<Result<Vec<_>>>()?;
        Ok(builder.graph.op("Concat", &self.step(&format!("{step}_join")), results, [ROWS]))
    }

    /// Each token's rows of `sorted`, summed by its `weights`, which are `[batch, tokens, each]`.
    pub fn combine(&self, builder: &mut Builder, sorted: ValueId, weights: ValueId) -> ValueId {
        let hidden = builder.hidden;
        let matrix = Tensor::vector([-1, hidden as i64]);
        let sorted = builder.with_constant("Reshape", &self.step("answers"), sorted, matrix);
        let answers = builder.graph.op("Gather", &self.step("collect"), [sorted, self.rows], []);
        let axis = Tensor::vector([2i64]);
        let weights = builder.with_constant("Unsqueeze", &self.step("weight_rows"), weights, axis);
        let sums = builder.graph.op("MatMul", &self.step("combine"), [weights, answers], []);
        builder.reshape_tokens(&self.step("combined"), sums, &[hidden])
    }
}
