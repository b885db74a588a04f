//! HTTP to the Hub. Redirects are followed here, so that the token goes to the Hub's origin alone.

use std::time::Duration;

use ureq::http::{HeaderValue, Method, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::failure::Failure;
use super::settings;

const MOST_REDIRECTS: usize = 10;

pub type Response = ureq::http::Response<Body>;

pub struct Client {
    pub endpoint: String,
    agent: Agent,
    authorization: Option<HeaderValue>,
    stall: Duration,
}

impl Client {
    pub fn from_environment() -> Result<Self, Failure> {
        let (endpoint, stall) = (settings::endpoint(), settings::stall());
        origin(&endpoint).ok_or(Failure::Setting("HF_ENDPOINT is not an http or https address"))?;
        let authorization = settings::token().map(|token| format!("Bearer {token}").try_into());
        let authorization = authorization
            .transpose()
            .map_err(|_| Failure::Setting("the Hugging Face token holds a control character"))?;
        #[allow(deprecated, reason = "ring builds in a fraction of the time of AWS-LC")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let agent = Agent::config_builder()
            .tls_config(tls.build())
            .https_only(endpoint.starts_with("https:"))
            .user_agent(concat!("ortq/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(stall))
            .timeout_per_read(Some(stall))
            .build()
            .new_agent();
        Ok(Self { endpoint, agent, authorization, stall })
    }

    /// The body from byte `start` on, if the server can skip; its status says whether it did.
    pub fn get(&self, url: &str, start: u64) -> Result<Response, Failure> {
        self.follow(&Method::GET, url, start)
    }

    /// The Hub's own last answer, which describes a file even if it then points to a storage server.
    pub fn head(&self, url: &str) -> Result<Response, Failure> {
        self.follow(&Method::HEAD, url, 0)
    }

    fn follow(&self, method: &Method, url: &str, start: u64) -> Result<Response, Failure> {
        let mut url = url.to_owned();
        for _ in 0..=MOST_REDIRECTS {
            let response = self.send(method, &url, start)?;
            let location =
                header(&response, "location").filter(|_| response.status().is_redirection());
            let describes_file =
                *method == Method::HEAD && header(&response, "x-linked-etag").is_some();
            match location.filter(|_| !describes_file) {
                Some(location) => url = resolve(&url, location),
                None => return Ok(response),
            }
        }
        Err(Failure::Garbled(format!("it redirects more than {MOST_REDIRECTS} times")))
    }

    fn send(&self, method: &Method, url: &str, start: u64) -> Result<Response, Failure> {
        let mut request = Request::builder().method(method).uri(url);
        let is_own = origin(url) == origin(&self.endpoint);
        if let Some(authorization) = self.authorization.as_ref().filter(|_| is_own) {
            request = request.header("authorization", authorization);
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let request = request.header("accept-encoding", "identity").body(());
        let request =
            request.map_err(|_| Failure::Garbled("it links to no valid address".into()))?;
        self.agent.run(request).map_err(|error| self.failure(error))
    }

    pub fn failure(&self, error: impl Into<ureq::Error>) -> Failure {
        match error.into() {
            ureq::Error::Timeout(_) => Failure::Stalled(self.stall),
            // These quote what the server sent.
            ureq::Error::BadUri(_) | ureq::Error::RequireHttpsOnly(_) => {
                Failure::Garbled("it links to an address that is not valid, or not https".into())
            }
            ureq::Error::Protocol(_) => Failure::Garbled("it is not HTTP".into()),
            other => Failure::Connection(other.to_string()),
        }
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The page that follows this one of a listing.
pub fn next_page(url: &str, response: &Response) -> Option<String> {
    let mut links = header(response, "link")?.split('<').filter_map(|link| link.split_once('>'));
    let (target, _) = links.find(|(_, rest)| rest.replace('"', "").contains("rel=next"))?;
    Some(resolve(url, target))
}

/// How long the server asks to be left alone: `RateLimit: "api";r=0;t=55`, or `Retry-After: 55`.
pub fn retry_after(response: &Response) -> Option<Duration> {
    let field = |name| {
        let mut fields = header(response, "ratelimit")?.split(';');
        fields.find_map(|field| field.trim().strip_prefix(name))
    };
    let reset = field("t=").filter(|_| field("r=") == Some("0"));
    reset.or(header(response, "retry-after"))?.trim().parse().ok().map(Duration::from_secs)
}

/// Scheme, host and port.
fn origin(url: &str) -> Option<(bool, String, u16)> {
    let url: Uri = url.parse().ok()?;
    let secure = ["http", "https"].iter().position(|known| url.scheme_str() == Some(known))? == 1;
    let port = url.port_u16().unwrap_or(if secure { 443 } else { 80 });
    Some((secure, url.host()?.to_lowercase(), port))
}

/// `target`, which may be relative, as an absolute address.
fn resolve(base: &str, target: &str) -> String {
    let (scheme, rest) = base.split_once("://").unwrap_or_default();
    let rest = rest.split('?').next().unwrap_or_default();
    let host = rest.split('/').next().unwrap_or_default();
    match target.as_bytes() {
        _ if origin(target).is_some() => target.to_owned(),
        [b'/', b'/', ..] => format!("{scheme}:{target}"),
        [b'/', ..] => format!("{scheme}://{host}{target}"),
        [b'?', ..] => format!("{scheme}://{rest}{target}"),
        _ => format!("{scheme}://{}/{target}", rest.rsplit_once('/').map_or(host, |(up, _)| up)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cases are those of RFC 3986, section 5.4.1.
    #[test]
    fn relative_addresses_resolve_as_the_standard_says() {
        let resolved =
            ["g", "/g", "//g", "?y", "https://e/f"].map(|to| resolve("http://a/b/c/d;p?q", to));
        let expected =
            ["http://a/b/c/g", "http://a/g", "http://g", "http://a/b/c/d;p?y", "https://e/f"];
        assert_eq!(resolved, expected);
    }

    #[test]
    fn an_origin_is_its_scheme_host_and_port() {
        assert_eq!(origin("https://Hub.test/a"), origin("https://hub.test:443/b"));
        for other in ["http://hub.test", "https://hub.test:8", "https://hub.test@other.test"] {
            assert_ne!(origin(other), origin("https://hub.test"), "{other}");
        }
    }
}
