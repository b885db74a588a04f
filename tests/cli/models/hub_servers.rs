//! Servers that redirect, throttle or answer oddly, and settings as users type them.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use ortq_testing::TinyModel;
use ortq_testing::http::{Fault, Request, Response, Server};

use super::mock_hub::{self, COMMIT, State, TOKEN, has_token};
use crate::jobs::quantize_args;
use crate::sandbox::{Run, Sandbox};

/// A Hub for the checkpoint in `remote`, but for the requests that `odd` answers.
fn hub(
    odd: impl Fn(&Request, &Path) -> Option<Response> + Send + Sync + 'static,
) -> (Sandbox, Server) {
    let sandbox = Sandbox::new();
    let remote = sandbox.path("remote");
    TinyModel::default().write(&remote);
    let usual =
        |remote: &Path, request: &Request| mock_hub::answer(remote, &mut State::default(), request);
    let server = Server::start(move |request| {
        odd(request, &remote).unwrap_or_else(|| usual(&remote, request))
    });
    (sandbox, server)
}

fn run(sandbox: &Sandbox, hub: &Server, args: &[&str], variables: &[(&str, &str)]) -> Run {
    let mut command = sandbox.command(args);
    for inherited in ["HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_HUB_DOWNLOAD_TIMEOUT"] {
        command.env_remove(inherited);
    }
    command.env("HF_HOME", sandbox.path("home")).env("HF_ENDPOINT", &hub.url);
    Run::of(
        command.env("NO_PROXY", "127.0.0.1").env("HF_TOKEN", TOKEN).envs(variables.iter().copied()),
    )
}

fn export(sandbox: &Sandbox, hub: &Server, variables: &[(&str, &str)]) -> Run {
    run(sandbox, hub, &["export", "owner/tiny", "-o", "out"], variables)
}

fn weights(remote: &Path) -> Vec<u8> {
    fs::read(remote.join("model.safetensors")).unwrap()
}

fn is_for_weights(request: &Request) -> bool {
    request.path.ends_with(".safetensors")
}

fn assert_cached_whole(sandbox: &Sandbox) {
    let snapshot = sandbox.path(format!("home/hub/models--owner--tiny/snapshots/{COMMIT}"));
    assert!(weights(&snapshot) == weights(&sandbox.path("remote")));
}

#[test]
fn the_token_follows_redirects_within_the_hub_and_no_further() {
    let source = Sandbox::new();
    TinyModel::default().write(source.path("remote"));
    let contents = weights(&source.path("remote"));
    let storage = Server::start(move |request| match request.path.as_str() {
        "/first" => Response::status(302).with_header("Location", "/second"),
        _ => Response::ok(contents.clone()),
    });
    let link = format!("{}/first", storage.url);
    let (sandbox, hub) = hub(move |request, _| match request.path.as_str() {
        "/moved" => Some(Response::status(302).with_header("Location", &link)),
        _ => {
            is_for_weights(request).then(|| Response::status(307).with_header("Location", "/moved"))
        }
    });
    export(&sandbox, &hub, &[]).succeeds();
    assert_cached_whole(&sandbox);
    assert!(hub.requests().iter().all(has_token));
    let elsewhere = storage.requests();
    assert!(elsewhere.iter().any(|request| request.path == "/second"));
    assert!(elsewhere.iter().all(|request| request.header("authorization").is_none()));
}

#[test]
fn the_token_does_not_follow_a_listing_to_another_origin() {
    let other = Server::start(|_| Response::ok("[]"));
    let link = format!("<{}/page>; rel=\"next\"", other.url);
    let (sandbox, hub) = hub(move |request, _| match request.path.contains("/tree/") {
        true => Some(Response::ok("[]").with_header("Link", &link)),
        false => Some(Response::ok(format!(r#"{{"sha": "{COMMIT}"}}"#))),
    });
    let args = quantize_args(&["remote", "-o", "out", "--data", "hf:owner/rows"]);
    run(&sandbox, &hub, &args, &[]).fails(1, &["holds no Parquet"]);
    let elsewhere = other.requests();
    assert_eq!((elsewhere.len(), elsewhere[0].header("authorization")), (1, None));
}

#[test]
fn a_token_that_the_server_echoes_is_not_shown() {
    for status in [200, 302, 400, 401, 500] {
        let (sandbox, hub) = hub(move |_, _| {
            let response = Response::status(status).with_body(format!("\"{TOKEN}\""));
            let response =
                response.with_header("X-Error-Message", TOKEN).with_header("X-Error-Code", TOKEN);
            Some(response.with_header("Location", format!("/a b/{TOKEN}")))
        });
        let run = export(&sandbox, &hub, &[]).exits(1);
        assert!(!run.stderr.contains(TOKEN), "{}", run.stderr);
    }
}

#[test]
fn an_etag_never_names_a_path() {
    let (sandbox, hub) = hub(|request, remote| {
        let etag = "\"../../../../escaped\"";
        is_for_weights(request).then(|| Response::ok(weights(remote)).with_header("ETag", etag))
    });
    export(&sandbox, &hub, &[]).succeeds();
    assert_cached_whole(&sandbox);
    assert_eq!(sandbox.list(""), ["home", "out", "remote"]);
}

#[test]
fn a_throttled_request_is_repeated_after_the_pause_that_the_hub_names() {
    for (name, value) in [("Retry-After", "1"), ("RateLimit", "\"api\";r=0;t=1")] {
        let first = AtomicBool::new(true);
        let (sandbox, hub) = hub(move |_, _| {
            first
                .swap(false, Ordering::Relaxed)
                .then(|| Response::status(429).with_header(name, value))
        });
        assert!(export(&sandbox, &hub, &[]).succeeds().stderr.contains("a pause of 1s"));
    }
}

#[test]
fn a_cut_download_goes_on_where_it_broke_off() {
    let (sandbox, hub) = hub(|request, remote| {
        let whole = is_for_weights(request).then(|| weights(remote))?;
        let start = request.header("range").map(|range| range[6..range.len() - 1].parse::<usize>());
        Some(match start {
            Some(start) => Response::status(206).with_body(&whole[start.unwrap()..]),
            None => Response::ok(whole).with_fault(Fault::Cut),
        })
    });
    export(&sandbox, &hub, &[]).succeeds();
    assert_cached_whole(&sandbox);
}

#[cfg(unix)]
#[test]
fn a_line_break_after_the_token_and_a_tilde_in_the_home_both_work() {
    let (sandbox, hub) = hub(|_, _| None);
    let (token, home) = (format!("{TOKEN}\r\n"), sandbox.path("").display().to_string());
    export(&sandbox, &hub, &[("HF_TOKEN", &token), ("HOME", &home), ("HF_HOME", "~/home")])
        .succeeds();
    assert_cached_whole(&sandbox);
    assert!(hub.requests().iter().all(has_token));
}

#[test]
fn a_mistyped_path_is_not_sent_to_the_hub() {
    let (sandbox, hub) = hub(|_, _| None);
    sandbox.write("owner/other/config.json", "{}");
    for mistyped in ["owner/tiny", "remtoe", "./absent", "model.bin"] {
        run(&sandbox, &hub, &["export", mistyped, "-o", "out"], &[])
            .fails(1, &[mistyped, "no such folder"]);
    }
    sandbox.write("job.yaml", "model: owner/tiny");
    run(&sandbox, &hub, &["run", "job.yaml"], &[]).fails(2, &["does not exist"]);
    assert!(hub.requests().is_empty());
    run(&sandbox, &hub, &["export", "owner/tiny@main", "-o", "out"], &[]).succeeds();
    export(&sandbox, &hub, &[]).succeeds();
}
