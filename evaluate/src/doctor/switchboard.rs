//! A copy of a quantized graph in which each site's rounding can be switched off at run time.
//!
//! Beside each quantized MatMul stands a float twin, and a Where chooses between them. One session
//! then measures any set of exclusions, and each MatMul's own error comes out as well. A twin has
//! the reference's weight where that graph has the same MatMul, else the dequantized one.

use std::collections::{HashMap, HashSet};

use ndarray::Array2;
use ortq_graph::{
    Attribute, DataType, Graph, Model, Node, NodeId, Product, QuantizedMatMul, Tensor, TensorType,
    ValueId,
};
use ortq_runtime::Session;

use super::patient::Patient;
use super::wiring::{self, after_rounding, before_rounding, label};
use crate::Error;

/// The quantized MatMuls that read one activation. They share its quantizer, so they are switched,
/// and must be excluded, together.
pub(super) struct Site {
    pub nodes: Vec<String>,
    /// The range that the activation's quantizer covers, if it has a static one.
    pub range: Option<f32>,
    switch: String,
}

pub(super) struct Switchboard {
    pub sites: Vec<Site>,
    /// Whether any twin has the reference's weight.
    pub has_float_weights: bool,
    /// The switch of all quantizers that belong to no site, if there are any.
    elsewhere: Option<String>,
    /// The site of each MatMul, in the order of the outputs that give their errors.
    owners: Vec<usize>,
    feeds: Vec<(String, Tensor)>,
    session: Session,
    _files: tempfile::TempDir,
}

pub(super) struct Reading {
    pub logits: Array2<f32>,
    /// For each site, the error of its worst MatMul relative to that MatMul's float output, as a
    /// root mean square over tokens.
    pub errors: Vec<f64>,
}

/// A MatMul to be given a twin.
struct Switched {
    name: String,
    /// Before any rounding.
    input: ValueId,
    /// After any rounding.
    output: ValueId,
    /// The MatMul's node in the quantized graph, where it is a single MatMul or Gemm.
    node: Option<NodeId>,
    original: Option<Product>,
    /// The first of its two terms, which has a quantizer of its own.
    first_term: Option<ValueId>,
}

impl Switchboard {
    /// `None` if nothing in the graph can be switched.
    pub fn open(
        patient: &Patient,
        reference: Option<&Graph>,
        tokens: &[u32],
    ) -> Result<Option<Self>, Error> {
        let source = &patient.model.graph;
        let task = patient.task()?;
        let matmuls = find_matmuls(source, reference)?;
        let mut model: Model = patient.model.clone();
        let opset = model.opset();
        let graph = &mut model.graph;
        let elsewhere = switch_other_quantizers(graph, &matmuls)?;
        if matmuls.is_empty() && elsewhere.is_none() {
            return Ok(None);
        }

        let (mut sites, mut owners, mut outputs) =
            (Vec::<Site>::new(), Vec::new(), vec![task.compared_output()]);
        let mut by_input = HashMap::new();
        for matmul in &matmuls {
            let (site, switch) = *by_input.entry(matmul.input).or_insert_with(|| {
                let switch = add_switch(graph, &format!("switch/{}", sites.len()));
                let (range, name) = (range(source, matmul), graph.value(switch).name().to_owned());
                sites.push(Site { nodes: Vec::new(), range, switch: name });
                (sites.len() - 1, switch)
            });
            let Some(float) = add_twin(graph, matmul, reference)? else { continue };
            let rounded = choose(graph, matmul.output, switch, float)?;
            let error = graph.op("Sub", &format!("{}/error", matmul.name), [rounded, float], []);
            outputs.extend([error, float].map(|value| squared_norms(graph, value, opset)));
            sites[site].nodes.push(matmul.name.clone());
            owners.push(site);
        }
        graph.set_outputs(outputs);
        graph.prune();
        let feeds = task.feeds(tokens)?;
        let (session, _files) = patient.open_copy(&model, false)?;
        let has_float_weights = matmuls.iter().any(|matmul| matmul.original.is_some());
        Ok(Some(Self { sites, has_float_weights, elsewhere, owners, feeds, session, _files }))
    }

    pub fn has_other_quantizers(&self) -> bool {
        self.elsewhere.is_some()
    }

