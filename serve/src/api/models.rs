//! `/v1/models`.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::app::{App, Kind, Model};
use crate::refusal::{Refusal, Result};

pub async fn list(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({"object": "list", "data": app.models.iter().map(describe).collect::<Value>()}))
}

pub async fn one(State(app): State<Arc<App>>, Path(name): Path<String>) -> Result<Json<Value>> {
    let found = app.models.iter().find(|model| model.name == name);
    found.map(|model| Json(describe(model))).ok_or_else(|| {
        let message = format!("no model is named {name:?}");
        Refusal::new(StatusCode::NOT_FOUND, message).coded("model_not_found")
    })
}

fn describe(model: &Model) -> Value {
    let mut own = json!({"id": model.name, "object": "model", "created": 0, "owned_by": "ortq"});
    own["task"] = match &model.kind {
        Kind::Text(text) => {
            own["max_model_len"] = text.context.into();
            "generate".into()
        }
        Kind::Embedder => "embed".into(),
        Kind::Reranker => "rerank".into(),
    };
    own
}
