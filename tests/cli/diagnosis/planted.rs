//! Tiny models whose behaviour is known by construction.

use std::fs;

use ortq_graph::{
    Attribute, DataType, Dim, Granularity, Graph, Model, Node, QuantizedWeight, Tensor, TensorType,
    ValueId, find_sites,
};
use ortq_testing::{END_OF_TURN, TinyModel, VOCABULARY};

use crate::sandbox::Sandbox;

pub const TURNS: &str = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}";
const HEADER: &str = "{% if add_generation_prompt %}assistant:{% endif %}";
const END: usize = END_OF_TURN as usize;

/// Writes a graph from `input_ids` to logits, with the tiny models' tokenizer and configs.
pub fn write(sandbox: &Sandbox, name: &str, logits: impl FnOnce(&mut Graph, ValueId) -> ValueId) {
    let mut graph = Graph::new(name);
    let tokens = || [Dim::named("batch"), Dim::named("tokens")].into_iter();
    let ids = graph.add_input("input_ids", TensorType::new(DataType::I64, tokens()));
    let logits = logits(&mut graph, ids);
    let declared = TensorType::new(DataType::F32, tokens().chain([Dim::Fixed(VOCABULARY)]));
    graph.add_output(logits, "logits", declared).unwrap();
    save(sandbox, name, Model::new(graph));
    sandbox.write(&format!("{name}/chat_template.jinja"), format!("{TURNS}{HEADER}"));
}

fn save(sandbox: &Sandbox, name: &str, model: Model) {
    TinyModel::default().write(sandbox.path(name));
    fs::remove_file(sandbox.path(name).join("model.safetensors")).unwrap();
    model.save(sandbox.path(name).join("model.onnx")).unwrap();
}

/// A model whose logits are a row of a table, chosen by the last token alone.
#[derive(Clone)]
pub struct Bigrams(Vec<f32>);

impl Bigrams {
    /// After the assistant's header it says "ok" and ends. Elsewhere it says "a" for ever.
    pub fn saying_ok() -> Self {
        let mut table = Self(vec![0.0; VOCABULARY * VOCABULARY]);
        (0..VOCABULARY).for_each(|token| table.0[token * VOCABULARY + usize::from(b'a')] = 2.0);
        table.with(b':', b'o', 9.0).with(b'o', b'k', 9.0).with(b'k', END, 9.0).with(b'k', b'o', 4.0)
    }

    /// With this logit for "a" after every token.
    pub fn favouring_a(self, logit: f32) -> Self {
        (0..VOCABULARY).fold(self, |table, last| table.with(last, b'a', logit))
    }

    pub fn with(mut self, last: impl Into<usize>, next: impl Into<usize>, logit: f32) -> Self {
        self.0[last.into() * VOCABULARY + next.into()] = logit;
        self
    }

    pub fn write(&self, sandbox: &Sandbox, name: &str) {
        let table = Tensor::from_values([VOCABULARY; 2], self.0.clone()).unwrap();
        Self::write_with(sandbox, name, |graph| graph.constant("table", table));
    }

    /// Rounded to 4 bits in groups of 128, each scaled to its largest value.
    pub fn write_in_four_bits(&self, sandbox: &Sandbox, name: &str) {
        let group = |index: usize| index / VOCABULARY / 128 * VOCABULARY + index % VOCABULARY;
        let mut scales = vec![1e-3f32; VOCABULARY.div_ceil(128) * VOCABULARY];
        for (index, value) in self.0.iter().enumerate() {
            scales[group(index)] = scales[group(index)].max(value / 15.0);
        }
        let levels = self.0.iter().enumerate().map(|(i, v)| (v / scales[group(i)]).round() as u8);
        let integers = four_bits([VOCABULARY; 2], &levels.collect::<Vec<_>>());
        let scales = Tensor::from_values([scales.len() / VOCABULARY, VOCABULARY], scales).unwrap();
        let zeros = four_bits([3, VOCABULARY], &[0; 3 * VOCABULARY]);
        Self::write_with(sandbox, name, |graph| {
            let weight = QuantizedWeight {
                integers: graph.constant("integers", integers),
                scales: graph.constant("scales", scales),
                zero_points: Some(graph.constant("zeros", zeros)),
                granularity: Granularity::Block(128),
            };
            graph.dequantize_weight("table", weight)
        });
    }

