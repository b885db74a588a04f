//! BERT's tokenizer: its `vocab.txt`, the steps that its class builds, and the tokens round a text.

use std::path::Path;

use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::processors::bert::BertProcessing;
use tokenizers::processors::roberta::RobertaProcessing;
use tokenizers::{ModelWrapper, PostProcessorWrapper, Tokenizer, decoders};

use super::class::Class;
use super::definition::Definition;
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::files;

pub(crate) const FILE: &str = "vocab.txt";

/// The file holds a token a line, and nothing of the steps round it.
pub(super) fn read(folder: &Path) -> Result<Definition> {
    let path = folder.join(FILE);
    let text = files::text(&path)?;
    let vocabulary: tokenizers::models::bpe::Vocab =
        text.lines().map(str::to_owned).zip(0..).collect();
    let model = WordPiece::builder().vocab(vocabulary).build();
    Ok(Definition::of_model(model.map_err(|error| Error::invalid(&path, error))?.into()))
}

/// The class obeys `tokenizer_config.json`, whatever `tokenizer.json` says of case and accents.
pub(super) fn rebuild(definition: &mut Definition, settings: &Settings) {
    let ModelWrapper::WordPiece(model) = &mut definition.model else { return };
    if let Some(unknown) = settings.text_of("unk_token") {
        unknown.clone_into(&mut model.unk_token);
    }
    let flag = |key: &str| settings.config[key].as_bool();
    let normalizer = BertNormalizer::new(
        true,
        flag("tokenize_chinese_chars").unwrap_or(true),
        flag("strip_accents"),
        flag("do_lower_case").unwrap_or(true),
    );
    definition.normalizer = Some(normalizer.into());
    definition.pre_tokenizer = Some(BertPreTokenizer.into());
    definition.decoder = Some(decoders::wordpiece::WordPiece::default().into());
}

/// What an encoder's class puts round a text or a pair; `None` for any other class.
pub(super) fn framing(
    class: Class,
    settings: &Settings,
    tokenizer: &Tokenizer,
) -> Option<PostProcessorWrapper> {
    let token = |role| {
        let text = settings.text_of(role)?;
        Some((text.to_owned(), tokenizer.token_to_id(text)?))
    };
    let (separator, opening) = (token("sep_token")?, token("cls_token")?);
    match class {
        Class::Bert => Some(BertProcessing::new(separator, opening).into()),
        Class::Mpnet | Class::Roberta => {
            let adds_space = settings.is_on("add_prefix_space");
            let trims_offsets = settings.config["trim_offsets"] != false;
            let processor = RobertaProcessing::new(separator, opening);
            Some(processor.add_prefix_space(adds_space).trim_offsets(trims_offsets).into())
        }
        _ => None,
    }
}
