//! Encoders against transformers and sentence-transformers: `scripts/encoder_fixtures.py`.

use std::ops::Range;
use std::path::Path;

use ndarray::array;
use ortq_graph::{Model, names};
use ortq_runtime::{EncodeOptions, Encoder, EncoderTask, Text, to_character_span};
use ortq_testing::{Head, TinyEncoder, TinyModel};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    amend, assert_fails, exported, fixture, largest_difference, options, parse, records, runtime,
};

fn written(model: TinyEncoder) -> TempDir {
    let folder = TempDir::new().unwrap();
    model.write_onnx(&folder);
    folder
}

fn open(folder: impl AsRef<Path>) -> Encoder {
    Encoder::open(&runtime(), folder.as_ref(), &options()).unwrap()
}

/// The numbers that `scripts/encoder_fixtures.py` records for the case in `record`.
fn compute_results(
    encoder: &mut Encoder,
    record: &Value,
    query: &str,
    texts: &[String],
) -> Vec<f32> {
    let mut options = EncodeOptions::default();
    options.prompt_name = parse(&record["prompt_name"]);
    let describe_span = |text: &str, bytes: &Range<usize>, score: f32| {
        let Range { start, end } = to_character_span(text, bytes);
        [start as f32, end as f32, score]
    };
    let pairs: Vec<_> = texts.iter().map(|text| Text::pair(query, text)).collect();
    let singles: Vec<_> = texts.iter().map(Text::new).collect();
    match (encoder.task(), record["aggregation"].as_str()) {
        (EncoderTask::Embedding, _) => {
            encoder.embed_with(texts, &options).unwrap().vectors.into_iter().collect()
        }
        (EncoderTask::Reranking, _) if record["classifies"] != true => {
            encoder.rerank(query, texts).unwrap().scores
        }
        (EncoderTask::QuestionAnswering, _) => {
            let answers = encoder.answer(&pairs, &options).unwrap().answers;
            let answers = texts.iter().zip(answers);
            answers
                .flat_map(|(text, answer)| describe_span(text, &answer.span, answer.score))
                .collect()
        }
        (_, Some(aggregation)) => {
            options.aggregation = aggregation.parse().unwrap();
            let entities = encoder.classify(&singles, &options).unwrap().entities;
            let entities = texts.iter().zip(&entities).flat_map(|(text, entities)| {
                entities.iter().flat_map(|entity| describe_span(text, &entity.span, entity.score))
            });
            entities.collect()
        }
        _ => {
            let found = encoder.classify(&singles, &options).unwrap();
            let of_tokens = found.tokens.into_iter().take(1).flatten().map(|token| token.label);
            let labels = found.labels.into_iter().chain(of_tokens);
            labels.map(|label| label.probabilities).chain(found.values).flatten().collect()
        }
    }
}

/// Exports the checkpoint of `model` after setting these keys in these of its files.
fn export_amended(model: TinyEncoder, files: &Value) -> Result<TempDir, ortq_export::Error> {
    let (checkpoint, output) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    model.write(&checkpoint);
    for (name, changes) in files.as_object().into_iter().flatten() {
        let path = checkpoint.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        amend(path, changes.clone());
    }
    ortq_export::write_folder(
        checkpoint.path(),
        &ortq_export::export(checkpoint.path())?,
        output.path(),
    )?;
    Ok(output)
}

/// Checks the recorded cases for which `is_selected` holds, and returns their models' names.
fn check_recorded_cases(is_selected: impl Fn(&Value) -> bool) -> Vec<String> {
    let records = records(&fixture("encoders.jsonl"));
    let (query, texts): (String, Vec<String>) =
        (parse(&records[0]["query"]), parse(&records[0]["texts"]));
    let check_case = |record: &Value| {
        let model =
            TinyEncoder::all().into_iter().find(|model| record["model"] == model.name()).unwrap();
        let case = format!("{} {}", model.name(), record["case"]);
        let directory = export_amended(model, &record["files"]).expect(&case);
        let actual = compute_results(&mut open(&directory), record, &query, &texts);
        let expected = parse::<Vec<Vec<f32>>>(&record["expected"]).concat();
        assert_eq!(actual.len(), expected.len(), "{case}");
        let difference = largest_difference(&actual, &expected);
        assert!(difference < 1e-5, "{case}: {difference}");
        model.name()
    };
    records[1..].iter().filter(|record| is_selected(record)).map(check_case).collect()
}

