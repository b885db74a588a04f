//! Windows on which to compare two models.

use ortq_data::{Item, Place, Visitor};
use ortq_runtime::{CancelToken, Tokenizer};

use super::builtin;
use super::columns::{self, Contents};
use super::drawn::SourceWindows;
use super::pool::{Pool, Request, Sampler};
use super::settings::CalibrationSettings;
use super::windows::Encoder;
use crate::data_error::{DataError, Result};
use crate::source::Source;

/// Text is tokenized in stretches of about this size, because a tokenizer needs far more memory
/// than its input.
const STRETCH_BYTES: usize = 1 << 18;

/// Up to `settings.samples` windows of up to `settings.max_tokens` from each source, and warnings.
///
/// A plain text file gives its first windows in order, as llama.cpp's perplexity tool reads it.
/// Rows and folders give a seeded choice, and `builtin` is the verification text.
pub fn scoring_windows(
    settings: &CalibrationSettings,
    tokenizer: &Tokenizer,
) -> Result<(Vec<SourceWindows>, Vec<String>)> {
    settings.validate()?;
    let encoder = Encoder::new(tokenizer)?;
    let (mut sources, mut warnings, mut read) = (Vec::new(), Vec::new(), Vec::new());
    for source in &settings.data {
        let (mut windows, contents) = read_windows(source, settings, &encoder, &mut warnings)?;
        read.push((source, contents));
        windows.retain(|window| window.len() >= 2);
        windows.truncate(settings.samples);
        if windows.is_empty() {
            return Err(DataError::Empty(source.to_string()));
        }
        if windows.len() < settings.samples {
            let (found, wanted) = (windows.len(), settings.samples);
            warnings.push(format!("{source} gives only {found} of the {wanted} windows asked for"));
        }
        sources.push(SourceWindows { source: source.to_string(), windows });
    }
    warnings.extend(columns::check(&read, settings)?);
    Ok((sources, warnings))
}

fn read_windows(
    source: &Source,
    settings: &CalibrationSettings,
    encoder: &Encoder,
    warnings: &mut Vec<String>,
) -> Result<(Vec<Vec<u32>>, Contents)> {
    let &CalibrationSettings { samples: capacity, max_tokens: window, seed, .. } = settings;
    let sample = |pool: Pool| {
        Ok((encoder.samples(std::slice::from_ref(&pool), capacity, window)?, pool.contents))
    };
    if source.is_builtin() {
        return sample(Pool::new(source.clone(), builtin::verification()));
    }
    let selector = source.selector(settings.selector());
    let request = Request { source, selector, seed, capacity, window, cancel: &CancelToken::new() };
    let mut reader = LeadingText {
        tokenizer: encoder.tokenizer,
        wanted: if source.origin.is_one_file() { capacity.saturating_mul(window) } else { 0 },
        text: String::new(),
        tokens: Vec::new(),
        failure: None,
        rows: Sampler::new(&request),
    };
    let skipped = ortq_data::read(&source.origin, selector, &mut reader)?;
    if let Some(failure) = reader.failure {
        return Err(failure);
    }
    if !reader.tokens.is_empty() {
        return Ok((
            encoder.cut(&reader.tokens, window),
            Contents { rows: false, plain_text: true },
        ));
    }
    let pool = reader.rows.finish(&skipped)?;
    warnings.extend(skipped);
    sample(pool)
}

/// Keeps the first `wanted` tokens of plain text, and passes everything else to the sampler.
struct LeadingText<'a> {
    tokenizer: &'a Tokenizer,
    wanted: usize,
    text: String,
    tokens: Vec<u32>,
    failure: Option<DataError>,
    rows: Sampler<'a>,
}

impl LeadingText<'_> {
    fn tokenize(&mut self, bytes: usize) {
        let stretch: String = self.text.drain(..bytes).collect();
        if !stretch.trim().is_empty() && !self.has_enough_text() {
            match self.tokenizer.encode(&stretch, self.tokens.is_empty()) {
                Ok(tokens) => self.tokens.extend(tokens),
                Err(error) => self.failure = Some(error.into()),
            }
        }
    }
}

impl Visitor for LeadingText<'_> {
    fn visit(&mut self, item: Item, place: Place) {
        match item {
            Item::Text(piece) if self.wanted > 0 => {
                self.text.push_str(piece);
                if self.text.len() < STRETCH_BYTES {
                    return;
                }
                // Tokenizers split between a word and the space after it, so a cut there is unseen.
                let word_end = self.text.rfind(' ').map(|end| self.text[..end].trim_end().len());
                self.tokenize(word_end.filter(|end| *end > 0).unwrap_or(self.text.len()))
            }
            Item::EndOfText if self.wanted > 0 => self.tokenize(self.text.len()),
            other => self.rows.visit(other, place),
        }
    }

    fn has_enough_text(&self) -> bool {
        self.failure.is_some() || (self.wanted > 0 && self.tokens.len() >= self.wanted)
    }
}
