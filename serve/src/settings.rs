//! Where a server listens, who may call it, and its limits.

/// The settings of a [`Server`](crate::Server). Start from the default.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// The name or address to listen on.
    pub host: String,
    /// 0 takes any free one.
    pub port: u16,
    /// Every route but `/health` requires one of these bearer tokens. Requests with different keys
    /// share no cached prefix.
    pub api_keys: Vec<String>,
    /// Listen on a non-loopback address although `api_keys` is empty.
    pub allows_no_key: bool,
    /// The `Host` names that are accepted besides loopback's, or `*`. On a non-loopback address, an
    /// empty list accepts any.
    pub allowed_hosts: Vec<String>,
    /// The origins of the web pages that may call, or `*`. Requests from other pages are refused.
    pub origins: Vec<String>,
    /// How many replies of one model are decoded together.
    pub slots: usize,
    /// How many more may wait.
    pub queue: usize,
    /// The most tokens in a prompt with its reply. A model's own limit holds too.
    pub context: usize,
    /// The size of a request's body.
    pub body_bytes: usize,
    /// The size of a request's schema, regular expression and tools, together.
    pub schema_bytes: usize,
    /// Memory for each model's caches of finished requests. With 0, no request reuses another's.
    pub cache_bytes: usize,
    /// Memory for all of each model's KV caches, running or finished. It is raised to `cache_bytes`,
    /// and to what one request of `context` tokens needs.
    pub kv_bytes: usize,
    /// The size of a response that is not streamed.
    pub response_bytes: usize,
    /// Cut texts that are too long for an encoder, rather than refuse them.
    pub truncate: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".to_owned(),
            port: 8080,
            api_keys: Vec::new(),
            allows_no_key: false,
            allowed_hosts: Vec::new(),
            origins: Vec::new(),
            slots: 8,
            queue: 64,
            context: 8192,
            body_bytes: 2 << 20,
            schema_bytes: 64 << 10,
            cache_bytes: 512 << 20,
            kv_bytes: 640 << 20,
            response_bytes: 48 << 20,
            truncate: false,
        }
    }
}
