use std::fs;
use std::path::Path;

use ortq_export::GRAPH_FILE;
use ortq_graph::{Model, Tensor, find_sites};
use ortq_runtime::{Decoder, Keep, Runtime, Session, SessionOptions, prompt_feeds};
use ortq_testing::{TinyModel, VOCABULARY};
use safetensors::SafeTensors;
use tempfile::TempDir;

use crate::{exported, fixtures};

pub const LIMIT: f32 = 1e-4;

pub fn options() -> SessionOptions {
    SessionOptions { threads: Some(1), ..SessionOptions::default() }
}

/// Infinite if anything is NaN.
pub fn distance(ours: &[f32], reference: &[f32]) -> f32 {
    assert_eq!(ours.len(), reference.len());
    let gaps = ours.iter().zip(reference).map(|(a, b)| (a - b).abs());
    gaps.map(|gap| if gap.is_nan() { f32::INFINITY } else { gap }).fold(0.0, f32::max)
}

/// How far the export's logits are from the fixture's: for one pass, and for cached steps.
fn distances(fixture: &Path) -> [f32; 2] {
    let file = fs::read(fixture.join("expected.tensors")).unwrap();
    let expected = SafeTensors::deserialize(&file).unwrap();
    let floats = |name| -> Vec<f32> {
        expected
            .tensor(name)
            .unwrap()
            .data()
            .as_chunks()
            .0
            .iter()
            .map(|bytes| f32::from_le_bytes(*bytes))
            .collect()
    };
    let ids: Vec<u32> = floats("ids").into_iter().map(|id| id as u32).collect();
    let (prompt, steps) = ids.split_at(ids.len() - expected.tensor("steps").unwrap().shape()[0]);

    let output = exported(fixture);
    // Fused, a weight-only MatMul also rounds its activations, which would hide a small fault.
    let options =
        SessionOptions { unoptimized: ortq_export::is_prequantized(fixture), ..options() };
    let mut decoder = Decoder::open(&Runtime::load().unwrap(), output.path(), &options).unwrap();
    let whole = decoder.logits(&ids, Keep::All).unwrap();
    let mut cache = decoder.cache(ids.len());
    decoder.feed(&mut cache, prompt, Keep::Last).unwrap();
    let step = |id: &u32| decoder.feed(&mut cache, &[*id], Keep::Last).unwrap().last().to_vec();
    let stepped: Vec<f32> = steps.iter().flat_map(step).collect();
    [distance(whole.as_slice(), &floats("prompt")), distance(&stepped, &floats("steps"))]
}

#[test]
fn every_architecture_and_checkpoint_form_matches_transformers() {
    let folders = fixtures()
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_dir());
    let results: Vec<_> = folders.map(|folder| (distances(&folder), folder)).collect();
    let wrong: Vec<_> = results
        .iter()
        .filter(|(found, _)| found.iter().any(|distance| *distance > LIMIT))
        .collect();
    assert!(!results.is_empty() && wrong.is_empty(), "{wrong:#?}");
}

/// The logits of one pass over a batch whose rows are `[ids, mask, positions]`.
fn batch_logits(graph_file: &Path, rows: &[[&[i64]; 3]]) -> Vec<f32> {
    let graph = Model::load(graph_file).unwrap().graph;
    let mut feeds = prompt_feeds(&graph, &[0], None).unwrap();
    feeds.retain(|(name, _)| name != "num_logits_to_keep");
    for (name, tensor) in &mut feeds {
        let role =
            ["input_ids", "attention_mask", "position_ids"].iter().position(|known| known == name);
        if let Some(role) = role {
            let values = rows.iter().flat_map(|row| row[role].to_vec()).collect();
            *tensor = Tensor::from_values([rows.len(), rows[0][0].len()], values).unwrap();
        } else if name.starts_with("past") {
            let dims = [&[rows.len()], &tensor.dims()[1..]].concat();
            let zeros = vec![0f32; dims.iter().product()];
            *tensor = Tensor::from_values(dims, zeros).unwrap();
        }
    }
    let mut session = Session::open(&Runtime::load().unwrap(), graph_file, &options()).unwrap();
    session.run(&feeds).unwrap()[0].1.to_f32().unwrap()
}

#[test]
fn padding_on_either_side_changes_nothing_and_each_row_keeps_its_own_positions() {
    // The two widths take the two rotary layouts.
    for hidden in [64, 544] {
        let folder = TempDir::new().unwrap();
        let graph =
            TinyModel { hidden, layers: 1, ..TinyModel::default() }.write_onnx(folder.path());
        let alone = |positions| batch_logits(&graph, &[[&[5, 6, 7], &[1, 1, 1], positions]]);
        let (usual, spread) = (alone(&[0, 1, 2]), alone(&[0, 9, 40]));
        assert!(distance(&usual, &spread) > 100.0 * LIMIT);

        let left = [[0, 0, 5, 6, 7], [0, 0, 1, 1, 1], [1, 1, 0, 1, 2]];
        let right = [[5, 6, 7, 0, 0], [1, 1, 1, 0, 0], [0, 9, 40, 0, 0]];
        let both = batch_logits(
            &graph,
            &[left.each_ref().map(|row| &row[..]), right.each_ref().map(|row| &row[..])],
        );
        assert!(both.iter().all(|logit| logit.is_finite()));
        assert!(distance(&both[2 * VOCABULARY..5 * VOCABULARY], &usual) < LIMIT);
        assert!(distance(&both[5 * VOCABULARY..8 * VOCABULARY], &spread) < LIMIT);
    }
}

#[test]
fn padding_on_the_left_reaches_no_state_expert_or_shared_cache() {
    for fixture in ["lfm2", "qwen3.5", "granite-moe", "gemma4"] {
        let output = exported(&fixtures().join(fixture));
        let graph = output.path().join(GRAPH_FILE);
        let alone = batch_logits(&graph, &[[&[5, 6, 7], &[1, 1, 1], &[0, 1, 2]]]);
        let padded: [&[i64]; 3] = [&[9, 5, 6, 7], &[0, 1, 1, 1], &[1, 0, 1, 2]];
        let both = batch_logits(&graph, &[[&[1, 2, 3, 4], &[1; 4], &[0, 1, 2, 3]], padded]);
        assert!(distance(&both[both.len() - alone.len()..], &alone) < LIMIT, "{fixture}");
    }
}

#[test]
fn linear_layers_are_packed_and_named_as_in_the_checkpoint_and_a_tied_table_is_stored_once() {
    let model = TinyModel { layers: 1, ..TinyModel::default() };
    let folder = TempDir::new().unwrap();
    model.write_onnx(folder.path());
    let graph = Model::load(folder.path().join(GRAPH_FILE)).unwrap().graph;
    let products = find_sites(&graph).into_iter().flat_map(|site| site.products);
    let names: Vec<_> = products
        .map(|product| graph.node(product.node).name.replace("model.layers.0.", ""))
        .collect();
    assert_eq!(
        names,
        ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj", "lm_head"]
    );
    let parameters: usize = model.weights().0.values().map(|(_, values)| values.len()).sum();
    assert!(graph.weight_bytes() < 4 * parameters as u64 + 1024);
}
