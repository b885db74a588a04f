//! What every route shares: the models, the queue, and the way to the engine.

use std::sync::Arc;

use axum::http::StatusCode;
use ortq_folder::ReplyFormat;
use ortq_runtime::{GenerationSettings, Vocabulary};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::Settings;
use crate::buffers::BufferPool;
use crate::engine::Job;
use crate::metrics::Metrics;
use crate::refusal::{Refusal, Result};
use crate::workers::WorkerPool;

/// Threads that parse bodies and tokenize prompts. They take their time from the models'.
const PROMPT_THREADS: usize = 2;
/// Grammars compile apart from those, so that they never delay a request that has none.
const GRAMMAR_THREADS: usize = 1;

pub struct App {
    pub settings: Settings,
    pub models: Vec<Model>,
    pub metrics: Arc<Metrics>,
    pub jobs: mpsc::UnboundedSender<Job>,
    pub buffers: BufferPool,
    pub prompt_workers: WorkerPool,
    pub grammar_workers: WorkerPool,
    /// One for each reply that is being prepared, waits or runs.
    places: Arc<Semaphore>,
    capacity: usize,
}

pub struct Model {
    pub name: String,
    /// Among the engine's schedulers, or among its encoders.
    pub index: usize,
    pub kind: Kind,
}

pub enum Kind {
    Text(Arc<TextModel>),
    Embedder,
    Reranker,
}

/// What preparing a request needs of a generator.
pub struct TextModel {
    pub vocabulary: Arc<Vocabulary>,
    pub defaults: GenerationSettings,
    pub format: ReplyFormat,
    pub stop_tokens: Vec<u32>,
    pub context: usize,
    pub max_token_bytes: usize,
}

impl TextModel {
    /// Models often have more rows than there are tokens.
    pub fn bytes_of(&self, token: u32) -> &[u8] {
        self.vocabulary.token_bytes().get(token as usize).map_or(&[], Vec::as_slice)
    }

    /// Refuses a text that is far over the context, with memory and time that do not depend on its
    /// length. Tokenizing it whole would take hundreds of bytes for each token.
    pub fn check_text_length(&self, text: &str) -> Result<()> {
        let is_too_long = text.len() > self.context.saturating_mul(self.max_token_bytes.max(1))
            || self.vocabulary.tokenizer().as_ref().exceeds_token_limit(text, self.context)?;
        match is_too_long {
            true => Err(Refusal::prompt_too_long(&format!("{} bytes", text.len()), self.context)),
            false => Ok(()),
        }
    }
}

impl App {
    pub fn new(settings: Settings, models: Vec<Model>, jobs: mpsc::UnboundedSender<Job>) -> Self {
        let capacity = settings.slots.saturating_add(settings.queue).clamp(1, u16::MAX.into());
        let places = Arc::new(Semaphore::new(capacity));
        Self {
            buffers: BufferPool::new(&settings),
            prompt_workers: WorkerPool::new(PROMPT_THREADS),
            grammar_workers: WorkerPool::new(GRAMMAR_THREADS),
            settings,
            models,
            metrics: Arc::default(),
            jobs,
            places,
            capacity,
        }
    }

    /// The model of this name among those that `of_kind` accepts. If there is only one, any name does.
    pub fn find<T>(
        &self,
        name: Option<&str>,
        noun: &str,
        of_kind: impl Fn(&Kind) -> Option<T>,
    ) -> Result<(&Model, T)> {
        let all = self.models.iter().filter_map(|model| Some((model, of_kind(&model.kind)?)));
        let mut all: Vec<_> = all.collect();
        let named = all.iter().position(|(model, _)| Some(model.name.as_str()) == name);
        if let Some(index) = named.or((all.len() == 1).then_some(0)) {
            return Ok(all.swap_remove(index));
        }
        let names: Vec<_> = all.iter().map(|(model, _)| model.name.as_str()).collect();
        let message = match names.is_empty() {
            true => format!("this server has no {noun}"),
            false => format!("`model` must be one of {}", names.join(", ")),
        };
        Err(Refusal::new(StatusCode::NOT_FOUND, message).about("model").coded("model_not_found"))
    }

    pub fn take_places(&self, count: usize) -> Result<OwnedSemaphorePermit> {
        let Self { capacity, .. } = *self;
        if count > capacity {
            let message = format!("{count} replies are asked for, and the queue holds {capacity}");
            return Err(Refusal::invalid(message));
        }
        self.places.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            let message = format!("the queue is full, at {capacity} replies; try again shortly");
            Refusal::new(StatusCode::SERVICE_UNAVAILABLE, message).coded("queue_full")
        })
    }

    pub fn is_idle(&self) -> bool {
        self.places.available_permits() == self.capacity
    }

    pub fn send(&self, job: Job) -> Result<()> {
        self.jobs.send(job).map_err(|_| Refusal::stopped())
    }
}
