//! Normalizations over the last axis, as one fused operator or spelled out in arithmetic.

use crate::{DataType, Graph, Node, NodeId, Tensor, ValueId};

/// How a norm scales a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// RMSNorm: divides by the root mean square.
    Rms,
    /// LayerNorm: takes the mean out first.
    Layer,
}

/// One input of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    /// The node that reads.
    pub node: NodeId,
    /// The position among that node's inputs.
    pub index: usize,
}

impl Slot {
    /// The constant that this input reads, if it reads one.
    pub fn constant(self, graph: &Graph) -> Option<&Tensor> {
        graph.constant_value(graph.node(self.node).input(self.index)?)
    }
}

/// `output = normalize(sum of inputs + input_bias) * gain + bias`.
#[derive(Clone, Debug)]
pub struct Norm {
    /// RMSNorm or LayerNorm.
    pub kind: NormKind,
    /// One value, or two where a fused operator also adds the residual.
    pub inputs: Vec<ValueId>,
    /// A vector that a fused operator adds before it normalizes.
    pub input_bias: Option<Slot>,
    /// What is normalized, where a fused operator gives that out too.
    pub sum: Option<ValueId>,
    /// The learned vector that multiplies each channel.
    pub gain: Slot,
    /// The learned vector that is added last, if there is one.
    pub bias: Option<Slot>,
    /// The normalized value, after gain and bias.
    pub output: ValueId,
    /// Nothing outside these nodes reads what passes between them.
    pub nodes: Vec<NodeId>,
}

/// The norms with a constant gain, in the order they run.
pub fn find_norms(graph: &Graph) -> Vec<Norm> {
    let order = graph.topological_order().unwrap_or_default();
    let found =
        order.into_iter().filter_map(|id| fused(graph, id).or_else(|| spelled_out(graph, id)));
    found.filter(|norm| has_constant_vectors(graph, norm) && is_closed(graph, norm)).collect()
}

fn has_constant_vectors(graph: &Graph, norm: &Norm) -> bool {
    let slots = [Some(norm.gain), norm.bias, norm.input_bias];
    slots
        .into_iter()
        .flatten()
        .all(|slot| slot.constant(graph).is_some_and(|t| t.dims().len() == 1))
}

fn is_closed(graph: &Graph, norm: &Norm) -> bool {
    let written = norm.nodes.iter().flat_map(|id| graph.node(*id).writes());
    written.filter(|value| *value != norm.output && Some(*value) != norm.sum).all(|value| {
        let inside =
            |reader: &NodeId| norm.nodes.contains(reader) || graph.node(*reader).op_type == "Shape";
        !graph.outputs().contains(&value) && graph.value(value).consumers().iter().all(inside)
    })
}

fn fused(graph: &Graph, id: NodeId) -> Option<Norm> {
    let node = graph.node(id);
    let (kind, addends, bias, input_bias) = match node.op_type.as_str() {
        "SimplifiedLayerNormalization" | "RMSNormalization" => (NormKind::Rms, 1, None, None),
        "LayerNormalization" => (NormKind::Layer, 1, Some(2), None),
        "SkipSimplifiedLayerNormalization" => (NormKind::Rms, 2, None, Some(3)),
        "SkipLayerNormalization" => (NormKind::Layer, 2, Some(3), Some(4)),
        _ => return None,
    };
    // A gain of rank one, which is checked later, leaves the last axis as the only valid one.
    let slot = |index: usize| node.input(index).map(|_| Slot { node: id, index });
    Some(Norm {
        kind,
        inputs: (0..addends).map(|index| node.input(index)).collect::<Option<_>>()?,
        input_bias: input_bias.and_then(slot),
        sum: node.output(3),
        gain: slot(addends)?,
        bias: bias.and_then(slot),
        output: node.output(0)?,
        nodes: vec![id],
    })
}

