//! Whether two encoders lead to the same decisions: neighbours, rankings, labels and answers.

use ndarray::{Array2, ArrayView1};
use ortq_runtime::{EncoderTask, Framer, rank_answer_spans};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::sensitivity::rank;

const NEIGHBOURS: usize = 10;
/// A regression model's value for a text is ranked against those of this many following texts.
const RANKED_TEXTS: usize = 7;
const CHANGES_KEPT: usize = 8;
const CHARACTERS_SHOWN: usize = 100;

/// One decision that quantizing changed. Texts are decoded from their tokens, and cut short.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Change {
    /// The text, a token with those round it, or a reranker's query.
    pub text: String,
    /// The float model's label, nearest text, or better passage of two.
    pub float: String,
    /// The other model's.
    pub quantized: String,
}

pub(super) struct Agreement {
    pub share: f64,
    task: EncoderTask,
    differences: Vec<Difference>,
}

struct Difference {
    sample: usize,
    /// For a token classifier.
    token: Option<usize>,
    /// The float model's and the other's: labels, other samples, or an answer's token indices.
    choices: [Vec<usize>; 2],
    /// How clear the float model's choice was.
    margin: f32,
}

pub(super) fn name(task: EncoderTask) -> &'static str {
    match task {
        EncoderTask::Embedding => "nearest neighbours kept",
        EncoderTask::Reranking | EncoderTask::Regression => "rank agreement",
        EncoderTask::QuestionAnswering => "answer spans kept",
        _ => "label agreement",
    }
}

/// Where there is nothing to decide, as with one text, the models agree.
pub(super) fn find(
    task: EncoderTask,
    samples: &[Vec<u32>],
    exact: &[Array2<f32>],
    got: &[Array2<f32>],
) -> Agreement {
    let mut differences = Vec::new();
    let kept = match task {
        EncoderTask::Embedding => neighbours(exact, got, &mut differences),
        EncoderTask::Reranking => rankings(samples, exact, got, &mut differences),
        EncoderTask::Regression => compare_value_orders(exact, got),
        EncoderTask::QuestionAnswering => compare_answers(samples, exact, got, &mut differences),
        _ => labels(task, exact, got, &mut differences),
    };
    let share = if kept.is_empty() { 1.0 } else { kept.iter().sum::<f64>() / kept.len() as f64 };
    Agreement { share, task, differences: rank(differences, |one| one.margin.into()) }
}

fn neighbours(
    exact: &[Array2<f32>],
    got: &[Array2<f32>],
    differences: &mut Vec<Difference>,
) -> Vec<f64> {
    let cosines = |vectors: &[Array2<f32>]| {
        let lengths: Vec<f32> = vectors.iter().map(|one| one.pow2().sum().sqrt()).collect();
        let shape = (vectors.len(), vectors.first().map_or(0, Array2::ncols));
        let units = Array2::from_shape_fn(shape, |(row, at)| vectors[row][[0, at]] / lengths[row]);
        units.dot(&units.t())
    };
    let (exact, got) = (cosines(exact), cosines(got));
    // Among few texts, ten neighbours would be nearly all of them.
    let count = NEIGHBOURS.min(exact.nrows() / 2);
    let kept = |sample: usize| {
        let [before, after] = [&exact, &got].map(|cosines| {
            let others = (0..cosines.nrows()).filter(|other| *other != sample);
            rank(others, |other| cosines[[sample, *other]].into())[..count].to_vec()
        });
        if before[0] != after[0] {
            let margin = exact[[sample, before[0]]] - exact[[sample, after[0]]];
            differences.push(Difference {
                sample,
                token: None,
                choices: [vec![before[0]], vec![after[0]]],
                margin,
            });
        }
        before.iter().filter(|one| after.contains(one)).count() as f64 / count as f64
    };
    (0..exact.nrows()).filter(|_| count > 0).map(kept).collect()
}

/// A pair's query ends at the first copy of the separator that ends the pair.
fn query_of(pair: &[u32]) -> &[u32] {
    let separator = pair.last().map(|id| id & !ortq_runtime::SECOND_TEXT);
    pair.split(|id| Some(*id) == separator).next().unwrap_or(pair)
}

