//! Holds each source of text to the gate's limit, so that a mean over sources cannot hide one.

use crate::Divergence;

/// The limit on the mean error of one source.
#[derive(Clone, Copy, Debug)]
pub struct SourceLimit<'a> {
    limit: f64,
    metric: &'a str,
    /// What a position is, in the plural.
    unit: &'static str,
    /// With fewer positions, one outlier decides the mean.
    min_positions: usize,
}

/// One sentence for each source that is over a [`SourceLimit`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SourceVerdict {
    /// For sources with enough positions to be held to the limit.
    pub failures: Vec<String>,
    /// For smaller sources.
    pub warnings: Vec<String>,
}

impl<'a> SourceLimit<'a> {
    /// `encoder_metric` is the name of an encoder's error, or `None` for a language model's KL.
    pub fn new(limit: f64, encoder_metric: Option<&'a str>) -> Self {
        match encoder_metric {
            Some(metric) => Self { limit, metric, unit: "texts", min_positions: 8 },
            None => Self { limit, metric: "KL", unit: "tokens", min_positions: 100 },
        }
    }

    /// Judges each named source.
    pub fn judge<'s>(
        &self,
        sources: impl IntoIterator<Item = (&'s str, &'s Divergence)>,
    ) -> SourceVerdict {
        let Self { limit, metric, unit, min_positions } = *self;
        let mut verdict = SourceVerdict::default();
        for (source, &Divergence { kl, positions, .. }) in sources {
            if kl <= limit {
                continue;
            }
            let sentence = format!(
                "source {source}: {metric} {kl:.5} on {positions} {unit} is over the limit of {limit}"
            );
            if positions >= min_positions {
                verdict.failures.push(sentence);
            } else {
                verdict
                    .warnings
                    .push(format!("{sentence}; a verdict takes {min_positions} {unit}"));
            }
        }
        verdict
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Accumulator;

    #[test]
    fn a_source_over_the_limit_fails_with_enough_positions_and_warns_with_fewer() {
        for (metric, min_positions) in [(None, 100), (Some("1 - cosine"), 8)] {
            let count_sentences = |error: f64, positions: usize| {
                let divergence = Accumulator::of_values(&vec![error; positions]).summary().unwrap();
                let verdict = SourceLimit::new(0.03, metric).judge([("rows.csv", &divergence)]);
                (verdict.failures.len(), verdict.warnings.len())
            };
            assert_eq!(count_sentences(0.04, min_positions), (1, 0));
            assert_eq!(count_sentences(0.04, min_positions - 1), (0, 1));
            assert_eq!(count_sentences(0.02, min_positions), (0, 0));
        }
    }
}
