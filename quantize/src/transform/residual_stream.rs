//! Finds the residual stream, and all that writes or reads it.
//!
//! A rotation commutes with sums and with norms that have no gain. So the stream can be rotated
//! if only linear layers, tables and constants write it, and only linear layers read it, through
//! norms. On the way a token's row may be scaled as a whole, sent to experts, or mixed with others.

use std::collections::{BTreeMap, HashSet};

use ortq_graph::{Graph, Node, NodeId, Norm, Slot, ValueId};

use crate::experts::picks_rows;
use crate::float_model::{FloatModel, LayerId};
use crate::trace::reads_only_shape;

#[derive(Default)]
pub(super) struct ResidualStream {
    pub width: usize,
    pub writers: Vec<LayerId>,
    /// Tables and biases, whose last axis is the stream's.
    pub constants: Vec<Slot>,
    /// By index among the graph's norms: the layers that read each.
    pub readers: BTreeMap<usize, Vec<LayerId>>,
}

struct Search<'a> {
    float_model: &'a FloatModel<'a>,
    graph: &'a Graph,
    norms: &'a [Norm],
    pending: Vec<ValueId>,
    passed: HashSet<NodeId>,
    /// The inputs of passed nodes that are not the stream.
    steering: Vec<(NodeId, ValueId)>,
    stream: ResidualStream,
}

/// The stream that the last norm reads, or why it cannot be rotated.
pub(super) fn find(float_model: &FloatModel, norms: &[Norm]) -> Result<ResidualStream, String> {
    let graph = float_model.graph();
    let last = norms.last().ok_or("the graph has no norm with a constant weight")?;
    let stream = ResidualStream {
        width: last.gain.constant(graph).map_or(0, |gain| gain.element_count()),
        ..ResidualStream::default()
    };
    let mut search = Search {
        float_model,
        graph,
        norms,
        pending: last.inputs.clone(),
        passed: HashSet::new(),
        steering: Vec::new(),
        stream,
    };
    let mut seen = HashSet::new();
    while let Some(value) = search.pending.pop() {
        if seen.insert(value) {
            search.check_writer(value)?;
            search.check_readers(value)?;
        }
    }
    // What picks, scales or mixes the stream's rows must not itself be rotated.
    match search.steering.iter().find(|(_, value)| seen.contains(value)) {
        Some(&(id, _)) => Err(search.obstacle(id, "multiplies by the residual stream")),
        None => Ok(search.stream),
    }
}

/// Which input of a Mul or Div is scaled by one number, or by one for each token such as a mask's.
fn scaled_input(graph: &Graph, node: &Node) -> Option<usize> {
    let is_factor = |index| {
        let Some(mut factor) = node.input(index) else { return false };
        while let Some(input) = graph
            .producer(factor)
            .filter(|node| node.op_type == "Cast")
            .and_then(|cast| cast.input(0))
        {
            factor = input;
        }
        let widened = graph.producer_of_type(factor, "Unsqueeze");
        let axes = widened.and_then(|node| graph.constant_ints(node.input(1)?));
        graph.constant_scalar(factor).is_some() || axes == Some(vec![-1])
    };
    match node.op_type.as_str() {
        "Mul" if is_factor(0) => Some(1),
        "Mul" | "Div" if is_factor(1) => Some(0),
        _ => None,
    }
}

