//! `/v1/embeddings`, and `/v1/rerank` in the form that Cohere, Jina and llama.cpp share.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use ortq_runtime::{EncodeOptions, Encoder, Text, Truncation};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::fields::Fields;
use super::response::{JsonArray, JsonObject, ResponseBudget};
use crate::app::{App, Kind, Model};
use crate::engine::Job;
use crate::refusal::{Refusal, Result};

const MOST_TEXTS: usize = 2048;
const MOST_TEXT_BYTES: usize = 128 << 10;
/// Other requests wait while this many texts are read.
const CHUNK: usize = 16;

#[derive(Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    #[default]
    Float,
    Base64,
}

/// A result for each text, the texts that were cut, and the tokens read.
type Encoded<T> = (Vec<T>, Vec<Truncation>, usize);

pub async fn embed(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    let name: Option<String> = fields.take("model")?;
    let is_embedder = |kind: &Kind| matches!(kind, Kind::Embedder).then_some(());
    let (model, ()) = app.find(name.as_deref(), "embedder", is_embedder)?;
    // Clients that send token ids take them from OpenAI's tokenizer, and would get nonsense.
    let texts: Vec<_> = texts(&mut fields, "input")?.into_iter().map(Text::new).collect();
    let text_count = texts.len();
    let encoding: Encoding = fields.take("encoding_format")?.unwrap_or_default();
    let mut options = EncodeOptions::default();
    options.prompt_name = fields.take("prompt_name")?;
    options.dimensions = fields.take("dimensions")?;
    options.normalize = fields.take("normalize")?.unwrap_or(true);
    let work = move |encoder: &mut Encoder, texts: &[Text]| {
        let texts: Vec<_> = texts.iter().map(|text| &text.first).collect();
        let embeddings = encoder.embed_with(&texts, &options)?;
        Ok((
            embeddings.vectors.outer_iter().map(|row| row.to_vec()).collect(),
            embeddings.truncated,
            embeddings.tokens,
        ))
    };
    let (mut data, mut budget) = (JsonArray::default(), ResponseBudget::new(&app));
    let append_vector = |index: usize, vector: Vec<f32>| {
        let item = JsonObject::default().with("object", &"embedding").with("index", &index);
        data.push_json(match encoding {
            Encoding::Float => item.with("embedding", &vector),
            Encoding::Base64 => {
                let bytes: Vec<_> = vector.into_iter().flat_map(f32::to_le_bytes).collect();
                item.with("embedding", &BASE64_STANDARD.encode(bytes))
            }
        });
        // The first chunk shows the size of the whole response.
        if index + 1 == CHUNK {
            budget.check_size(data.byte_count() / CHUNK * text_count)?;
        }
        budget.reserve(data.byte_count())
    };
    let usage = encode(&app, model, fields, texts, work, append_vector).await?;
    budget.into_response(build_list(model, "data", data, &usage))
}

pub async fn rerank(State(app): State<Arc<App>>, mut fields: Fields) -> Result<Response> {
    let name: Option<String> = fields.take("model")?;
    let is_reranker = |kind: &Kind| matches!(kind, Kind::Reranker).then_some(());
    let (model, ()) = app.find(name.as_deref(), "reranker", is_reranker)?;
    let query: String = fields.require("query")?;
    check_size("query", &query)?;
    let documents = texts(&mut fields, "documents")?;
    let top = fields.take("top_n")?.filter(|&top| top > 0).unwrap_or(usize::MAX);
    let returns_documents = fields.flag("return_documents")?;
    let pairs = documents.iter().map(Text::new).collect();
    let work = move |encoder: &mut Encoder, texts: &[Text]| {
        let passages: Vec<_> = texts.iter().map(|text| &text.first).collect();
        let reranked = encoder.rerank(&query, &passages)?;
        Ok((reranked.scores, reranked.truncated, reranked.tokens))
    };
    let mut scores: Vec<f32> = Vec::new();
    let append_score = |_, score| {
        scores.push(score);
        Ok(())
    };
    let usage = encode(&app, model, fields, pairs, work, append_score).await?;
    let mut order: Vec<_> = (0..scores.len()).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let mut results = JsonArray::default();
    for index in order.into_iter().take(top) {
        let result =
            JsonObject::default().with("index", &index).with("relevance_score", &scores[index]);
        results.push_json(match returns_documents {
            true => result.with("document", &json!({"text": documents[index]})),
            false => result,
        });
    }
    ResponseBudget::new(&app).into_response(build_list(model, "results", results, &usage))
}

fn build_list(model: &Model, key: &str, items: JsonArray, usage: &Value) -> JsonObject {
    let list = JsonObject::default().with("object", &"list").with("model", &model.name);
    list.with_json(key, items).with("usage", usage)
}

fn texts(fields: &mut Fields, key: &str) -> Result<Vec<String>> {
    let items: Vec<Value> = fields.list(key)?;
    if !(1..=MOST_TEXTS).contains(&items.len()) {
        return Err(Refusal::parameter(key, format!("must have 1 to {MOST_TEXTS} texts")));
    }
    let text = |item: &Value| match item.as_str().or(item["text"].as_str()) {
        Some(text) => check_size(key, text).map(|()| text.to_owned()),
        None => Err(Refusal::parameter(key, "must be texts, and not token ids")),
    };
    items.iter().map(text).collect()
}

fn check_size(key: &str, text: &str) -> Result<()> {
    match text.len() > MOST_TEXT_BYTES {
        true => Err(Refusal::parameter(key, format!("has a text over {MOST_TEXT_BYTES} bytes"))),
        false => Ok(()),
    }
}

/// Passes each result to `consume` with its index. Returns the usage to report.
async fn encode<T: Send + 'static>(
    app: &App,
    model: &Model,
    mut fields: Fields,
    texts: Vec<Text>,
    work: impl Fn(&mut Encoder, &[Text]) -> ortq_runtime::Result<Encoded<T>> + Send + Sync + 'static,
    mut consume: impl FnMut(usize, T) -> Result<()>,
) -> Result<Value> {
    let may_cut = fields.take("truncate")?.unwrap_or(app.settings.truncate);
    let _body_budget = fields.finish()?;
    let (_place, work) = (app.take_places(1)?, Arc::new(work));
    let mut tokens = 0;
    for (start, chunk) in (0..).step_by(CHUNK).zip(texts.chunks(CHUNK).map(<[Text]>::to_vec)) {
        let ((sender, receiver), work) = (oneshot::channel(), work.clone());
        let job = move |encoder: &mut Encoder| {
            if !sender.is_closed() {
                drop(sender.send(work(encoder, &chunk)));
            }
        };
        app.send(Job::Encode(model.index, Box::new(job)))?;
        let (more, cut, read) = receiver.await.map_err(|_| Refusal::stopped())??;
        if let Some(truncation @ Truncation { index, kept, .. }) = cut.first().filter(|_| !may_cut)
        {
            return Err(Refusal::too_long(format!(
                "the text at index {} has {}, and the model reads {kept}; \
                 shorten it, or send \"truncate\": true",
                start + index,
                truncation.describe_length()
            )));
        }
        (start..).zip(more).try_for_each(|(index, result)| consume(index, result))?;
        tokens += read;
    }
    Ok(json!({"prompt_tokens": tokens, "total_tokens": tokens}))
}
