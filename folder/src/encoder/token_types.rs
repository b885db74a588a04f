//! Whether transformers passes `token_type_ids` to a model, which the tokenizer decides.

use serde_json::Value;

use crate::config::Config;

/// The classes whose default `model_input_names` include `token_type_ids`, without `Tokenizer`.
const CLASSES: &str = "Bert Canine ConvBert DPRContextEncoder DPRQuestionEncoder Deberta DebertaV2 \
                       Electra FNet LayoutLM MobileBert SqueezeBert";
/// The model types that get one of those classes if their files declare none.
const MODEL_TYPES: &str = "bert canine convbert deberta deberta-v2 distilbert dpr electra ernie \
                           fnet layoutlm megatron-bert mobilebert nezha nomic_bert squeezebert";

pub(super) fn are_model_inputs(tokenizer_config: &Value, config: &Config) -> bool {
    if let Some(names) = tokenizer_config["model_input_names"].as_array() {
        return names.iter().any(|name| name == "token_type_ids");
    }
    let contains = |list: &str, name: &str| list.split(' ').any(|entry| entry == name);
    match tokenizer_config["tokenizer_class"].as_str().or(config.tokenizer_class()) {
        Some(class) => {
            contains(CLASSES, class.trim_end_matches("Fast").trim_end_matches("Tokenizer"))
        }
        // With no config, only the graph's inputs and the post-processor can tell.
        None => config.model_type().ok().is_none_or(|name| contains(MODEL_TYPES, &name)),
    }
}
