use std::path::Path;

use ortq_graph::{DataType, Graph, Node, Tensor};
use ortq_testing::{Architecture, TinyModel};
use tempfile::TempDir;

use super::*;
use crate::decoder::network::Network;
use crate::{Decoder, Keep};

fn exported(architecture: Architecture, edit: impl Fn(&mut Graph)) -> TempDir {
    let checkpoint = TempDir::new().unwrap();
    architecture.write(checkpoint.path());
    exported_from(checkpoint.path(), edit)
}

fn exported_from(checkpoint: &Path, edit: impl Fn(&mut Graph)) -> TempDir {
    let folder = TempDir::new().unwrap();
    let mut model = ortq_export::export(checkpoint).unwrap();
    edit(&mut model.graph);
    ortq_export::write_folder(checkpoint, &model, folder.path()).unwrap();
    folder
}

fn open(folder: &TempDir) -> Decoder {
    Decoder::open(&Runtime::load().unwrap(), folder.path(), &SessionOptions::default()).unwrap()
}

fn create_source(directory: &TempDir, provider: Provider) -> Source {
    let Decoder { files, config, .. } = &open(directory);
    Source::new(&files.graph, config, &SessionOptions { provider, ..SessionOptions::default() })
}

/// `None` if the model's steps cannot be replayed.
fn open_with_replay(directory: &TempDir) -> Option<Decoder> {
    let source = create_source(directory, Provider::Cpu);
    let main = Network::open_with_replay(&Runtime::load().unwrap(), source).unwrap()?;
    Some(Decoder { main, ..open(directory) })
}

fn load_cuda_graph(directory: &TempDir) -> Graph {
    create_source(directory, Provider::Cuda).load_model().unwrap().unwrap().graph
}

fn count_nodes(graph: &Graph, op_type: &str) -> usize {
    graph.nodes().filter(|(_, node)| node.op_type == op_type).count()
}

/// Two sequences alternate. One outgrows its cache and is truncated; then both join a batch, in which
/// a row is vacated and then replaced by a longer sequence than any other.
fn collect_logits(decoder: &mut Decoder) -> Vec<f32> {
    let [mut long, mut short] = [6, 12].map(|capacity| decoder.cache(capacity));
    let prompt: Vec<u32> = (9..70).collect();
    let mut all = vec![decoder.logits(&prompt[..5], Keep::All).unwrap()];
    all.push(decoder.feed(&mut long, &prompt[..58], Keep::Last).unwrap());
    all.push(decoder.feed(&mut long, &prompt[58..], Keep::All).unwrap());
    for token in 40..46 {
        all.push(decoder.feed(&mut long, &[token], Keep::Last).unwrap());
        all.push(decoder.feed(&mut short, &[2 * token], Keep::Last).unwrap());
    }
    decoder.rewind(&mut long, &[&prompt[..20], &[8]].concat()).unwrap();
    all.push(decoder.feed(&mut long, &[8], Keep::Last).unwrap());
    let mut batch = Cache::stack(&[(&long, 0), (&short, 0)]).unwrap();
    all.extend([[3, 4], [5, 6]].map(|tokens| decoder.step(&mut batch, &tokens).unwrap()));
    batch.vacate_row(0);
    all.push(decoder.step(&mut batch, &[0, 7]).unwrap());
    decoder.feed(&mut long, &prompt[..9], Keep::Last).unwrap();
    if !batch.replace_row(0, &long).unwrap() {
        batch = Cache::stack(&[(&long, 0), (&batch, 1)]).unwrap();
    }
    all.push(decoder.step(&mut batch, &[11, 12]).unwrap());
    all.iter().flat_map(|logits| logits.as_slice().to_vec()).collect()
}

/// `tolerance` is a share of the largest logit.
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, case: impl std::fmt::Debug) {
    let limit = tolerance * expected.iter().fold(0.0f32, |most, x| most.max(x.abs()));
    assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < limit), "{case:?}");
}

#[test]
fn a_ragged_graph_gives_every_architectures_logits() {
    use Architecture::{Gemma2, Gemma3, Gpt2, Llama, Mistral, Opt, Phi3, Qwen2, Qwen3};
    let dense = [Llama, Mistral, Qwen2, Qwen3, Gemma2, Gemma3, Phi3, Gpt2, Opt];
    for &architecture in Architecture::ALL {
        let folder = exported(architecture, |_| {});
        let Some(mut decoder) = open_with_replay(&folder) else {
            assert!(!dense.contains(&architecture), "{architecture:?}");
            continue;
        };
        let (found, expected) = (collect_logits(&mut decoder), collect_logits(&mut open(&folder)));
        assert_close(&found, &expected, 2e-5, architecture);
        let captures = decoder.main.replay.unwrap().captures;
        assert!(captures.iter().any(|key| key.row_count == 2), "{architecture:?}");
    }
}

