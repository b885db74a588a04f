//! How far an encoder is from its float model, in the measures of its task.

mod agreement;

use ndarray::{Array2, Axis};
use ortq_runtime::{Encoder, EncoderTask, Framer, Text};
use serde::{Deserialize, Serialize};

pub use self::agreement::Change;
use crate::divergence::infinite_if_null;
use crate::{
    Accumulator, Comparison, Divergence, Error, SourceComparison, SourceDivergence, Verification,
};

/// Samples with the name of their source, and what the float model gives for each.
#[derive(Clone, Debug)]
pub struct EncoderTrial {
    task: EncoderTask,
    sources: Vec<String>,
    samples: Vec<Vec<u32>>,
    reference: Vec<Array2<f32>>,
}

/// An encoder's distance from its float model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EncoderScore {
    /// What the model gives.
    pub task: EncoderTask,
    /// What `error` is, as [`measure_name`] gives it.
    pub measure: String,
    /// For an embedder, the mean of 1 - cosine. For a reranker, the root mean square difference over
    /// the standard deviation of the float model's scores; likewise for a regression model. For a
    /// classifier, the mean KL divergence; for question answering, that of the answer's start and end.
    #[serde(deserialize_with = "infinite_if_null")]
    pub error: f64,
    /// That of the worst text.
    #[serde(deserialize_with = "infinite_if_null")]
    pub worst_error: f64,
    /// What `agreement` is: `nearest neighbours kept`, `rank agreement`, `label agreement` or
    /// `answer spans kept`.
    pub agreement_measure: String,
    /// The share kept of each text's ten nearest neighbours, of the order of each two passages of a
    /// query or two texts' values, of the labels, or of the answer spans.
    pub agreement: f64,
    /// `error` between the model's own results in padded batches and for one text at a time.
    #[serde(deserialize_with = "infinite_if_null")]
    pub batch_error: f64,
    /// `error` on ortq's kernels, where that was checked. The rest is from ONNX Runtime's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub own_kernels_error: Option<f64>,
    /// How many texts or pairs were scored.
    pub texts: usize,
    /// The gravest of the labels that flipped, the passages that swapped, or the nearest neighbours
    /// that changed.
    pub changes: Vec<Change>,
}

/// What the error of a model of this task is called; `None` is a language model.
pub fn measure_name(task: Option<EncoderTask>) -> &'static str {
    match task {
        Some(EncoderTask::Reranking) => "score error",
        Some(EncoderTask::Regression) => "value error",
        Some(task) => task.divergence_name(),
        None => "KL",
    }
}

/// Fails unless both models turn a text into the same tokens, so that one set of samples suits both.
pub fn check_same_tokens(reference: &Framer, candidate: &Framer) -> Result<(), Error> {
    let text = Text::new("The Ferry leaves at 9:45, naïvely; 渡し舟 waits_for no one.");
    if reference.sample(&text, "", usize::MAX)? != candidate.sample(&text, "", usize::MAX)? {
        return Err(Error::OtherVocabulary("they give one text different tokens".to_owned()));
    }
    Ok(())
}

impl EncoderTrial {
    /// `reference` has the float model's output for each sample, as [`Encoder::run`] gives it.
    pub fn new(
        task: EncoderTask,
        samples: Vec<(String, Vec<u32>)>,
        reference: Vec<Array2<f32>>,
    ) -> Result<Self, Error> {
        if samples.is_empty() || samples.len() != reference.len() {
            return Err(Error::NothingScored);
        }
        if reference.iter().flatten().any(|value| !value.is_finite()) {
            return Err(Error::NonFiniteReference);
        }
        let (sources, samples) = samples.into_iter().unzip();
        Ok(Self { task, sources, samples, reference })
    }

    /// Runs `float` on the samples.
    pub fn of(float: &mut Encoder, samples: Vec<(String, Vec<u32>)>) -> Result<Self, Error> {
        let reference = float.run(&samples.iter().map(|(_, ids)| ids).collect::<Vec<_>>())?;
        Self::new(float.task(), samples, reference)
    }

    /// Runs `candidate` on each sample alone and then in batches. The second result gives the same
    /// figures as a language model's are given, with a text for each position, and by source.
    pub fn score(
        &self,
        candidate: &mut Encoder,
        progress: &dyn Fn(usize, usize),
    ) -> Result<(EncoderScore, Verification), Error> {
        if candidate.task() != self.task {
            let (expected, found) = (self.task.noun(), candidate.task().noun());
            return Err(Error::OtherTask { expected, found });
        }
        let mut alone = Vec::new();
        for (sample, expected) in self.samples.iter().zip(&self.reference) {
            progress(alone.len(), 2 * self.samples.len());
            alone.extend(candidate.run(&[sample])?);
            if let Some(found) = alone.last().filter(|found| found.dim() != expected.dim()) {
                return Err(Error::Shapes { reference: expected.dim(), candidate: found.dim() });
            }
        }
        let batch_error = self.summary(&self.errors(&alone, &candidate.run(&self.samples)?))?.kl;
        let errors = self.errors(&self.reference, &alone);
        let (agreement, changes) = self.agreement(&alone, candidate.framer())?;
        let prompt = Divergence { same_top: agreement, ..self.summary(&errors)? };
        let score = EncoderScore {
            task: self.task,
            measure: measure_name(Some(self.task)).to_owned(),
            error: prompt.kl,
            worst_error: prompt.kl_max,
            agreement_measure: agreement::name(self.task).to_owned(),
            agreement,
            batch_error,
            own_kernels_error: None,
            texts: errors.len(),
            changes,
        };
        let (mut sources, mut first) = (Vec::new(), 0);
        for same in self.sources.chunk_by(|a, b| a == b) {
            let range = first..first + same.len();
            first = range.end;
            let (samples, reference) =
                (&self.samples[range.clone()], &self.reference[range.clone()]);
            let same_top =
                agreement::find(self.task, samples, reference, &alone[range.clone()]).share;
            let divergence = Divergence { same_top, ..self.summary(&errors[range])? };
            sources.push(SourceDivergence { source: same[0].clone(), divergence });
        }
        Ok((
            score,
            Verification { prompt, sources, decode: None, long: None, kl_histogram: Vec::new() },
        ))
    }

