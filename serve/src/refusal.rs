//! Why a request gets no answer, in OpenAI's form of an error.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use ortq_runtime::Error;
use serde_json::{Value, json};

/// A message may quote the request, which can be long.
const LONGEST_MESSAGE: usize = 600;

pub type Result<T> = std::result::Result<T, Refusal>;

#[derive(Debug)]
pub struct Refusal {
    status: StatusCode,
    message: String,
    parameter: Option<String>,
    code: Option<&'static str>,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl AsRef<str>) -> Self {
        let message = message.as_ref().chars().take(LONGEST_MESSAGE).collect();
        Self { status, message, parameter: None, code: None }
    }

    pub fn invalid(message: impl AsRef<str>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// `problem` goes on from the parameter's name.
    pub fn parameter(name: &str, problem: impl AsRef<str>) -> Self {
        Self::invalid(format!("`{name}` {}", problem.as_ref())).about(name)
    }

    pub fn too_long(message: String) -> Self {
        Self::invalid(message).coded("context_length_exceeded")
    }

    /// `size` is the prompt's, with its unit.
    pub fn prompt_too_long(size: &str, context: usize) -> Self {
        Self::too_long(format!(
            "the prompt has {size}, and the maximum context length is {context} tokens"
        ))
    }

    pub fn stopped() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the request ended without a result")
    }

    pub fn about(self, parameter: &str) -> Self {
        Self { parameter: Some(parameter.chars().take(LONGEST_MESSAGE).collect()), ..self }
    }

    pub fn coded(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let Self { message, parameter, code, .. } = self;
        json!({"error": {"message": message, "type": kind, "param": parameter, "code": code}})
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let (name, value) = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => (header::RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::ContextExceeded { .. } => Self::too_long(message),
            Error::Setting { name, .. } if !name.contains(' ') => {
                Self::invalid(message).about(name)
            }
            Error::Setting { .. }
            | Error::ChatTemplate(_)
            | Error::Constraint(_)
            | Error::EmptyPrompt
            | Error::NoChatTemplate
            | Error::NoTokenAllowed { .. }
            | Error::Tokenizer(_)
            | Error::UnknownPrompt { .. }
            | Error::UnknownToken { .. } => Self::invalid(message),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, message),
        }
    }
}

impl From<ortq_folder::Error> for Refusal {
    fn from(error: ortq_folder::Error) -> Self {
        Error::from(error).into()
    }
}
