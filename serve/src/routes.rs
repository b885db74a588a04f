//! The routes and their middleware.

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::json;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::access::{check_host, check_key, check_origin};
use crate::api::{chat, completions, encoders, models};
use crate::app::App;
use crate::metrics;
use crate::refusal::Refusal;

pub fn router(app: &Arc<App>) -> Router {
    let metrics = async |State(app): State<Arc<App>>| {
        ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], app.metrics.text())
    };
    let no_route = async |uri: Uri| {
        let message = format!("there is no route {}; a client's base URL ends in /v1", uri.path());
        Refusal::new(StatusCode::NOT_FOUND, message)
    };
    let other_method = async |method: Method| {
        Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route does not take {method}"))
    };
    let mut router = Router::new()
        .route("/v1/chat/completions", post(chat::answer))
        .route("/v1/completions", post(completions::answer))
        .route("/v1/embeddings", post(encoders::embed))
        .route("/v1/rerank", post(encoders::rerank))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::one))
        .route("/metrics", get(metrics))
        .fallback(no_route)
        .method_not_allowed_fallback(other_method)
        .layer(from_fn_with_state(app.clone(), check_key))
        .route("/health", get(async || Json(json!({"status": "ok"}))));
    if !app.settings.origins.is_empty() {
        // `check_origin` has turned all others away.
        let cors = CorsLayer::new().allow_origin(AllowOrigin::mirror_request());
        let cors = cors.allow_methods([Method::GET, Method::POST]);
        router = router.layer(cors.allow_headers(AllowHeaders::mirror_request()));
    }
    router
        .layer(from_fn_with_state(app.clone(), check_origin))
        .layer(from_fn_with_state(app.clone(), check_host))
        .layer(from_fn_with_state(app.clone(), count))
        .with_state(app.clone())
}

async fn count(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let response = next.run(request).await;
    let route = route.as_ref().map_or("other", MatchedPath::as_str);
    app.metrics.count_request(route, response.status().as_u16());
    response
}