    /// Runs with the sites for which `quantized` holds, and the other quantizers if `elsewhere`.
    pub fn run(
        &mut self,
        quantized: impl Fn(usize) -> bool,
        elsewhere: bool,
    ) -> Result<Reading, Error> {
        let sites = self.sites.iter().enumerate().map(|(i, site)| (&site.switch, quantized(i)));
        let mut feeds = self.feeds.clone();
        for (name, on) in sites.chain(self.elsewhere.iter().map(|name| (name, elsewhere))) {
            feeds.push((name.clone(), Tensor::from_bytes(DataType::BOOL, [], vec![u8::from(on)])?));
        }
        let outputs = self.session.run(&feeds)?;
        let [(_, logits), norms @ ..] = outputs.as_slice() else {
            return Err(Error::NothingScored);
        };
        let mut errors = vec![0.0f64; self.sites.len()];
        for (&site, [(_, error), (_, signal)]) in self.owners.iter().zip(norms.as_chunks().0) {
            let (error, signal) = (error.to_f32()?, signal.to_f32()?);
            let ratios = error.iter().zip(&signal).map(|(e, s)| f64::from(e / s.max(1e-20)));
            let relative = (ratios.sum::<f64>() / error.len().max(1) as f64).sqrt();
            errors[site] =
                if relative.is_nan() { f64::INFINITY } else { relative.max(errors[site]) };
        }
        Ok(Reading { logits: logits.to_matrix()?, errors })
    }
}

fn find_matmuls(graph: &Graph, reference: Option<&Graph>) -> Result<Vec<Switched>, Error> {
    // Quantizers keep the names of values, whatever they make of the nodes between them.
    let mut originals: HashMap<ValueId, (Product, ValueId, String)> = HashMap::new();
    for (reference, (id, node)) in reference.iter().flat_map(|r| r.nodes().map(move |n| (r, n))) {
        let same = |value: Option<ValueId>| graph.find_value(reference.value(value?).name());
        if let (Some(matmul), Some(input), Some(output)) =
            (Product::of(reference, id), same(node.input(0)), same(node.output(0)))
        {
            originals.insert(output, (matmul, input, label(reference, node)));
        }
    }

    let quantized = wiring::outer_qdq_layers(graph);
    let rounded_outputs: HashSet<_> =
        quantized.iter().filter_map(|matmul| after_rounding(graph, matmul.output)).collect();
    let mut matmuls = Vec::new();
    for matmul in quantized {
        let terms = matmul.two_terms();
        let (output, unrounded) = match terms {
            Some(terms) => (terms.output, Some(terms.quantizer.input)),
            None => (
                after_rounding(graph, matmul.output).unwrap_or(matmul.output),
                before_rounding(graph, matmul.input)
                    .filter(|_| !rounded_outputs.contains(&matmul.input)),
            ),
        };
        let parameters = matmul.weight.stored().map(Tensor::element_count);
        let original = originals.remove(&matmul.output).or_else(|| originals.remove(&output));
        let original = original.map(|(original, ..)| original);
        let original = original.filter(|float| Some(float.parameters()) == parameters);
        if original.is_some() || unrounded.is_some() || output != matmul.output {
            let (name, input) = (label(graph, matmul.node), unrounded.unwrap_or(matmul.input));
            let (node, first_term) = (Some(matmul.id), terms.map(|terms| terms.rounded));
            matmuls.push(Switched { name, input, output, node, original, first_term });
        }
    }
    // What is left was replaced by other operators, such as MatMulNBits or MatMulInteger.
    for (output, (original, input, name)) in originals {
        if graph.producer(output).is_some_and(|node| !wiring::is(node, &["MatMul", "Gemm"])) {
            let original = Some(original);
            matmuls.push(Switched { name, input, output, node: None, original, first_term: None });
        }
    }
    let order: HashMap<_, _> = graph.topological_order()?.into_iter().zip(0..).collect();
    matmuls
        .sort_by_key(|p| graph.value(p.output).producer().and_then(|id| order.get(&id).copied()));
    Ok(matmuls)
}

fn range(graph: &Graph, matmul: &Switched) -> Option<f32> {
    let layer = QuantizedMatMul::at(graph, matmul.node?)?;
    before_rounding(graph, layer.input)?;
    let activation = layer.activation?;
    let steps = 2f32.powi(activation.bits().unwrap_or(8) as i32) - 1.0;
    Some(graph.constant_scalar(activation.scales?.source)? * steps)
}

