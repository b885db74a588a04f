//! Embedders, rerankers, classifiers and question-answering models: from texts to vectors, scores,
//! labels and answers.

mod answers;
mod attention;
mod batches;
mod entities;
mod framer;
mod network;
mod results;
mod samples;

use std::path::Path;

use ndarray::{Array2, Axis};
use ortq_folder::{Framed, InputRole};

pub use self::answers::{Answer, Answers, rank_answer_spans};
pub use self::entities::{Aggregation, Entity};
pub use self::framer::{Framer, Text};
use self::framer::{Framing, Input};
use self::network::Network;
pub use self::results::{
    Classified, Embeddings, Label, Scores, TokenLabel, Truncation, to_character_span,
};
pub use self::samples::Purpose;
use crate::{EncoderTask, Error, ModelFiles, Result, Runtime, SessionOptions};

/// An embedder, a reranker or a classifier with its tokenizer, from any tool's ONNX export.
///
/// Each call takes any number of texts, runs those of like length together, and answers in the
/// order given.
///
/// ```no_run
/// use ortq_runtime::{Encoder, Runtime, SessionOptions};
///
/// # fn main() -> Result<(), ortq_runtime::Error> {
/// let mut encoder = Encoder::open(&Runtime::load()?, "minilm", &SessionOptions::default())?;
/// let vectors = encoder.embed(&["A cat sleeps.", "The kitten naps."])?.vectors;
/// println!("cosine {}", vectors.row(0).dot(&vectors.row(1)));
/// # Ok(())
/// # }
/// ```
pub struct Encoder {
    network: Network,
    framer: Framer,
}

/// How texts are read and embedded. The default is what the model's folder says.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EncodeOptions {
    /// What goes before each text, or before a reranker's query, in place of the model's default
    /// prompt. [`Framer::prompt`] finds the model's own by name.
    pub prompt: Option<String>,
    /// Chooses the model's prompt of this name, unless `prompt` is set. `query` and `document` also
    /// choose the length limit that the model saves for each, as `encode_query` and
    /// `encode_document` do in sentence-transformers.
    pub prompt_name: Option<String>,
    /// Cuts texts to fewer tokens than the model's own limit. For [`Encoder::answer`], it is the
    /// size of a window, by default 384.
    pub max_tokens: Option<usize>,
    /// Keeps only the first channels of each embedding, for a model trained for that (Matryoshka).
    /// By default that is the model's saved `truncate_dim`, if it has one.
    pub dimensions: Option<usize>,
    /// Scales each embedding to a length of 1, whether or not the model does.
    pub normalize: bool,
    /// How a token classifier's labels become entities.
    pub aggregation: Aggregation,
}

impl Encoder {
    /// Loads an `.onnx` file or its folder. A graph that gives only `last_hidden_state` is pooled as
    /// the folder's sentence-transformers modules say, and by the mean if it has none.
    pub fn open(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        options: &SessionOptions,
    ) -> Result<Self> {
        let files = ModelFiles::locate(path)?;
        let network = Network::open(runtime, &files, options)?;
        Ok(Self { framer: Framer::open(&files.folder, network.task)?, network })
    }

    /// What the model gives.
    pub fn task(&self) -> EncoderTask {
        self.network.task
    }

    /// The tokenizer, with the model's labels, prompts and length limit.
    pub fn framer(&self) -> &Framer {
        &self.framer
    }

    /// Why the file runs as it is written, if ortq tried to rewrite it for speed and could not.
    pub fn fallback(&self) -> Option<&str> {
        self.network.fallback()
    }

    /// A vector for each text, with the model's default prompt and length limit.
    pub fn embed(&mut self, texts: &[impl AsRef<str>]) -> Result<Embeddings> {
        self.embed_with(texts, &EncodeOptions::default())
    }

    /// A vector for each text.
    pub fn embed_with(
        &mut self,
        texts: &[impl AsRef<str>],
        options: &EncodeOptions,
    ) -> Result<Embeddings> {
        self.require("embed")?;
        let (results, framed) =
            self.encode(texts.iter().map(|text| (text.as_ref(), None)), options)?;
        let whole = results.first().map_or(self.network.width.unwrap_or(0), Array2::ncols);
        let default_width =
            self.framer.config().truncate_dim.map_or(whole, |width| width.min(whole));
        let width = options.dimensions.unwrap_or(default_width);
        if !results.is_empty() && !(1..=whole).contains(&width) {
            let requirement = "from 1 to the size of the model's embeddings";
            return Err(Error::Setting { name: "dimensions", requirement });
        }
        let mut vectors =
            Array2::from_shape_fn((results.len(), width), |(row, at)| results[row][[0, at]]);
        for mut vector in vectors.axis_iter_mut(Axis(0)).filter(|_| options.normalize) {
            vector /= vector.dot(&vector).sqrt().max(f32::MIN_POSITIVE);
        }
        Ok(Embeddings {
            vectors,
            tokens: count_tokens(&framed),
            truncated: Truncation::among(&framed),
        })
    }

