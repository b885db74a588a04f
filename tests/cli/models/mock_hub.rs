//! A loopback server that answers like the Hub for one repository, `owner/tiny`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use ortq_testing::http::{self, Request, Response, Server};
use serde_json::json;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const TOKEN: &str = "hf_made_up";

/// What goes wrong with one download of the weights.
#[derive(Clone, Copy)]
pub enum Fault {
    Cut,
    Stall,
    ErrorPage,
}

#[derive(Default)]
pub struct State {
    pub gated: bool,
    /// Answers everything with a server error.
    pub down: bool,
    /// Used up from the end, one a download.
    pub faults: Vec<Fault>,
    pub downloads: Vec<String>,
}

pub struct MockHub {
    pub endpoint: String,
    pub state: Arc<Mutex<State>>,
}

impl MockHub {
    /// Serves the files of `folder` and of its `onnx/`, as `main` and as the branch `v2`.
    pub fn serve(folder: PathBuf) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let server =
            Server::start(move |request| answer(&folder, &mut shared.lock().unwrap(), request));
        Self { endpoint: server.url, state }
    }
}

pub fn refusal(status: u16, code: &str) -> Response {
    Response::status(status).with_header("X-Error-Code", code).with_body("refused")
}

pub fn has_token(request: &Request) -> bool {
    request.header("authorization") == Some(&format!("Bearer {TOKEN}"))
}

pub fn file(name: &str, contents: Vec<u8>) -> Response {
    let etag = format!("\"{}\"", name.replace('/', "-"));
    Response::ok(contents).with_header("ETag", etag).with_header("X-Repo-Commit", COMMIT)
}

pub fn answer(folder: &Path, state: &mut State, request: &Request) -> Response {
    let revision = request.path.strip_prefix("/api/models/owner/tiny/revision/");
    let name = request.path.strip_prefix(&format!("/owner/tiny/resolve/{COMMIT}/"));
    match (revision, name) {
        _ if state.down => refusal(503, "Down"),
        (Some("main" | "v2" | COMMIT), _) => Response::ok(listing(folder)),
        (Some(_), _) => refusal(404, "RevisionNotFound"),
        (_, Some(_)) if state.gated && !has_token(request) => refusal(401, "GatedRepo"),
        (_, Some(name)) => {
            let whole = file(name, fs::read(folder.join(name)).unwrap());
            if request.method == "HEAD" {
                return whole;
            }
            state.downloads.push(name.to_owned());
            match name.ends_with(".safetensors").then(|| state.faults.pop()).flatten() {
                Some(Fault::ErrorPage) => refusal(403, "Expired"),
                Some(Fault::Cut) => whole.with_fault(http::Fault::Cut),
                Some(Fault::Stall) => whole.with_fault(http::Fault::Stall),
                None => whole,
            }
        }
        _ => refusal(401, "RepoNotFound"),
    }
}

fn listing(folder: &Path) -> String {
    let names = ["", "onnx/"].into_iter().flat_map(|place| {
        let files = fs::read_dir(folder.join(place)).into_iter().flatten().flatten();
        files
            .filter(|file| file.path().is_file())
            .map(move |file| format!("{place}{}", file.file_name().display()))
    });
    let siblings: Vec<_> = names.map(|name| json!({"rfilename": name})).collect();
    json!({"id": "owner/tiny", "sha": COMMIT, "siblings": siblings}).to_string()
}
