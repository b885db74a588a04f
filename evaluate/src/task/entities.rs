//! A token classifier's entities against the expected ones, scored by micro-averaged F1.

use std::ops::Range;

use ortq_runtime::{Aggregation, EncodeOptions, Encoder, Entity, Text};
use serde::{Deserialize, Serialize};

use super::score::Z;
use super::{Attempt, Expected};

/// The bytes of an entity or a word in its text, with its type or tag.
pub type LabelledSpan = (Range<usize>, String);

/// The entities of one row. An entity matches if its span and its type are both exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EntityCounts {
    /// Those that the model predicted and the row expects.
    pub matched: usize,
    /// Those that the model predicted.
    pub predicted: usize,
    /// Those that the row expects.
    pub expected: usize,
}

/// Two models' F1 on the same rows.
#[derive(Clone, Copy)]
pub(super) struct PairedF1 {
    /// The float model's, then the quantized model's.
    pub scores: [f64; 2],
    /// That of their difference, by the delta method over rows.
    variance: f64,
    /// The rows that expect an entity.
    positive_row_count: usize,
}

impl PairedF1 {
    /// `None` unless the attempts are a token classifier's.
    pub fn new(float: &[Attempt], quantized: &[Attempt]) -> Option<Self> {
        let collect_counts = |attempts: &[Attempt]| -> Option<Vec<EntityCounts>> {
            attempts.iter().map(|attempt| attempt.entity_counts).collect()
        };
        let float = collect_counts(float).filter(|counts| !counts.is_empty())?;
        let (float_f1, float_influences) = linearize_f1(&float);
        let (quantized_f1, quantized_influences) = linearize_f1(&collect_counts(quantized)?);
        let influences = quantized_influences.into_iter().zip(float_influences);
        Some(Self {
            scores: [float_f1, quantized_f1],
            variance: influences.map(|(quantized, float)| (quantized - float).powi(2)).sum(),
            positive_row_count: float.iter().filter(|counts| counts.expected > 0).count(),
        })
    }

    /// The 95% interval of the quantized F1 minus the float one, if there were `scale` times as
    /// many rows. As in Agresti and Min's interval, half a row is added as lost and half as gained.
    pub fn compute_interval(self, scale: f64) -> [f64; 2] {
        let row_count = scale * self.positive_row_count as f64 + 2.0;
        let margin = Z * (self.variance / scale + row_count.powi(-2)).sqrt();
        [-margin, margin].map(|side| (self.scores[1] - self.scores[0] + side).clamp(-1.0, 1.0))
    }
}

/// The F1 over all rows, and each row's first-order influence on it.
fn linearize_f1(rows: &[EntityCounts]) -> (f64, Vec<f64>) {
    let terms =
        rows.iter().map(|row| (2.0 * row.matched as f64, (row.predicted + row.expected) as f64));
    let denominator = terms.clone().map(|(_, total)| total).sum::<f64>().max(1.0);
    let f1 = terms.clone().map(|(matched, _)| matched).sum::<f64>() / denominator;
    (f1, terms.map(|(matched, total)| (matched - f1 * total) / denominator).collect())
}

/// The row's entities. A tag may be the number of one of `classes`. Fails, with the reason, on a
/// type that the model never predicts.
pub(super) fn resolve_entities(
    expected: &Expected,
    classes: &[String],
) -> Result<Vec<LabelledSpan>, String> {
    let entities = match expected {
        Expected::Entities(entities) => entities.clone(),
        Expected::Tags(words) => {
            let tags: Vec<_> = words
                .iter()
                .map(|(span, tag)| {
                    let class = tag.parse().ok().and_then(|index: usize| classes.get(index));
                    (span.clone(), class.unwrap_or(tag).as_str(), 1.0)
                })
                .collect();
            Entity::group_tags(&tags).into_iter().map(|entity| (entity.span, entity.label)).collect()
        }
        _ => return Err("the model is a token classifier, so a row needs a `text` with `entities`, or `tokens` with `ner_tags`".to_owned()),
    };
    let is_known = |label: &str| {
        let mut types =
            classes.iter().map(|class| class.split_once('-').map_or(&**class, |(_, name)| name));
        types.any(|name| name.eq_ignore_ascii_case(label))
    };
    match entities.iter().find(|(_, label)| !is_known(label)) {
        Some((_, label)) => {
            Err(format!("the entity type {label:?} is none of the model's: {classes:?}"))
        }
        None => Ok(entities),
    }
}

