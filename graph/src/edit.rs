//! Building and editing. Every edit keeps the producer, consumer and name indexes current.

use std::sync::Arc;

use crate::{Attribute, Error, Graph, Node, NodeId, Result, Tensor, TensorType, Value, ValueId};

fn unused_name(wanted: &str, taken: impl Fn(&str) -> bool) -> String {
    let mut name = wanted.to_owned();
    let mut suffix = 1;
    while taken(&name) {
        suffix += 1;
        name = format!("{wanted}_{suffix}");
    }
    name
}

impl Graph {
    /// Adds a value that nothing writes yet. A name that is taken gets a number.
    pub fn add_value(&mut self, name: &str) -> ValueId {
        let name = unused_name(name, |name| {
            name.is_empty()
                || self.value_names.contains_key(name)
                || self.nested_names.contains(name)
        });
        self.value_named(&name)
    }

    /// The value of exactly this name, added if it is new.
    pub fn value_named(&mut self, name: &str) -> ValueId {
        self.find_value(name).unwrap_or_else(|| {
            let id = ValueId(self.values.len());
            let name = Arc::<str>::from(name);
            self.values.push(Value { name: name.clone(), ..Value::default() });
            self.value_names.insert(name, id);
            id
        })
    }

    /// Adds a value that callers feed, after the other inputs. A name that is taken gets a number.
    pub fn add_input(&mut self, name: &str, declared: TensorType) -> ValueId {
        let id = self.add_value(name);
        self.set_type(id, Some(declared));
        self.inputs.push(id);
        id
    }

    /// Makes a value a graph output under the given name.
    pub fn add_output(&mut self, id: ValueId, name: &str, declared: TensorType) -> Result<()> {
        self.rename(id, name)?;
        self.set_type(id, Some(declared));
        self.outputs.push(id);
        Ok(())
    }

    /// Replaces the list of values that callers feed.
    pub fn set_inputs(&mut self, inputs: Vec<ValueId>) {
        self.inputs = inputs;
    }

    /// Replaces the list of values that a run gives back. [`Self::prune`] drops what that frees.
    pub fn set_outputs(&mut self, outputs: Vec<ValueId>) {
        self.outputs = outputs;
    }

    /// Declares a value's type and shape, or with `None` forgets them.
    pub fn set_type(&mut self, id: ValueId, declared: Option<TensorType>) {
        match declared {
            Some(declared) => self.values[id.0].declare(declared),
            None => self.values[id.0].info = None,
        }
    }

    /// Adds an initializer.
    pub fn constant(&mut self, name: &str, tensor: Tensor) -> ValueId {
        let id = self.add_value(name);
        self.set_initializer(id, tensor);
        id
    }

    /// Stores a tensor in a value, for all its readers. On a graph input it is the default.
    pub fn set_initializer(&mut self, id: ValueId, tensor: Tensor) {
        self.values[id.0].initializer = Some(tensor);
    }

    /// Adds a standard operator with one output, and returns that output.
    pub fn op<'a>(
        &mut self,
        op_type: &str,
        name: &str,
        inputs: impl IntoIterator<Item = ValueId>,
        attributes: impl IntoIterator<Item = (&'a str, Attribute)>,
    ) -> ValueId {
        let mut node = Node::new(op_type, name).with_inputs(inputs);
        node.attributes = attributes.into_iter().map(|(key, value)| (key.into(), value)).collect();
        let output = self.add_value(&format!("{name}/output"));
        self.insert(node.with_outputs([output]));
        output
    }

    /// Adds any node. A name that is taken gets a number; an empty one stays empty.
    pub fn add_node(&mut self, node: Node) -> Result<NodeId> {
        self.check_outputs(&node, None)?;
        Ok(self.insert(node))
    }

    /// Puts another node, or a changed copy, under an existing id.
    pub fn replace_node(&mut self, id: NodeId, mut node: Node) -> Result<()> {
        self.check_outputs(&node, Some(id))?;
        if node.name != self.node(id).name {
            node.name = self.claim_node_name(&node.name);
        }
        self.remove_node(id);
        self.nodes[id.0] = Arc::new(node);
        self.link(id);
        Ok(())
    }

    /// Removes a node. Its outputs stay, for another node to write.
    pub fn remove_node(&mut self, id: NodeId) {
        if std::mem::replace(&mut self.removed[id.0], true) {
            return;
        }
        let node = &self.nodes[id.0];
        for value in node.reads() {
            self.values[value.0].consumers.retain(|consumer| *consumer != id);
        }
        for value in node.writes() {
            self.values[value.0].producer = None;
        }
    }

