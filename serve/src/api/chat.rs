//! `/v1/chat/completions`.

use std::mem::take;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use ortq_folder::{Chat, ReplyParser, ReplyPart};
use ortq_runtime::{CancelToken, Constraint, Grammar, Logprobs, Piece};
use serde::Serialize;
use serde_json::{Value, json};

use super::decoding::{Decoding, MAX_LOGPROBS, run_compiler};
use super::fields::Fields;
use super::replies::{self, Admission, Choice};
use super::response::{JsonArray, JsonObject};
use super::tools::Tools;
use super::{messages, random_id};
use crate::app::{App, TextModel};
use crate::refusal::{Refusal, Result};

/// Mistral's templates refuse any other.
const CALL_ID_LENGTH: usize = 9;

pub async fn answer(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    let mut decoding = Decoding::read(&app, &mut fields, usize::MAX)?;
    let tools = Tools::read(&mut fields, &mut decoding)?;
    let chat = Chat {
        messages: messages::read(&mut fields, decoding.model.context)?,
        tools: (!tools.offered.is_empty()).then(|| tools.offered.clone().into()),
        add_generation_prompt: true,
        variables: fields.take("chat_template_kwargs")?.unwrap_or_default(),
    };
    let effort: Option<String> = fields.take("reasoning_effort")?;
    let top = fields.within("top_logprobs", 0..=MAX_LOGPROBS)?.unwrap_or(0);
    decoding.request.logprobs = (fields.flag("logprobs")? || top > 0).then_some(top);
    fields.allow("modalities", ["text"]);
    fields.allow("verbosity", "medium");
    let body_budget = fields.finish()?;
    let admission = Admission::acquire(&app, decoding.choices)?;

    let model = decoding.model.clone();
    let encode = move |_: &CancelToken| encode_chat(&model, chat, effort.as_deref());
    let (prompt, tokens) = app.prompt_workers.run_task(encode).await?;
    let mut requests = decoding.build_requests(&[tokens])?;
    admission.check_response_size(&decoding, &requests, Message::LOGPROB_BYTES)?;

    let (model, answer_format) = (decoding.model.clone(), decoding.format.take());
    let (grammar, parser) = if answer_format.is_some() || tools.needs_grammar(false) {
        let compile = move |cancel: &CancelToken| {
            compile_grammar(&model, &prompt, &tools, answer_format, cancel)
        };
        run_compiler(&app, compile).await?
    } else {
        (None, model.format.parser(&prompt, &tools.offered))
    };
    drop(body_budget);
    let parser = parser.with_stop_strings(decoding.stop_strings.clone());
    for request in &mut requests {
        (request.grammar, request.parser) = (grammar.clone(), Some(parser.clone()));
    }
    let choices = requests.iter().map(|_| Message::new(&decoding)).collect();
    replies::answer(&app, decoding, admission, choices, requests).await
}

/// Returns the rendered prompt and its tokens.
fn encode_chat(model: &TextModel, chat: Chat, effort: Option<&str>) -> Result<(String, Vec<u32>)> {
    let (format, tokenizer) = (&model.format, model.vocabulary.tokenizer().as_ref());
    let mut prepared = format.prepare(&chat)?;
    drop(chat);
    if let Some(effort) = effort
        && !format.apply_reasoning_effort(tokenizer, &mut prepared, effort)?
    {
        let problem = format!(
            "cannot be {effort:?}: this model's chat template has no such setting, or \
             `chat_template_kwargs` contradicts it"
        );
        return Err(Refusal::parameter("reasoning_effort", problem));
    }
    tokenizer.check_tools(&prepared)?;
    let prompt = tokenizer.render_chat(&prepared)?;
    model.check_text_length(&prompt)?;
    Ok((prompt, tokenizer.encode_chat(&prepared)?))
}

