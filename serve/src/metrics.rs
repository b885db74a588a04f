//! What `/metrics` reports. Nothing here holds a client's text.

use std::time::Instant;

use ortq_runtime::Reply;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Metrics {
    pub running: Gauge,
    pub waiting: Gauge,
    pub abandoned: Counter,
    requests: Family<Vec<(&'static str, String)>, Counter>,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    generated_tokens: Counter,
    first_token: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            running: Gauge::default(),
            waiting: Gauge::default(),
            abandoned: Counter::default(),
            requests: Family::default(),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            generated_tokens: Counter::default(),
            first_token: Histogram::new(exponential_buckets(0.01, 2.0, 14)),
        }
    }
}

impl Metrics {
    pub fn count_request(&self, route: &str, status: u16) {
        let labels = vec![("route", route.to_owned()), ("status", status.to_string())];
        self.requests.get_or_create(&labels).inc();
    }

    /// `received` is given with a reply's first token.
    pub fn count_token(&self, received: Option<Instant>) {
        self.generated_tokens.inc();
        received.inspect(|start| self.first_token.observe(start.elapsed().as_secs_f64()));
    }

    pub fn count_prompt(&self, reply: &Reply) {
        self.prompt_tokens.inc_by(reply.prompt_tokens as u64);
        self.cached_tokens.inc_by(reply.cached_tokens as u64);
    }

    pub fn text(&self) -> String {
        let mut all = Registry::with_prefix("ortq");
        all.register("requests", "HTTP requests answered", self.requests.clone());
        all.register("replies_running", "Replies that have a slot", self.running.clone());
        all.register("replies_waiting", "Replies that wait for a slot", self.waiting.clone());
        all.register("replies_abandoned", "Replies whose client left", self.abandoned.clone());
        all.register("prompt_tokens", "Of finished replies", self.prompt_tokens.clone());
        all.register("cached_tokens", "Prompt tokens not read again", self.cached_tokens.clone());
        all.register("generated_tokens", "Tokens generated", self.generated_tokens.clone());
        all.register("time_to_first_token_seconds", "Queueing included", self.first_token.clone());
        let mut text = String::new();
        let _ = prometheus_client::encoding::text::encode(&mut text, &all);
        text
    }
}
