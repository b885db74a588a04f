//! Tiny checkpoints of every encoder that can be exported, with each kind of head.

mod files;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::architecture::Architecture;
use crate::model::write_json;
use crate::weights::{Maker, Weights};

const HIDDEN: usize = 64;
const MLP_WIDTH: usize = 128;
const HEADS: usize = 4;
const LAYERS: usize = 2;
/// More than the distances that MPNet tells apart.
const POSITIONS: usize = 162;
const OUTLIER_FACTOR: f32 = 300.0;

/// What a [`TinyEncoder`] gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// A sentence-transformers folder: the mean, normalized.
    Mean,
    /// One with every pooling mode, a dense layer, prompts that are not pooled, lower-casing and a
    /// limit of 48 tokens.
    EveryModule,
    /// One with the last token's vector, normalized.
    LastToken,
    /// One logit for a pair.
    Reranker,
    /// Three labels for a text.
    Classifier,
    /// Three labels for each token.
    Tagger,
    /// The start and end logits of an answer.
    Answerer,
    /// A `CrossEncoder` whose score comes from a Dense, a LayerNorm and another Dense module.
    ModularReranker,
    /// A `CrossEncoder` whose score is the difference of two of a language model's logits.
    LogitScore,
    /// A masked language model's, which cannot be exported.
    MaskedLanguageModel,
}

/// An encoder with random weights, whose tokenizer has a token for each ASCII letter.
#[derive(Clone, Copy, Debug)]
pub struct TinyEncoder {
    /// `bert`, `roberta`, `xlm-roberta`, `distilbert`, `mpnet` or `modernbert`; or `qwen3`, a
    /// decoder that is used as an encoder.
    pub model_type: &'static str,
    /// What it gives.
    pub head: Head,
    /// Plants outliers in the last MLP, as [`TinyModel::spikes`](crate::TinyModel::spikes) does.
    pub spikes: bool,
}

impl TinyEncoder {
    /// One without outliers.
    pub fn new(model_type: &'static str, head: Head) -> Self {
        Self { model_type, head, spikes: false }
    }

    /// Every family with every head that it builds in a way of its own.
    pub fn all() -> Vec<Self> {
        let families = ["bert", "roberta", "distilbert", "mpnet", "modernbert"].into_iter();
        let heads = [Head::Mean, Head::Classifier, Head::Tagger];
        let usual = families.flat_map(|family| heads.map(|head| (family, head)));
        let others = [
            ("bert", Head::EveryModule),
            ("bert", Head::Reranker),
            ("xlm-roberta", Head::Reranker),
            ("modernbert", Head::Reranker),
            ("bert", Head::ModularReranker),
            ("bert", Head::Answerer),
            ("roberta", Head::Answerer),
            ("modernbert", Head::Answerer),
            ("qwen3", Head::LastToken),
            ("qwen3", Head::Reranker),
            ("qwen3", Head::Classifier),
            ("qwen3", Head::Tagger),
            ("qwen3", Head::LogitScore),
        ];
        usual.chain(others).map(|(family, head)| Self::new(family, head)).collect()
    }

    /// Such as `bert-mean`.
    pub fn name(&self) -> String {
        format!("{}-{:?}", self.model_type, self.head).to_lowercase()
    }

    /// Writes a safetensors checkpoint with its configs and tokenizer, making the folder.
    pub fn write(&self, folder: impl AsRef<Path>) {
        let folder = folder.as_ref();
        if self.model_type == "qwen3" {
            self.write_decoder(folder);
        } else {
            fs::create_dir_all(folder).unwrap();
            write_json(folder, "config.json", &self.config());
            files::write_tokenizer(folder, self.model_type, self.head != Head::EveryModule);
            self.weights().write(&folder.join("model.safetensors"));
        }
        let modes: &[&str] = match self.head {
            Head::Mean => &["mean_tokens"],
            Head::LastToken => &["lasttoken"],
            Head::EveryModule => &[
                "cls_token",
                "max_tokens",
                "mean_tokens",
                "mean_sqrt_len_tokens",
                "weightedmean_tokens",
                "lasttoken",
            ],
            Head::ModularReranker => return files::write_scoring_modules(folder, HIDDEN),
            Head::LogitScore => return files::write_logit_score(folder),
            _ => return,
        };
        files::write_modules(folder, modes, HIDDEN);
    }