    /// How well each passage answers `query`. Higher is better.
    pub fn rerank(&mut self, query: &str, passages: &[impl AsRef<str>]) -> Result<Scores> {
        let pairs = passages.iter().map(|passage| (query, Some(passage.as_ref())));
        self.score_inputs(pairs, &EncodeOptions::default())
    }

    /// A reranker's score for each pair: its logit, or the sigmoid of that where
    /// sentence-transformers' `CrossEncoder` takes it.
    pub fn score(&mut self, pairs: &[Text], options: &EncodeOptions) -> Result<Scores> {
        self.score_inputs(pairs.iter().map(Text::as_input), options)
    }

    fn score_inputs<'a>(
        &mut self,
        pairs: impl Iterator<Item = Input<'a>>,
        options: &EncodeOptions,
    ) -> Result<Scores> {
        self.require("rerank")?;
        let (results, framed) = self.encode(pairs, options)?;
        let squeezes = self.framer.config().sigmoid_scores;
        let score = |logits: &Array2<f32>| match logits[[0, 0]] {
            logit if squeezes => results::sigmoid(logit),
            logit => logit,
        };
        Ok(Scores {
            scores: results.iter().map(score).collect(),
            tokens: count_tokens(&framed),
            truncated: Truncation::among(&framed),
        })
    }

    /// The labels of each text or pair, a regression head's values, or a token classifier's labels
    /// and entities.
    pub fn classify(&mut self, texts: &[Text], options: &EncodeOptions) -> Result<Classified> {
        // A model with one logit may as well be a binary classifier as a reranker.
        if self.task() != EncoderTask::Reranking {
            self.require("classify")?;
        }
        let (results, framed) = self.encode(texts.iter().map(Text::as_input), options)?;
        Ok(Classified::new(&self.framer, (texts, &framed), &results, options.aggregation))
    }

    /// For each pair of a question and its context, the part of the context that answers it. A long
    /// context is read in overlapping windows.
    pub fn answer(&mut self, pairs: &[Text], options: &EncodeOptions) -> Result<Answers> {
        self.require("answer")?;
        let prompt = resolve_framing(&self.framer, options)?.prompt;
        let mut answers = Answers::default();
        for Text { first: question, second } in pairs {
            let requirement = "a pair of a question and its context";
            let context =
                second.as_deref().ok_or(Error::Setting { name: "each text", requirement })?;
            let (model, question) =
                ((&mut self.network, &self.framer), format!("{prompt}{question}"));
            answers::add_answer(model, (&question, context), options.max_tokens, &mut answers)?;
        }
        Ok(answers)
    }

    /// The model's own output for each sample of [`Framer::sample`]: one row of logits or an
    /// embedding, or for each token a row of label logits or of start and end logits. Values may be NaN.
    pub fn run(&mut self, samples: &[impl AsRef<[u32]>]) -> Result<Vec<Array2<f32>>> {
        let samples: Vec<_> = samples.iter().map(AsRef::as_ref).collect();
        self.network.run(&samples, 0)
    }

    fn require(&self, command: &str) -> Result<()> {
        let (noun, own) = (self.task().noun(), self.task().command());
        if own == command { Ok(()) } else { Err(Error::OtherTask { noun, command: own }) }
    }

    fn encode<'a>(
        &mut self,
        inputs: impl Iterator<Item = Input<'a>>,
        options: &EncodeOptions,
    ) -> Result<(Vec<Array2<f32>>, Vec<Framed>)> {
        let framing = resolve_framing(&self.framer, options)?;
        let framed = self.framer.frame_all(&inputs.collect::<Vec<_>>(), framing)?;
        let samples: Vec<_> = framed.iter().map(framer::sample_of).collect();
        let samples: Vec<_> = samples.iter().map(Vec::as_slice).collect();
        let results = self.network.run(&samples, self.framer.prompt_length(framing.prompt)?)?;
        match results.iter().position(|result| result.iter().any(|value| !value.is_finite())) {
            Some(index) => Err(Error::NonFiniteOutput { text: index + 1 }),
            None => Ok((results, framed)),
        }
    }
}

fn resolve_framing<'a>(framer: &'a Framer, options: &'a EncodeOptions) -> Result<Framing<'a>> {
    let prompt_name = options.prompt_name.as_deref();
    let named_prompt = prompt_name.map(|name| framer.prompt(name)).transpose()?;
    Ok(Framing {
        prompt: options.prompt.as_deref().or(named_prompt).unwrap_or(framer.default_prompt()),
        role: prompt_name.and_then(InputRole::of_prompt),
        max_tokens: options.max_tokens.unwrap_or(usize::MAX),
    })
}

fn count_tokens(texts: &[Framed]) -> usize {
    texts.iter().map(|text| text.ids.len()).sum()
}
