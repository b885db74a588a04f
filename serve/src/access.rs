//! Who may call the server: API keys, the `Host` header and web origins.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;

use crate::app::App;
use crate::refusal::{Refusal, Result};
use crate::{Error, Settings};

/// The index of the API key that a request presented. `None` if the server has no keys.
#[derive(Clone, Copy)]
pub struct KeyIndex(pub Option<usize>);

/// Validates the access settings for a server on `addresses`, and normalizes them to the form in
/// which clients send them. Afterwards, an empty `allowed_hosts` means that any host is allowed.
pub fn normalize_settings(
    settings: &mut Settings,
    addresses: &[SocketAddr],
) -> std::result::Result<(), Error> {
    for key in &mut settings.api_keys {
        *key = key.trim().to_owned();
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::Setup(
                "an API key must be one or more visible ASCII characters".to_owned(),
            ));
        }
    }
    for origin in settings.origins.iter_mut().filter(|origin| *origin != "*") {
        *origin = origin.trim_end_matches('/').to_ascii_lowercase();
        if origin.split_once("://").is_none_or(|(_, host)| host.contains(['/', '*'])) {
            return Err(Error::Setup(format!(
                "{origin:?} is no origin, such as https://example.com or *"
            )));
        }
    }
    for host in settings.allowed_hosts.iter_mut().filter(|host| *host != "*") {
        let invalid =
            || Error::Setup(format!("{host:?} is no host name, such as example.com or *"));
        *host = parse_host(host).filter(|name| !name.contains('*')).ok_or_else(invalid)?;
    }
    let is_loopback = |address: &SocketAddr| address.ip().to_canonical().is_loopback();
    if !addresses.iter().all(is_loopback) && settings.api_keys.is_empty() && !settings.allows_no_key
    {
        return Err(Error::MissingApiKey { host: settings.host.clone() });
    }
    if addresses.iter().any(is_loopback) || !settings.allowed_hosts.is_empty() {
        settings.allowed_hosts.push(settings.host.trim_matches(['[', ']']).to_ascii_lowercase());
    }
    Ok(())
}

/// The lowercase host of a `Host` header, without its port, brackets or final dot.
fn parse_host(header: &str) -> Option<String> {
    let authority: Authority = header.parse().ok().filter(|_| !header.contains('@'))?;
    Some(authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase())
}

/// A web page can point its own domain at 127.0.0.1 (DNS rebinding), and its requests are then
/// same-origin. Only `Host` reveals that.
pub async fn check_host(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let allowed_hosts = &app.settings.allowed_hosts;
    let is_allowed = |name: String| {
        name == "localhost"
            || name.ends_with(".localhost")
            || name.parse::<IpAddr>().is_ok_and(|address| {
                address.to_canonical().is_loopback() || address.is_unspecified()
            })
            || allowed_hosts.iter().any(|allowed| allowed == "*" || *allowed == name)
    };
    match request.headers().get(header::HOST).filter(|_| !allowed_hosts.is_empty()) {
        Some(host) if !host.to_str().ok().and_then(parse_host).is_some_and(is_allowed) => {
            let message = format!("Host {host:?} is not among this server's allowed hosts");
            Err(Refusal::new(StatusCode::FORBIDDEN, message).coded("host_not_allowed"))
        }
        _ => Ok(next.run(request).await),
    }
}

pub async fn check_key(
    State(app): State<Arc<App>>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let header = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let credentials = header.and_then(|value| value.split_once(' '));
    let credentials = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let provided = credentials.map_or("", |(_, key)| key.trim());
    let keys = &app.settings.api_keys;
    let index = keys.iter().position(|key| key.as_bytes().ct_eq(provided.as_bytes()).into());
    if index.is_none() && !keys.is_empty() {
        let message = "the API key is wrong or missing; send `Authorization: Bearer KEY`";
        return Err(Refusal::new(StatusCode::UNAUTHORIZED, message).coded("invalid_api_key"));
    }
    request.extensions_mut().insert(KeyIndex(index));
    Ok(next.run(request).await)
}

/// A browser sends some requests without a preflight, so withholding CORS headers is not enough.
pub async fn check_origin(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let is_allowed = |origin: &HeaderValue| {
        app.settings.origins.iter().any(|allowed| allowed == "*" || origin == allowed)
    };
    match request.headers().get(header::ORIGIN) {
        Some(origin) if !is_allowed(origin) => {
            let message = format!("pages from {origin:?} may not call; see --allow-origin");
            Err(Refusal::new(StatusCode::FORBIDDEN, message))
        }
        _ => Ok(next.run(request).await),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_public_address_needs_a_key_or_an_opt_out() {
        let normalize = |address: &str, api_keys: &[&str], allows_no_key| {
            let api_keys = api_keys.iter().map(|key| key.to_string()).collect();
            let mut settings = Settings { api_keys, allows_no_key, ..Settings::default() };
            let addresses = Vec::from_iter(address.parse());
            normalize_settings(&mut settings, &addresses)
                .map(|()| settings.allowed_hosts.is_empty())
                .ok()
        };
        assert_eq!(normalize("0.0.0.0:1", &[], false), None);
        assert_eq!(normalize("[::]:1", &[], false), None);
        assert_eq!(normalize("0.0.0.0:1", &["key"], false), Some(true));
        assert_eq!(normalize("0.0.0.0:1", &[], true), Some(true));
        assert_eq!(normalize("[::1]:1", &[], false), Some(false));
    }
}