    /// Writes the folder that `ortq export` would, and returns the path of its `.onnx` file.
    pub fn write_onnx(&self, folder: impl AsRef<Path>) -> PathBuf {
        crate::model::exported(|checkpoint| self.write(checkpoint), folder.as_ref())
    }

    fn write_decoder(&self, folder: &Path) {
        let base = Architecture::Qwen3.base();
        let (mut config, weights) =
            (Architecture::Qwen3.config(&base), Architecture::Qwen3.weights(&base));
        let mut maker = Maker::new(weights, 1);
        if let Some(label_count) = self.labels() {
            self.add_head_keys(&mut config, "Qwen3");
            config["pad_token_id"] = json!(crate::END_OF_TEXT);
            maker.remove("lm_head");
            maker.matrix("score", [label_count, base.hidden], base.hidden);
            if self.head == Head::Tagger {
                maker.bias("score", label_count);
            }
        }
        base.write_with(&config, &maker.weights, folder);
    }

    fn add_head_keys(&self, config: &mut Value, class: &str) {
        let task = match self.head {
            Head::Reranker | Head::Classifier => "ForSequenceClassification",
            Head::Tagger => "ForTokenClassification",
            Head::Answerer => "ForQuestionAnswering",
            Head::MaskedLanguageModel => "ForMaskedLM",
            _ => "Model",
        };
        config["architectures"] = json!([format!("{class}{task}")]);
        if let Some(count) = self.labels() {
            let named = ["red", "green", "blue"].into_iter().take(count).enumerate();
            config["id2label"] = named.map(|(id, name)| (id.to_string(), json!(name))).collect();
        }
    }

    fn labels(&self) -> Option<usize> {
        match self.head {
            Head::Reranker => Some(1),
            Head::Answerer => Some(2),
            Head::Classifier | Head::Tagger => Some(3),
            _ => None,
        }
    }

    fn config(&self) -> Value {
        let mut config = match self.model_type {
            "distilbert" => {
                json!({"dim": HIDDEN, "hidden_dim": MLP_WIDTH, "n_heads": HEADS, "n_layers": LAYERS})
            }
            _ => {
                json!({"hidden_size": HIDDEN, "intermediate_size": MLP_WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS})
            }
        };
        let class = match self.model_type {
            "bert" => "Bert",
            "roberta" => "Roberta",
            "xlm-roberta" => "XLMRoberta",
            "distilbert" => "DistilBert",
            "mpnet" => "MPNet",
            _ => "ModernBert",
        };
        self.add_head_keys(&mut config, class);
        config["model_type"] = json!(self.model_type);
        config["vocab_size"] = json!(files::vocabulary().len());
        config["max_position_embeddings"] = json!(POSITIONS);
        config["pad_token_id"] = json!(1);
        if self.model_type == "modernbert" {
            config["local_attention"] = json!(16);
            config["local_rope_theta"] = json!(500.0);
            config["classifier_pooling"] =
                json!(if self.head == Head::Reranker { "mean" } else { "cls" });
        }
        config
    }

