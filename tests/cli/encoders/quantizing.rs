use ortq_graph::{Model, Tensor};
use ortq_testing::{Head, TinyEncoder};
use serde_json::{Value, json};

use crate::sandbox::{Run, Sandbox};

const BRIEF: [&str; 8] = [
    "--samples",
    "16",
    "--set",
    "gate.tokens=2048",
    "--set",
    "compare.speed=false",
    "--set",
    "sensitivity_samples=4",
];

fn with(model: TinyEncoder) -> Sandbox {
    let sandbox = Sandbox::new();
    model.write(sandbox.path("float"));
    sandbox
}

fn quantize(sandbox: &Sandbox, more: &[&str]) -> Run {
    sandbox.run(&[&["quantize", "float", "-o", "out"], &BRIEF[..], more].concat())
}

fn spiking(head: Head) -> Sandbox {
    with(TinyEncoder { spikes: true, ..TinyEncoder::new("bert", head) })
}

fn numbers(value: &Value) -> Vec<f64> {
    value.as_array().map_or_else(
        || Vec::from_iter(value.as_f64()),
        |all| all.iter().flat_map(numbers).collect(),
    )
}

#[test]
fn each_kind_of_model_passes_its_gate_and_then_answers_as_the_float_one() {
    for (family, head, command, key, agreement) in [
        ("bert", Head::EveryModule, "embed", "embeddings", "nearest neighbours kept"),
        ("mpnet", Head::Mean, "embed", "embeddings", "nearest neighbours kept"),
        ("qwen3", Head::LastToken, "embed", "embeddings", "nearest neighbours kept"),
        ("modernbert", Head::Mean, "embed", "embeddings", "nearest neighbours kept"),
        ("bert", Head::Reranker, "rerank", "scores", "rank agreement"),
        ("distilbert", Head::Classifier, "classify", "probabilities", "label agreement"),
        ("roberta", Head::Tagger, "classify", "probabilities", "label agreement"),
        ("bert", Head::Answerer, "answer", "scores", "answer spans kept"),
        ("bert", Head::ModularReranker, "rerank", "scores", "rank agreement"),
        ("qwen3", Head::Reranker, "rerank", "scores", "rank agreement"),
    ] {
        let sandbox = with(TinyEncoder::new(family, head));
        // Random weights give every pair nearly the same score, beside which any error is large.
        let limit: &[&str] = if command == "rerank" { &["--max-error", "0.2"] } else { &[] };
        assert!(quantize(&sandbox, limit).succeeds().stdout.contains(agreement));
        let report = sandbox.read_json("out/report.json");
        assert!(
            report["static_share"].as_f64() > Some(0.85),
            "{family}: {}",
            report["static_share"]
        );
        assert_eq!(report["kernels"]["integer"], report["kernels"]["static_written"], "{family}");

        let [exact, got] = ["float", "out"].map(|model| {
            let mut args =
                vec![command, model, "-p", "The tide turns.", "-p", "Boats wait!", "--json"];
            args.extend(["-q", "Why?"].iter().filter(|_| ["rerank", "answer"].contains(&command)));
            numbers(&sandbox.run(&args).succeeds().json()[key])
        });
        let furthest = exact.iter().zip(&got).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
        assert!(0.0 < furthest && furthest < 0.05, "{family}: {furthest}");
    }
}

#[test]
fn a_head_that_cannot_be_kept_stops_the_job_unless_an_embedder_is_requested() {
    let sandbox = with(TinyEncoder::new("bert", Head::MaskedLanguageModel));
    quantize(&sandbox, &[]).fails(1, &["\"cls\"", "`as_embedder`"]);
    quantize(&sandbox, &["--as-embedder"]).succeeds();
    assert!(sandbox.read("out/job.yaml").contains("as_embedder: true"));
    let classifier = with(TinyEncoder::new("bert", Head::Classifier));
    quantize(&classifier, &["--as-embedder"]).fails(2, &["a classifier"]);
}

#[test]
fn a_regression_head_is_gated_on_its_values() {
    let sandbox = with(TinyEncoder::new("bert", Head::Classifier));
    let mut config = sandbox.read_json("float/config.json");
    config["problem_type"] = json!("regression");
    sandbox.write("float/config.json", config.to_string());
    assert!(quantize(&sandbox, &["--max-error", "0.2"]).succeeds().stdout.contains("value error"));
    let output =
        sandbox.run(&["classify", "out", "-p", "The tide turns.", "--json"]).succeeds().json();
    assert_eq!((numbers(&output["values"]).len(), output.get("probabilities")), (3, None));
}

#[test]
fn a_quantized_sliding_window_model_reads_a_long_text_as_its_written_graph_does() {
    let sandbox = with(TinyEncoder::new("modernbert", Head::Mean));
    for (file, key) in
        [("config", "max_position_embeddings"), ("tokenizer_config", "model_max_length")]
    {
        let mut config = sandbox.read_json(&format!("float/{file}.json"));
        config[key] = json!(2048);
        sandbox.write(&format!("float/{file}.json"), config.to_string());
    }
    quantize(&sandbox, &[]).succeeds();
    let text = "Tides turn twice a day; boats wait. ".repeat(25);
    let [actual, expected] = [&[][..], &["--stock-kernels"]].map(|flags| {
        let run =
            sandbox.run(&[&["embed", "out", "-p", &text, "--json"], flags].concat()).succeeds();
        assert!(!run.stderr.contains("warning"), "{}", run.stderr);
        numbers(&run.json()["embeddings"])
    });
    let cosine: f64 = actual.iter().zip(expected).map(|(left, right)| left * right).sum();
    assert!(cosine > 0.9999, "{cosine}");
}

