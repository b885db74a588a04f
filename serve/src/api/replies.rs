//! From a prepared request to its answer, whole or as a stream of events.

use std::convert::Infallible;
use std::time::Instant;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use ortq_folder::ReplyPart;
use ortq_runtime::{Logprobs, Piece, Reply, Request, StopReason, Update};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use super::decoding::Decoding;
use super::response::{JsonArray, JsonObject, JsonText, ResponseBudget};
use super::{random_id, unix_time};
use crate::app::App;
use crate::engine::{Generate, Job};
use crate::refusal::{Refusal, Result};

/// The capacity of one request's channel of updates, beyond a prompt's. A client that falls behind by
/// half of the channel is dropped.
const MAX_BUFFERED_UPDATES: usize = 1 << 16;

/// One reply in a route's own form. It gathers what comes until it is taken.
pub trait Choice: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole answer, and of a chunk.
    const OBJECTS: [&str; 2];

    fn read_prompt_token(&mut self, _logprobs: Logprobs) {}
    fn read_part(&mut self, _part: ReplyPart) {}
    fn read_token(&mut self, piece: Piece, logprobs: Option<Logprobs>);
    /// The `finish_reason` of a reply that no limit cut off.
    fn finish_reason(&self) -> &'static str;
    /// About the size of what [`Choice::take`] would return. It is 0 only if nothing is new.
    fn pending_bytes(&self) -> usize;
    /// What has come since the last call.
    fn take(&mut self, is_chunk: bool) -> JsonObject;
}

/// A request's permits in the queue, and the budget of its response.
pub struct Admission {
    received: Instant,
    permits: OwnedSemaphorePermit,
    budget: ResponseBudget,
}

impl Admission {
    pub fn acquire(app: &App, reply_count: usize) -> Result<Self> {
        let permits = app.take_places(reply_count)?;
        Ok(Self { received: Instant::now(), permits, budget: ResponseBudget::new(app) })
    }

    /// Refuses a response whose logprobs, at `entry_bytes` each, would be over the limit. Replies
    /// without a token limit are checked only as they grow, since most end early.
    pub fn check_response_size(
        &self,
        decoding: &Decoding,
        requests: &[Request],
        entry_bytes: usize,
    ) -> Result<()> {
        let Request { logprobs, scores_prompt, settings, .. } = &decoding.request;
        let Some(top_count) = logprobs.filter(|_| !decoding.streams) else { return Ok(()) };
        let has_token_limit =
            settings.ignore_eos || settings.max_new_tokens < decoding.model.context;
        let token_counts = requests.iter().map(|request| {
            usize::from(*scores_prompt) * request.prompt.len()
                + usize::from(has_token_limit) * request.settings.max_new_tokens
        });
        self.budget
            .check_size(token_counts.sum::<usize>().saturating_mul((top_count + 1) * entry_bytes))
    }
}

struct Replies<C> {
    choices: Vec<C>,
    decoding: Decoding,
    updates: mpsc::Receiver<(usize, Update)>,
    unfinished: usize,
    id: String,
    created: u64,
    prompt_tokens: usize,
    cached_tokens: usize,
    new_tokens: usize,
}

/// Runs `requests`, one for each of `choices`.
pub async fn answer<C: Choice>(
    app: &App,
    decoding: Decoding,
    admission: Admission,
    choices: Vec<C>,
    requests: Vec<Request>,
) -> Result<Response> {
    let Admission { received, permits: places, mut budget } = admission;
    budget.reserve(choices.iter().map(C::pending_bytes).sum())?;
    // One step may score a whole prompt.
    let longest_prompt = requests.iter().map(|request| request.prompt.len()).max().unwrap_or(0);
    let (updates, receiver) = mpsc::channel(MAX_BUFFERED_UPDATES + 2 * longest_prompt);
    let (accepted, verdict) = oneshot::channel();
    let scheduler = decoding.scheduler;
    app.send(Job::Generate(Generate { scheduler, requests, places, received, accepted, updates }))?;
    verdict.await.map_err(|_| Refusal::stopped())??;
    let replies = Replies {
        unfinished: choices.len(),
        choices,
        decoding,
        updates: receiver,
        id: format!("{}-{}", C::ID_PREFIX, random_id(24)),
        created: unix_time(),
        prompt_tokens: 0,
        cached_tokens: 0,
        new_tokens: 0,
    };
    if replies.decoding.streams { Ok(replies.stream(budget)) } else { replies.whole(budget).await }
}