    /// The error of `candidate` in batches, as its users run it.
    pub fn error(&self, candidate: &mut Encoder) -> Result<f64, Error> {
        Ok(self.summary(&self.errors(&self.reference, &candidate.run(&self.samples)?))?.kl)
    }

    /// The sample whose own divergence is nearest the mean, or else the first that is not finite.
    pub(crate) fn typical_sample(&self, candidate: &mut Encoder) -> Result<&[u32], Error> {
        let errors = self.errors(&self.reference, &candidate.run(&self.samples)?);
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        let distance = |index: &usize| match errors[*index] {
            error if error.is_finite() => (error - mean).abs(),
            _ => -1.0,
        };
        let nearest = (0..errors.len()).min_by(|a, b| distance(a).total_cmp(&distance(b)));
        Ok(&self.samples[nearest.ok_or(Error::NothingScored)?])
    }

    /// A mean of the [task's divergence](EncoderTask::divergence), as an error.
    pub(crate) fn as_error(&self, divergence: f64) -> f64 {
        self.spread().map_or(divergence, |spread| divergence.sqrt() / spread)
    }

    /// The reverse.
    pub(crate) fn as_divergence(&self, error: f64) -> f64 {
        self.spread().map_or(error, |spread| (error * spread).powi(2))
    }

    /// The standard deviation of a reranker's scores, or 1 if they are all alike. For several
    /// values, it is the root of their mean variance.
    fn spread(&self) -> Option<f64> {
        if !matches!(self.task, EncoderTask::Reranking | EncoderTask::Regression) {
            return None;
        }
        let shape = (self.reference.len(), self.reference[0].ncols());
        let values = Array2::from_shape_fn(shape, |(row, column)| {
            f64::from(self.reference[row][[0, column]])
        });
        let spread = values.var_axis(Axis(0), 0.0).mean().unwrap_or(0.0).sqrt();
        Some(if spread > 0.0 { spread } else { 1.0 })
    }

    fn errors(&self, exact: &[Array2<f32>], got: &[Array2<f32>]) -> Vec<f64> {
        exact
            .iter()
            .zip(got)
            .map(|(exact, got)| self.task.divergence(exact.view(), got.view()))
            .collect()
    }

    fn summary(&self, errors: &[f64]) -> Result<Divergence, Error> {
        let summary = Accumulator::of_values(errors).summary()?;
        let [kl, kl_p99, kl_max] =
            [summary.kl, summary.kl_p99, summary.kl_max].map(|one| self.as_error(one));
        let kl_stderr =
            if kl.is_finite() { self.as_error(summary.kl + summary.kl_stderr) - kl } else { kl };
        Ok(Divergence { kl, kl_stderr, kl_p99, kl_max, ..summary })
    }

    fn agreement(&self, got: &[Array2<f32>], framer: &Framer) -> Result<(f64, Vec<Change>), Error> {
        let found = agreement::find(self.task, &self.samples, &self.reference, got);
        Ok((found.share, found.changes(&self.samples, framer)?))
    }
}

impl EncoderScore {
    /// One sentence for each way in which the model is over `limit` or not finite. Empty means passed.
    pub fn failures(&self, limit: f64) -> Vec<String> {
        let Self { measure, agreement_measure, texts, .. } = self;
        let failure = |place: &str, error: f64| match error {
            error if !error.is_finite() => Some(format!("NaN or infinite results {place}")),
            error if error > limit => Some(format!(
                "{measure} {place} is {error:.5}, over the limit of {limit}; {agreement_measure}: {:.1}%",
                100.0 * self.agreement
            )),
            _ => None,
        };
        let stock = failure(&format!("on {texts} texts"), self.error);
        let batched =
            (!self.batch_error.is_finite()).then(|| failure("in padded batches", self.batch_error));
        let own = self.own_kernels_error.and_then(|error| failure("on ortq's kernels", error));
        Vec::from_iter(
            stock.or(batched.flatten()).or(own).or_else(|| self.find_span_failure(limit)),
        )
    }

    /// By Pinsker's inequality a KL of `limit` moves less than its square root of the probability.
    /// A model fails if a larger fraction of its answers changed, by over two standard errors.
    fn find_span_failure(&self, limit: f64) -> Option<String> {
        let (changed, max_changed) = (1.0 - self.agreement, limit.sqrt());
        let standard_error = (max_changed * (1.0 - max_changed) / self.texts as f64).sqrt();
        let is_over = changed > max_changed + 2.0 * standard_error;
        (self.task == EncoderTask::QuestionAnswering && is_over).then(|| {
            let [changed, max_changed] = [changed, max_changed].map(|fraction| 100.0 * fraction);
            format!(
                "{changed:.1}% of {} answer spans changed, over the {max_changed:.1}% that the limit of {limit} allows",
                self.texts
            )
        })
    }
}

impl From<Verification> for Comparison {
    fn from(Verification { prompt, sources, decode, kl_histogram, .. }: Verification) -> Self {
        let source = |SourceDivergence { source, divergence }| SourceComparison {
            source,
            prompt: divergence,
            decode: None,
        };
        Self { prompt, decode, sources: sources.into_iter().map(source).collect(), kl_histogram }
    }
}
