//! Embeddings, scores, labels and answers for one chunk of texts. Each comes with how many texts were cut.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use ortq::{Answer, EncodeOptions, EncoderTask, Entity, Label, Runnable, RuntimeError, Text};
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::errors::{parse, raise};
use crate::host::Host;

#[pyclass(frozen, module = "ortq._native")]
pub struct Encoder {
    model: Mutex<ortq::Encoder>,
    _files: Runnable,
}

#[derive(Deserialize)]
struct Options {
    prompt_name: Option<String>,
    max_tokens: Option<usize>,
    dimensions: Option<usize>,
    #[serde(default)]
    normalize: bool,
    aggregation: Option<String>,
}

type Texts = Vec<(String, Option<String>)>;

#[pymethods]
impl Encoder {
    #[new]
    fn new(
        py: Python,
        host: Host,
        model: String,
        provider: &str,
        stock_kernels: bool,
    ) -> PyResult<Self> {
        let (encoder, files) =
            host.load(py, (model, provider, stock_kernels), ortq::Encoder::open)?;
        Ok(Self { model: Mutex::new(encoder), _files: files })
    }

    /// The vectors as this machine's float32, and their width.
    fn embed(
        &self,
        py: Python,
        texts: Texts,
        options: &str,
    ) -> PyResult<((Vec<u8>, usize), usize)> {
        self.with(py, texts, options, |encoder, texts, options| {
            let own = encoder
                .embed_with(&texts.iter().map(|text| &text.first).collect::<Vec<_>>(), options)?;
            let bytes = own.vectors.iter().flat_map(|value| value.to_ne_bytes()).collect();
            Ok(((bytes, own.vectors.ncols()), own.truncated.len()))
        })
    }

    fn score(&self, py: Python, pairs: Texts, options: &str) -> PyResult<(Vec<f32>, usize)> {
        self.with(py, pairs, options, |encoder, pairs, options| {
            encoder.score(pairs, options).map(|own| (own.scores, own.truncated.len()))
        })
    }

    /// A JSON list. For each text it has a label, a list of them from a token classifier, or
    /// `{"values": ...}` from a regression head.
    fn classify(&self, py: Python, texts: Texts, options: &str) -> PyResult<(String, usize)> {
        self.with(py, texts, options, |encoder, texts, options| {
            let own = encoder.classify(texts, options)?;
            let label = |label: &Label, text: Option<&str>| {
                let all: Value = own.classes.iter().zip(label.probabilities.iter().copied()).collect();
                json!({"name": label.name, "probability": label.probability, "probabilities": all, "text": text})
            };
            let of_tokens = own.tokens.iter().zip(texts).map(|(tokens, text)| {
                tokens.iter().map(|token| label(&token.label, text.first.get(token.span.clone()))).collect()
            });
            let values = own.values.iter().map(|values| {
                json!({"values": own.classes.iter().zip(values.iter().copied()).collect::<Value>()})
            });
            let labels = own.labels.iter().map(|one| label(one, None));
            let all: Value = labels.chain(of_tokens).chain(values).collect();
            Ok((all.to_string(), own.truncated.len()))
        })
    }

    /// A JSON list, with a list of entities for each text.
    fn find_entities(&self, py: Python, texts: Texts, options: &str) -> PyResult<(String, usize)> {
        self.with(py, texts, options, |encoder, texts, options| {
            let task = encoder.task();
            if task != EncoderTask::TokenClassification {
                return Err(RuntimeError::OtherTask { noun: task.noun(), command: task.command() });
            }
            let classified = encoder.classify(texts, options)?;
            let to_list = |(entities, text): (&Vec<Entity>, &Text)| -> Value {
                let to_json = |entity: &Entity| {
                    let mut fields = describe_span(&text.first, &entity.span, entity.score);
                    fields["label"] = json!(entity.label);
                    fields
                };
                entities.iter().map(to_json).collect()
            };
            let lists: Value = classified.entities.iter().zip(texts).map(to_list).collect();
            Ok((lists.to_string(), classified.truncated.len()))
        })
    }

    /// A JSON list, with an answer for each pair of a question and its context.
    fn answer(&self, py: Python, pairs: Texts, options: &str) -> PyResult<(String, usize)> {
        self.with(py, pairs, options, |encoder, pairs, options| {
            let answered = encoder.answer(pairs, options)?;
            let to_json = |(answer, pair): (&Answer, &Text)| {
                let context = pair.second.as_deref().unwrap_or_default();
                let mut fields = describe_span(context, &answer.span, answer.score);
                fields["no_answer_score"] = json!(answer.no_answer_score);
                fields
            };
            let answers: Value = answered.answers.iter().zip(pairs).map(to_json).collect();
            Ok((answers.to_string(), answered.truncated.len()))
        })
    }
}

fn describe_span(text: &str, bytes: &Range<usize>, score: f32) -> Value {
    let Range { start, end } = ortq::to_character_span(text, bytes);
    json!({"text": text.get(bytes.clone()).unwrap_or_default(), "start": start, "end": end, "score": score})
}

impl Encoder {
    fn with<T: Send>(
        &self,
        py: Python,
        texts: Texts,
        options: &str,
        work: impl FnOnce(&mut ortq::Encoder, &[Text], &EncodeOptions) -> Result<T, RuntimeError> + Send,
    ) -> PyResult<T> {
        let given: Options = parse(options).map_err(raise)?;
        let text = |(first, second): (String, Option<String>)| match second {
            Some(second) => Text::pair(first, second),
            None => Text::new(first),
        };
        py.detach(|| {
            let mut encoder = self.model.lock().unwrap_or_else(PoisonError::into_inner);
            let mut options = EncodeOptions::default();
            (options.prompt_name, options.max_tokens) = (given.prompt_name, given.max_tokens);
            options.aggregation =
                given.aggregation.map(|name| name.parse()).transpose()?.unwrap_or_default();
            (options.dimensions, options.normalize) = (given.dimensions, given.normalize);
            work(&mut encoder, &texts.into_iter().map(text).collect::<Vec<_>>(), &options)
        })
        .map_err(raise)
    }
}
