//! A loopback server that answers like the Hub for one data set, `owner/rows`. Its listing comes in
//! pages of two entries, each linked from the one before.

use std::sync::{Arc, Mutex};

use ortq_testing::http::{Request, Response, Server};
use serde_json::json;

use super::mock_hub::{self, COMMIT, has_token, refusal};

const PAGE: usize = 2;

type Files = Vec<(&'static str, Vec<u8>)>;

pub struct MockDataset {
    pub endpoint: String,
    pub downloads: Arc<Mutex<Vec<String>>>,
}

impl MockDataset {
    /// Serves `files` on its only branch, to those who have the token.
    pub fn serve(branch: &'static str, files: Files) -> Self {
        let downloads = Arc::<Mutex<Vec<String>>>::default();
        let seen = downloads.clone();
        let server = Server::start(move |request| {
            answer(branch, &files, &mut seen.lock().unwrap(), request)
        });
        Self { endpoint: server.url, downloads }
    }
}

fn answer(branch: &str, files: &Files, downloads: &mut Vec<String>, request: &Request) -> Response {
    let path = request.path.replace("%2F", "/").replace("%20", " ");
    let is_asked = |name| path == format!("/datasets/owner/rows/resolve/{COMMIT}/{name}");
    if !has_token(request) {
        refusal(401, "GatedRepo")
    } else if let Some(revision) = path.strip_prefix("/api/datasets/owner/rows/revision/") {
        let information = Response::ok(json!({"id": "owner/rows", "sha": COMMIT}).to_string());
        if revision == branch { information } else { refusal(404, "RevisionNotFound") }
    } else if let Some(query) =
        path.strip_prefix(&format!("/api/datasets/owner/rows/tree/{COMMIT}"))
    {
        page(files, request.header("host").unwrap(), query)
    } else if let Some((name, bytes)) = files.iter().find(|(name, _)| is_asked(name)) {
        downloads.extend((request.method == "GET").then(|| name.to_string()));
        mock_hub::file(name, bytes.clone())
    } else {
        refusal(404, "RepoNotFound")
    }
}

fn page(files: &Files, host: &str, query: &str) -> Response {
    let start = query.split_once("cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap());
    let entry = |(path, bytes): &(&str, Vec<u8>)| json!({"type": "file", "oid": COMMIT, "size": bytes.len(), "path": path});
    let entries: Vec<_> = files.iter().skip(start).take(PAGE).map(entry).collect();
    let (page, next) = (Response::ok(json!(entries).to_string()), start + PAGE);
    if next >= files.len() {
        return page;
    }
    let link =
        format!("http://{host}/api/datasets/owner/rows/tree/{COMMIT}?recursive=true&cursor={next}");
    page.with_header("Link", format!("<{link}>; rel=\"next\""))
}