impl<C: Choice> Replies<C> {
    async fn whole(mut self, mut budget: ResponseBudget) -> Result<Response> {
        let mut reasons = vec![None; self.choices.len()];
        while self.unfinished > 0 {
            let (index, reason) = self.next().await?;
            reasons[index] = reason;
            budget.reserve(self.choices.iter().map(C::pending_bytes).sum())?;
        }
        let mut choices = JsonArray::default();
        for (index, reason) in reasons.into_iter().enumerate() {
            choices.push_json(self.take(index, reason));
        }
        budget.into_response(self.wrap(choices).with("usage", &self.usage()))
    }

    /// `budget` covers the echoed prompts, which wait for their choices' first chunks.
    fn stream(self, budget: ResponseBudget) -> Response {
        let step = async |state: Option<(Self, ResponseBudget)>| {
            let (mut replies, budget) = state?;
            let (chunks, goes_on) = match replies.next_chunks().await {
                Ok(chunks) => (chunks, replies.unfinished > 0),
                Err(refusal) => (vec![refusal.body().to_string()], false),
            };
            let data = chunks.into_iter().chain((!goes_on).then(|| "[DONE]".to_owned()));
            let events = data.map(|data| Ok::<_, Infallible>(Event::default().data(data)));
            Some((stream::iter(events), goes_on.then_some((replies, budget))))
        };
        let events = Sse::new(stream::unfold(Some((self, budget)), step).flatten());
        // Without this header, nginx holds tokens back.
        ([("x-accel-buffering", "no")], events.keep_alive(KeepAlive::new())).into_response()
    }

    async fn next_chunks(&mut self) -> Result<Vec<String>> {
        let (index, reason) = self.next().await?;
        let mut choices = Vec::new();
        if self.choices[index].pending_bytes() > 0 {
            choices.push(self.take(index, None));
        }
        choices.extend(reason.map(|_| self.take(index, reason)));
        let wrap_choice = |choice| {
            let mut choices = JsonArray::default();
            choices.push_json(choice);
            self.wrap(choices)
        };
        let mut chunks: Vec<_> = choices.into_iter().map(wrap_choice).collect();
        if self.unfinished == 0 && self.decoding.streams_usage {
            chunks.push(self.wrap(JsonArray::default()).with("usage", &self.usage()));
        }
        Ok(chunks.into_iter().map(|chunk| JsonText::from(chunk).into_string()).collect())
    }

    /// Reads updates up to the next token or end of a reply. Returns the index of its choice, and
    /// the `finish_reason` if that has ended.
    async fn next(&mut self) -> Result<(usize, Option<&'static str>)> {
        // A backlog of updates must not keep the HTTP thread from other connections.
        tokio::task::yield_now().await;
        loop {
            let (index, update) = self.updates.recv().await.ok_or_else(Refusal::stopped)?;
            let choice = &mut self.choices[index];
            match update {
                Update::Parts(parts) => {
                    parts.into_iter().for_each(|part| choice.read_part(part));
                    continue;
                }
                Update::PromptToken(logprobs) => choice.read_prompt_token(logprobs),
                Update::Token(piece, logprobs) => choice.read_token(piece, logprobs),
                Update::Finished(reply) => return Ok((index, Some(self.end(index, &reply)))),
                Update::Failed(error) => return Err(error.into()),
                _ => {}
            }
            return Ok((index, None));
        }
    }

    fn end(&mut self, index: usize, reply: &Reply) -> &'static str {
        self.unfinished -= 1;
        self.new_tokens += reply.token_ids.len();
        // The choices of one prompt count it once.
        if index.is_multiple_of(self.decoding.choices) {
            self.prompt_tokens += reply.prompt_tokens;
            self.cached_tokens += reply.cached_tokens;
        }
        match (self.choices[index].finish_reason(), reply.stop_reason) {
            (_, StopReason::MaxNewTokens | StopReason::ContextLength) => "length",
            (reason, _) => reason,
        }
    }

    fn take(&mut self, index: usize, reason: Option<&str>) -> JsonObject {
        self.choices[index]
            .take(self.decoding.streams)
            .with("index", &index)
            .with("finish_reason", &reason)
    }

    fn wrap(&self, choices: JsonArray) -> JsonObject {
        JsonObject::default()
            .with("id", &self.id)
            .with("object", &C::OBJECTS[usize::from(self.decoding.streams)])
            .with("created", &self.created)
            .with("model", &self.decoding.name)
            .with_json("choices", choices)
    }

    fn usage(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.new_tokens,
            "total_tokens": self.prompt_tokens + self.new_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        })
    }
}
