//! Fused layers beside ONNX Runtime's nodes. Their weights stay float, so that no activation is
//! rounded and the two must agree closely.

use std::path::Path;

use ortq_graph::names::LOGITS;
use ortq_graph::{
    Attribute, DataType, Granularity, Graph, Model, Node, NodeId, QuantizedWeight, Tensor,
    TensorType, ValueId,
};
use ortq_testing::{Architecture, Head, TinyEncoder};

use super::super::{Choice, OPERATOR, install, matching, regions};
use crate::{Decoder, Encoder, Keep, Runtime, SessionOptions};

/// Small matrices of any shape, with no pattern that hides a transposition.
fn constant(graph: &mut Graph, dims: &[usize]) -> ValueId {
    let values =
        (0..dims.iter().product()).map(|index: usize| (index * index % 23) as f32 / 40.0 - 0.25);
    graph.constant("constant", Tensor::from_values(dims, values.collect()).unwrap())
}

/// Exports it with one quantized MatMul on the side, since a float model is left alone.
fn write(architecture: Architecture, folder: &Path, edit: impl Fn(&mut Graph)) -> Model {
    architecture.write(folder.join("checkpoint"));
    export(folder, edit)
}

fn export(folder: &Path, edit: impl Fn(&mut Graph)) -> Model {
    let mut model = ortq_export::export(&folder.join("checkpoint")).unwrap();
    let graph = &mut model.graph;
    edit(graph);
    let weight = QuantizedWeight {
        integers: graph.constant("w", Tensor::from_values([64, 2], vec![1i8; 128]).unwrap()),
        scales: constant(graph, &[2, 2]),
        zero_points: None,
        granularity: Granularity::Block(32),
    };
    let inputs = [constant(graph, &[1, 64]), graph.dequantize_weight("w", weight)];
    let side = graph.op("MatMul", "side", inputs, []);
    graph.add_output(side, "side", TensorType::any_shape(DataType::F32)).unwrap();
    ortq_export::write_folder(&folder.join("checkpoint"), &model, folder).unwrap();
    model
}

/// Of an uncached pass; of a prompt in two parts and a step, on a cache that must grow; and of a
/// step on a batch that is padded on the left.
fn logits(folder: &Path, stock_kernels: bool) -> Vec<f32> {
    let options = SessionOptions { stock_kernels, threads: Some(2), ..SessionOptions::default() };
    let mut decoder = Decoder::open(&Runtime::load().unwrap(), folder, &options).unwrap();
    assert_eq!(decoder.kernel_fallback(), None);
    let tokens: Vec<u32> = (0..30).map(|index| index * 37 % 200 + 5).collect();
    let mut all = vec![decoder.logits(&tokens, Keep::All).unwrap()];
    let [mut long, mut short] = [(); 2].map(|()| decoder.cache(16));
    for part in [&tokens[..14], &tokens[14..20], &tokens[20..21]] {
        all.push(decoder.feed(&mut long, part, Keep::All).unwrap());
    }
    all.push(decoder.feed(&mut short, &tokens[25..], Keep::Last).unwrap());
    let mut batch = crate::Cache::stack(&[(&long, 0), (&short, 0)]).unwrap();
    all.push(decoder.step(&mut batch, &[7, 8]).unwrap());
    all.iter().flat_map(|logits| logits.as_slice().to_vec()).collect()
}

/// Checks the logits, and gives how many nodes of each of these types are left.
fn fused<const N: usize>(
    architecture: Architecture,
    edit: impl Fn(&mut Graph),
    limit: f32,
    op_types: [&str; N],
) -> [usize; N] {
    let folder = tempfile::tempdir().unwrap();
    let mut model = write(architecture, folder.path(), edit);
    let [ours, stock] = [false, true].map(|stock_kernels| logits(folder.path(), stock_kernels));
    let limit = limit * stock.iter().fold(0.0f32, |most, y| most.max(y.abs()));
    let agree = ours.iter().zip(&stock).all(|(a, b)| (a - b).abs() < limit);
    assert!(agree && ours.len() == stock.len(), "{architecture:?}");

    let kernel = ortq_kernels::supported_kernels().next().unwrap();
    install(&mut model, Choice { kernel, with_signed: true }, None).unwrap();
    model.graph.set_outputs(model.graph.outputs().split_last().unwrap().1.to_vec());
    model.graph.prune();
    op_types.map(|op_type| model.graph.nodes().filter(|(_, node)| node.op_type == op_type).count())
}

