//! A `tokenizer.json` for older repositories, which hold only `vocab.json` and `merges.txt`,
//! `vocab.txt` or `tokenizer.model`.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::json;

use super::assembly::{Sources, failed};
use super::sentencepiece::Pieces;
use super::{definition, settings, word_piece};
use crate::error::Result;
use crate::files;

/// Adds to `destination` the tokenizer files that transformers.js and genai need and `source` lacks.
pub(crate) fn complete(source: &Path, destination: &Path) -> Result<()> {
    // A `tokenizer.model` of another kind is passed on for the clients that read it.
    if !source.join(definition::FILE).exists() && Pieces::read(source).is_ok() {
        let sources = Sources::read(source)?;
        if sources.reads_sentencepiece() {
            return complete_pieces(sources, destination);
        }
    }
    let has_merges = definition::has_merges(source);
    if source.join(definition::FILE).exists()
        || !(has_merges || source.join(word_piece::FILE).exists())
    {
        return Ok(());
    }
    let sources = Sources::read(source)?;
    let class = sources.class;
    if !(has_merges && class.reads_merges() || sources.reads_vocabulary_list()) {
        return Ok(());
    }
    let (tokenizer, settings) = sources.assemble()?;
    files::write(&destination.join(definition::FILE), tokenizer.to_string(true).map_err(failed)?)?;
    // Those clients know no class's defaults, and do not read `special_tokens_map.json`.
    let mut config = settings.roles();
    config.extend(settings.config.as_object().cloned().unwrap_or_default());
    // BERT's class serves for others of other names, such as DistilBERT's, which feed other inputs.
    if class.reads_merges() {
        config.insert("tokenizer_class".into(), class.name().into());
    }
    files::write_json(&destination.join(settings::FILE), &config.into())
}

/// Beside a `tokenizer.json`, `tokenizer.model` is not read, so the config must list its added tokens.
fn complete_pieces(sources: Sources, destination: &Path) -> Result<()> {
    let class = sources.class;
    let (tokenizer, settings) = sources.assemble()?;
    files::write(&destination.join(definition::FILE), tokenizer.to_string(true).map_err(failed)?)?;
    let added: BTreeMap<_, _> = tokenizer.get_added_tokens_decoder().into_iter().collect();
    let mut config = settings.roles();
    config.extend(settings.config.as_object().cloned().unwrap_or_default());
    config.insert("tokenizer_class".into(), class.name().into());
    config.insert("added_tokens_decoder".into(), json!(added));
    files::write_json(&destination.join(settings::FILE), &config.into())
}