    fn weights(&self) -> Weights {
        let root = match (self.labels(), self.model_type) {
            (None, _) => String::new(),
            (_, "modernbert") => "model.".to_owned(),
            (_, family) => format!("{}.", family.trim_start_matches("xlm-")),
        };
        let mut maker = Maker::new(Weights::default(), 0);
        match self.model_type {
            "modernbert" => modern_body(&mut maker, &root),
            _ => self.body(&mut maker, &root),
        }
        if self.head == Head::MaskedLanguageModel {
            linear(&mut maker, "cls.predictions.transform.dense", [HIDDEN; 2]);
        }
        let Some(labels) = self.labels() else { return maker.weights };
        let mut output = "classifier";
        match self.model_type {
            "modernbert" => {
                maker.matrix("head.dense", [HIDDEN; 2], HIDDEN);
                maker.gain("head.norm", HIDDEN, 1.0);
            }
            _ if self.head == Head::Tagger => {}
            _ if self.head == Head::Answerer => output = "qa_outputs",
            "bert" => linear(&mut maker, "bert.pooler.dense", [HIDDEN; 2]),
            "distilbert" => linear(&mut maker, "pre_classifier", [HIDDEN; 2]),
            _ => {
                linear(&mut maker, "classifier.dense", [HIDDEN; 2]);
                output = "classifier.out_proj";
            }
        }
        linear(&mut maker, output, [labels, HIDDEN]);
        maker.weights
    }

    fn body(&self, maker: &mut Maker, root: &str) {
        let embedding = |table: &str| format!("{root}embeddings.{table}");
        maker.table(&embedding("word_embeddings"), files::vocabulary().len(), HIDDEN);
        maker.table(&embedding("position_embeddings"), POSITIONS, HIDDEN);
        maker.layer_norm(&embedding("LayerNorm"), HIDDEN);
        // The attention's four linear layers and its norm, then the MLP's two and its norm.
        let modules = match self.model_type {
            "distilbert" => {
                "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm \
                 ffn.lin1 ffn.lin2 output_layer_norm"
            }
            "mpnet" => {
                maker.matrix(&format!("{root}encoder.relative_attention_bias"), [32, HEADS], 1);
                "attention.attn.q attention.attn.k attention.attn.v attention.attn.o \
                 attention.LayerNorm intermediate.dense output.dense output.LayerNorm"
            }
            _ => {
                maker.table(&embedding("token_type_embeddings"), 2, HIDDEN);
                "attention.self.query attention.self.key attention.self.value attention.output.dense \
                 attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm"
            }
        };
        let layers = if self.model_type == "distilbert" { "transformer" } else { "encoder" };
        for layer in 0..LAYERS {
            let name = |module| format!("{root}{layers}.layer.{layer}.{module}");
            let names: Vec<_> = modules.split(' ').map(name).collect();
            names[..4].iter().for_each(|module| linear(maker, module, [HIDDEN; 2]));
            linear(maker, &names[5], [MLP_WIDTH, HIDDEN]);
            linear(maker, &names[6], [HIDDEN, MLP_WIDTH]);
            [4, 7].into_iter().for_each(|norm| maker.layer_norm(&names[norm], HIDDEN));
            if self.spikes && layer + 1 == LAYERS {
                let weights = &mut maker.weights;
                weights.scale_channels(&format!("{}.weight", names[5]), 0, OUTLIER_FACTOR);
                weights.scale_channels(&format!("{}.weight", names[6]), 1, OUTLIER_FACTOR.recip());
            }
        }
    }
}

fn modern_body(maker: &mut Maker, root: &str) {
    maker.table(&format!("{root}embeddings.tok_embeddings"), files::vocabulary().len(), HIDDEN);
    let mut norms = vec!["embeddings.norm".to_owned(), "final_norm".to_owned()];
    for layer in 0..LAYERS {
        norms.push(format!("layers.{layer}.mlp_norm"));
        norms.extend((layer > 0).then(|| format!("layers.{layer}.attn_norm")));
        for (module, shape) in [
            ("attn.Wqkv", [3 * HIDDEN, HIDDEN]),
            ("attn.Wo", [HIDDEN; 2]),
            ("mlp.Wi", [2 * MLP_WIDTH, HIDDEN]),
            ("mlp.Wo", [HIDDEN, MLP_WIDTH]),
        ] {
            maker.matrix(&format!("{root}layers.{layer}.{module}"), shape, shape[1]);
        }
    }
    norms.iter().for_each(|norm| maker.gain(&format!("{root}{norm}"), HIDDEN, 1.0));
}

fn linear(maker: &mut Maker, module: &str, shape: [usize; 2]) {
    maker.matrix(module, shape, shape[1]);
    maker.bias(module, shape[0]);
}
