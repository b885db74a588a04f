//! Operators and their attributes.

use crate::{Attribute, DataType, Graph, Node, Tensor, ValueId};

/// The domain of ONNX Runtime's own operators.
pub const MICROSOFT_DOMAIN: &str = "com.microsoft";

impl Attribute {
    /// A string attribute that holds this text.
    pub fn string(text: &str) -> Self {
        Self::String(text.as_bytes().to_vec())
    }

    pub(crate) fn tensors(&self) -> &[Tensor] {
        match self {
            Self::Tensor(tensor) => std::slice::from_ref(tensor),
            Self::Tensors(tensors) => tensors,
            _ => &[],
        }
    }

    pub(crate) fn subgraphs(&self) -> &[Graph] {
        match self {
            Self::Graph(graph) => std::slice::from_ref(graph),
            Self::Graphs(graphs) => graphs,
            _ => &[],
        }
    }
}

impl Node {
    /// A standard operator with no inputs, outputs or attributes yet.
    pub fn new(op_type: &str, name: &str) -> Self {
        Self { name: name.to_owned(), op_type: op_type.to_owned(), ..Self::default() }
    }

    /// Takes the operator from another set, such as [`MICROSOFT_DOMAIN`].
    pub fn in_domain(mut self, domain: &str) -> Self {
        domain.clone_into(&mut self.domain);
        self
    }

    /// Sets all its inputs. `None` leaves an optional one out.
    pub fn with_inputs<V: Into<Option<ValueId>>>(
        mut self,
        ids: impl IntoIterator<Item = V>,
    ) -> Self {
        self.inputs = ids.into_iter().map(Into::into).collect();
        self
    }

    /// Sets all its outputs. `None` leaves an optional one out.
    pub fn with_outputs<V: Into<Option<ValueId>>>(
        mut self,
        ids: impl IntoIterator<Item = V>,
    ) -> Self {
        self.outputs = ids.into_iter().map(Into::into).collect();
        self
    }

    /// Sets one attribute, in place of any of that name.
    pub fn with_attribute(mut self, name: &str, attribute: Attribute) -> Self {
        self.attributes.insert(name.to_owned(), attribute);
        self
    }

    /// The input at this position, unless it is left out.
    pub fn input(&self, index: usize) -> Option<ValueId> {
        self.inputs.get(index).copied().flatten()
    }

    /// The output at this position, unless it is left out.
    pub fn output(&self, index: usize) -> Option<ValueId> {
        self.outputs.get(index).copied().flatten()
    }

    /// Everything the node reads: its inputs, then what its subgraphs take from outside.
    pub fn reads(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.inputs.iter().flatten().chain(&self.captures).copied()
    }

    /// The outputs that are not left out.
    pub fn writes(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.outputs.iter().flatten().copied()
    }

    /// The attribute of this name, if it is there and is an integer.
    pub fn int(&self, name: &str) -> Option<i64> {
        match self.attributes.get(name)? {
            Attribute::Int(value) => Some(*value),
            _ => None,
        }
    }

    /// The attribute of this name, if it is there and is a float.
    pub fn float(&self, name: &str) -> Option<f32> {
        match self.attributes.get(name)? {
            Attribute::Float(value) => Some(*value),
            _ => None,
        }
    }

    /// The attribute of this name, if it is there and is a list of integers.
    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        match self.attributes.get(name)? {
            Attribute::Ints(values) => Some(values),
            _ => None,
        }
    }

    /// Whether it is a QuantizeLinear, the standard one or ONNX Runtime's.
    pub fn is_quantize(&self) -> bool {
        self.op_type == "QuantizeLinear"
    }

    /// Whether it is a DequantizeLinear, the standard one or ONNX Runtime's.
    pub fn is_dequantize(&self) -> bool {
        self.op_type == "DequantizeLinear"
    }

    /// The type that it gives, if it is a Cast.
    pub fn cast_type(&self) -> Option<DataType> {
        let to = self.int("to").filter(|_| self.op_type == "Cast")?;
        to.try_into().ok().map(DataType)
    }

    /// Whether the node only passes on, reshapes or picks among the tokens of its first input.
    /// A Reshape keeps channels together where those before and after it are equally many, which
    /// the caller sees from the weights on either side.
    pub fn keeps_channels(&self, graph: &Graph) -> bool {
        match self.op_type.as_str() {
            "Identity" | "Reshape" | "Flatten" => true,
            "Dropout" => self.input(2).is_none(),
            "Cast" => self.cast_type() == Some(DataType::F32),
            "Slice" => {
                let axes = self.input(3).and_then(|axes| graph.constant_ints(axes));
                axes.is_some_and(|axes| axes.iter().all(|axis| [0, 1, -2].contains(axis)))
            }
            _ => false,
        }
    }

    /// The graphs in its attributes, such as the two branches of an `If`.
    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.values().flat_map(Attribute::subgraphs)
    }
}
