//! The files beside a model's weights: which they are, and writing them beside a graph.

use std::fs;
use std::path::{Path, PathBuf};

use crate::config::{CONFIG_FILE, Config};
use crate::error::{Error, FileProblem, Result};
use crate::fields::Dimension;
use crate::genai_config::{self, GenaiConfig, GraphLayout, Inherited};
use crate::generation_config::{self, GenerationConfig};
use crate::quantization::SETTINGS_FILES;
use crate::{chat_template, encoder, files, links, tokenizer};

/// Passed on as they are.
const COPIED: [&str; 11] = [
    generation_config::FILE,
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "chat_template.jinja",
    "chat_template.json",
];

/// The companions whose digests a model's fingerprint records, since they decide its replies.
pub const FINGERPRINTED_FILES: [&str; 5] = [
    CONFIG_FILE,
    generation_config::FILE,
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
];

/// Whether a file is needed, beside a model's weights, to export or run it. `name` is its path within
/// the model's folder, with `/` between the parts.
pub fn is_companion(name: &str) -> bool {
    [CONFIG_FILE, genai_config::FILE].contains(&name)
        || is_copied(name)
        || SETTINGS_FILES.iter().any(|(file, _)| *file == name)
}

fn is_copied(name: &str) -> bool {
    COPIED.contains(&name)
        || chat_template::variant_name(name).is_some()
        || encoder::is_sentence_file(name)
}

/// The config, tokenizer and template files in `folder`, in name order. Fails if one of them links
/// out of the folder.
pub fn companion_files(folder: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
    let folder = folder.as_ref();
    Ok(companion_names(folder)?.iter().map(|name| folder.join(name)).collect())
}

fn companion_names(folder: &Path) -> Result<Vec<String>> {
    let mut names = chat_template::variant_files(folder)?;
    names.extend(encoder::module_files(folder)?);
    names.extend(files::file_names(folder)?.into_iter().filter(|name| is_companion(name)));
    names.iter().try_for_each(|name| links::check_confined(folder, &folder.join(name)))?;
    Ok(names)
}

/// Whether `folder` holds a config or a tokenizer, and so is a model's own and not one of graphs alone.
pub fn has_companions(folder: impl AsRef<Path>) -> bool {
    let names = [CONFIG_FILE, genai_config::FILE, "tokenizer.json"];
    names.iter().any(|name| folder.as_ref().join(name).exists())
}

/// Writes the companions of `source` into `destination`, as transformers.js and onnxruntime-genai
/// need them for `graph`. Fails, before it writes any, if one of them links out of `source`.
pub fn write_companions(source: &Path, graph: &GraphLayout, destination: &Path) -> Result<()> {
    copy(source, |_| true, destination)?;
    let original = Config::read(source)?;
    let config = original.exported();
    tokenizer::complete(source, destination)?;
    let genai = match (original.genai().pointed_at(&graph.file), &config) {
        (None, Some(config)) => GenaiConfig::describing(graph, inherited(config, source)?),
        (own, _) => own,
    };
    genai.map_or(Ok(()), |genai| genai.write(destination))?;
    config.map_or(Ok(()), |config| config.write(destination))
}

/// Whether a file that is passed on belongs to the tokenizer or to its chat templates.
pub(crate) fn is_of_tokenizer(name: &str) -> bool {
    is_copied(name) && name != generation_config::FILE
}

/// Copies those `wanted` of the files that are passed on as they are.
pub(crate) fn copy(source: &Path, wanted: impl Fn(&str) -> bool, destination: &Path) -> Result<()> {
    for name in companion_names(source)?.iter().filter(|name| is_copied(name) && wanted(name)) {
        let copy = destination.join(name);
        let parent = copy.parent().unwrap_or(destination);
        fs::create_dir_all(parent)
            .map_err(|error| Error::file(parent, FileProblem::Unwritable(error)))?;
        // Not `fs::copy`, which would carry a cache's read-only permissions along.
        files::write(&copy, files::bytes(&source.join(name))?)?;
    }
    Ok(())
}

fn inherited(config: &Config, source: &Path) -> Result<Inherited> {
    let generation = GenerationConfig::read(source)?;
    Ok(Inherited {
        context: config.context_length(),
        vocabulary: config.size(Dimension::Vocabulary),
        tokens: config.token_ids(&generation).into(),
        sampling: generation.sampling(),
    })
}