fn rankings(
    samples: &[Vec<u32>],
    exact: &[Array2<f32>],
    got: &[Array2<f32>],
    differences: &mut Vec<Difference>,
) -> Vec<f64> {
    let mut kept = Vec::new();
    for (first, sample) in samples.iter().enumerate() {
        let rivals = (first + 1..samples.len())
            .take_while(|other| query_of(&samples[*other]) == query_of(sample));
        for second in rivals {
            let [before, after] =
                [exact, got].map(|scores| scores[first][[0, 0]] - scores[second][[0, 0]]);
            let is_kept = (before > 0.0) == (after > 0.0);
            kept.push(f64::from(is_kept));
            if !is_kept {
                let order = if before > 0.0 { [first, second] } else { [second, first] };
                let choices = order.map(|one| vec![one]);
                differences.push(Difference {
                    sample: first,
                    token: None,
                    choices,
                    margin: before.abs(),
                });
            }
        }
    }
    kept
}

fn compare_value_orders(reference: &[Array2<f32>], candidate: &[Array2<f32>]) -> Vec<f64> {
    let mut kept = Vec::new();
    for first in 0..reference.len() {
        for second in (first + 1..reference.len()).take(RANKED_TEXTS) {
            let [before, after] =
                [reference, candidate].map(|values| &values[first] - &values[second]);
            let is_kept =
                |(before, after): (&f32, &f32)| f64::from((*before > 0.0) == (*after > 0.0));
            kept.extend(before.iter().zip(&after).map(is_kept));
        }
    }
    kept
}

/// The indices of a pair's tokens after the separators that end its question, without the last.
fn locate_context(pair: &[u32]) -> std::ops::Range<usize> {
    let question_end = query_of(pair).len();
    let separators =
        pair[question_end..].iter().take_while(|id| **id == pair[question_end]).count();
    match question_end + separators..pair.len().saturating_sub(1) {
        // A decoder's tokenizer has no separator.
        context if context.is_empty() => 0..pair.len(),
        context => context,
    }
}

fn compare_answers(
    samples: &[Vec<u32>],
    reference: &[Array2<f32>],
    candidate: &[Array2<f32>],
    differences: &mut Vec<Difference>,
) -> Vec<f64> {
    let compare = |(sample, pair): (usize, &Vec<u32>)| {
        let [before, after] = [&reference[sample], &candidate[sample]]
            .map(|logits| rank_answer_spans(logits.view(), locate_context(pair), 1).pop());
        let ((before, best_logit), (after, _)) = before.zip(after)?;
        let is_kept = before == after;
        if !is_kept {
            let logits = &reference[sample];
            let margin = best_logit - logits[[after.start, 0]] - logits[[after.end - 1, 1]];
            let choices = [before, after].map(Vec::from_iter);
            differences.push(Difference { sample, token: None, choices, margin });
        }
        Some(f64::from(is_kept))
    };
    samples.iter().enumerate().filter_map(compare).collect()
}

fn labels(
    task: EncoderTask,
    exact: &[Array2<f32>],
    got: &[Array2<f32>],
    differences: &mut Vec<Difference>,
) -> Vec<f64> {
    let is_multi_label = task == EncoderTask::MultiLabelClassification;
    let chosen = |logits: ArrayView1<f32>| -> Vec<usize> {
        match is_multi_label {
            true => (0..logits.len()).filter(|label| logits[*label] > 0.0).collect(),
            false => {
                rank(0..logits.len(), |label| logits[*label].into()).into_iter().take(1).collect()
            }
        }
    };
    let mut kept = Vec::new();
    for (sample, (exact, got)) in exact.iter().zip(got).enumerate() {
        for (row, (before, after)) in exact.rows().into_iter().zip(got.rows()).enumerate() {
            let choices = [chosen(before), chosen(after)];
            kept.push(f64::from(choices[0] == choices[1]));
            if choices[0] != choices[1] {
                let [own, other] = choices
                    .each_ref()
                    .map(|labels| labels.iter().map(|label| before[*label]).sum::<f32>());
                let token = (task == EncoderTask::TokenClassification).then_some(row);
                differences.push(Difference { sample, token, choices, margin: own - other });
            }
        }
    }
    kept
}

