//! Finds the nodes that a program can do. Any form that is not certain stays with ONNX Runtime.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use ortq_graph::grouped_attention;
use ortq_graph::{
    Attribute, Graph, MICROSOFT_DOMAIN, Node, NodeId, Norm, NormKind, Slot, Tensor, ValueId,
    find_norms,
};
use ortq_kernels::program::{Arithmetic, Constants, Function, Operation, RowOperation};

use super::attention;
use super::fusion::{Form, Forms, Fusion};
use super::pattern::Found;

/// A larger float matrix is better packed and shared among threads, as ONNX Runtime does.
const LARGEST_CONSTANT: usize = 1 << 18;

/// The fusion of each node that has one. `order` is one that the nodes can run in.
pub(super) fn find(graph: &Graph, order: &[NodeId], with_signed: bool) -> HashMap<NodeId, Fusion> {
    let matmuls = order.iter().filter_map(|&id| Found::at(graph, id));
    let matmuls = matmuls.filter(|matmul| with_signed || !matmul.is_static_and_signed);
    let mut matmuls: HashMap<_, _> = matmuls.map(|matmul| (matmul.last_node, matmul)).collect();
    let mut fusions = HashMap::new();
    if matmuls.is_empty() {
        return fusions;
    }
    let by_last_node = |norm: Norm| Some((graph.value(norm.output).producer()?, norm));
    let norms: HashMap<_, _> = find_norms(graph).into_iter().filter_map(by_last_node).collect();
    let mut matcher = Matcher {
        graph,
        forms: Forms::new(),
        frames: 0,
        constants: HashMap::new(),
        leading_axes: HashMap::new(),
    };
    for &id in order {
        let fusion = match (matmuls.remove(&id), norms.get(&id)) {
            (Some(matmul), _) => matcher.matmul(matmul),
            (None, Some(norm)) => matcher.norm(norm),
            (None, None) => matcher.node(graph.node(id)),
        };
        let Some(fusion) = fusion else { continue };
        for (value, form) in fusion.values().take(1) {
            matcher.forms.entry(value).or_insert_with(|| form.clone());
        }
        for (value, _, row) in &fusion.results {
            matcher.forms.insert(*value, Form { frame: fusion.frame(), row: row.clone() });
        }
        matcher.leading_axes.extend(fusion.leading_axes.map(|count| (fusion.frame(), count)));
        fusions.insert(id, fusion);
    }
    fusions
}

struct Matcher<'a> {
    graph: &'a Graph,
    forms: Forms,
    frames: usize,
    /// Layers share their Hadamard matrices, which so stay in the cache.
    constants: HashMap<ValueId, Constants>,
    /// How many leading axes each frame has, where a node in it has told.
    leading_axes: HashMap<usize, usize>,
}

