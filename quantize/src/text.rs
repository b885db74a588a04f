//! Divides the samples into the text that sites are fitted to, and the probes that measure them.
//!
//! A range covers the text it was fitted to, so only other text can show that it clips.

use ortq_calibrate::{Workspace, rare_inputs};
use ortq_runtime::Tokenizer;

use crate::error::{Error, Result};
use crate::float_model::FloatModel;
use crate::recipe::Recipe;

/// One sample of this many is held out.
const HELD_OUT_OF: usize = 8;
const PROBE_TOKENS: usize = 64;
/// A round of rare inputs is added for this many tokens of text, within these bounds.
const TOKENS_A_ROUND: usize = 2500;
const ROUNDS: (usize, usize) = (2, 3);

pub(crate) struct Text {
    pub fitted: Vec<Vec<u32>>,
    /// The fitted samples themselves, where there are too few to spare any.
    held_out: Vec<Vec<u32>>,
    /// One window of each kind, unlike those that are fitted.
    rare_probes: Vec<Vec<u32>>,
}

impl Text {
    pub(crate) fn divide(
        samples: &[Vec<u32>],
        float_model: &FloatModel,
        recipe: &Recipe,
        workspace: &Workspace,
    ) -> Result<Self> {
        let (mut fitted, mut held_out, mut rare_probes) = (Vec::new(), Vec::new(), Vec::new());
        // Stored figures are of all samples, so a recipe that could use them holds none out.
        for (sample, count) in samples.iter().zip(1usize..) {
            let is_spared = recipe.needs_replay() && count.is_multiple_of(HELD_OUT_OF);
            if is_spared { &mut held_out } else { &mut fitted }.push(sample.clone());
        }
        if held_out.is_empty() {
            held_out.clone_from(&fitted);
        }

        let vocabulary = predicted_vocabulary(float_model).filter(|_| recipe.rare_inputs);
        let tokenizer = vocabulary.and(workspace.folder).and_then(|at| Tokenizer::open(at).ok());
        if let (Some(vocabulary), Some(tokenizer)) = (vocabulary, tokenizer) {
            let make = |text: &[Vec<u32>], rounds, seed| {
                let kinds = rare_inputs(&tokenizer, text, rounds, seed)
                    .map_err(|error| Error::RareInputs(error.to_string()))?;
                let is_known =
                    |window: &Vec<u32>| window.iter().all(|id| (*id as usize) < vocabulary);
                let known = kinds
                    .into_iter()
                    .map(move |kind| kind.windows.into_iter().filter(is_known).collect());
                Ok::<Vec<Vec<_>>, Error>(known.collect())
            };
            let tokens: usize = fitted.iter().map(Vec::len).sum();
            let rounds = (tokens / TOKENS_A_ROUND).clamp(ROUNDS.0, ROUNDS.1);
            fitted.extend(make(&fitted, rounds, recipe.seed)?.concat());
            let unseen = make(&held_out, 1, !recipe.seed)?.into_iter();
            rare_probes
                .extend(unseen.filter_map(|kind| kind.into_iter().rfind(|w| !fitted.contains(w))));
        }
        Ok(Self { fitted, held_out, rare_probes })
    }

    /// Up to `count` windows from the held-out samples, the openings of all before any later part,
    /// and then the rare ones.
    pub(crate) fn probes(&self, count: usize) -> Vec<Vec<u32>> {
        let spread = count.min(self.held_out.len());
        let samples =
            || (0..spread).map(|index| &self.held_out[index * self.held_out.len() / spread]);
        let first = samples().map(|sample| sample.iter().take(PROBE_TOKENS).copied().collect());
        // A later part keeps the first token, which many models need.
        let later = samples().flat_map(|sample| {
            let parts = sample.as_chunks::<PROBE_TOKENS>().0.iter().skip(1);
            parts.map(|part| [&sample[..1], &part[1..]].concat())
        });
        let rare = self.rare_probes.iter().filter(|_| count > 0).cloned();
        first.chain(later).take(count).chain(rare).collect()
    }

    /// Each token's share of the fitted text.
    pub(crate) fn frequencies(&self, vocabulary: usize) -> Vec<f32> {
        let share = (self.fitted.iter().map(Vec::len).sum::<usize>() as f32).recip();
        let mut shares = vec![0.0; vocabulary];
        for token in self.fitted.iter().flatten() {
            shares.get_mut(*token as usize).into_iter().for_each(|sum| *sum += share);
        }
        shares
    }
}

/// The rows of the table, if the last linear layer scores them: rare inputs are a decoder's.
pub(crate) fn predicted_vocabulary(float_model: &FloatModel) -> Option<usize> {
    let rows = *float_model.tensor(float_model.table.as_ref()?.value).ok()?.dims().first()?;
    (float_model.layers.last()?.outputs == rows).then_some(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probes_open_every_sample_before_they_go_deeper_into_one() {
        let held_out = vec![(0..300).collect(), (1000..1010).collect()];
        let text = Text { fitted: Vec::new(), held_out, rare_probes: vec![vec![7, 7]] };
        let starts = |count| -> Vec<_> {
            text.probes(count).iter().map(|p| (p[0], p[1], p.len())).collect()
        };
        assert_eq!(starts(3), [(0, 1, 64), (1000, 1001, 10), (0, 65, 64), (7, 7, 2)]);
        assert_eq!(starts(0), []);
    }
}
