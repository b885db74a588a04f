//! The flags that hold a reply to a form.

use std::path::Path;

use anyhow::Result;

use crate::cli::commands::prompts::read_text;
use crate::{Constraint, Error};

#[derive(clap::Args)]
#[command(next_help_heading = "Constraints")]
#[group(multiple = false, conflicts_with_all = ["beams", "ignore_eos"])]
pub struct ConstraintArgs {
    /// Reply with JSON that is valid under this JSON Schema: a file, or the schema itself
    #[arg(long, value_name = "SCHEMA")]
    json_schema: Option<String>,
    /// Reply with a text that this regular expression matches whole
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    regex: Option<String>,
}

impl ConstraintArgs {
    pub fn read(&self) -> Result<Option<Constraint>> {
        let Some(given) = &self.json_schema else {
            return Ok(self.regex.as_ref().map(Constraint::regex));
        };
        let is_inline = given.trim_start().starts_with('{');
        let text = if is_inline { given } else { &read_text(Path::new(given))? };
        let schema = serde_json::from_str(text)
            .map_err(|error| Error::usage(format!("--json-schema is not JSON: {error}")))?;
        Ok(Some(Constraint::json_schema(schema)))
    }
}