#[test]
fn every_architecture_keeps_its_logits_and_a_dense_one_becomes_one_node() {
    use Architecture::{Gemma2, Gemma3, Gpt2, Llama, Mistral, Opt, Phi3, Qwen2, Qwen3};
    let dense = [Llama, Mistral, Qwen2, Qwen3, Gemma2, Gemma3, Phi3, Gpt2, Opt];
    for &architecture in Architecture::ALL {
        let left = fused(architecture, |_| {}, 2e-5, [OPERATOR, "GroupQueryAttention", "MatMul"]);
        assert!(left == [1, 0, 1] || !dense.contains(&architecture), "{architecture:?}: {left:?}");
    }
}

/// Passes the first attention's result through `change`.
fn after_attention(graph: &mut Graph, change: impl Fn(&mut Graph, ValueId) -> ValueId) {
    let attention = graph.producer(graph.find_value("present.0.key").unwrap()).unwrap();
    let x = attention.output(0).unwrap();
    let reader = graph.sole_consumer(x).unwrap();
    let changed = change(graph, x);
    graph.set_input(reader, 0, changed);
}

#[test]
fn a_sites_transforms_join_the_node() {
    let transform = |graph: &mut Graph, x| {
        let with = |graph: &mut Graph, op_type, x, dims: &[usize]| {
            let constant = constant(graph, dims);
            graph.op(op_type, "step", [x, constant], [])
        };
        let [channels, blocks, flat] = [&[3i64, 60, 17][..], &[0, 0, 2, 4, 8], &[0, 0, 64]]
            .map(|numbers| graph.constant("numbers", Tensor::vector(numbers)));
        let outliers =
            graph.op("Gather", "outliers", [x, channels], [("axis", Attribute::Int(-1))]);
        let side = with(graph, "MatMul", outliers, &[3, 64]);
        let x = with(graph, "Mul", x, &[64]);
        let x = graph.op("Reshape", "blocks", [x, blocks], []);
        let inputs = [constant(graph, &[4, 4]), with(graph, "MatMul", x, &[8, 8])];
        let x = graph.op("MatMul", "across", inputs, []);
        let x = graph.op("Reshape", "channels", [x, flat], []);
        let x = with(graph, "Sub", x, &[64]);
        graph.op("Sum", "join", [x, side], [])
    };
    let left = fused(
        Architecture::Llama,
        |graph| after_attention(graph, transform),
        2e-5,
        [OPERATOR, "MatMul"],
    );
    assert_eq!(left, [1, 1]);
}

#[test]
fn an_inferred_axis_is_fused_unless_it_takes_in_the_tokens() {
    let regrouped = |shapes: &'static [&'static [i64]]| {
        move |graph: &mut Graph| {
            after_attention(graph, |graph, x| {
                shapes.iter().fold(x, |x, shape| {
                    let shape = graph.constant("shape", Tensor::vector(*shape));
                    graph.op("Reshape", "regroup", [x, shape], [])
                })
            })
        }
    };
    let nodes = |shapes| fused(Architecture::Llama, regrouped(shapes), 2e-5, [OPERATOR]);
    assert_eq!(nodes(&[&[0, 0, -1, 16], &[0, 0, -1]]), [1]);
    assert_eq!(nodes(&[&[0, -1], &[0, -1, 64]]), [2]);
}

#[test]
fn an_unknown_node_stays_between_two_fused_ones() {
    let odd =
        |graph: &mut Graph| after_attention(graph, |graph, x| graph.op("Softsign", "odd", [x], []));
    let left = fused(Architecture::Llama, odd, 2e-5, [OPERATOR, "Softsign", "GroupQueryAttention"]);
    assert_eq!(left, [2, 1, 0]);
}