impl<'a> Matcher<'a> {
    /// A small float32 constant, and its axes.
    fn constant(&mut self, value: ValueId) -> Option<(Constants, &'a [usize])> {
        let is_small = |tensor: &&Tensor| tensor.element_count() <= LARGEST_CONSTANT;
        let tensor = self.graph.constant_value(value).filter(is_small)?;
        let values = match self.constants.entry(value) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(tensor.to_vec::<f32>().ok()?.into()),
        };
        Some((values.clone(), tensor.dims()))
    }

    fn in_slot(&mut self, slot: Slot) -> Option<Constants> {
        Some(self.constant(self.graph.node(slot.node).input(slot.index)?)?.0)
    }

    /// The form of a value whose last axis must be `width`: the known one if it `suits`.
    fn entering(&mut self, value: ValueId, width: usize, suits: impl Fn(&[usize]) -> bool) -> Form {
        self.forms.get(&value).filter(|form| suits(&form.row)).cloned().unwrap_or_else(|| {
            self.frames += 1;
            Form { frame: self.frames, row: vec![width] }
        })
    }

    fn matmul(&mut self, matmul: Found) -> Option<Fusion> {
        let (inputs, outputs) = (matmul.inputs(), matmul.layout.outputs());
        let form = self.entering(matmul.activation, inputs, |row| row == [inputs]);
        let mut fusion = Fusion::of(matmul.activation, &form);
        // Its index is known once it is given a place among the packed weights.
        fusion.push(Operation::MatMul(0, matmul.layout), &[0])?;
        let output = self.graph.node(matmul.last_node).output(0)?;
        Some(Fusion { matmul: Some(matmul), ..fusion }.giving(output, vec![outputs]))
    }

    fn norm(&mut self, norm: &Norm) -> Option<Fusion> {
        let (epsilon, gain) = (self.epsilon(norm)?, self.in_slot(norm.gain)?);
        let (width, x) = (Some(gain.len()).filter(|width| *width > 1)?, norm.inputs[0]);
        let is_alone = norm.inputs.len() == 1;
        let form =
            self.entering(x, width, |row| row == [width] || is_alone && row.ends_with(&[width]));
        let (mut fusion, mut row) = (Fusion::of(x, &form), 0);
        for &skip in &norm.inputs[1..] {
            let skip = fusion.read(skip, self.entering(skip, width, |row| row == [width]));
            row = fusion.on_row(RowOperation::Join(Arithmetic::Add), &[row, skip])?;
        }
        if let Some(bias) = norm.input_bias {
            let biased = RowOperation::WithConstant(Arithmetic::Add, self.in_slot(bias)?);
            row = fusion.on_row(biased, &[row])?;
        }
        fusion.results.extend(norm.sum.map(|sum| (sum, row, form.row.clone())));
        let centres = norm.kind == NormKind::Layer;
        row = fusion.on_row(RowOperation::Normalize { centres, epsilon, gain }, &[row])?;
        if let Some(bias) = norm.bias {
            let bias = self.in_slot(bias)?.repeat(form.width() / width);
            fusion.on_row(RowOperation::WithConstant(Arithmetic::Add, bias.into()), &[row])?;
        }
        Some(fusion.giving(norm.output, form.row))
    }

    /// `None` for a norm that does more than a program's, or not in float32.
    fn epsilon(&mut self, norm: &Norm) -> Option<f32> {
        let graph = self.graph;
        let mut nodes = norm.nodes.iter().map(|&id| graph.node(id));
        if let [only] = norm.nodes[..] {
            let node = graph.node(only);
            let usual = if norm.inputs.len() > 1 { 1e-12 } else { 1e-5 };
            let is_plain = node.int("axis").is_none_or(|axis| axis == -1);
            return is_plain.then(|| node.float("epsilon").unwrap_or(usual));
        }
        let numerator = |node: &Node| graph.constant_scalar(node.input(0)?);
        let divisions = nodes.clone().filter(|node| node.op_type == "Div");
        let is_plain = divisions.filter_map(numerator).all(|numerator| numerator == 1.0);
        let padding = nodes.find(|node| node.op_type == "Add").filter(|_| is_plain)?;
        padding.reads().find_map(|value| self.constant(value))?.0.first().copied()
    }

    fn node(&mut self, node: &Node) -> Option<Fusion> {
        let standard = match (node.domain.as_str(), node.op_type.as_str()) {
            (MICROSOFT_DOMAIN, "RotaryEmbedding") => {
                return attention::rotary(self.graph, &self.forms, node);
            }
            (MICROSOFT_DOMAIN, "MultiHeadAttention") => {
                return attention::bidirectional(self.graph, &self.forms, node);
            }
            (MICROSOFT_DOMAIN, grouped_attention::OP_TYPE) => {
                return attention::grouped(self.graph, &self.forms, node);
            }
            ("", op_type) => op_type,
            _ => return None,
        };
        let function = match standard {
            "Add" | "Sum" => return self.arithmetic(node, Arithmetic::Add),
            "Sub" => return self.arithmetic(node, Arithmetic::Subtract),
            "Mul" => return self.arithmetic(node, Arithmetic::Multiply),
            "Div" => return self.arithmetic(node, Arithmetic::Divide),
            "MatMul" => return self.float_matmul(node),
            "Gather" => return self.gather(node),
            "Reshape" => return self.reshape(node),
            "Split" => return self.split(node),
            "Sigmoid" => Function::Sigmoid,
            "Tanh" => Function::Tanh,
            "Relu" => Function::Relu,
            "Gelu" => match node.attributes.get("approximate") {
                Some(Attribute::String(name)) if name == b"tanh" => Function::GeluByTanh,
                _ => Function::Gelu,
            },
            _ => return None,
        };
        self.on_row(node, node.input(0)?, RowOperation::Apply(function), None)
    }

    /// One operation on one value, which keeps its axes but perhaps for the `last`.
    fn on_row(
        &self,
        node: &Node,
        x: ValueId,
        operation: RowOperation,
        last: Option<usize>,
    ) -> Option<Fusion> {
        let form = self.forms.get(&x)?;
        let (mut fusion, mut axes) = (Fusion::of(x, form), form.row.clone());
        fusion.on_row(operation, &[0])?;
        *axes.last_mut()? = last.or(form.row.last().copied())?;
        Some(fusion.giving(node.output(0)?, axes))
    }

    fn arithmetic(&mut self, node: &Node, arithmetic: Arithmetic) -> Option<Fusion> {
        let [Some(mut x), Some(mut y)] = node.inputs[..] else { return None };
        let commutes = [Arithmetic::Add, Arithmetic::Multiply].contains(&arithmetic);
        if commutes && !self.forms.contains_key(&x) {
            (x, y) = (y, x);
        }
        let form = self.forms.get(&x)?.clone();
        if self.forms.get(&y) == Some(&form) {
            let mut fusion = Fusion::of(x, &form);
            let second = fusion.read(y, form.clone());
            fusion.on_row(RowOperation::Join(arithmetic), &[0, second])?;
            return Some(fusion.giving(node.output(0)?, form.row));
        }
        let (constants, axes) = self.constant(y)?;
        let fits = axes.is_empty() || axes == [1] || axes == form.row;
        self.on_row(node, x, RowOperation::WithConstant(arithmetic, constants), None)
            .filter(|_| fits)
    }

    /// The factors of a Hadamard transform, and the weights of outlier channels.
    fn float_matmul(&mut self, node: &Node) -> Option<Fusion> {
        let (left, right) = (node.input(0)?, node.input(1)?);
        if let Some(&inputs) = self.forms.get(&left).and_then(|form| form.row.last()) {
            let (matrix, &[rows, columns]) = self.constant(right)? else { return None };
            let operation =
                (rows == inputs).then_some(RowOperation::Multiply { matrix, columns })?;
            return self.on_row(node, left, operation, Some(columns));
        }
        let [.., size, block] = self.forms.get(&right)?.row[..] else { return None };
        let (matrix, _) = self.constant(left).filter(|(_, axes)| *axes == [size, size])?;
        self.on_row(node, right, RowOperation::MixBlocks { matrix, size, block }, None)
    }

    /// The form of a node's first input, if that has one axis a row and the node works along it.
    fn along_channels(&self, node: &Node) -> Option<&Form> {
        let form = self.forms.get(&node.input(0)?)?;
        (form.row.len() == 1 && node.int("axis") == Some(-1)).then_some(form)
    }

    fn gather(&self, node: &Node) -> Option<Fusion> {
        self.along_channels(node)?;
        let channels =
            self.graph.constant_value(node.input(1)?).filter(|list| list.dims().len() == 1)?;
        let channels = sizes(channels.to_i64().ok()?)?;
        let count = Some(channels.len());
        self.on_row(node, node.input(0)?, RowOperation::Gather(channels), count)
    }

    fn split(&self, node: &Node) -> Option<Fusion> {
        let form = self.along_channels(node)?;
        let widths = sizes(self.graph.constant_ints(node.input(1)?)?)?;
        let (mut fusion, mut end) = (Fusion::of(node.input(0)?, form), 0usize);
        for (output, &width) in node.outputs.iter().zip(&widths) {
            end = end.checked_add(width)?;
            fusion.push(Operation::Part(end - width..end), &[0])?;
            fusion = fusion.giving((*output)?, vec![width]);
        }
        (end == form.width() && widths.len() == node.outputs.len()).then_some(fusion)
    }

    /// One that copies the leading axes, as its zeros ask, and regroups each row.
    fn reshape(&self, node: &Node) -> Option<Fusion> {
        let (x, mut shape) = (node.input(0)?, self.graph.constant_ints(node.input(1)?)?);
        let (form, copied) = (self.forms.get(&x)?, shape.iter().position(|size| *size != 0)?);
        // An axis that is left to be inferred would take in any leading one that is not copied.
        if let Some(inferred) = shape.iter().position(|size| *size == -1)
            && self.leading_axes.get(&form.frame) == Some(&copied)
        {
            shape[inferred] = 1;
            let others =
                shape[copied..].iter().try_fold(1i64, |all, size| all.checked_mul(*size))?;
            shape[inferred] = i64::try_from(form.width()).ok()?.checked_div(others)?;
        }
        let shape = sizes(shape)?;
        let width =
            shape[copied..].iter().try_fold(1usize, |width, size| width.checked_mul(*size))?;
        let fits = copied > 0 && width == form.width() && node.int("allowzero").unwrap_or(0) == 0;
        let fusion = Fusion { leading_axes: Some(copied), ..Fusion::of(x, form) };
        fits.then_some(fusion.giving(node.output(0)?, shape[copied..].to_vec()))
    }
}

/// `None` if any is negative.
fn sizes(numbers: Vec<i64>) -> Option<Vec<usize>> {
    numbers.into_iter().map(|number| number.try_into().ok()).collect()
}
