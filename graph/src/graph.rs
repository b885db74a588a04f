//! Reading a graph: its nodes, values and constants. Edits are in `edit`.

use crate::{Attribute, Graph, Node, NodeId, Tensor, Value, ValueId};

impl Graph {
    /// A graph with no nodes or values.
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    /// The node with this id, which must come from this graph or a copy of it.
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }

    /// The value with this id, which must come from this graph or a copy of it.
    pub fn value(&self, id: ValueId) -> &Value {
        &self.values[id.0]
    }

    /// The nodes in the order they were added, which need not be an order they can run in.
    pub fn nodes(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        let all = self.nodes.iter().enumerate();
        all.filter(|(index, _)| !self.removed[*index]).map(|(index, node)| (NodeId(index), &**node))
    }

    /// Every value that was ever added, including those that nothing uses any more.
    pub fn values(&self) -> impl Iterator<Item = (ValueId, &Value)> {
        self.values.iter().enumerate().map(|(index, value)| (ValueId(index), value))
    }

    /// What a caller feeds, in order.
    pub fn inputs(&self) -> &[ValueId] {
        &self.inputs
    }

    /// What a run gives back, in order.
    pub fn outputs(&self) -> &[ValueId] {
        &self.outputs
    }

    /// The value of this name, not looking into subgraphs.
    pub fn find_value(&self, name: &str) -> Option<ValueId> {
        self.value_names.get(name).copied()
    }

    /// The node that writes a value; `None` for an input or an initializer.
    pub fn producer(&self, id: ValueId) -> Option<&Node> {
        self.value(id).producer.map(|producer| self.node(producer))
    }

    /// The node that writes a value, if its operator type is `op_type`.
    pub fn producer_of_type(&self, id: ValueId, op_type: &str) -> Option<&Node> {
        self.producer(id).filter(|node| node.op_type == op_type)
    }

    /// The one node that reads a value, if nothing else does and it is not a graph output.
    pub fn sole_consumer(&self, id: ValueId) -> Option<NodeId> {
        match self.value(id).consumers() {
            [only] if !self.outputs.contains(&id) => Some(*only),
            _ => None,
        }
    }

    /// The tensor behind an initializer that no caller can override, or behind a Constant node.
    pub fn constant_value(&self, id: ValueId) -> Option<&Tensor> {
        match self.producer(id) {
            None => self.value(id).initializer().filter(|_| !self.inputs.contains(&id)),
            Some(node) if node.op_type == "Constant" => match node.attributes.get("value")? {
                Attribute::Tensor(tensor) => Some(tensor),
                _ => None,
            },
            Some(_) => None,
        }
    }

    /// A short integer constant, such as a shape or a list of axes.
    pub fn constant_ints(&self, id: ValueId) -> Option<Vec<i64>> {
        self.constant_value(id).filter(|tensor| tensor.byte_len() <= 1024)?.to_i64().ok()
    }

    /// A float constant of one element.
    pub fn constant_scalar(&self, id: ValueId) -> Option<f32> {
        let tensor = self.constant_value(id).filter(|tensor| tensor.element_count() == 1)?;
        tensor.to_f32().ok()?.first().copied()
    }

    /// The size of all initializers, those of subgraphs included.
    pub fn weight_bytes(&self) -> u64 {
        let own = self.values.iter().filter_map(Value::initializer).map(|t| t.byte_len() as u64);
        let nested = self.nodes().flat_map(|(_, node)| node.subgraphs()).map(Self::weight_bytes);
        own.chain(nested).sum()
    }

    /// Values that are read here but defined nowhere here: a subgraph's uses of its outer graph.
    pub fn free_values(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.values().filter_map(|(id, value)| {
            let defined = value.producer.is_some() || value.initializer.is_some();
            let read = || !value.consumers.is_empty() || self.outputs.contains(&id);
            (!defined && read() && !self.inputs.contains(&id)).then_some(id)
        })
    }
}
