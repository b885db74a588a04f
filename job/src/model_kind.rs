//! Refuses the kinds of model that ortq cannot run from a checkpoint or from any tool's export.

use std::path::Path;

use anyhow::{Result, bail};
use ortq_folder::Config;
use ortq_graph::Model;

/// Top-level config keys that only models of audio or images have.
const AUDIO_KEYS: [&str; 3] = ["num_mel_bins", "conv_dim", "sampling_rate"];
const IMAGE_KEYS: [&str; 4] = ["image_size", "patch_size", "num_channels", "pretrained_cfg"];
/// Prefixes of the graph inputs that take audio, images or an encoder's states.
const NON_TEXT_INPUTS: [&str; 5] =
    ["input_features", "input_values", "pixel_values", "encoder_", "decoder_input_ids"];

/// Fails if the config in `directory` is that of a speech, vision or encoder-decoder model.
///
/// `graph` is `None` for a checkpoint. A text encoder taken from such a model is supported as ONNX.
pub fn check_model_kind(directory: &Path, graph: Option<&Path>) -> Result<()> {
    // An unreadable config is reported by whatever needs it.
    let Ok(config) = Config::read(directory) else { return Ok(()) };
    let Some(kind) = describe_unsupported_kind(&config) else { return Ok(()) };
    let is_supported = match graph {
        Some(path) => !has_non_text_input(path)?,
        None => ortq_export::check_config(directory).is_ok(),
    };
    if is_supported {
        return Ok(());
    }
    let model_type = config.model_type().unwrap_or_default();
    bail!(
        "model_type {model_type:?} is {kind}, which ortq does not support, as a checkpoint or as an \
         ONNX export; it takes decoder-only language models and text encoders"
    )
}

fn describe_unsupported_kind(config: &Config) -> Option<&'static str> {
    let fields = config.fields();
    let architectures: Vec<String> = fields.get("architectures").ok().flatten().unwrap_or_default();
    let has_architecture = |suffix| architectures.iter().any(|name| name.ends_with(suffix));
    if has_architecture("ForCausalLM") || has_architecture("EncoderModel") {
        None
    } else if AUDIO_KEYS.iter().any(|key| fields.has(key)) {
        Some("an audio model")
    } else if IMAGE_KEYS.iter().any(|key| fields.has(key))
        // A multimodal language model has a text decoder that another tool can export.
        || (fields.has("vision_config") && !has_architecture("ForConditionalGeneration"))
    {
        Some("a vision model")
    } else {
        fields.flag("is_encoder_decoder", false).ok()?.then_some("an encoder-decoder model")
    }
}

fn has_non_text_input(path: &Path) -> Result<bool> {
    let graph = Model::load(path)?.graph;
    let mut names = graph.inputs().iter().map(|&input| graph.value(input).name());
    Ok(names.any(|name| NON_TEXT_INPUTS.iter().any(|prefix| name.starts_with(prefix))))
}