pub(super) fn describe_entities(text: &str, entities: &[LabelledSpan]) -> String {
    let describe = |(span, label): &LabelledSpan| {
        format!("{} ({label})", text.get(span.clone()).unwrap_or_default())
    };
    entities.iter().map(describe).collect::<Vec<_>>().join(", ")
}

/// Rows of tagged words are scored as CoNLL's are, by each word's first token.
pub(super) fn attempt_entities(
    encoder: &mut Encoder,
    text: &Text,
    expected: &Expected,
) -> ortq_runtime::Result<Attempt> {
    let mut options = EncodeOptions::default();
    if let Expected::Tags(_) = expected {
        options.aggregation = Aggregation::First;
    }
    let expected =
        resolve_entities(expected, &encoder.framer().config().labels).unwrap_or_default();
    let mut counts = EntityCounts { expected: expected.len(), ..EntityCounts::default() };
    let entities = match encoder.classify(std::slice::from_ref(text), &options) {
        Err(ortq_runtime::Error::NonFiniteOutput { .. }) => {
            return Ok(Attempt { entity_counts: Some(counts), ..Attempt::not_finite() });
        }
        other => other?.entities.concat(),
    };
    // Some tokenizers' offsets include the space before a word.
    let trim_span = |Entity { span, label, .. }| {
        let trimmed_length =
            text.first.get(span.clone()).map_or(0, |entity| entity.trim_start().len());
        (span.end - trimmed_length..span.end, label)
    };
    let predicted: Vec<LabelledSpan> = entities.into_iter().map(trim_span).collect();
    let is_expected = |(span, label): &&LabelledSpan| {
        expected.iter().any(|(other_span, other_label)| {
            span == other_span && label.eq_ignore_ascii_case(other_label)
        })
    };
    (counts.matched, counts.predicted) =
        (predicted.iter().filter(is_expected).count(), predicted.len());
    Ok(Attempt {
        is_right: counts.matched == counts.predicted.max(counts.expected),
        answer: describe_entities(&text.first, &predicted),
        entity_counts: Some(counts),
    })
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn build_attempt([matched, predicted, expected]: [usize; 3]) -> Attempt {
        Attempt {
            entity_counts: Some(EntityCounts { matched, predicted, expected }),
            ..Attempt::default()
        }
    }

    #[test]
    fn f1_pools_the_entities_of_all_rows() {
        let float = [[2, 2, 2], [1, 1, 3]].map(build_attempt);
        let quantized = [[2, 4, 2], [0, 1, 3]].map(build_attempt);
        assert_eq!(PairedF1::new(&float, &quantized).unwrap().scores, [0.75, 0.4]);
        assert!(PairedF1::new(&[Attempt::default()], &[Attempt::default()]).is_none());
    }

    #[test]
    fn the_f1_interval_covers_the_true_difference_19_times_in_20() {
        // Each row has two entities, and the quantized model misses both in a tenth of the rows.
        let true_difference = 2.0 * 1.8 / 3.8 - 1.0;
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let float = vec![build_attempt([2, 2, 2]); 300];
        let is_covered = |_: &usize| {
            let draw_row =
                |_| build_attempt(if random.random_bool(0.1) { [0, 0, 2] } else { [2, 2, 2] });
            let quantized: Vec<_> = (0..float.len()).map(draw_row).collect();
            let [low, high] = PairedF1::new(&float, &quantized).unwrap().compute_interval(1.0);
            (low..=high).contains(&true_difference)
        };
        let covered_count = (0..1000).filter(is_covered).count();
        assert!((930..=975).contains(&covered_count), "{covered_count} of 1000");
    }
}
