//! A token classifier's labels as whole entities, as transformers' `aggregation_strategy` groups them.

use std::ops::Range;
use std::str::FromStr;

use ndarray::{Array1, ArrayView1};

use super::results::{TokenLabel, find_argmax};
use crate::Error;

/// The label of the tokens outside every entity.
const OUTSIDE: &str = "O";

/// How the tokens of one word are labelled before they are grouped into entities.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Aggregation {
    /// Each token keeps its own label, so an entity may be part of a word.
    #[default]
    Simple,
    /// A word has the label of its first token.
    First,
    /// A word has the likeliest label by its tokens' mean probabilities.
    Average,
    /// A word has the label of its most confident token.
    Max,
}

impl FromStr for Aggregation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "simple" => Ok(Self::Simple),
            "first" => Ok(Self::First),
            "average" => Ok(Self::Average),
            "max" => Ok(Self::Max),
            _ => Err(Error::Setting {
                name: "aggregation",
                requirement: "simple, first, average or max",
            }),
        }
    }
}

/// Consecutive tokens that a token classifier gives one entity type.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Entity {
    /// Its bytes in its text.
    pub span: Range<usize>,
    /// Its type: the label without `B-` or `I-`.
    pub label: String,
    /// The mean probability of its tokens' or words' labels.
    pub score: f32,
}

impl Entity {
    /// Groups consecutive tokens or words, each with its bytes, its label in the BIO scheme and
    /// that label's probability. Those labelled `O` give no entity.
    pub fn group_tags(tags: &[(Range<usize>, &str, f32)]) -> Vec<Self> {
        fn strip_prefix(tag: &str) -> &str {
            tag.strip_prefix("B-").or(tag.strip_prefix("I-")).unwrap_or(tag)
        }
        let groups = tags.chunk_by(|(_, previous, _), (_, next, _)| {
            !next.starts_with("B-") && strip_prefix(previous) == strip_prefix(next)
        });
        let to_entity = |group: &[(Range<usize>, &str, f32)]| {
            let ((first, tag, _), (last, ..)) = (group.first()?, group.last()?);
            let label = tag.split_once('-').map_or(*tag, |(_, label)| label);
            let score = group.iter().map(|(.., score)| score).sum::<f32>() / group.len() as f32;
            let span = first.start..last.end;
            (label != OUTSIDE).then(|| Self { span, label: label.to_owned(), score })
        };
        groups.filter_map(to_entity).collect()
    }
}

pub(super) fn aggregate_entities(
    tokens: &[TokenLabel],
    classes: &[String],
    aggregation: Aggregation,
) -> Vec<Entity> {
    let words = tokens.chunk_by(|_, next| next.is_subword && aggregation != Aggregation::Simple);
    let tag_word = |word: &[TokenLabel]| {
        let (first, last) = (&word[0], &word[word.len() - 1]);
        let probabilities = match aggregation {
            Aggregation::Simple | Aggregation::First => {
                Array1::from(first.label.probabilities.clone())
            }
            Aggregation::Max => {
                let confidences: Array1<f32> =
                    word.iter().map(|token| token.label.probability).collect();
                word[find_argmax(confidences.view())].label.probabilities.clone().into()
            }
            Aggregation::Average => {
                let rows = word.iter().map(|token| ArrayView1::from(&token.label.probabilities));
                rows.fold(Array1::zeros(classes.len()), |sum, row| sum + row) / word.len() as f32
            }
        };
        let best = find_argmax(probabilities.view());
        (first.span.start..last.span.end, classes[best].as_str(), probabilities[best])
    };
    Entity::group_tags(&words.map(tag_word).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::Entity;

    #[test]
    fn a_b_tag_starts_an_entity_and_an_o_tag_gives_none() {
        let tags =
            ["B-PER", "I-PER", "B-PER", "O", "I-LOC", "LOC", "I-PER"].into_iter().enumerate();
        let tags: Vec<_> = tags.map(|(index, tag)| (index..index + 1, tag, index as f32)).collect();
        let entities = Entity::group_tags(&tags);
        let actual: Vec<_> = entities
            .iter()
            .map(|entity| (entity.span.clone(), &*entity.label, entity.score))
            .collect();
        assert_eq!(
            actual,
            [(0..2, "PER", 0.5), (2..3, "PER", 2.0), (4..6, "LOC", 4.5), (6..7, "PER", 6.0)]
        );
    }
}
