//! The parameters that chats and completions share, and the scheduler's requests that come of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use ortq_runtime::{CancelToken, Constraint, GenerationSettings, Request};
use serde::Deserialize;
use serde_json::{Value, json};

use super::fields::Fields;
use crate::app::{App, Kind, TextModel};
use crate::refusal::{Refusal, Result};

pub const MAX_LOGPROBS: usize = 20;
const MAX_STOP_STRINGS: usize = 32;
const MAX_STOP_BYTES: usize = 256;
/// For all of a request's grammars, with the wait for the compiler's thread.
const COMPILE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Decoding {
    pub name: String,
    pub scheduler: usize,
    pub model: Arc<TextModel>,
    /// All but its prompt, grammar, parser and `stop_strings`.
    pub request: Request,
    /// The replies to each prompt.
    pub choices: usize,
    pub format: Option<Constraint>,
    /// The client's own. Those of the model are in `request`.
    pub stop_strings: Vec<String>,
    pub streams: bool,
    pub streams_usage: bool,
    /// What the limit leaves for more schemas.
    schema_room: usize,
    schema_bytes: usize,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    /// llama.cpp's clients put a schema here.
    JsonObject {
        schema: Option<Value>,
    },
    JsonSchema {
        json_schema: NamedSchema,
    },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Value,
}

#[derive(Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl Decoding {
    pub fn read(app: &App, fields: &mut Fields, default_tokens: usize) -> Result<Self> {
        let name: Option<String> = fields.take("model")?;
        let of_text =
            |kind: &Kind| if let Kind::Text(own) = kind { Some(own.clone()) } else { None };
        let (found, model) = app.find(name.as_deref(), "text model", of_text)?;
        let mut request = Request::new(Vec::new(), settings(fields, &model, default_tokens)?);
        request.logit_bias = logit_bias(fields)?;
        request.reuses_cache =
            fields.take("cache_prompt")?.unwrap_or(true) && app.settings.cache_bytes > 0;
        request.cache_scope = fields.client_identity.clone();
        let stream_options: StreamOptions = fields.take("stream_options")?.unwrap_or_default();
        let mut decoding = Self {
            name: found.name.clone(),
            scheduler: found.index,
            model,
            request,
            choices: fields.within("n", 1..=128)?.unwrap_or(1),
            format: None,
            stop_strings: read_stop_strings(fields)?,
            streams: fields.flag("stream")?,
            streams_usage: stream_options.include_usage == Some(true),
            schema_room: app.settings.schema_bytes,
            schema_bytes: app.settings.schema_bytes,
        };
        decoding.read_format(fields)?;
        Ok(decoding)
    }

    /// Counts `schema` towards the limit on their size.
    pub fn count_schema(&mut self, key: &str, schema: &Value) -> Result<()> {
        self.schema_room =
            self.schema_room.checked_sub(schema.to_string().len()).ok_or_else(|| {
                let most = self.schema_bytes;
                Refusal::parameter(
                    key,
                    format!("is too large: schemas and tools may take {most} bytes"),
                )
            })?;
        Ok(())
    }

    /// A request for each choice of each prompt.
    pub fn build_requests(&self, prompts: &[Vec<u32>]) -> Result<Vec<Request>> {
        let context = self.model.context;
        if let Some(long) = prompts.iter().find(|prompt| prompt.len() >= context) {
            return Err(Refusal::prompt_too_long(&format!("{} tokens", long.len()), context));
        }
        let request = |prompt: &Vec<u32>, choice: usize| {
            let mut request = self.request.clone();
            request.prompt = prompt.clone();
            let GenerationSettings { seed, max_new_tokens, .. } = &mut request.settings;
            *seed = seed.wrapping_add(choice as u64);
            *max_new_tokens = (context - prompt.len()).min(*max_new_tokens);
            request
        };
        let of_prompt = |prompt| (0..self.choices).map(move |choice| request(prompt, choice));
        Ok(prompts.iter().flat_map(of_prompt).collect())
    }

    fn read_format(&mut self, fields: &mut Fields) -> Result<()> {
        let schema = match fields.take("response_format")? {
            None | Some(ResponseFormat::Text) => None,
            Some(ResponseFormat::JsonObject { schema }) => {
                schema.or(Some(json!({"type": "object"})))
            }
            Some(ResponseFormat::JsonSchema { json_schema }) => Some(json_schema.schema),
        };
        let regex: Option<String> = fields.take("regex")?.or(fields.take("guided_regex")?);
        self.format = match (schema, regex) {
            (Some(_), Some(_)) => {
                return Err(Refusal::parameter("regex", "does not go with `response_format`"));
            }
            (Some(schema), None) => {
                self.count_schema("response_format", &schema)?;
                Some(Constraint::json_schema(schema))
            }
            (None, Some(regex)) => {
                self.count_schema("regex", &regex.as_str().into())?;
                Some(Constraint::regex(regex))
            }
            (None, None) => None,
        };
        Ok(())
    }
}