#[test]
fn attention_takes_over_rotary_positions_in_both_layouts() {
    // With 1024 channels, queries and keys are too wide to be rotated as one head.
    for hidden in [64, 1024] {
        let directory = TempDir::new().unwrap();
        TinyModel { hidden, layers: 1, ..TinyModel::default() }.write_onnx(directory.path());
        let graph = load_cuda_graph(&directory);
        let counts =
            ["RotaryEmbedding", "Split", "Sigmoid", "SwiGLU"].map(|op| count_nodes(&graph, op));
        assert_eq!(counts, [0, 0, 0, 1], "{hidden}");
        let actual = collect_logits(&mut open_with_replay(&directory).unwrap());
        assert_close(&actual, &collect_logits(&mut open(&directory)), 2e-5, hidden);
    }
}

#[test]
fn scaled_partial_and_position_dependent_rotations_keep_their_logits() {
    for (fixture, is_fused) in
        [("qwen2-yarn", true), ("ministral3", false), ("phi3-longrope", false)]
    {
        let directory = exported_from(&locate_fixture(fixture), |_| {});
        let rotation_count = count_nodes(&load_cuda_graph(&directory), "RotaryEmbedding");
        assert_eq!(rotation_count == 0, is_fused, "{fixture}");
        let [actual, expected] =
            [open_with_replay(&directory).unwrap(), open(&directory)].map(|mut decoder| {
                let mut cache = decoder.cache(20);
                let steps =
                    (1..20).map(|token| decoder.feed(&mut cache, &[token], Keep::Last).unwrap());
                steps.flat_map(|logits| logits.last().to_vec()).collect::<Vec<_>>()
            });
        assert_close(&actual, &expected, 2e-5, fixture);
    }
}

fn locate_fixture(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../export/tests/fixtures").join(name)
}

#[test]
fn a_bias_that_does_more_than_hide_padding_keeps_plain_steps() {
    let with_slope = |graph: &mut Graph| {
        let bias = graph.find_value("mask/shown").unwrap();
        graph.set_initializer(bias, Tensor::scalar(0.5f32));
    };
    let narrowed = |graph: &mut Graph| graph.narrow(&graph.float32_attention(), true).unwrap();
    for (edit, replays) in [(&with_slope as &dyn Fn(&mut Graph), false), (&narrowed, true)] {
        assert_eq!(open_with_replay(&exported(Architecture::Llama, edit)).is_some(), replays);
    }
}

#[test]
fn experts_keep_plain_steps() {
    assert!(open_with_replay(&exported_from(&locate_fixture("qwen3-moe"), |_| {})).is_none());
}

#[test]
fn the_self_check_fails_on_a_frozen_input_and_reads_no_special_token() {
    let mut decoder = open_with_replay(&exported(Architecture::Llama, |_| {})).unwrap();
    let (layout, vocab_size) = (decoder.main.layout.clone(), decoder.vocab_size().unwrap() as u32);
    let error = compare_steps(&layout, |pass, cache, is_replayed| {
        assert!(pass.tokens.iter().all(|token| (20..vocab_size - 20).contains(token)));
        let past_lengths = [if is_replayed { pass.past_width.min(3) } else { pass.past_width }];
        decoder.main.run_in_place(&Pass { past_lengths: &past_lengths, ..*pass }, cache)
    });
    assert!(error.unwrap_err().to_string().contains("other logits"));
}

#[test]
fn a_capture_serves_only_its_shapes_and_addresses_and_captures_are_limited() {
    let mut replay =
        Replay::new(create_source(&exported(Architecture::Llama, |_| {}), Provider::Cpu));
    let key = |row_count, cache_length, address| CaptureKey {
        row_count,
        cache_length,
        addresses: vec![address],
    };
    let keys = [key(1, 64, 0), key(2, 64, 0), key(1, 128, 0), key(1, 64, 1), key(2, 64, 0)];
    assert_eq!(keys.map(|key| replay.assign_graph_id(key)), [0, 1, 2, 3, 1].map(Some));
    let ids = (2..MAX_CAPTURES - 1).map(|address| replay.assign_graph_id(key(1, 64, address)));
    assert!(ids.eq((4..MAX_CAPTURES).map(Some).chain([None])));
    assert_eq!(replay.assign_graph_id(key(1, 64, 1)), Some(3));
}

