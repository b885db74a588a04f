//! A server's life: bind, add models, run until told to stop.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::{io, thread};

use ortq_folder::ReplyFormat;
use ortq_runtime::{CancelToken, Encoder, EncoderTask, Generator, Scheduler};
use tokio::sync::mpsc;

use crate::app::{App, Kind, Model, TextModel};
use crate::engine::Engine;
use crate::{Settings, access, connections};

/// Templates and the schema compiler recurse.
const WORKER_STACK_BYTES: usize = 32 << 20;

/// Why a server cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The address is taken, or is not this machine's.
    #[error("cannot listen on {address}: {cause}")]
    Listen {
        /// As it was given.
        address: String,
        /// The system's reason.
        cause: io::Error,
    },
    /// The address is reachable from other machines, and the settings have no API key.
    #[error("{host} is not a loopback address, and there is no API key")]
    MissingApiKey {
        /// As it was given.
        host: String,
    },
    /// A setting or a model cannot be used.
    #[error("{0}")]
    Setup(String),
    /// The system gave no thread or socket.
    #[error("cannot serve: {0}")]
    System(#[from] io::Error),
}

/// Models behind a port.
pub struct Server {
    listener: TcpListener,
    settings: Settings,
    models: Vec<Model>,
    engine: Engine,
}

impl Server {
    /// Takes the port. Clients wait until [`Server::run`].
    pub fn bind(mut settings: Settings) -> Result<Self, Error> {
        let (host, port) = (settings.host.trim_matches(['[', ']']).to_owned(), settings.port);
        let listen_error = |cause| Error::Listen { address: format!("{host}, port {port}"), cause };
        let addresses: Vec<_> =
            (host.as_str(), port).to_socket_addrs().map_err(listen_error)?.collect();
        access::normalize_settings(&mut settings, &addresses)?;
        let listener = TcpListener::bind(&addresses[..]).map_err(listen_error)?;
        Ok(Self { listener, settings, models: Vec::new(), engine: Engine::default() })
    }

    /// Where it listens.
    pub fn address(&self) -> Result<SocketAddr, Error> {
        Ok(self.listener.local_addr()?)
    }

    /// Serves chats and completions under this name.
    pub fn add_generator(&mut self, name: &str, mut generator: Generator) -> Result<(), Error> {
        self.check_name(name)?;
        let own_context = generator.decoder_mut().context_length().unwrap_or(usize::MAX);
        // This builds the table of token bytes now, and not on the HTTP thread.
        let max_token_bytes = generator.vocabulary().token_bytes().iter().map(Vec::len).max();
        let model = TextModel {
            max_token_bytes: max_token_bytes.unwrap_or(0),
            vocabulary: generator.vocabulary(),
            defaults: generator.defaults().clone(),
            format: ReplyFormat::of(generator.tokenizer().as_ref()),
            stop_tokens: generator.stop_tokens().to_vec(),
            context: own_context.min(self.settings.context),
        };
        let Settings { slots, cache_bytes, kv_bytes, .. } = self.settings;
        let mut scheduler = Scheduler::new(generator, slots, cache_bytes);
        scheduler.set_memory_limit(kv_bytes.max(cache_bytes), model.context);
        let index = self.engine.add_scheduler(scheduler);
        self.models.push(Model { name: name.to_owned(), index, kind: Kind::Text(Arc::new(model)) });
        Ok(())
    }

    /// Serves embeddings or reranking under this name. OpenAI's API has no route for a classifier.
    pub fn add_encoder(&mut self, name: &str, encoder: Encoder) -> Result<(), Error> {
        self.check_name(name)?;
        let kind = match encoder.task() {
            EncoderTask::Embedding => Kind::Embedder,
            EncoderTask::Reranking => Kind::Reranker,
            other => {
                let noun = other.noun();
                return Err(Error::Setup(format!("{name} is {noun}, for which there is no route")));
            }
        };
        let index = self.engine.add_encoder(encoder);
        self.models.push(Model { name: name.to_owned(), index, kind });
        Ok(())
    }

    /// Answers requests until `stop` is set, then finishes those that it has taken.
    pub fn run(self, stop: &CancelToken) -> Result<(), Error> {
        let (jobs, inbox) = mpsc::unbounded_channel();
        let app = Arc::new(App::new(self.settings, self.models, jobs));
        let metrics = app.metrics.clone();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_stack_size(WORKER_STACK_BYTES)
            .build()?;
        thread::scope(|scope| {
            // The engine ends when the last sender of jobs does, with this runtime.
            let speak = move || runtime.block_on(connections::serve(self.listener, app, stop));
            let http = thread::Builder::new().name("http".into()).spawn_scoped(scope, speak)?;
            self.engine.run(inbox, &metrics);
            Ok(http.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
        })
    }

    fn check_name(&self, name: &str) -> Result<(), Error> {
        match self.models.iter().any(|model| model.name == name) {
            true => Err(Error::Setup(format!("two models are named {name}"))),
            false => Ok(()),
        }
    }
}
