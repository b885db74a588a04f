//! One tokenizer from all of a folder's files, put together in transformers' order.

use std::path::Path;

use serde_json::{Value, json};
use tokenizers::{AddedToken, PostProcessorWrapper, Tokenizer};

use super::class::{self, Class};
use super::definition::{self, Definition};
use super::sentencepiece::{self, Pieces};
use super::settings::{self, Settings};
use super::word_piece;
use crate::config::Config;
use crate::error::{Error, Result, one_line};
use crate::fields::Fields;
use crate::files;

/// Keys of `tokenizer_config.json` that change the ids in ways that ortq does not implement.
const UNSUPPORTED: [&str; 5] = [
    "fast_tokenizer_files",
    "gguf_file",
    "post_processor",
    "sanitize_control_tokens",
    "tokenizer_truncation",
];

/// What may be declared where the generic class reads `tokenizer.model`. Mistral and Phi-3 declare Llama's.
const GENERIC: [&str; 3] = ["PreTrainedTokenizer", "TokenizersBackend", "LlamaTokenizer"];

/// The files as read, and the class that will make a tokenizer of them.
pub(super) struct Sources<'a> {
    folder: &'a Path,
    pub config: Value,
    /// The text of `tokenizer.json`.
    saved: Option<String>,
    declared: Option<String>,
    is_mistral: bool,
    pub class: Class,
}

impl<'a> Sources<'a> {
    pub fn read(folder: &'a Path) -> Result<Self> {
        let config = files::object_or_null(&folder.join(settings::FILE))?;
        let saved = files::optional(&folder.join(definition::FILE), files::text)?;
        let model = Config::read(folder)?;
        let declared = config["tokenizer_class"].as_str().or(model.tokenizer_class());
        let model_type = model.model_type().ok();
        let is_unnamed = declared.is_none() && model_type.is_none();
        let class = match is_unnamed && !definition::has_merges(folder) {
            true => Class::AsSaved,
            false => Class::choose(declared, model_type.as_deref(), &config, saved.as_deref()),
        };
        let is_mistral =
            matches!(model_type.as_deref(), Some("mistral" | "mistral3" | "ministral"));
        Ok(Self { folder, declared: declared.map(str::to_owned), is_mistral, config, saved, class })
    }

    /// Whether `tokenizer.model` is the only vocabulary, under a class that is known to take its ids
    /// as they are. Others, such as XLM-R's, move them.
    pub fn reads_sentencepiece(&self) -> bool {
        let is_generic = |name: &str| GENERIC.contains(&name.trim_end_matches("Fast"));
        let is_known = match self.class {
            Class::AsSaved => self.declared.as_deref().is_none_or(is_generic),
            class => [Class::Llama, Class::CodeLlama, Class::Gemma].contains(&class),
        };
        let has_file = self.folder.join(sentencepiece::FILE).symlink_metadata().is_ok();
        is_known && has_file && self.saved.is_none()
    }

    fn assemble_pieces(self) -> Result<(Tokenizer, Settings)> {
        let Self { folder, config, class, .. } = self;
        let (pieces, is_generic) = (Pieces::read(folder)?, class == Class::AsSaved);
        let defaults = if is_generic { &pieces.default_tokens() } else { class.default_tokens() };
        let mut settings = Settings::read(folder, config, defaults, &[])?;
        let definition = if is_generic { Pieces::as_saved } else { Pieces::for_class };
        let tokenizer = definition(&pieces, &mut settings)
            .and_then(|definition| build(definition, class, &settings, false))
            .map_err(|error| Error::invalid(&folder.join(sentencepiece::FILE), error))?;
        Ok((tokenizer, settings))
    }

    pub fn assemble(mut self) -> Result<(Tokenizer, Settings)> {
        let path = self.folder.join(settings::FILE);
        let fields = Fields::new(&path, self.config.as_object().cloned().unwrap_or_default());
        fields.refuse(&UNSUPPORTED)?;
        fields.require_one_of("truncation_side", &["left", "right"])?;
        if self.reads_sentencepiece() {
            return self.assemble_pieces();
        }
        let mut definition = self.definition()?;
        if self.is_mistral && self.config["fix_mistral_regex"] == true {
            class::fix_mistral_regex(&mut definition).map_err(failed)?;
        }
        if self.config["truncation_side"].is_null() && definition.truncation["direction"] == "Left"
        {
            self.config["truncation_side"] = "left".into();
        }
        let Self { folder, config, saved, class, .. } = self;
        let settings =
            Settings::read(folder, config, class.default_tokens(), &definition.added_tokens)?;
        let tokenizer = build(definition, class, &settings, saved.is_some()).map_err(failed)?;
        Ok((tokenizer, settings))
    }