#[test]
fn every_family_and_head_agrees_with_python() {
    let checked_names = check_recorded_cases(|record| record["case"].is_null());
    assert_eq!(checked_names.len(), TinyEncoder::all().len());
}

#[test]
fn every_saved_setting_gives_pythons_result() {
    assert!(check_recorded_cases(|record| record["case"].is_string()).len() > 20);
}

#[test]
fn a_saved_setting_that_is_not_honoured_is_refused_by_name() {
    const TRANSFORMER: &str = "sentence_bert_config.json";
    const MODEL: &str = "config_sentence_transformers.json";
    let pooler = json!({"text": {"method": "forward", "method_output_name": "pooler_output"}});
    for (file, changes, key) in [
        ("config.json", json!({"is_causal": true}), "is_causal"),
        ("config.json", json!({"problem_type": "ordinal"}), "problem_type"),
        (
            TRANSFORMER,
            json!({"modality_config": pooler}),
            "modality_config.text.method_output_name",
        ),
        (TRANSFORMER, json!({"transformer_task": "fill-mask"}), "transformer_task"),
        (TRANSFORMER, json!({"query_expansion": {"length": 8}}), "query_expansion"),
        (
            TRANSFORMER,
            json!({"config_args": {"num_hidden_layers": 1}}),
            "config_args.num_hidden_layers",
        ),
        (
            TRANSFORMER,
            json!({"tokenizer_args": {"add_eos_token": true}}),
            "tokenizer_args.add_eos_token",
        ),
        (
            TRANSFORMER,
            json!({"processing_kwargs": {"text": {"truncation": false}}}),
            "processing_kwargs.text.truncation",
        ),
        (
            TRANSFORMER,
            json!({"processing_kwargs": {"common": {"add_special_tokens": false}}}),
            "processing_kwargs.common.add_special_tokens",
        ),
        (MODEL, json!({"model_type": "SparseEncoder"}), "model_type"),
        (MODEL, json!({"query_prefix": "[Q]"}), "query_prefix"),
        ("1_Pooling/config.json", json!({"skip_special_tokens": true}), "skip_special_tokens"),
        (
            "2_Normalize/config.json",
            json!({"module_input_name": "token_embeddings"}),
            "module_input_name",
        ),
    ] {
        let result = export_amended(TinyEncoder::new("bert", Head::Mean), &json!({file: changes}));
        let message = result.unwrap_err().to_string();
        assert!(message.contains(&format!("{file}: `{key}`")), "{message}");
    }
}

#[test]
fn float_weights_override_a_stale_quantization_config() {
    let files = json!({"config.json": {"quantization_config": {"quant_method": "bitsandbytes"}}});
    let model = TinyEncoder::new("bert", Head::Mean);
    let actual = open(export_amended(model, &files).unwrap()).embed(&["a"]).unwrap();
    assert_eq!(actual, open(written(model)).embed(&["a"]).unwrap());
}

#[test]
fn a_long_text_gives_the_same_vector_with_linear_attention_as_in_the_written_graph() {
    let limits = json!({
        "config.json": {"max_position_embeddings": 2048},
        "tokenizer_config.json": {"model_max_length": 2048},
    });
    let mut stock = options();
    stock.stock_kernels = true;
    let texts =
        ["Tides turn twice a day; boats wait. ".repeat(25), "a b c d".into(), "a b c d e".into()];
    for (family, head) in [("modernbert", Head::Mean), ("qwen3", Head::LastToken)] {
        let directory = export_amended(TinyEncoder::new(family, head), &limits).unwrap();
        let mut rewritten = open(&directory);
        assert_eq!(rewritten.fallback(), None);
        let actual = rewritten.embed(&texts).unwrap();
        let expected =
            Encoder::open(&runtime(), &directory, &stock).unwrap().embed(&texts).unwrap();
        assert!(actual.tokens > 700 && actual.truncated.is_empty());
        let difference =
            (actual.vectors - expected.vectors).abs().fold(0f32, |max, value| max.max(*value));
        assert!(difference < 1e-5, "{family}: {difference}");
    }
}