impl Agreement {
    pub fn changes(&self, samples: &[Vec<u32>], framer: &Framer) -> Result<Vec<Change>, Error> {
        let show = |ids: &[u32]| Ok::<_, Error>(shortened(framer.show(ids)?));
        let choice = |ids: &[u32], chosen: &[usize]| match self.task {
            EncoderTask::QuestionAnswering => {
                show(&chosen.iter().map(|index| ids[*index]).collect::<Vec<_>>())
            }
            EncoderTask::Embedding => show(&samples[chosen[0]]),
            EncoderTask::Reranking => {
                let pair = &samples[chosen[0]];
                show(&pair[query_of(pair).len()..])
            }
            _ => {
                let name = |id: &usize| {
                    framer.config().labels.get(*id).cloned().unwrap_or(format!("LABEL_{id}"))
                };
                Ok(chosen.iter().map(name).collect::<Vec<_>>().join(", "))
            }
        };
        let change = |Difference { sample, token, choices, .. }: &Difference| {
            let ids = &samples[*sample];
            let text = match *token {
                Some(at) => {
                    let near = &ids[at.saturating_sub(6)..ids.len().min(at + 7)];
                    format!("{:?} in: {}", show(&ids[at..=at])?, show(near)?)
                }
                None if self.task == EncoderTask::Reranking => show(query_of(ids))?,
                None => show(ids)?,
            };
            Ok(Change {
                text,
                float: choice(ids, &choices[0])?,
                quantized: choice(ids, &choices[1])?,
            })
        };
        self.differences.iter().take(CHANGES_KEPT).map(change).collect()
    }
}

fn shortened(mut text: String) -> String {
    if let Some((end, _)) = text.char_indices().nth(CHARACTERS_SHOWN) {
        text.replace_range(end.., " ...");
    }
    text
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;

    fn rows<const N: usize>(rows: &[[f32; N]]) -> Vec<Array2<f32>> {
        rows.iter().map(|row| array![*row]).collect()
    }

    #[test]
    fn passages_are_ranked_only_against_those_of_their_query() {
        let pairs =
            [[1, 7, 2, 8, 2], [1, 7, 2, 9, 2], [1, 7, 2, 5, 2], [1, 6, 2, 8, 2]].map(Vec::from);
        let (exact, got) =
            (rows(&[[3.0], [2.0], [1.0], [0.0]]), rows(&[[3.0], [1.0], [2.0], [9.0]]));
        let found = find(EncoderTask::Reranking, &pairs, &exact, &got);
        assert_eq!(found.share, 2.0 / 3.0);
        assert_eq!(found.differences[0].choices, [[1], [2]]);
    }

    #[test]
    fn the_clearest_flipped_label_comes_first() {
        let exact = rows(&[[0.1, 0.0], [5.0, 0.0], [0.0, 3.0], [1.0, 2.0]]);
        let got = rows(&[[0.0, 0.1], [4.0, 0.0], [1.0, 0.0], [-1.0, 2.0]]);
        let found = find(EncoderTask::Classification, &[], &exact, &got);
        let flipped: Vec<_> = found.differences.iter().map(|one| one.sample).collect();
        assert_eq!((found.share, flipped), (0.5, vec![2, 0]));
        assert_eq!(find(EncoderTask::MultiLabelClassification, &[], &exact, &got).share, 0.25);
    }

    #[test]
    fn an_answer_is_compared_by_its_span_within_the_context() {
        // [CLS] question [SEP] two context tokens [SEP]
        let pairs = vec![vec![1, 7, 2, 8, 9, 2]; 2];
        let build_logits = |question: f32, first: f32| {
            array![
                [0.0, 0.0],
                [question, question],
                [0.0, 0.0],
                [first, first],
                [1.0, 1.0],
                [0.0, 0.0]
            ]
        };
        let reference = [build_logits(0.0, 3.0), build_logits(0.0, 3.0)];
        let candidate = [build_logits(9.0, 3.0), build_logits(0.0, 0.0)];
        let found = find(EncoderTask::QuestionAnswering, &pairs, &reference, &candidate);
        assert_eq!(found.share, 0.5);
        assert_eq!(
            (found.differences[0].sample, &found.differences[0].choices),
            (1, &[vec![3], vec![4]])
        );
    }

    #[test]
    fn neighbours_go_by_angle_and_not_by_length() {
        let exact = rows(&[[1.0, 0.0], [1.0, 0.2], [0.0, 1.0]]);
        let share = |got: &[[f32; 2]]| find(EncoderTask::Embedding, &[], &exact, &rows(got)).share;
        assert_eq!(share(&[[9.0, 0.0], [0.1, 0.02], [0.0, 5.0]]), 1.0);
        assert_eq!(share(&[[1.0, 0.0], [0.2, 1.0], [0.0, 1.0]]), 2.0 / 3.0);
    }
}
