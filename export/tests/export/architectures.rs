use std::collections::BTreeSet;

use ortq_export::Error;
use ortq_testing::{Architecture, TinyEncoder};
use serde_json::json;
use tempfile::TempDir;

use crate::{configure, copy_of, exported, fixtures, graph_hash, notes, read_json};

/// The end-to-end tests quantize what `Architecture::ALL` and `TinyEncoder::all` list.
#[test]
fn every_architecture_has_a_tiny_model() {
    let folder = copy_of("llama");
    configure(folder.path(), &json!({"model_type": "none"}));
    let Err(Error::UnknownArchitecture { supported, .. }) =
        ortq_export::check_config(folder.path())
    else {
        panic!("an unknown model_type was not refused as one");
    };
    let mut tiny: BTreeSet<_> = Architecture::ALL.iter().map(|tiny| tiny.model_type()).collect();
    tiny.extend(TinyEncoder::all().iter().map(|tiny| tiny.model_type));
    // RoBERTa under another name.
    tiny.insert("camembert");
    assert_eq!(supported.split(", ").collect::<BTreeSet<_>>(), tiny);
}

#[test]
fn the_dimensions_from_a_config_are_those_of_the_checkpoints_matrices() {
    for architecture in Architecture::ALL {
        let folder = TempDir::new().unwrap();
        architecture.write(&folder);
        ortq_export::export(folder.path()).unwrap();
        let bytes = std::fs::read(folder.path().join("model.safetensors")).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        let is_positions = |name: &str| name.contains("wpe") || name.contains("embed_positions");
        let stored: usize = tensors
            .iter()
            .filter(|(name, tensor)| tensor.shape().len() >= 2 && !is_positions(name))
            // A convolution's taps are no matrix.
            .filter(|(_, tensor)| tensor.shape()[1] > 1)
            .map(|(_, tensor)| tensor.shape().iter().product::<usize>())
            .sum();
        let found = ortq_export::dimensions(folder.path()).unwrap();
        assert_eq!((found.parameters, found.widest), (stored as f64, 128), "{architecture:?}");
    }
}

#[test]
fn a_multimodal_checkpoint_gives_its_text_model_and_says_so() {
    use Architecture::*;
    for (whole, text) in [
        (Ministral3Multimodal, Ministral3),
        (Qwen3_5Multimodal, Qwen3_5),
        (Gemma4Multimodal, Gemma4),
    ] {
        let [folder, alone] = [whole, text].map(|architecture| {
            let folder = TempDir::new().unwrap();
            architecture.write(&folder);
            folder
        });
        assert_eq!(graph_hash(&folder), graph_hash(&alone));
        assert!(notes(&folder).ends_with("reads no images or sound") && notes(&alone).is_empty());
        let config = read_json(exported(folder.path()).path().join("config.json"));
        assert_eq!(config["model_type"], text.model_type());
    }
}

#[test]
fn genai_is_not_told_of_a_cache_that_its_config_cannot_describe() {
    for (fixture, is_described) in [("granite-moe", true), ("lfm2", false), ("gemma4", false)] {
        let output = exported(&fixtures().join(fixture));
        assert_eq!(output.path().join("genai_config.json").exists(), is_described, "{fixture}");
    }
}
