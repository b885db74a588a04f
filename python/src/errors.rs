//! From ortq's errors to the package's exceptions.

use ortq::{Error, ErrorKind, RuntimeError};
use pyo3::{PyErr, import_exception};
use serde::de::DeserializeOwned;
use serde_json::Value;

import_exception!(ortq._errors, UsageError);
import_exception!(ortq._errors, ModelError);

pub fn raise(error: impl Into<anyhow::Error>) -> PyErr {
    let error = error.into();
    let is_callers = matches!(
        error.downcast_ref(),
        Some(
            RuntimeError::ChatTemplate(_)
                | RuntimeError::Constraint(_)
                | RuntimeError::ContextExceeded { .. }
                | RuntimeError::EmptyPrompt
                | RuntimeError::NoChatTemplate
                | RuntimeError::OtherTask { .. }
                | RuntimeError::PromptTooLong { .. }
                | RuntimeError::Setting { .. }
                | RuntimeError::UnknownPrompt { .. }
                | RuntimeError::UnknownToken { .. }
        )
    );
    let error = Error::from(error);
    match is_callers || error.kind() == ErrorKind::Usage {
        true => UsageError::new_err(error.to_string()),
        false => ModelError::new_err(error.to_string()),
    }
}

/// Arguments that came as JSON. A mistake is named by its argument.
pub fn parse<T: DeserializeOwned>(json: &str) -> Result<T, Error> {
    convert(serde_json::from_str(json).map_err(|error| Error::usage(error.to_string()))?)
}

pub fn convert<T: DeserializeOwned>(value: Value) -> Result<T, Error> {
    serde_path_to_error::deserialize(value).map_err(|error| Error::usage(error.to_string()))
}
