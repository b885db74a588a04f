//! What a job, a batch and a dry run conclude, and what they tell the user.

use ortq_graph::{DataType, Graph, Model, TensorType};
use ortq_testing::{Head, TinyEncoder, TinyModel};
use serde_json::json;

use super::{DEFAULTS, prose, quantize, with_model};
use crate::sandbox::Sandbox;

#[test]
fn an_explicit_task_limit_fails_on_too_few_rows_and_says_how_many_would_do() {
    let sandbox = Sandbox::new();
    TinyEncoder::new("bert", Head::Mean).write(sandbox.path("tiny"));
    let texts = ["cats purr", "it rains a lot", "zebra"];
    let run_with_rows = |row_count| {
        let rows = texts.iter().cycle().take(row_count);
        let rows = rows.map(|text| json!({"query": text, "choices": texts, "answer": text}));
        sandbox.write("task.json", json!(rows.collect::<Vec<_>>()).to_string());
        let flags = ["--preset", "w8", "--task", "task.json", "--max-task-drop", "0.1"];
        quantize(&sandbox, &[&["tiny", "-o", "out"], &flags[..]].concat())
    };
    // With no flips the interval is 1.96 / (rows + 2) wide on each side: 0.103 at 17 rows, 0.098 at 18.
    let too_few = run_with_rows(17).exits(3);
    assert!(too_few.stdout.contains("18 rows would rule that out"), "{}", too_few.stdout);
    assert!(sandbox.read("out.failed/README.md").contains("18 rows would rule that out"));
    run_with_rows(18).succeeds();
}

#[test]
fn ship_chooses_in_each_group_and_each_figure_is_under_its_metric() {
    let sandbox = with_model(TinyModel::default());
    TinyEncoder::new("bert", Head::Mean).write(sandbox.path("embedder"));
    let jobs = "ship: {prefer: size}
jobs: [{model: [../tiny, ../embedder], preset: [w8, w4], gate: {max_kl: 1}}]";
    sandbox.write("jobs/job.yaml", format!("{DEFAULTS}{jobs}"));
    let stdout = sandbox.run(&["run", "jobs/job.yaml", "-o", "out"]).succeeds().stdout;
    let ship = &sandbox.read_json("out/summary.json")["ship"];
    assert_eq!(
        json!([ship["job"], ship["groups"][0]["job"], ship["groups"][1]["job"]]),
        json!([null, "tiny-w4", "embedder-w4"])
    );
    assert!(
        stdout.contains("tiny: Ship tiny-w4.") && stdout.contains("embedder: Ship embedder-w4.")
    );

    let table: Vec<_> = stdout.lines().skip_while(|line| !line.starts_with("job ")).collect();
    for (job, own_metric, other_metric) in
        [("tiny-w8", "KL", "1 - cosine"), ("embedder-w8", "1 - cosine", "KL")]
    {
        let row = table.iter().find(|row| row.starts_with(job)).unwrap();
        let cell = |metric| &row[table[0].find(metric).unwrap()..];
        assert!(
            cell(own_metric).starts_with("0.") && cell(other_metric).starts_with('-'),
            "{stdout}"
        );
    }
    let page = sandbox.read("out/summary.html");
    assert!(page.contains("<h1>Ship tiny-w4, embedder-w4</h1>"), "{page}");
    assert!(page.contains("<button>KL</button>") && page.contains("<button>1 - cosine</button>"));
}

#[test]
fn a_dry_run_exits_with_the_code_and_the_error_of_the_run() {
    let sandbox = with_model(TinyModel::default());
    TinyEncoder::new("bert", Head::Reranker).write(sandbox.path("reranker"));
    TinyModel::default().write(sandbox.path("unknown"));
    sandbox.write("unknown/config.json", json!({"model_type": "unheard_of"}).to_string());
    sandbox.write("empty.txt", "");
    sandbox.write("task.jsonl", json!({"prompt": "a"}).to_string());
    for (keys, exit_code, cause) in [
        ("model: ../unknown", 1, "unheard_of"),
        ("calibration: {data: ../empty.txt}", 1, "empty.txt"),
        ("stats: ../empty.txt", 1, "empty.txt"),
        ("gate: {task: ../task.jsonl}", 2, "task.jsonl, line 1"),
        ("exclude: ['*absent*']", 2, "absent"),
        ("model: ../reranker, preset: w8, gate: {max_kl: 9}", 0, ""),
    ] {
        sandbox.write("jobs/job.yaml", format!("{DEFAULTS}jobs: [{{{keys}}}]"));
        for flags in [&["--dry-run"][..], &[]] {
            let run = sandbox.run(&[&["run", "jobs/job.yaml"], flags].concat()).exits(exit_code);
            assert!(run.stderr.contains(cause), "{keys}: {}", run.stderr);
        }
    }
}

#[test]
fn the_model_card_says_what_ran_each_figure_and_lists_the_warnings() {
    let sandbox = with_model(TinyModel::default());
    sandbox.write("few.txt", prose(10));
    let flags = ["tiny", "--preset", "w8", "--data", "few.txt", "-o", "out", "--json"];
    let report = quantize(&sandbox, &flags).succeeds().json();
    let card = sandbox.read("out/README.md");
    let find_row = |label| card.lines().find(|line| line.starts_with(label)).unwrap();
    assert!(find_row("| Decode").ends_with("| ortq's runtime |"), "{card}");
    assert!(find_row("| Mean KL").ends_with("| ONNX Runtime |"), "{card}");
    let warnings = report["warnings"].as_array().unwrap();
    assert!(!warnings.is_empty());
    for warning in warnings {
        let item = format!("\n- `{}`\n", warning.as_str().unwrap().replace('`', "'"));
        assert!(card.contains(&item), "{card}");
    }
}

#[test]
fn speech_vision_and_encoder_decoder_models_get_no_advice_to_export_them() {
    let whisper = json!({"model_type": "whisper", "is_encoder_decoder": true, "num_mel_bins": 80});
    let t5 = json!({"model_type": "t5", "is_encoder_decoder": true});
    let vit = json!({"model_type": "vit", "image_size": 224});
    for (config, input, kind) in [
        (whisper, "input_features", "an audio model"),
        (t5, "encoder_hidden_states", "an encoder-decoder model"),
        (vit, "pixel_values", "a vision model"),
    ] {
        let sandbox = with_model(TinyModel::default());
        let (mut graph, declared) = (Graph::new("export"), TensorType::any_shape(DataType::F32));
        let features = graph.add_input(input, declared.clone());
        let hidden = graph.op("Relu", "layer", [features], []);
        graph.add_output(hidden, "last_hidden_state", declared).unwrap();
        sandbox.write("tiny/config.json", config.to_string());
        sandbox.write("exported/config.json", config.to_string());
        Model::new(graph).save(sandbox.path("exported/model.onnx")).unwrap();
        for model in ["tiny", "exported"] {
            let words = [kind, "does not support, as a checkpoint or as an ONNX export"];
            quantize(&sandbox, &[model, "-o", "out"]).fails(1, &words);
            for command in ["generate", "embed"] {
                sandbox.run(&[command, model, "-p", "Hi"]).fails(1, &words);
            }
        }
    }
}