#[test]
fn plain_min_max_is_refused_with_its_worst_node_and_the_recipe_passes() {
    let sandbox = spiking(Head::Mean);
    let text = quantize(&sandbox, &["--preset", "minmax"]).exits(3).stdout;
    let (_, worst) = text.split_once("Worst nodes, by the 1 - cosine that each adds\n").unwrap();
    assert!(worst.lines().next().unwrap().contains("encoder.layer.1.output.dense"), "{text}");
    assert!(text.contains("over the limit of 0.002"), "{text}");

    let doctor =
        sandbox.run(&["doctor", "out.failed", "--reference", "float", "--json"]).exits(3).json();
    assert_eq!(doctor["task"], "embedding");
    assert_eq!(doctor["ranking"]["sites"][0]["nodes"], json!(["encoder.layer.1.output.dense"]));

    quantize(&sandbox, &[]).succeeds();
    sandbox.run(&["doctor", "out", "--reference", "float"]).succeeds();
    let job = sandbox.read("out/job.yaml");
    assert!(job.contains("min_static_share: 0.9") && job.contains("max_kl: 0.002"), "{job}");
    assert!(sandbox.path("out/1_Pooling/config.json").exists());
}

#[test]
fn a_comparison_names_the_labels_that_flipped() {
    let sandbox = with(TinyEncoder::new("bert", Head::Classifier));
    let path = TinyEncoder::new("bert", Head::Classifier).write_onnx(sandbox.path("biased"));
    let mut model = Model::load(&path).unwrap();
    let bias = model.graph.find_value("classifier.bias").unwrap();
    let labels =
        sandbox.run(&["classify", "float", "-p", "The tide turns.", "--json"]).succeeds().json();
    let (other, name) = if labels["labels"][0] == "red" { (1, "green") } else { (0, "red") };
    let mut values = [0f32; 3];
    values[other] = 50.0;
    model.graph.set_initializer(bias, Tensor::vector(values));
    model.save(path.with_file_name("other.onnx")).unwrap();

    let args = [
        "compare",
        "float",
        "biased",
        "biased/onnx/other.onnx",
        "--no-speed",
        "--windows",
        "1",
        "--max-error",
        "0.01",
    ];
    let text = sandbox.run(&args).exits(3).stdout;
    assert!(
        text.contains("Labels that flipped") && text.contains(&format!("other.onnx: {name}")),
        "{text}"
    );
    let same = &sandbox.read_json("comparison/report.json")["candidates"][0]["encoder"];
    assert_eq!((&same["agreement"], &same["changes"]), (&json!(1.0), &json!([])));
    assert!(sandbox.read("comparison/report.html").contains("Text whose label flipped"));
}

#[test]
fn changed_answer_spans_fail_even_where_the_kl_is_within_its_limit() {
    let sandbox = Sandbox::new();
    // With a head this small, every span is about as likely as any other.
    for (name, factor) in [("float", 1e-2f32), ("negated", -1e-2)] {
        let path = TinyEncoder::new("bert", Head::Answerer).write_onnx(sandbox.path(name));
        let mut model = Model::load(&path).unwrap();
        let id = model.graph.find_value("qa_outputs.weight").unwrap();
        let weights = model.graph.constant_value(id).unwrap().to_matrix().unwrap();
        model.graph.set_initializer(id, Tensor::from_array(weights * factor));
        model.save(path.with_file_name("scaled.onnx")).unwrap();
    }
    let flags = ["--no-speed", "--windows", "2", "--max-error", "0.005", "--json"];
    let run = sandbox
        .run(
            &[&["compare", "float/onnx/scaled.onnx", "negated/onnx/scaled.onnx"][..], &flags]
                .concat(),
        )
        .exits(3);
    let candidate = &run.json()["candidates"][0];
    assert!(candidate["encoder"]["error"].as_f64() < Some(0.005), "{candidate}");
    assert!(candidate["failures"].to_string().contains("answer spans changed"), "{candidate}");
}

#[test]
fn rows_of_pairs_are_read_as_pairs_and_some_are_held_out() {
    let sandbox = with(TinyEncoder::new("bert", Head::Reranker));
    // Three letters and four, and three special tokens.
    let rows = (100..124).map(|number| format!("{number},a{number}\n"));
    sandbox.write("pairs.csv", format!("query,passage\n{}", rows.collect::<String>()));
    quantize(
        &sandbox,
        &["--data", "pairs.csv", "--set", "calibration.top_up=false", "--max-error", "9"],
    )
    .succeeds();
    let report = sandbox.read_json("out/report.json");
    assert_eq!(report["calibration"], json!({"samples": 16, "tokens": 160}));
    assert_eq!(report["gate"]["sources"][0]["source"], "pairs.csv (held out)");
    let floats: Vec<_> = report["excluded"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|one| one["error"].is_null())
        .collect();
    assert_eq!(
        floats.iter().map(|one| &one["node"]).collect::<Vec<_>>(),
        ["pooler.dense", "classifier"]
    );
}
