//! `/v1/completions`. With `echo` and `logprobs` it scores a text, as evaluation harnesses do.

use std::mem::take;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use ortq_runtime::{CancelToken, Logprobs, Piece, Request};
use serde::Deserialize;
use serde_json::Value;

use super::decoding::{Decoding, MAX_LOGPROBS, run_compiler};
use super::fields::Fields;
use super::replies::{self, Admission, Choice};
use super::response::{JsonArray, JsonObject};
use crate::app::{App, TextModel};
use crate::refusal::{Refusal, Result};

/// As in OpenAI's specification.
const DEFAULT_TOKENS: usize = 16;

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

pub async fn answer(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    let mut decoding = Decoding::read(&app, &mut fields, DEFAULT_TOKENS)?;
    let (prompts, echoes) = (prompts(&mut fields)?, fields.flag("echo")?);
    decoding.request.logprobs = fields.within("logprobs", 0..=MAX_LOGPROBS)?;
    decoding.request.scores_prompt = echoes && decoding.request.logprobs.is_some();
    decoding.request.continues_text = true;
    decoding.request.settings.stop_strings.append(&mut decoding.stop_strings);
    fields.allow("best_of", decoding.choices);
    fields.allow("suffix", "");
    let body_budget = fields.finish()?;
    let admission = Admission::acquire(&app, prompts.len() * decoding.choices)?;

    let model = decoding.model.clone();
    let encode = move |_: &CancelToken| {
        prompts
            .into_iter()
            .map(|prompt| encode_prompt(&model, prompt))
            .collect::<Result<(Vec<_>, Vec<_>)>>()
    };
    let (texts, tokens) = app.prompt_workers.run_task(encode).await?;
    let mut requests = decoding.build_requests(&tokens)?;
    admission.check_response_size(&decoding, &requests, Completion::LOGPROB_BYTES)?;
    if let Some(constraint) = decoding.format.take() {
        let vocabulary = decoding.model.vocabulary.clone();
        let grammar =
            run_compiler(&app, move |cancel| vocabulary.compile_cancellable(&constraint, cancel))
                .await?;
        requests.iter_mut().for_each(|request| request.grammar = Some(grammar.clone()));
    }
    drop((tokens, body_budget));
    let choices = requests.iter().enumerate().map(|(index, request)| {
        Completion::new(decoding.model.clone(), request, &texts[index / decoding.choices], echoes)
    });
    let choices = choices.collect();
    drop(texts);
    replies::answer(&app, decoding, admission, choices, requests).await
}

/// Returns the prompt as text and as tokens.
fn encode_prompt(model: &TextModel, prompt: Prompt) -> Result<(String, Vec<u32>)> {
    let tokenizer = model.vocabulary.tokenizer().as_ref();
    match prompt {
        Prompt::Text(text) => {
            model.check_text_length(&text)?;
            let tokens = tokenizer.encode(&text, true)?;
            Ok((text, tokens))
        }
        Prompt::Tokens(tokens) => Ok((tokenizer.decode_all(&tokens)?, tokens)),
    }
}

fn prompts(fields: &mut Fields) -> Result<Vec<Prompt>> {
    let given: Value = fields.require("prompt")?;
    let prompts = Prompt::deserialize(&given).map(|one| vec![one]);
    prompts.or_else(|_| Vec::deserialize(&given)).map_err(|_| {
        Refusal::parameter("prompt", "must be a text, a list of token ids, or a list of either")
    })
}

struct Completion {
    model: Arc<TextModel>,
    text: String,
    logprobs: Option<LogprobColumns>,
    /// Where the next token starts, in characters from the start of the prompt.
    offset: usize,
}

/// An entry in each for each token.
#[derive(Default)]
struct LogprobColumns {
    tokens: JsonArray,
    token_logprobs: JsonArray,
    top_logprobs: JsonArray,
    text_offset: JsonArray,
}

impl Completion {
    /// The typical size of one entry of `top_logprobs`.
    const LOGPROB_BYTES: usize = 20;

    fn new(model: Arc<TextModel>, request: &Request, prompt: &str, echoes: bool) -> Self {
        let offset = if echoes { 0 } else { prompt.chars().count() };
        let text = if echoes { prompt.to_owned() } else { String::new() };
        let logprobs = request.logprobs.map(|_| LogprobColumns::default());
        let mut completion = Self { model, text, logprobs, offset };
        if let Some(&first) = request.prompt.first().filter(|_| echoes) {
            completion.score(first, None);
        }
        completion
    }

    /// `logprobs` is `None` for a prompt's first token, which nothing predicts.
    fn score(&mut self, token: u32, logprobs: Option<Logprobs>) {
        let Some(columns) = &mut self.logprobs else { return };
        columns.tokens.push(&spell_token(&self.model, token));
        columns.token_logprobs.push(&logprobs.as_ref().map(|logprobs| logprobs.chosen.1));
        columns.text_offset.push(&self.offset);
        match logprobs {
            None => columns.top_logprobs.push(&()),
            Some(Logprobs { top, chosen, .. }) => {
                let (mut object, mut keys) = (JsonObject::default(), Vec::new());
                for (token, logprob) in top.into_iter().chain([chosen]) {
                    let key = spell_token(&self.model, token);
                    if !keys.contains(&key) {
                        object = object.with(&key, &logprob);
                        keys.push(key);
                    }
                }
                columns.top_logprobs.push_json(object);
            }
        }
        let starts_character = |byte: &&u8| **byte & 0xc0 != 0x80;
        self.offset += self.model.bytes_of(token).iter().filter(starts_character).count();
    }
}

/// OpenAI's spelling of a part of a character, which keeps such tokens apart as keys.
fn spell_token(model: &TextModel, token: u32) -> String {
    let bytes = model.bytes_of(token);
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), Into::into)
}

impl Choice for Completion {
    const ID_PREFIX: &str = "cmpl";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn read_prompt_token(&mut self, logprobs: Logprobs) {
        self.score(logprobs.chosen.0, Some(logprobs));
    }

    /// A stop token is scored too: harnesses drop the last entry, whatever it is.
    fn read_token(&mut self, piece: Piece, logprobs: Option<Logprobs>) {
        self.text += &piece.text;
        self.score(piece.token, logprobs);
    }

    fn finish_reason(&self) -> &'static str {
        "stop"
    }

    fn pending_bytes(&self) -> usize {
        let columns = self.logprobs.iter().flat_map(|columns| {
            [&columns.tokens, &columns.token_logprobs, &columns.top_logprobs, &columns.text_offset]
        });
        self.text.len() + columns.map(JsonArray::byte_count).sum::<usize>()
    }

    fn take(&mut self, _is_chunk: bool) -> JsonObject {
        let logprobs = self.logprobs.as_mut().map(take).map(|columns| {
            JsonObject::default()
                .with_json("tokens", columns.tokens)
                .with_json("token_logprobs", columns.token_logprobs)
                .with_json("top_logprobs", columns.top_logprobs)
                .with_json("text_offset", columns.text_offset)
        });
        JsonObject::default()
            .with("text", &take(&mut self.text))
            .with_optional("logprobs", logprobs)
    }
}