fn add_switch(graph: &mut Graph, name: &str) -> ValueId {
    graph.add_input(name, TensorType::new(DataType::BOOL, []))
}

/// Puts one switch on every quantizer that no MatMul owns, and returns its name.
fn switch_other_quantizers(
    graph: &mut Graph,
    matmuls: &[Switched],
) -> Result<Option<String>, Error> {
    let owned_nodes: HashSet<_> = matmuls.iter().filter_map(|matmul| matmul.node).collect();
    let owned_values: HashSet<_> = matmuls
        .iter()
        .flat_map(|matmul| matmul.first_term.into_iter().chain([matmul.output]))
        .collect();
    let mut switch = None;
    let pairs: Vec<_> =
        graph.values().filter_map(|(id, _)| Some((id, before_rounding(graph, id)?))).collect();
    for (rounded, float) in pairs.into_iter().filter(|(id, _)| !owned_values.contains(id)) {
        let (owners, others): (Vec<NodeId>, Vec<_>) =
            graph.value(rounded).consumers().iter().partition(|id| owned_nodes.contains(id));
        if others.is_empty() && !graph.outputs().contains(&rounded) {
            continue;
        }
        let switch = *switch.get_or_insert_with(|| add_switch(graph, "switch/elsewhere"));
        let always_rounded = choose(graph, rounded, switch, float)?;
        for owner in owners {
            if graph.node(owner).input(0) == Some(rounded) {
                graph.set_input(owner, 0, always_rounded);
            }
        }
    }
    Ok(switch.map(|switch| graph.value(switch).name().to_owned()))
}

/// Makes `value` follow `float` while the switch is off. Returns what `value` was.
fn choose(
    graph: &mut Graph,
    value: ValueId,
    switch: ValueId,
    float: ValueId,
) -> Result<ValueId, Error> {
    let name = format!("{}/switch", graph.value(value).name());
    let choice = graph.insert_after(value, Node::new("Where", &name))?;
    let rounded = graph.node(choice).input(0).unwrap_or(value);
    for (index, input) in [switch, rounded, float].into_iter().enumerate() {
        graph.set_input(choice, index, input);
    }
    Ok(rounded)
}

fn add_twin(
    graph: &mut Graph,
    matmul: &Switched,
    reference: Option<&Graph>,
) -> Result<Option<ValueId>, Error> {
    let name = format!("{}/float", matmul.name);
    let mut twin = match (matmul.original.zip(reference), matmul.node) {
        (Some((original, reference)), _) => {
            let mut twin = reference.node(original.node).clone();
            for input in twin.inputs.iter_mut().skip(1).flatten() {
                let Some(copy) = copy_constant(graph, reference, *input) else { return Ok(None) };
                *input = copy;
            }
            twin
        }
        (None, Some(node)) => graph.node(node).clone(),
        (None, None) => return Ok(None),
    };
    let output = graph.add_value(&name);
    twin.name = name;
    twin.inputs[0] = Some(matmul.input);
    graph.add_node(twin.with_outputs([output]))?;
    Ok(Some(output))
}

fn copy_constant(graph: &mut Graph, reference: &Graph, value: ValueId) -> Option<ValueId> {
    let name = format!("float/{}", reference.value(value).name());
    if let Some(tensor) = reference.constant_value(value) {
        return Some(graph.constant(&name, tensor.clone()));
    }
    let transpose = reference.producer_of_type(value, "Transpose")?;
    let stored = graph.constant(&name, reference.constant_value(transpose.input(0)?)?.clone());
    Some(graph.op("Transpose", &name, [stored], []))
}

/// The sum of squares of each token's channels, in float32.
fn squared_norms(graph: &mut Graph, value: ValueId, opset: i64) -> ValueId {
    let name = format!("{}/norms", graph.value(value).name());
    let wide = graph.op("Cast", &name, [value], [("to", Attribute::Int(DataType::F32.0.into()))]);
    if opset < 18 {
        return graph.op("ReduceSumSquare", &name, [wide], [("axes", Attribute::Ints(vec![-1]))]);
    }
    let axes = graph.constant(&name, Tensor::vector([-1i64]));
    graph.op("ReduceSumSquare", &name, [wide, axes], [])
}