#[test]
fn tokens_are_left_out_only_where_a_slice_alone_reads_them() {
    let skips = |edit: &dyn Fn(&mut Graph, NodeId)| {
        let edit = |graph: &mut Graph| {
            let head = graph.producer(graph.find_value(LOGITS).unwrap()).unwrap();
            edit(graph, graph.value(head.input(0).unwrap()).producer().unwrap());
        };
        fused(Architecture::Llama, edit, 2e-5, []);
        let folder = tempfile::tempdir().unwrap();
        let graph = write(Architecture::Llama, folder.path(), edit).graph;
        let order = graph.topological_order().unwrap();
        let regions = regions::gather(&graph, &order, matching::find(&graph, &order, true));
        regions.iter().any(|region| region.first_read.is_some())
    };
    assert!(skips(&|_, _| {}));
    let with_second_reader = |graph: &mut Graph, slice| {
        let hidden = graph.node(slice).input(0).unwrap();
        let hidden = graph.op("Softsign", "hidden", [hidden], []);
        graph.add_output(hidden, "hidden", TensorType::any_shape(DataType::F32)).unwrap();
    };
    assert!(!skips(&with_second_reader));
    let with_start_from_the_cache = |graph: &mut Graph, slice| {
        let start = graph.node(slice).input(1).unwrap();
        let size = graph.op("Size", "size", [graph.find_value("present.0.key").unwrap()], []);
        let start = graph.op("Min", "start", [start, size], []);
        graph.set_input(slice, 1, start);
    };
    assert!(!skips(&with_start_from_the_cache));
}

/// Changes every attention node.
fn each_attention(graph: &mut Graph, change: impl Fn(&mut Graph, Node) -> Node) {
    let all = graph.nodes().filter(|(_, node)| node.is_grouped_attention());
    for (id, node) in all.map(|(id, node)| (id, node.clone())).collect::<Vec<_>>() {
        let node = change(graph, node);
        graph.replace_node(id, node).unwrap();
    }
}

#[test]
fn attention_with_an_unknown_setting_stays_with_onnx_runtime() {
    let smooth =
        |_: &mut Graph, node: Node| node.with_attribute("smooth_softmax", Attribute::Int(1));
    let left = fused(
        Architecture::Llama,
        |graph| each_attention(graph, smooth),
        2e-5,
        ["GroupQueryAttention"],
    );
    assert_eq!(left, [2]);
}

/// A key that lies on the edge between two steps may round either way.
#[test]
fn an_int8_cache_is_read_and_written_as_onnx_runtime_does() {
    let narrow = |graph: &mut Graph, mut node: Node| {
        for cache in [node.input(3), node.input(4), node.output(1), node.output(2)] {
            let shape = graph.value(cache.unwrap()).tensor_type().unwrap().shape;
            graph.set_type(cache.unwrap(), Some(TensorType { dtype: DataType::I8, shape }));
        }
        let heads = node.int("kv_num_heads").unwrap() as usize;
        node.inputs.resize(12, None);
        for (kind, period) in [("k_quant_type", 5), ("v_quant_type", 7)] {
            let scales = (0..heads * 16).map(|channel| (1 + channel % period) as f32 / 100.0);
            let scales = Tensor::from_values([1, heads, 1, 16], scales.collect()).unwrap();
            node.inputs.push(Some(graph.constant("scales", scales)));
            node = node.with_attribute(kind, Attribute::string("PER_CHANNEL"));
        }
        node.with_attribute("kv_cache_bit_width", Attribute::Int(8))
    };
    let left = fused(
        Architecture::Llama,
        |graph| each_attention(graph, narrow),
        2e-3,
        ["GroupQueryAttention"],
    );
    assert_eq!(left, [0]);
}

#[test]
fn an_encoders_attention_is_fused_and_gives_a_text_the_same_bits_in_any_batch() {
    let text = |length: u32| (0..length).map(|index| index * 37 % 120 + 5).collect::<Vec<_>>();
    let samples = [150, 141, 33, 31, 26, 3].map(text);
    for family in ["bert", "mpnet", "modernbert"] {
        let folder = tempfile::tempdir().unwrap();
        TinyEncoder::new(family, Head::Tagger).write(folder.path().join("checkpoint"));
        let mut model = export(folder.path(), |_| {});
        let [mut ours, mut stock] = [false, true].map(|stock_kernels| {
            let options = SessionOptions { stock_kernels, threads: Some(2), ..Default::default() };
            Encoder::open(&Runtime::load().unwrap(), folder.path(), &options).unwrap()
        });
        assert_eq!(ours.fallback(), None);
        let (batched, expected) = (ours.run(&samples).unwrap(), stock.run(&samples).unwrap());
        for ((sample, got), expected) in samples.iter().zip(batched).zip(expected) {
            assert!((&got - &expected).iter().all(|gap| gap.abs() < 5e-5), "{family}");
            assert_eq!(ours.run(&[sample]).unwrap(), [got], "{family}");
        }
        let kernel = ortq_kernels::supported_kernels().next().unwrap();
        install(&mut model, Choice { kernel, with_signed: true }, None).unwrap();
        assert!(model.graph.nodes().all(|(_, node)| node.op_type != "MultiHeadAttention"));
    }
}
