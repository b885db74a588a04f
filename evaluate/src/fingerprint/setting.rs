//! Everything outside the prompt that decides a model's output.

use std::collections::BTreeMap;
use std::fs;

use ortq_folder::FINGERPRINTED_FILES;
use ortq_graph::{Model, digest};
use ortq_runtime::{ModelFiles, Provider, Runtime};
use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Setting {
    ortq: String,
    onnxruntime: String,
    provider: String,
    processor: String,
    /// SHA-256 of the graph with its weights.
    model: String,
    /// SHA-256 by file name.
    files: BTreeMap<String, String>,
}

impl Setting {
    pub fn observe(
        files: &ModelFiles,
        runtime: &Runtime,
        provider: Provider,
    ) -> Result<Self, Error> {
        let hashed = |name: &&str| {
            Some(((*name).to_owned(), digest::of_file(files.folder.join(name)).ok()?))
        };
        Ok(Self {
            ortq: env!("CARGO_PKG_VERSION").to_owned(),
            onnxruntime: runtime.version().to_string(),
            provider: provider.to_string(),
            processor: processor(),
            model: Model::load(&files.graph)?.content_hash()?,
            files: FINGERPRINTED_FILES.iter().filter_map(hashed).collect(),
        })
    }

    pub fn same_model(&self, other: &Self) -> bool {
        self.model == other.model
    }

    /// A phrase for each thing that is not as it was.
    pub fn changes_since(&self, then: &Self) -> Vec<String> {
        let named = [
            ("ortq", &then.ortq, &self.ortq),
            ("ONNX Runtime", &then.onnxruntime, &self.onnxruntime),
            ("the provider", &then.provider, &self.provider),
            ("the processor", &then.processor, &self.processor),
        ];
        let named = named.into_iter().filter(|(_, old, new)| old != new);
        let files = FINGERPRINTED_FILES
            .iter()
            .filter(|name| self.files.get(**name) != then.files.get(**name));
        let model = (!self.same_model(then)).then(|| "the graph or its weights changed".to_owned());
        model
            .into_iter()
            .chain(files.map(|name| format!("{name} changed")))
            .chain(named.map(|(what, old, new)| format!("{what} was {old} and is {new}")))
            .collect()
    }
}

/// The architecture, the processor's name where the system gives it, and the instructions by which
/// ONNX Runtime chooses its kernels.
fn processor() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = info.lines().filter_map(|line| line.split_once(':')).find_map(|(key, value)| {
        matches!(key.trim(), "model name" | "CPU part").then(|| value.trim())
    });
    let present = instructions().into_iter().filter_map(|(name, present)| present.then_some(name));
    [std::env::consts::ARCH].into_iter().chain(name).chain(present).collect::<Vec<_>>().join(" ")
}

#[cfg(target_arch = "x86_64")]
fn instructions() -> Vec<(&'static str, bool)> {
    vec![
        ("avx2", is_x86_feature_detected!("avx2")),
        ("avx512", is_x86_feature_detected!("avx512bw")),
        ("vnni", is_x86_feature_detected!("avxvnni") || is_x86_feature_detected!("avx512vnni")),
    ]
}

#[cfg(target_arch = "aarch64")]
fn instructions() -> Vec<(&'static str, bool)> {
    use std::arch::is_aarch64_feature_detected;
    vec![
        ("dotprod", is_aarch64_feature_detected!("dotprod")),
        ("i8mm", is_aarch64_feature_detected!("i8mm")),
    ]
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn instructions() -> Vec<(&'static str, bool)> {
    Vec::new()
}
