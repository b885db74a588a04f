//! A tiny encoder's tokenizer and sentence-transformers modules.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::model::write_json;
use crate::weights::{Maker, Weights};

/// Padding has the id that RoBERTa and MPNet give it.
const SPECIAL: [&str; 5] = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"];
const DENSE_OUTPUTS: usize = 24;

pub(super) fn vocabulary() -> Vec<String> {
    let letters = ('a'..='z').chain('A'..='Z').chain('0'..='9');
    let pieces = letters.flat_map(|letter| [letter.to_string(), format!("##{letter}")]);
    let marks = ".,?!:'-".chars().map(String::from);
    SPECIAL.map(String::from).into_iter().chain(pieces).chain(marks).collect()
}

/// BERT and DistilBERT get only `vocab.txt`, as their oldest repositories have.
pub(super) fn write_tokenizer(folder: &Path, model_type: &str, is_uncased: bool) {
    if ["bert", "distilbert"].contains(&model_type) {
        fs::write(folder.join("vocab.txt"), vocabulary().join("\n") + "\n").unwrap();
        return write_json(folder, "tokenizer_config.json", &json!({"do_lower_case": is_uncased}));
    }
    let ids: Map<_, _> = vocabulary().into_iter().zip((0..).map(|id| json!(id))).collect();
    let definition = json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "RobertaProcessing", "sep": ["[SEP]", 2], "cls": ["[CLS]", 0], "trim_offsets": true, "add_prefix_space": false},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {"type": "WordPiece", "vocab": ids, "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
    });
    write_json(folder, "tokenizer.json", &definition);
    let roles = ["cls_token", "pad_token", "sep_token", "unk_token", "mask_token"];
    let mut config: Value = roles.into_iter().zip(SPECIAL).collect();
    config["tokenizer_class"] = json!("PreTrainedTokenizerFast");
    config["model_max_length"] = json!(160);
    write_json(folder, "tokenizer_config.json", &config);
}

/// `modes` are the ends of the older keys, such as `mean_tokens`. With several, all else that a
/// folder can say is switched on too.
pub(super) fn write_modules(folder: &Path, modes: &[&str], hidden: usize) {
    let has_everything = modes.len() > 1;
    let mut pooling =
        json!({"word_embedding_dimension": hidden, "include_prompt": !has_everything});
    modes.iter().for_each(|mode| pooling[format!("pooling_mode_{mode}")] = json!(true));
    let mut modules = vec![("Transformer", None), ("Pooling", Some(pooling))];
    if has_everything {
        let inputs = modes.len() * hidden;
        let activation = "torch.nn.modules.activation.Tanh";
        let dense = json!({"in_features": inputs, "out_features": DENSE_OUTPUTS, "bias": true, "activation_function": activation});
        modules.push(("Dense", Some(dense)));
        let mut maker = Maker::new(Weights::default(), 1);
        maker.matrix("linear", [DENSE_OUTPUTS, inputs], 16 * inputs);
        maker.bias("linear", DENSE_OUTPUTS);
        write_module_weights(folder, "2_Dense", &maker);
        let limits = json!({"max_seq_length": 48, "do_lower_case": true});
        write_json(folder, "sentence_bert_config.json", &limits);
        let prompts = json!({"prompts": {"query": "Ask: ", "passage": "Tell: "}, "default_prompt_name": "passage"});
        write_json(folder, "config_sentence_transformers.json", &prompts);
    }
    modules.push(("Normalize", None));
    write_module_list(folder, modules);
}

pub(super) fn write_scoring_modules(folder: &Path, hidden: usize) {
    let describe_dense = |inputs: usize, outputs: usize, activation: &str| {
        let activation = format!("torch.nn.{activation}");
        json!({"in_features": inputs, "out_features": outputs, "bias": false, "activation_function": activation})
    };
    let mut hidden_layer = describe_dense(hidden, DENSE_OUTPUTS, "GELU");
    hidden_layer["use_residual"] = json!(true);
    let mut output_layer = describe_dense(DENSE_OUTPUTS, 1, "Identity");
    output_layer["module_output_name"] = json!("scores");
    let [mut first, mut norm, mut last] =
        [1, 2, 3].map(|seed| Maker::new(Weights::default(), seed));
    first.matrix("linear", [DENSE_OUTPUTS, hidden], hidden);
    first.matrix("residual", [DENSE_OUTPUTS, hidden], hidden);
    norm.layer_norm("norm", DENSE_OUTPUTS);
    last.matrix("linear", [1, DENSE_OUTPUTS], DENSE_OUTPUTS);
    for (module, maker) in [("2_Dense", first), ("3_LayerNorm", norm), ("4_Dense", last)] {
        write_module_weights(folder, module, &maker);
    }
    write_cross_encoder(
        folder,
        "feature-extraction",
        vec![
            ("Pooling", Some(json!({"embedding_dimension": hidden, "pooling_mode": "cls"}))),
            ("Dense", Some(hidden_layer)),
            ("LayerNorm", Some(json!({"dimension": DENSE_OUTPUTS}))),
            ("Dense", Some(output_layer)),
        ],
    );
}

pub(super) fn write_logit_score(folder: &Path) {
    let tokens = json!({"true_token_id": b'y', "false_token_id": b'n'});
    write_cross_encoder(folder, "text-generation", vec![("LogitScore", Some(tokens))]);
}

/// `modules` are those after the Transformer.
fn write_cross_encoder(folder: &Path, task: &str, mut modules: Vec<(&str, Option<Value>)>) {
    write_json(folder, "sentence_bert_config.json", &json!({"transformer_task": task}));
    write_json(folder, "config_sentence_transformers.json", &json!({"model_type": "CrossEncoder"}));
    modules.insert(0, ("Transformer", None));
    write_module_list(folder, modules);
}

fn write_module_weights(folder: &Path, module: &str, maker: &Maker) {
    fs::create_dir_all(folder.join(module)).unwrap();
    maker.weights.write(&folder.join(module).join("model.safetensors"));
}

/// Writes `modules.json` and each module's config, from its class and that config.
fn write_module_list(folder: &Path, modules: Vec<(&str, Option<Value>)>) {
    let entry = |(index, (class, config)): (usize, (&str, Option<Value>))| {
        let path = if index == 0 { String::new() } else { format!("{index}_{class}") };
        if let Some(config) = config {
            fs::create_dir_all(folder.join(&path)).unwrap();
            write_json(&folder.join(&path), "config.json", &config);
        }
        let package = if class == "LogitScore" { "cross_encoder.modules" } else { "models" };
        let class = format!("sentence_transformers.{package}.{class}");
        json!({"idx": index, "name": index.to_string(), "path": path, "type": class})
    };
    write_json(folder, "modules.json", &modules.into_iter().enumerate().map(entry).collect());
}