/// Returns the reply's grammar, and a parser that agrees with it.
fn compile_grammar(
    model: &TextModel,
    prompt: &str,
    tools: &Tools,
    answer_format: Option<Constraint>,
    cancel: &CancelToken,
) -> ortq_runtime::Result<(Option<Grammar>, ReplyParser)> {
    let TextModel { format, vocabulary, .. } = model;
    let compile = |constraint: Constraint| {
        vocabulary.compile_cancellable(&constraint.after_reasoning(format, prompt), cancel)
    };
    match format.calls.filter(|_| tools.needs_grammar(answer_format.is_some())) {
        Some(calls) => {
            let (grammar, enforced) =
                tools.compile_grammar(calls, answer_format.as_ref(), compile)?;
            Ok((Some(grammar), format.parser(prompt, &enforced).with_call_grammar()))
        }
        None => {
            Ok((answer_format.map(compile).transpose()?, format.parser(prompt, &tools.offered)))
        }
    }
}

struct Message {
    model: Arc<TextModel>,
    is_first: bool,
    reasoning: String,
    content: String,
    calls: Vec<Value>,
    /// Includes the calls that were already taken.
    call_count: usize,
    logprobs: Option<JsonArray>,
}

#[derive(Serialize)]
struct TokenLogprob<'a> {
    token: std::borrow::Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Self>>,
}

impl Message {
    /// The typical size of one serialized [`TokenLogprob`].
    const LOGPROB_BYTES: usize = 64;

    fn new(decoding: &Decoding) -> Self {
        Self {
            model: decoding.model.clone(),
            is_first: true,
            reasoning: String::new(),
            content: String::new(),
            calls: Vec::new(),
            call_count: 0,
            logprobs: decoding.request.logprobs.map(|_| JsonArray::default()),
        }
    }
}

impl Choice for Message {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn read_part(&mut self, part: ReplyPart) {
        match part {
            ReplyPart::Reasoning(text) => self.reasoning += &text,
            ReplyPart::Content(text) => self.content += &text,
            ReplyPart::Call(call) => {
                self.calls.push(json!({
                    "index": self.call_count,
                    "id": random_id(CALL_ID_LENGTH),
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments_json},
                }));
                self.call_count += 1;
            }
            _ => {}
        }
    }

    fn read_token(&mut self, piece: Piece, logprobs: Option<Logprobs>) {
        let logprobs = logprobs.filter(|_| !self.model.stop_tokens.contains(&piece.token));
        let (Some(entries), Some(logprobs)) = (&mut self.logprobs, logprobs) else { return };
        let build_entry = |&(token, logprob): &(u32, f32)| {
            let bytes = self.model.bytes_of(token);
            TokenLogprob {
                token: String::from_utf8_lossy(bytes),
                logprob,
                bytes,
                top_logprobs: None,
            }
        };
        let top_logprobs = Some(logprobs.top.iter().map(build_entry).collect());
        entries.push(&TokenLogprob { top_logprobs, ..build_entry(&logprobs.chosen) });
    }

    fn finish_reason(&self) -> &'static str {
        if self.call_count > 0 { "tool_calls" } else { "stop" }
    }

    fn pending_bytes(&self) -> usize {
        // A call's parsed form is far larger than its text.
        const CALL_BYTES: usize = 1 << 10;
        let logprob_bytes = self.logprobs.as_ref().map_or(0, JsonArray::byte_count);
        usize::from(self.is_first)
            + self.reasoning.len()
            + self.content.len()
            + self.calls.len() * CALL_BYTES
            + logprob_bytes
    }

    fn take(&mut self, is_chunk: bool) -> JsonObject {
        let mut message = json!({});
        if take(&mut self.is_first) {
            message = json!({"role": "assistant", "content": self.calls.is_empty().then_some("")});
        }
        let texts = [("content", &mut self.content), ("reasoning_content", &mut self.reasoning)];
        for (key, text) in texts.into_iter().filter(|(_, text)| !text.is_empty()) {
            message[key] = take(text).into();
        }
        if !self.calls.is_empty() {
            // Only in a stream does a call say where it belongs.
            for call in self.calls.iter_mut().filter_map(Value::as_object_mut).filter(|_| !is_chunk)
            {
                call.shift_remove("index");
            }
            message["tool_calls"] = take(&mut self.calls).into();
        }
        let logprobs = self
            .logprobs
            .as_mut()
            .map(|entries| JsonObject::default().with_json("content", take(entries)));
        JsonObject::default()
            .with(if is_chunk { "delta" } else { "message" }, &message)
            .with_optional("logprobs", logprobs)
    }
}