    fn write_with(sandbox: &Sandbox, name: &str, table: impl FnOnce(&mut Graph) -> ValueId) {
        write(sandbox, name, |graph, ids| {
            let cells = (0..VOCABULARY * VOCABULARY).map(|i| f32::from(i % (VOCABULARY + 1) == 0));
            let identity = Tensor::from_values([VOCABULARY; 2], cells.collect()).unwrap();
            let identity = graph.constant("identity", identity);
            let one_hot = graph.op("Gather", "one_hot", [identity, ids], []);
            let table = table(graph);
            graph.op("MatMul", "lookup", [one_hot, table], [])
        });
    }
}

pub fn four_bits(dims: [usize; 2], levels: &[u8]) -> Tensor {
    let pairs = levels.chunks(2).map(|pair| pair[0] | pair.get(1).unwrap_or(&0) << 4);
    Tensor::from_bytes(DataType::U4, dims, pairs.collect::<Vec<_>>()).unwrap()
}

/// The lengths that a pass has, as floats.
pub struct Lengths {
    pub new_tokens: ValueId,
    pub all_tokens: ValueId,
}

/// Copies the tiny model in `source`, with its second linear layer's output multiplied by `factor`.
pub fn multiply_a_layer(
    sandbox: &Sandbox,
    (source, name): (&str, &str),
    factor: impl FnOnce(&mut Graph, Lengths) -> ValueId,
) {
    let mut model = Model::load(sandbox.path(source).join("onnx/model.onnx")).unwrap();
    let graph = &mut model.graph;
    let mut length = |input: &str| {
        let input = graph.find_value(input).unwrap();
        let width = graph.op("Shape", "planted/shape", [input], [("start", Attribute::Int(1))]);
        graph.op("Cast", "planted/length", [width], [("to", Attribute::Int(1))])
    };
    let lengths = Lengths { new_tokens: length("input_ids"), all_tokens: length("attention_mask") };
    let factor = factor(graph, lengths);
    let output = graph.node(find_sites(graph)[1].products[0].node).output(0).unwrap();
    graph.insert_after(output, Node::new("Mul", "planted/apply").with_inputs([factor])).unwrap();
    save(sandbox, name, model);
}

/// 1 where `a` is at least `b`, and `otherwise` where it is less.
pub fn unless_less(graph: &mut Graph, a: ValueId, b: ValueId, otherwise: f32) -> ValueId {
    let is_less = graph.op("Less", "planted/less", [a, b], []);
    let [otherwise, one] = [otherwise, 1.0].map(|x| graph.constant("planted", Tensor::scalar(x)));
    graph.op("Where", "planted/choice", [is_less, otherwise, one], [])
}

/// Copies the tiny model in `source`, with a node "kernel" that gives NaN for under 128 tokens.
pub fn nan_for_short_prompts(sandbox: &Sandbox, source: &str, name: &str) {
    multiply_a_layer(sandbox, (source, name), |graph, lengths| {
        let limit = graph.constant("limit", Tensor::scalar(128f32));
        let sign = unless_less(graph, lengths.all_tokens, limit, -1.0);
        graph.op("Sqrt", "kernel", [sign], [])
    });
}

/// Copies the tiny model in `source`, with a layer that is wrong in cached steps alone.
pub fn wrong_when_cached(sandbox: &Sandbox, source: &str, name: &str) {
    multiply_a_layer(sandbox, (source, name), |graph, lengths| {
        unless_less(graph, lengths.new_tokens, lengths.all_tokens, -3.0)
    });
}
