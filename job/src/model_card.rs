//! A result's `README.md`, in the form that the Hub reads, with the base model's licence beside it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use ortq_runtime::EncoderTask;
use serde_json::{Map, Value, json};

use crate::report::Report;
use crate::source::Source;
use crate::{files, html, hub, yaml};

/// What holds for a quantized model as for its base.
const INHERITED: [&str; 4] = ["license", "license_name", "license_link", "language"];

pub fn write(report: &Report, source: &Source, folder: &Path) -> Result<()> {
    let mut metadata = Map::new();
    // An adapter's base comes first, and its terms hold.
    for origin in source.folders() {
        let card = fs::read(origin.join(hub::CARD)).unwrap_or_default();
        let own =
            yaml::parse(hub::front_matter(&String::from_utf8_lossy(&card))).unwrap_or_default();
        for key in INHERITED.into_iter().filter(|key| !own[key].is_null()) {
            metadata.entry(key).or_insert_with(|| own[key].clone());
        }
        copy_licences(origin, folder)?;
    }
    let base = source.folders().last().and_then(|origin| hub::snapshot_of(origin));
    if let Some(base) = &base {
        metadata.insert("base_model".into(), base.name.clone().into());
        metadata.insert("base_model_relation".into(), "quantized".into());
    }
    let task = report.gate.encoder.as_ref().map(|score| score.task);
    metadata.insert("pipeline_tag".into(), pipeline_tag(task).into());
    metadata.insert("tags".into(), json!(["onnx", "onnxruntime", "ortq", report.preset]));

    let mut values = serde_json::to_value(report)?;
    values["has_licence"] = metadata.contains_key("license").into();
    values["metadata"] = yaml::write(&Value::Object(metadata))?.trim().into();
    values["command"] = task.map_or("generate", EncoderTask::command).into();
    values["revision"] = base.as_ref().map(|base| base.revision.as_str()).into();
    let name = base.map_or(report.model.clone(), |base| base.name);
    values["name"] = html::code_span(&name).into();
    files::write(&folder.join(hub::CARD), &(html::render("card.md", &values)? + "\n"))
}

fn copy_licences(origin: &Path, folder: &Path) -> Result<()> {
    for name in ortq_folder::file_names(origin)?.iter().filter(|name| hub::is_licence(name)) {
        let (from, to) = (origin.join(name), folder.join(name));
        if from.is_file() && !to.exists() && ortq_folder::check_confined(origin, &from).is_ok() {
            let copy = fs::read(&from).and_then(|bytes| fs::write(to, bytes));
            copy.with_context(|| format!("cannot copy {}", from.display()))?;
        }
    }
    Ok(())
}

fn pipeline_tag(task: Option<EncoderTask>) -> &'static str {
    match task {
        None => "text-generation",
        Some(EncoderTask::Embedding) => "feature-extraction",
        Some(EncoderTask::Reranking) => "text-ranking",
        Some(EncoderTask::TokenClassification) => "token-classification",
        Some(EncoderTask::QuestionAnswering) => "question-answering",
        Some(_) => "text-classification",
    }
}