#[test]
fn a_huge_text_is_tokenized_only_as_far_as_the_limit() {
    let mut encoder = open(written(TinyEncoder::new("bert", Head::Reranker)));
    let (short, huge) = ("tide ".repeat(100), "tide ".repeat(2_000_000));
    let scores = encoder.rerank(&huge, &["boat", &huge]).unwrap();
    assert_eq!(scores.scores, encoder.rerank(&short, &["boat", &short]).unwrap().scores);
    assert!(scores.truncated[0].unread_bytes > huge.len() - 20_000, "{:?}", scores.truncated);
    assert!(scores.truncated[0].describe_length().starts_with("at least"));
}

#[test]
fn a_graph_with_only_start_and_end_logits_answers_too() {
    let directory = written(TinyEncoder::new("bert", Head::Answerer));
    let pairs = [Text::pair("Who?", "The ferry waits."), Text::pair("Who?", "")];
    let expected = open(&directory).answer(&pairs, &EncodeOptions::default()).unwrap();
    assert!(!expected.answers[0].text.is_empty() && expected.answers[1].text.is_empty());
    let mut model = Model::load(directory.path().join("onnx/model.onnx")).unwrap();
    model.graph.set_outputs(model.graph.outputs()[..2].to_vec());
    let path = directory.path().join("onnx/bare.onnx");
    model.save(&path).unwrap();
    assert_eq!(open(&path).answer(&pairs, &EncodeOptions::default()).unwrap(), expected);
    assert_fails(open(&path).embed(&["a"]), "`ortq answer`");
}

#[test]
fn a_graph_that_does_not_pool_is_pooled_as_its_folder_says() {
    let unpooled = |head| {
        let folder = written(TinyEncoder::new("bert", head));
        let expected = open(&folder).embed(&["one", "two 2"]).unwrap();
        let mut model = Model::load(folder.path().join("onnx/model.onnx")).unwrap();
        model.graph.set_outputs(vec![model.graph.find_value(names::LAST_HIDDEN_STATE).unwrap()]);
        model.graph.prune();
        let path = folder.path().join("onnx/bare.onnx");
        model.save(&path).unwrap();
        Encoder::open(&runtime(), path, &options())
            .map(|mut bare| (bare.embed(&["one", "two 2"]).unwrap(), expected))
    };
    let (got, expected) = unpooled(Head::LastToken).unwrap();
    assert_eq!(got, expected);
    assert_fails(unpooled(Head::EveryModule), "lacks this dense layer");
}

#[test]
fn a_cut_text_is_reported_and_reads_as_its_start() {
    let mut encoder = open(written(TinyEncoder::new("bert", Head::Mean)));
    let mut short = EncodeOptions::default();
    short.max_tokens = Some(6);
    let embedded = encoder.embed_with(&["abcd", "abcd efg"], &short).unwrap();
    let [cut] = embedded.truncated[..] else { panic!("{:?}", embedded.truncated) };
    assert_eq!((cut.index, cut.kept, cut.dropped), (1, 6, 3));
    assert_eq!(embedded.vectors.row(0), embedded.vectors.row(1));
    short.max_tokens = Some(2);
    assert_fails(encoder.embed_with(&["abcd"], &short), "more than the special tokens");
}

#[test]
fn a_model_of_another_kind_is_named() {
    let mut reranker = open(written(TinyEncoder::new("bert", Head::Reranker)));
    assert_fails(reranker.embed(&["a"]), "a reranker, which `ortq rerank` runs");
    let decoder = exported(TinyModel::default());
    assert_fails(Encoder::open(&runtime(), &decoder, &options()), "`ortq generate`");
}

#[test]
fn each_task_has_its_own_measure() {
    let measure = |task: EncoderTask, exact: [f32; 2], got: [f32; 2]| {
        task.divergence(array![exact].view(), array![got].view())
    };
    let near = |found: f64, expected: f64| assert!((found - expected).abs() < 1e-6, "{found}");
    near(measure(EncoderTask::Embedding, [3.0, 4.0], [8.0, 6.0]), 1.0 - 24.0 / 25.0);
    near(measure(EncoderTask::Classification, [0.0, 1.0], [5.0, 6.0]), 0.0);
    // One of two independent labels goes from a half to three quarters.
    let kl = 0.5 * (0.5f64 / 0.75).ln() + 0.5 * (0.5f64 / 0.25).ln();
    near(measure(EncoderTask::MultiLabelClassification, [0.0, 1.0], [3f32.ln(), 1.0]), kl);
    assert_eq!(measure(EncoderTask::Embedding, [1.0, 0.0], [f32::NAN, 0.0]), f64::INFINITY);
}