    /// Whether there is a `vocab.txt`, and a class that says how to use it.
    pub fn reads_vocabulary_list(&self) -> bool {
        self.class.reads_word_pieces()
            && self.folder.join(word_piece::FILE).symlink_metadata().is_ok()
    }

    fn definition(&self) -> Result<Definition> {
        const REMEDY: &str =
            "load the tokenizer with transformers, and its `save_pretrained` writes one";
        let problem = match &self.saved {
            Some(text) => return Definition::parse(self.folder, text),
            None if self.reads_vocabulary_list() => return word_piece::read(self.folder),
            None if !definition::has_merges(self.folder) => {
                if self.folder.join(sentencepiece::FILE).exists() {
                    let class = self.declared.as_deref().unwrap_or(self.class.name());
                    format!(
                        "no tokenizer.json, and tokenizer.model is not read for {class}; {REMEDY}"
                    )
                } else {
                    "no tokenizer.json, nor tokenizer.model, nor vocab.json with merges.txt"
                        .to_owned()
                }
            }
            None if self.class.reads_merges() => return Definition::from_merges(self.folder),
            None => format!(
                "no tokenizer.json, and vocab.json with merges.txt does not say how {} splits this \
                 model's text; {REMEDY}",
                self.declared.as_deref().unwrap_or("the unnamed `tokenizer_class`")
            ),
        };
        Err(Error::invalid(self.folder, problem))
    }
}

fn build(
    mut definition: Definition,
    class: Class,
    settings: &Settings,
    has_saved: bool,
) -> tokenizers::Result<Tokenizer> {
    match class.reads_word_pieces() {
        true => word_piece::rebuild(&mut definition, settings),
        false => class.rebuild(&mut definition, settings)?,
    }
    let mut tokenizer = Tokenizer::new(definition.model);
    tokenizer.with_normalizer(definition.normalizer)?;
    tokenizer.with_pre_tokenizer(definition.pre_tokenizer).with_decoder(definition.decoder);
    tokenizer.set_encode_special_tokens(settings.is_on("split_special_tokens"));

    // A token that the vocabulary lacks takes the next free id, whatever id it was saved with.
    if class == Class::AsSaved {
        let saved = definition.added_tokens.iter();
        tokenizer.add_tokens(
            saved.filter_map(|entry| settings::token(entry, entry["special"] == true)),
        )?;
    }
    tokenizer.add_tokens(settings.listed.values().cloned())?;
    let present = tokenizer.get_added_vocabulary().get_vocab();
    let missing = settings.special_tokens().filter(|token| !present.contains_key(&token.content));
    let missing: Vec<_> = missing.cloned().collect();
    tokenizer.add_tokens(missing)?;
    if class == Class::Qwen2 {
        // This class adds its special tokens once more, which clears their options.
        let plain = |token: &AddedToken| AddedToken::from(&token.content, true);
        tokenizer.add_tokens(settings.special_tokens().map(plain))?;
    }

    let post_processor = match class.frame(settings, has_saved) {
        None => definition.post_processor,
        Some([bos, eos]) => {
            let token = |role, wanted: bool| {
                let text = settings.text_of(role).filter(|_| wanted)?;
                Some((text, tokenizer.token_to_id(text)?))
            };
            framing(token("bos_token", bos), token("eos_token", eos))?
        }
    };
    let own = word_piece::framing(class, settings, &tokenizer);
    tokenizer.with_post_processor(own.or(post_processor));
    Ok(tokenizer)
}

/// The post-processor that puts these tokens round each text. It is written as JSON because the
/// library's builder would read a `:` or a `$` in a token as syntax.
fn framing(
    before: Option<(&str, u32)>,
    after: Option<(&str, u32)>,
) -> serde_json::Result<Option<PostProcessorWrapper>> {
    if before.or(after).is_none() {
        return Ok(None);
    }
    let piece = |(text, _): (&str, u32)| json!({"SpecialToken": {"id": text, "type_id": 0}});
    let framed = |name: &str| -> Vec<Value> {
        let text = json!({"Sequence": {"id": name, "type_id": 0}});
        [before.map(piece), Some(text), after.map(piece)].into_iter().flatten().collect()
    };
    let describe = |(text, id): (&str, u32)| {
        (text.to_owned(), json!({"id": text, "ids": [id], "tokens": [text]}))
    };
    let pair = [framed("A"), framed("B")].concat();
    serde_json::from_value(json!({
        "type": "TemplateProcessing",
        "single": framed("A"),
        "pair": pair,
        "special_tokens": Value::Object(before.into_iter().chain(after).map(describe).collect()),
    }))
}

pub(super) fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenizer(one_line(error))
}