impl Search<'_> {
    fn obstacle(&self, id: NodeId, does: &str) -> String {
        let node = self.graph.node(id);
        format!("`{}` ({}) {does}", node.name, node.op_type)
    }

    fn check_writer(&mut self, value: ValueId) -> Result<(), String> {
        let name = self.graph.value(value).name();
        let id = self
            .graph
            .value(value)
            .producer()
            .ok_or_else(|| format!("`{name}` enters the residual stream"))?;
        if let Some(norm) = self.norms.iter().position(|norm| norm.sum == Some(value)) {
            return self.add_norm(norm);
        }
        if let Some(layer) = self
            .float_model
            .layer_at(id)
            .filter(|layer| self.float_model.layers[*layer].outputs == self.stream.width)
        {
            self.stream.writers.push(layer);
            return Ok(());
        }
        let node = self.graph.node(id);
        let is_lookup = node.op_type == "Gather" && node.int("axis").unwrap_or(0) == 0;
        if is_lookup && self.add_constant(Slot { node: id, index: 0 }) || self.pass_through(id) {
            return Ok(());
        }
        Err(self.obstacle(id, "writes the residual stream, and is not a linear layer"))
    }

    fn check_readers(&mut self, value: ValueId) -> Result<(), String> {
        if self.graph.outputs().contains(&value) {
            return Err(format!(
                "the residual stream is the output `{}`",
                self.graph.value(value).name()
            ));
        }
        for &id in self.graph.value(value).consumers() {
            if let Some(norm) = self.norms.iter().position(|norm| norm.nodes.contains(&id)) {
                self.add_norm(norm)?;
            } else if !reads_only_shape(self.graph.node(id)) && !self.pass_through(id) {
                return Err(self.obstacle(id, "reads the residual stream, and is not a norm"));
            }
        }
        Ok(())
    }

    fn add_constant(&mut self, slot: Slot) -> bool {
        let fits = slot
            .constant(self.graph)
            .is_some_and(|tensor| tensor.dims().last() == Some(&self.stream.width));
        self.stream.constants.extend(fits.then_some(slot));
        fits
    }

    /// Takes in a node that commutes with a rotation: all on both sides of it is the stream.
    fn pass_through(&mut self, id: NodeId) -> bool {
        if !self.passed.insert(id) {
            return true;
        }
        let (graph, node) = (self.graph, self.graph.node(id));
        let is_computed = |index| {
            node.input(index).is_some_and(|input| graph.producer(input).is_some())
                && Slot { node: id, index }.constant(graph).is_none()
        };
        let carried = match (node.op_type.as_str(), scaled_input(graph, node)) {
            (_, Some(scaled)) => scaled..scaled + 1,
            ("Add", _) => 0..2,
            // Were these the channels, its inputs and its output could not be equally wide.
            ("Concat", _) if matches!(node.int("axis"), Some(0 | 1)) => 0..node.inputs.len(),
            ("MatMul", _)
                if is_computed(0) && is_computed(1) && self.float_model.layer_at(id).is_none() =>
            {
                1..2
            }
            _ if node.keeps_channels(graph) || is_computed(0) && picks_rows(graph, node) => 0..1,
            _ => return false,
        };
        let others = (0..node.inputs.len()).filter(|index| !carried.contains(index));
        self.steering.extend(others.filter_map(|index| Some((id, node.input(index)?))));
        self.pending
            .extend(node.writes().filter(|_| node.op_type == "Split").chain(node.output(0)));
        carried.into_iter().all(|index| {
            let slot = Slot { node: id, index };
            slot.constant(graph).is_none().then(|| self.pending.extend(node.input(index))).is_some()
                || self.add_constant(slot)
        })
    }

    fn add_norm(&mut self, index: usize) -> Result<(), String> {
        if self.stream.readers.contains_key(&index) {
            return Ok(());
        }
        let norm = &self.norms[index];
        let fits = |slot: &Slot| {
            slot.constant(self.graph).is_some_and(|t| t.dims() == [self.stream.width])
        };
        if !fits(&norm.gain) || !norm.bias.iter().chain(&norm.input_bias).all(fits) {
            return Err(self
                .obstacle(norm.gain.node, "normalizes another width than the residual stream's"));
        }
        self.pending.extend(norm.inputs.iter().chain(&norm.sum));
        self.stream.constants.extend(norm.input_bias);

        let (mut layers, mut outputs) = (Vec::new(), vec![norm.output]);
        while let Some(value) = outputs.pop() {
            if self.graph.outputs().contains(&value) {
                return Err(self.obstacle(norm.gain.node, "gives a graph output"));
            }
            for &id in self.graph.value(value).consumers() {
                let node = self.graph.node(id);
                match self.float_model.layer_at(id) {
                    Some(layer) if self.float_model.layers[layer].inputs == self.stream.width => {
                        layers.push(layer)
                    }
                    _ if reads_only_shape(node) => {}
                    _ if node.keeps_channels(self.graph) => outputs.extend(node.output(0)),
                    _ if picks_rows(self.graph, node) => outputs.extend(node.writes()),
                    // A bias that was folded into the readers would no longer be scaled.
                    _ if norm.bias.is_none()
                        && scaled_input(self.graph, node).and_then(|index| node.input(index))
                            == Some(value) =>
                    {
                        outputs.extend(node.output(0))
                    }
                    _ => {
                        return Err(
                            self.obstacle(id, "reads a norm, and cannot take in the norm's weight")
                        );
                    }
                }
            }
        }
        self.stream.readers.insert(index, layers);
        Ok(())
    }
}