    /// Points one input of a node at another value.
    pub fn set_input(&mut self, id: NodeId, index: usize, value: ValueId) {
        self.remove_node(id);
        let inputs = &mut Arc::make_mut(&mut self.nodes[id.0]).inputs;
        inputs.resize(inputs.len().max(index + 1), None);
        inputs[index] = Some(value);
        self.link(id);
    }

    /// Makes every node that reads `old` read `new`. Graph outputs keep `old`.
    pub fn replace_uses(&mut self, old: ValueId, new: ValueId) -> Result<()> {
        self.refuse_captured(old)?;
        for id in self.value(old).consumers.clone() {
            self.remove_node(id);
            let inputs = Arc::make_mut(&mut self.nodes[id.0]).inputs.iter_mut().flatten();
            inputs.filter(|input| **input == old).for_each(|input| *input = new);
            self.link(id);
        }
        Ok(())
    }

    /// Passes a node's output through `step` on the way to all its readers, graph outputs included.
    /// What the producer now writes becomes the first input of `step`.
    pub fn insert_after(&mut self, value: ValueId, mut step: Node) -> Result<NodeId> {
        let name = self.value(value).name.clone();
        let Some(producer) = self.value(value).producer else {
            return Err(Error::Invalid(format!("no node writes `{name}`")));
        };
        let earlier = self.add_value(&format!("{}/input", step.name));
        let mut changed = self.node(producer).clone();
        let outputs = changed.outputs.iter_mut().flatten();
        outputs.filter(|output| **output == value).for_each(|output| *output = earlier);
        self.replace_node(producer, changed)?;
        step.inputs.insert(0, Some(earlier));
        self.add_node(step.with_outputs([value]))
    }

    /// Gives a value exactly this name. Fails if it is taken, or if a subgraph reads the old one.
    pub fn rename(&mut self, id: ValueId, name: &str) -> Result<()> {
        if self.value(id).name() == name {
            return Ok(());
        }
        self.refuse_captured(id)?;
        if self.value_names.contains_key(name) || self.nested_names.contains(name) {
            return Err(Error::Invalid(format!("the name `{name}` is taken")));
        }
        let old = std::mem::replace(&mut self.values[id.0].name, name.into());
        self.value_names.remove(&old);
        self.value_names.insert(name.into(), id);
        Ok(())
    }

    /// Removes the nodes and initializers that no graph output depends on.
    pub fn prune(&mut self) {
        let needed = self.ancestors(&self.outputs, |_| false);
        for id in (0..self.nodes.len()).map(NodeId).filter(|id| !needed.contains(id)) {
            self.remove_node(id);
        }
        for (index, value) in self.values.iter_mut().enumerate() {
            let id = ValueId(index);
            let unused = value.consumers.is_empty() && value.producer.is_none();
            if unused && !self.inputs.contains(&id) && !self.outputs.contains(&id) {
                (value.initializer, value.info) = (None, None);
            }
        }
    }

    fn refuse_captured(&self, id: ValueId) -> Result<()> {
        let value = self.value(id);
        if value.consumers.iter().any(|node| self.node(*node).captures.contains(&id)) {
            return Err(Error::Invalid(format!("a subgraph reads `{}` by name", value.name)));
        }
        Ok(())
    }

    fn check_outputs(&self, node: &Node, replacing: Option<NodeId>) -> Result<()> {
        for value in node.writes().map(|id| self.value(id)) {
            if value.initializer.is_some() || value.producer.is_some_and(|id| Some(id) != replacing)
            {
                return Err(Error::Invalid(format!("`{}` is written twice", value.name)));
            }
        }
        Ok(())
    }

    fn claim_node_name(&mut self, wanted: &str) -> String {
        let name = unused_name(wanted, |name| !name.is_empty() && self.node_names.contains(name));
        self.node_names.insert(name.as_str().into());
        name
    }

    fn insert(&mut self, mut node: Node) -> NodeId {
        node.name = self.claim_node_name(&node.name);
        let id = NodeId(self.nodes.len());
        self.nodes.push(Arc::new(node));
        self.removed.push(true);
        self.link(id);
        id
    }

    fn link(&mut self, id: NodeId) {
        let mut node = std::mem::take(&mut self.nodes[id.0]);
        let mut captures = Vec::new();
        for inner in node.subgraphs() {
            captures
                .extend(inner.free_values().map(|free| self.value_named(&inner.value(free).name)));
            self.nested_names.extend(inner.value_names.keys().chain(&inner.nested_names).cloned());
        }
        Arc::make_mut(&mut node).captures = captures;
        for value in node.reads() {
            let consumers = &mut self.values[value.0].consumers;
            // A node's reads are linked together, so a repeat can only be the last entry.
            if consumers.last() != Some(&id) {
                consumers.push(id);
            }
        }
        for value in node.writes() {
            self.values[value.0].producer = Some(id);
        }
        self.nodes[id.0] = node;
        self.removed[id.0] = false;
    }
}