/// Runs `compile` on the grammar thread. Its token is set when the client hangs up, or at the timeout.
pub async fn run_compiler<T: Send + 'static>(
    app: &App,
    compile: impl FnOnce(&CancelToken) -> ortq_runtime::Result<T> + Send + 'static,
) -> Result<T> {
    let task = app.grammar_workers.run_task(|cancel| Ok(compile(cancel)?));
    tokio::time::timeout(COMPILE_TIMEOUT, task).await.map_err(|_| {
        let message = format!(
            "the schema, regex or tools were not compiled within {} seconds",
            COMPILE_TIMEOUT.as_secs()
        );
        Refusal::new(StatusCode::SERVICE_UNAVAILABLE, message).coded("grammar_timeout")
    })?
}

fn read_stop_strings(fields: &mut Fields) -> Result<Vec<String>> {
    let mut stop_strings: Vec<String> = fields.list("stop")?;
    stop_strings.retain(|stop| !stop.is_empty());
    if stop_strings.len() > MAX_STOP_STRINGS
        || stop_strings.iter().any(|stop| stop.len() > MAX_STOP_BYTES)
    {
        let problem =
            format!("may have {MAX_STOP_STRINGS} texts of {MAX_STOP_BYTES} bytes at most");
        return Err(Refusal::parameter("stop", problem));
    }
    Ok(stop_strings)
}

/// What a request leaves out is as in the model's `generation_config.json`, but for sampling, which
/// OpenAI's API does unless the temperature is 0.
fn settings(fields: &mut Fields, model: &TextModel, tokens: usize) -> Result<GenerationSettings> {
    let model_defaults = &model.defaults;
    // -1 is no limit, or no seed, to llama.cpp's clients.
    ["max_tokens", "seed"].into_iter().for_each(|key| fields.allow(key, -1));
    let limits = [fields.take("max_completion_tokens")?, fields.take("max_tokens")?];
    let seed: Option<i128> = fields.take("seed")?;
    let top_k: Option<i64> = fields.take("top_k")?;
    let penalty = fields.take("repetition_penalty")?.or(fields.take("repeat_penalty")?);
    let settings = GenerationSettings {
        max_new_tokens: limits.into_iter().flatten().min().unwrap_or(tokens),
        min_new_tokens: fields.take("min_tokens")?.unwrap_or(model_defaults.min_new_tokens),
        do_sample: true,
        seed: seed.map_or_else(rand::random, |seed| seed as u64),
        temperature: fields.take("temperature")?.unwrap_or(model_defaults.temperature),
        top_k: top_k.map_or(model_defaults.top_k, |count| count.try_into().unwrap_or(0)),
        top_p: fields.take("top_p")?.unwrap_or(model_defaults.top_p),
        min_p: fields.take("min_p")?.unwrap_or(model_defaults.min_p),
        repetition_penalty: penalty.unwrap_or(model_defaults.repetition_penalty),
        frequency_penalty: fields
            .take("frequency_penalty")?
            .unwrap_or(model_defaults.frequency_penalty),
        presence_penalty: fields
            .take("presence_penalty")?
            .unwrap_or(model_defaults.presence_penalty),
        ignore_eos: fields.flag("ignore_eos")?,
        num_beams: 1,
        use_cache: true,
        ..model_defaults.clone()
    };
    settings.validate()?;
    Ok(settings)
}

fn logit_bias(fields: &mut Fields) -> Result<Vec<(u32, f32)>> {
    let biases: BTreeMap<u32, f32> = fields.take("logit_bias")?.unwrap_or_default();
    match biases.values().all(|bias| bias.abs() <= 100.0) {
        true => Ok(biases.into_iter().collect()),
        false => Err(Refusal::parameter("logit_bias", "must have values from -100 to 100")),
    }
}