/// Follows a chain of single readers, collecting the nodes.
struct Chain<'a> {
    graph: &'a Graph,
    nodes: Vec<NodeId>,
    value: ValueId,
}

impl<'a> Chain<'a> {
    /// Steps over the next node if it is of this type.
    fn step(&mut self, op_type: &str) -> Option<&'a Node> {
        let readers = self.graph.value(self.value).consumers().iter().copied();
        let mut readers = readers.filter(|id| self.graph.node(*id).op_type != "Shape");
        let (Some(id), None) = (readers.next(), readers.next()) else { return None };
        let node = Some(self.graph.node(id)).filter(|node| node.op_type == op_type)?;
        self.value = node.output(0)?;
        self.nodes.push(id);
        Some(node)
    }

    /// Steps over an operation with a constant, and returns where that constant is.
    fn step_with_constant(&mut self, op_type: &str) -> Option<Slot> {
        let before = self.value;
        let index = usize::from(self.step(op_type)?.input(0) == Some(before));
        let slot = Slot { node: *self.nodes.last()?, index };
        if slot.constant(self.graph).is_none() {
            self.nodes.pop();
            self.value = before;
            return None;
        }
        Some(slot)
    }
}

fn is_mean_of_last_axis(graph: &Graph, node: &Node) -> bool {
    let axes =
        node.ints("axes").map(<[i64]>::to_vec).or_else(|| graph.constant_ints(node.input(1)?));
    node.op_type == "ReduceMean" && node.int("keepdims") != Some(0) && axes == Some(vec![-1])
}

/// Matches `x / sqrt(mean(x * x) + epsilon) * gain`, starting from the square.
fn spelled_out(graph: &Graph, square: NodeId) -> Option<Norm> {
    let node = graph.node(square);
    let x = node.input(0)?;
    let is_square = match node.op_type.as_str() {
        "Pow" => graph.constant_scalar(node.input(1)?) == Some(2.0),
        "Mul" => node.input(1) == Some(x),
        _ => false,
    };
    let mut chain =
        Chain { graph, nodes: vec![square], value: node.output(0).filter(|_| is_square)? };
    chain.step("ReduceMean").filter(|mean| is_mean_of_last_axis(graph, mean))?;
    chain
        .step_with_constant("Add")?
        .constant(graph)
        .filter(|epsilon| epsilon.element_count() == 1)?;
    chain.step("Sqrt")?;
    let divide = chain.step("Div").or_else(|| chain.step("Reciprocal"))?;
    if divide.input(0) != Some(x) {
        if divide.op_type == "Div" {
            graph.constant_scalar(divide.input(0)?)?;
        }
        chain.step("Mul").filter(|scale| scale.inputs.contains(&Some(x)))?;
    }
    while let Some(cast) = chain.step("Cast") {
        cast.cast_type().filter(|to| *to == DataType::F32)?;
    }
    let gain = chain.step_with_constant("Mul")?;
    let bias = chain.step_with_constant("Add");

    let Chain { mut nodes, value: output, .. } = chain;
    let (kind, input) = match mean_removal(graph, x) {
        Some((input, removal)) => {
            nodes.extend(removal);
            (NormKind::Layer, input)
        }
        None => (NormKind::Rms, x),
    };
    Some(Norm { kind, inputs: vec![input], input_bias: None, sum: None, gain, bias, output, nodes })
}

/// Matches `centred = x - mean(x)`, and returns `x` with the two nodes.
fn mean_removal(graph: &Graph, centred: ValueId) -> Option<(ValueId, [NodeId; 2])> {
    let subtract = graph.value(centred).producer()?;
    let node = Some(graph.node(subtract)).filter(|node| node.op_type == "Sub")?;
    let (x, mean) = (node.input(0)?, graph.value(node.input(1)?).producer()?);
    let matches =
        is_mean_of_last_axis(graph, graph.node(mean)) && graph.node(mean).input(0) == Some(x);
    matches.then_some((x, [subtract, mean]))
}
