//! Which head a checkpoint has, by its sentence-transformers modules or else by its class.

use super::modules::Modules;
use super::transformer::TransformerModule;
use crate::config::Config;

/// What a model's class or modules put on top of its layers. An exporter must build every one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EncoderHead {
    /// Nothing: the tokens' vectors are pooled into one for the text.
    Embedding,
    /// Logits for a whole text or pair. With one label, that is a reranker's score.
    SequenceClassification,
    /// Logits for each token.
    TokenClassification,
    /// For each token, the logits of an answer starting and ending there.
    QuestionAnswering,
    /// A modular `CrossEncoder`: pooling, then modules of which the last writes `scores`.
    PooledScores,
    /// sentence-transformers' `LogitScore`: a language model's logit for the next token
    /// `true_token`, minus that for `false_token`.
    LogitScore {
        /// The id of the token that means relevant.
        true_token: usize,
        /// The id of the token that means irrelevant.
        false_token: Option<usize>,
    },
}

impl EncoderHead {
    pub(super) fn detect(
        config: &Config,
        modules: &Modules,
        transformer: &TransformerModule,
    ) -> Self {
        match (modules.logit_score, &modules.pooling) {
            (Some(head), _) => head,
            (_, Some(_)) if modules.writes_scores => Self::PooledScores,
            (_, Some(_)) => Self::Embedding,
            _ if transformer.classifies => Self::SequenceClassification,
            _ => Self::of_class(config).unwrap_or(Self::Embedding),
        }
    }

    pub(super) fn of_class(config: &Config) -> Option<Self> {
        let class = config.other_task()?;
        let heads = [
            ("ForSequenceClassification", Self::SequenceClassification),
            ("ForTokenClassification", Self::TokenClassification),
            ("ForQuestionAnswering", Self::QuestionAnswering),
        ];
        heads.into_iter().find(|(suffix, _)| class.ends_with(suffix)).map(|(_, head)| head)
    }
}
