//! The environment variables of Hugging Face's Python client, with the meanings that they have there.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::files::from_user_home;

pub const STALL_VARIABLE: &str = "HF_HUB_DOWNLOAD_TIMEOUT";
const DEFAULT_STALL: Duration = Duration::from_secs(30);

pub fn endpoint() -> String {
    let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
    endpoint.trim_end_matches('/').to_owned()
}

pub fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE")
}

/// From the environment, or else the one that `hf auth login` saved.
pub fn token() -> Option<String> {
    let saved = || fs::read_to_string(path(&["HF_TOKEN_PATH"]).unwrap_or(home().join("token")));
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(|| saved().ok())?;
    let token = token.trim().replace(['\r', '\n'], "");
    (!token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")).then_some(token)
}

pub fn cache_folder() -> PathBuf {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or(home().join("hub"))
}

/// How long the Hub may send nothing.
pub fn stall() -> Duration {
    let seconds = variable(&[STALL_VARIABLE]).and_then(|text| text.parse().ok());
    let stall = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    // A clock cannot add a much longer one.
    stall
        .filter(|stall| !stall.is_zero())
        .unwrap_or(DEFAULT_STALL)
        .min(Duration::from_secs(1 << 31))
}

fn home() -> PathBuf {
    let caches = path(&["XDG_CACHE_HOME"]).unwrap_or(from_user_home("~/.cache".into()));
    path(&["HF_HOME"]).unwrap_or(caches.join("huggingface"))
}

fn path(names: &[&str]) -> Option<PathBuf> {
    let set = names.iter().filter_map(env::var_os).find(|value| !value.is_empty());
    set.map(|value| from_user_home(value.into()))
}

fn variable(names: &[&str]) -> Option<String> {
    let values = names.iter().flat_map(env::var);
    values.map(|value| value.trim().to_owned()).find(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(&[name])
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}
