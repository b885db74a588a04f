//! `ortq serve`: models behind OpenAI's HTTP API.

use std::path::Path;

use anyhow::{Context as _, Result};
use clap::builder::RangedU64ValueParser;
use serde_json::json;

use super::loading::LoadingArgs;
use crate::cli::interrupt;
use crate::cli::terminal::Terminal;
use crate::{
    CancelToken, EncoderTask, Error, Runnable, Server, ServerError, ServerSettings, Status,
};

#[derive(clap::Args)]
pub struct Args {
    /// Text models, embedders and rerankers: folders, .onnx files or Hub ids
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    /// What clients call each model, in order; repeatable [default: its folder's name]
    #[arg(long)]
    name: Vec<String>,
    /// The address to listen on; 0.0.0.0 takes calls from other machines, and needs an API key
    #[arg(long, default_value_t = ServerSettings::default().host)]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = ServerSettings::default().port)]
    port: u16,
    /// A bearer token that every route but /health requires; repeatable, or several separated by spaces
    #[arg(long, value_name = "KEY", env = "ORTQ_API_KEY", hide_env_values = true)]
    api_key: Vec<String>,
    /// Listen on a non-loopback address without an API key
    #[arg(long)]
    allow_no_key: bool,
    /// Accept this Host header besides localhost, or any with '*'; repeatable
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// Let web pages from this origin call, or from any with '*'; repeatable
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Cut texts that are too long for an embedder or a reranker, rather than refuse them
    #[arg(long)]
    truncate: bool,
    #[command(flatten)]
    loading: LoadingArgs,
    #[command(flatten)]
    limits: Limits,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct Limits {
    /// Replies of one model that are decoded together
    #[arg(long, value_name = "N", value_parser = within(1, 256), default_value_t = ServerSettings::default().slots)]
    slots: usize,
    /// Replies that may wait; more get 503
    #[arg(long, value_name = "N", value_parser = within(0, 10_000), default_value_t = ServerSettings::default().queue)]
    queue: usize,
    /// Tokens in a prompt with its reply, if the model allows as many
    #[arg(long, value_name = "N", value_parser = within(2, 1 << 24), default_value_t = ServerSettings::default().context)]
    context: usize,
    /// A request's body
    #[arg(long, value_name = "KB", value_parser = within(1, 1 << 20), default_value_t = ServerSettings::default().body_bytes >> 10)]
    max_body_kb: usize,
    /// A request's schema, regular expression and tools, together
    #[arg(long, value_name = "KB", value_parser = within(1, 1 << 20), default_value_t = ServerSettings::default().schema_bytes >> 10)]
    max_schema_kb: usize,
    /// Each model's caches of earlier requests; with 0, no request reuses another's
    #[arg(long, value_name = "MB", value_parser = within(0, 1 << 20), default_value_t = ServerSettings::default().cache_bytes >> 20)]
    cache_mb: usize,
    /// Each model's KV caches, running and finished; raised to --cache-mb and to one full context
    #[arg(long, value_name = "MB", value_parser = within(1, 1 << 20), default_value_t = ServerSettings::default().kv_bytes >> 20)]
    kv_mb: usize,
    /// A response that is not streamed
    #[arg(long, value_name = "MB", value_parser = within(1, 1 << 20), default_value_t = ServerSettings::default().response_bytes >> 20)]
    max_response_mb: usize,
}

fn within(low: u64, high: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(low..=high)
}

pub fn run(args: &Args, terminal: &Terminal) -> Result<Status> {
    if !args.name.is_empty() && args.name.len() != args.models.len() {
        return Err(Error::usage("give one --name for each model, or none").into());
    }
    let mut server = Server::bind(args.settings()).map_err(explained)?;
    // An exported checkpoint lasts as long as its `Runnable`.
    let (mut names, mut files) = (Vec::new(), Vec::new());
    for (index, given) in args.models.iter().enumerate() {
        let name = args.name.get(index).cloned().unwrap_or_else(|| name_of(given));
        let model = Runnable::find(given, &terminal.context)?;
        let added = match EncoderTask::of_model(&model.onnx)? {
            Some(_) => server.add_encoder(&name, args.loading.encoder(&model, terminal)?),
            None => server.add_generator(&name, args.loading.generator(&model, None, terminal)?),
        };
        added.map_err(explained)?;
        names.push(name);
        files.push(model);
    }
    let address = server.address()?;
    if args.api_key.is_empty() && !address.ip().is_loopback() {
        terminal.progress.warn("anyone who reaches this port can use it; set ORTQ_API_KEY");
    }
    let stop = CancelToken::new();
    interrupt::stop_in_order(stop.clone());
    let url = format!("http://{address}/v1");
    let text = format!("Serving {} at {url}", crate::one_line(&names.join(", ")));
    terminal.print(&json!({"url": url, "models": names}), text)?;
    server.run(&stop).context("the server failed")?;
    Ok(Status::Good)
}

impl Args {
    fn settings(&self) -> ServerSettings {
        let (mut settings, limits) = (ServerSettings::default(), &self.limits);
        (settings.host, settings.port) = (self.host.clone(), self.port);
        settings.api_keys = self.api_key.iter().flat_map(|keys| split_keys(keys)).collect();
        (settings.allows_no_key, settings.origins) = (self.allow_no_key, self.allow_origin.clone());
        settings.allowed_hosts = self.allow_host.clone();
        (settings.slots, settings.queue) = (limits.slots, limits.queue);
        (settings.context, settings.truncate) = (limits.context, self.truncate);
        settings.body_bytes = limits.max_body_kb << 10;
        settings.schema_bytes = limits.max_schema_kb << 10;
        settings.cache_bytes = limits.cache_mb << 20;
        settings.kv_bytes = limits.kv_mb << 20;
        settings.response_bytes = limits.max_response_mb << 20;
        settings
    }
}

/// A blank value stays one empty key, which the server refuses: it must not turn authentication off.
fn split_keys(keys: &str) -> Vec<String> {
    match keys.trim() {
        "" => vec![String::new()],
        keys => keys.split_whitespace().map(str::to_owned).collect(),
    }
}

/// Clients have no use for this machine's paths.
fn name_of(model: &str) -> String {
    let Ok(path) = Path::new(model).canonicalize() else { return model.to_owned() };
    let folder = if path.is_file() { path.parent().unwrap_or(&path) } else { &path };
    folder.file_name().map_or(model.into(), |name| name.to_string_lossy().into_owned())
}

fn explained(error: ServerError) -> anyhow::Error {
    match error {
        ServerError::Setup(message) => Error::usage(message).into(),
        ServerError::MissingApiKey { .. } => {
            Error::usage(format!("{error}; set ORTQ_API_KEY, or pass --allow-no-key")).into()
        }
        other => other.into(),
    }
}