#[test]
fn on_cuda_the_cache_is_float16_and_is_updated_in_place() {
    let directory = exported(Architecture::Llama, |_| {});
    let layout = Layout::read(&load_cuda_graph(&directory), &open(&directory).config).unwrap();
    assert!(layout.in_place && layout.pasts.iter().map(|past| past.dtype).eq([DataType::F16; 4]));
}

/// As the `cuda` target writes a model: float16 from each block's first MatMul to its last.
fn narrow_blocks(graph: &mut Graph, is_too_large: impl Fn(&str) -> bool) {
    let is_narrowed = |node: &Node| {
        let is_in_block = ["attn", "mlp"].iter().any(|block| node.name.contains(block));
        node.is_grouped_attention()
            || is_in_block
                && ["MatMul", "Add", "Mul", "Split", "Sigmoid"].contains(&node.op_type.as_str())
                && !is_too_large(&node.name)
    };
    let nodes = graph.nodes().filter(|(_, node)| is_narrowed(node)).map(|(id, _)| id).collect();
    graph.narrow(&nodes, true).unwrap();
}

/// How many of the steps' residual norms take in what the layer before them gave, with no cast.
fn norms_without_casts(folder: &TempDir) -> usize {
    let graph = load_cuda_graph(folder);
    let is_narrow = |value| graph.value(value).name().ends_with("/half");
    let norms = graph.nodes().filter(|(_, node)| node.op_type.starts_with("Skip"));
    norms.filter(|(_, norm)| norm.input(1).is_some_and(is_narrow)).count()
}

#[test]
fn steps_of_a_float16_model_have_a_float16_stream_and_the_same_logits() {
    for architecture in [Architecture::Llama, Architecture::Gpt2] {
        let folder = exported(architecture, |graph| narrow_blocks(graph, |_| false));
        assert_eq!(norms_without_casts(&folder), 4, "{architecture:?}");
        let mut decoder = open_with_replay(&folder).unwrap();
        let (found, expected) = (collect_logits(&mut decoder), collect_logits(&mut open(&folder)));
        assert_close(&found, &expected, 5e-3, architecture);
    }
}

#[test]
fn a_stream_that_any_float32_node_writes_to_stays_float32() {
    let with_one_wide: fn(&mut Graph) =
        |graph| narrow_blocks(graph, |name| name.ends_with("0.mlp.down_proj"));
    let post_norms: fn(&mut Graph) = |graph| narrow_blocks(graph, |_| false);
    for (architecture, edit) in [
        (Architecture::Llama, with_one_wide),
        (Architecture::Gemma2, post_norms),
        (Architecture::Llama, |_| {}),
    ] {
        assert_eq!(norms_without_casts(&exported(architecture, edit)), 0, "{architecture:?}");
    }
}

#[test]
fn a_model_whose_files_have_changed_is_not_loaded_again() {
    let directory = exported(Architecture::Llama, |_| {});
    let mut source = create_source(&directory, Provider::Cpu);
    source.load_model().unwrap();
    assert!(source.widen_stream().is_some());
    Architecture::Gpt2.write_onnx(directory.path());
    assert!(source.widen_stream().is_none());
}

#[test]
fn a_float16_stream_that_overflows_is_replaced_by_a_float32_one() {
    // Token 41 is read in a prompt by `collect_logits`, and token 90 only in a step.
    for token in [41, 90] {
        let directory = exported(Architecture::Llama, |graph| {
            let ids = graph.find_value("input_ids").unwrap();
            let mut readers = graph.value(ids).consumers().iter().copied();
            let lookup = readers.find(|id| graph.node(*id).op_type == "Gather").unwrap();
            let table = graph.node(lookup).input(0).unwrap();
            let mut rows = graph.constant_value(table).unwrap().to_matrix().unwrap();
            rows.row_mut(token).fill(1e6);
            let changed = graph.constant("overflowing", Tensor::from_array(rows));
            graph.set_input(lookup, 0, changed);
            narrow_blocks(graph, |_| false);
        });
        let mut decoder = open_with_replay(&directory).unwrap();
        let has_float16_stream =
            |decoder: &Decoder| decoder.main.replay.as_ref().unwrap().source.has_float16_stream;
        assert!(has_float16_stream(&decoder));
        let actual = collect_logits(&mut decoder);
        assert_close(&actual, &collect_logits(&mut open(&directory)), 5e-3, token);
        assert!(!has_float16_stream(&decoder));
    }
}
