//! A hand-built recurrent decoder, and the hybrids that ortq exports, through every way to generate.

use std::path::Path;

use ortq_graph::{Attribute, DataType, Dim, Graph, Model, Tensor, TensorType, names};
use ortq_testing::{Architecture, TinyModel, VOCABULARY};

use crate::{GenerationSettings, Generator, Runtime, SessionOptions};

/// As the exports for transformers.js name it.
const PAST: &str = "past_recurrent.0";

/// Its logits are the sines of the sum of a table's rows for every token so far. The table holds
/// integers, so the order of adding changes nothing.
fn recurrent_decoder() -> Graph {
    let mut graph = Graph::new("recurrent");
    let (batch, new, size) = (Dim::named("batch"), Dim::named("new"), Dim::Fixed(VOCABULARY));
    let [ids, _] = [names::INPUT_IDS, names::ATTENTION_MASK]
        .map(|name| graph.add_input(name, TensorType::any_shape(DataType::I64)));
    // With the three axes of multimodal RoPE, as onnxruntime-genai's Qwen3.5 has them.
    let axes = TensorType::new(DataType::I64, [Dim::Fixed(3), batch.clone(), new.clone()]);
    let positions = graph.add_input(names::POSITION_IDS, axes);
    let state = TensorType::new(DataType::F32, [batch.clone(), size.clone()]);
    let past = graph.add_input(PAST, state.clone());
    let table = (0..VOCABULARY * VOCABULARY).map(|index| (index * index % 1009) as f32).collect();
    let table = graph.constant("table", Tensor::from_values([VOCABULARY; 2], table).unwrap());
    let axes = graph.constant("axes", Tensor::vector([1i64]));
    let [axis, last] = [1i64, -1].map(|index| graph.constant("index", Tensor::scalar(index)));
    let positions = graph.op("Gather", "positions", [positions, last], []);
    let ids = graph.op("Max", "mixed_ids", [ids, positions], []);
    let rows = graph.op("Gather", "rows", [table, ids], []);
    let sums = graph.op("CumSum", "sums", [rows, axis], []);
    let earlier = graph.op("Unsqueeze", "earlier", [past, axes], []);
    let sums = graph.op("Add", "totals", [sums, earlier], []);
    let present = graph.op("Gather", "latest", [sums, last], [("axis", Attribute::Int(1))]);
    let logits = graph.op("Sin", "scores", [sums], []);
    let scores = TensorType::new(DataType::F32, [batch, new, size]);
    graph.add_output(logits, names::LOGITS, scores).unwrap();
    graph.add_output(present, "present_recurrent.0", state).unwrap();
    graph
}

#[test]
fn a_state_that_cannot_be_cut_back_serves_chunks_beams_batches_and_turns() {
    let folder = tempfile::tempdir().unwrap();
    TinyModel::default().write(&folder);
    Model::new(recurrent_decoder()).save(folder.path().join("model.onnx")).unwrap();
    let mut generator = agrees_without_its_state(folder.path(), 0);
    let refusal = generator.set_drafter(crate::Drafter::ngrams()).unwrap_err().to_string();
    assert!(refusal.contains(&format!("`{PAST}`, which cannot forget a wrong guess")), "{refusal}");
}

#[test]
fn hybrids_and_shared_caches_do_too_and_append_to_their_keys_in_place() {
    use Architecture::{Gemma4, Lfm2, Qwen3_5};
    for (architecture, common) in [(Lfm2, 0), (Qwen3_5, 0), (Gemma4, 2)] {
        let folder = tempfile::tempdir().unwrap();
        architecture.write_onnx(&folder);
        let mut generator = agrees_without_its_state(folder.path(), common);
        assert!(generator.decoder_mut().layout().in_place);
    }
}

/// `common` tokens are kept of a prompt that leaves the last one after its second.
fn agrees_without_its_state(folder: &Path, common: usize) -> Generator {
    let options = SessionOptions { threads: Some(1), ..SessionOptions::default() };
    let open = || Generator::open(&Runtime::load()?, folder, &options);
    let (mut generator, mut reference) = (open().unwrap(), open().unwrap());
    let mut uncached = |prompt: &[u32], settings: &GenerationSettings| {
        let settings = GenerationSettings { use_cache: false, ..settings.clone() };
        reference.generate(prompt, &settings).unwrap().finish().unwrap().token_ids
    };
    let greedy = GenerationSettings {
        max_new_tokens: 6,
        prefill_chunk_size: 2,
        ignore_eos: true,
        ..GenerationSettings::default()
    };
    let beams = GenerationSettings { num_beams: 3, ..greedy.clone() };
    assert!(generator.decoder_mut().steps_together(1, 20, true));

    let prompts = [vec![7], vec![1, 2, 3, 4, 5], vec![9, 8]];
    for settings in [&greedy, &beams] {
        for (reply, prompt) in
            generator.generate_batch(&prompts, settings).unwrap().iter().zip(&prompts)
        {
            assert_eq!(reply.token_ids, uncached(prompt, settings));
        }
    }

    let first = generator.generate(&[1, 2, 3], &greedy).unwrap().finish().unwrap();
    let next_turn = [&[1, 2, 3], &first.token_ids[..], &[5]].concat();
    for (prompt, kept) in [(&next_turn[..], 8), (&[1, 2, 9], common)] {
        let resumed = generator.resume(prompt, &greedy).unwrap().finish().unwrap();
        assert_eq!((resumed.cached_tokens, resumed.token_ids), (kept, uncached(prompt, &greedy)));
    }
    generator
}
