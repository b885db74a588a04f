//! The model-written corpus under `corpus/`: one file a kind of text.

use ortq_data::{Document, Selector, recognize};

use super::pool::{Passage, key};

const SEPARATOR: &str = "\n%%\n";

macro_rules! corpus {
    ($folder:literal) => {
        Corpus {
            texts: [
                include_str!(concat!("../../corpus/", $folder, "/reference.txt")),
                include_str!(concat!("../../corpus/", $folder, "/languages.txt")),
                include_str!(concat!("../../corpus/", $folder, "/stories.txt")),
                include_str!(concat!("../../corpus/", $folder, "/code.txt")),
                include_str!(concat!("../../corpus/", $folder, "/web.txt")),
                include_str!(concat!("../../corpus/", $folder, "/technical.txt")),
            ],
            chats: include_str!(concat!("../../corpus/", $folder, "/chats.jsonl")),
        }
    };
}

struct Corpus {
    texts: [&'static str; 6],
    chats: &'static str,
}

pub(super) fn calibration(seed: u64) -> Vec<Passage> {
    corpus!("calibration").mixed(seed)
}

/// Always in one order, so that jobs with different seeds are judged on the same text.
pub(super) fn verification() -> Vec<Passage> {
    corpus!("verification").mixed(0)
}

impl Corpus {
    fn kinds(&self) -> impl Iterator<Item = Vec<Document>> {
        let texts = self.texts.iter().map(|file| {
            // A Windows checkout may have changed the line ends.
            let file = file.replace("\r\n", "\n");
            file.split(SEPARATOR).map(|text| Document::Text(text.trim_end().to_owned())).collect()
        });
        let chats = self.chats.lines().filter_map(|line| serde_json::from_str(line).ok());
        texts.chain([chats
            .filter_map(|row| recognize(&row, Selector::Recognized).ok().flatten())
            .collect()])
    }

    /// Shuffles each kind and spreads it evenly, so that any leading part keeps the mix.
    fn mixed(&self, seed: u64) -> Vec<Passage> {
        let mut placed = Vec::new();
        for documents in self.kinds() {
            let count = documents.len() as f64;
            let passage = |document: Document| Passage {
                key: key(&document, seed),
                document,
                place: "the built-in corpus".to_owned(),
            };
            let mut passages: Vec<_> = documents.into_iter().map(passage).collect();
            passages.sort_by_key(|passage| passage.key);
            placed.extend(passages.into_iter().zip(0..).map(|(p, i)| (f64::from(i) / count, p)));
        }
        placed.sort_by(|a, b| a.0.total_cmp(&b.0));
        placed.into_iter().map(|(_, passage)| passage).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn phrases(passages: &[Passage]) -> Vec<String> {
        let phrases_of = |passage: &Passage| {
            let text = match &passage.document {
                Document::Text(text) => text.clone(),
                Document::Conversation(chat) => {
                    chat.messages.iter().filter_map(|turn| turn["content"].as_str()).collect()
                }
            };
            let words: Vec<_> = text.split_whitespace().collect();
            words.windows(8).map(|phrase| phrase.join(" ")).collect::<Vec<_>>()
        };
        passages.iter().flat_map(phrases_of).collect()
    }

    #[test]
    fn no_phrase_occurs_twice_within_or_between_the_two_parts() {
        let mut seen = HashSet::new();
        for phrase in phrases(&calibration(0)).into_iter().chain(phrases(&verification())) {
            assert!(seen.insert(phrase.clone()), "repeated: {phrase}");
        }
    }

    #[test]
    fn every_chat_is_read() {
        for corpus in [corpus!("calibration"), corpus!("verification")] {
            assert_eq!(corpus.kinds().last().unwrap().len(), corpus.chats.lines().count());
        }
    }

    #[test]
    fn any_leading_part_keeps_each_kinds_share() {
        let kinds: Vec<_> = corpus!("calibration").kinds().collect();
        for seed in 0..5 {
            let passages = calibration(seed);
            for count in [7, 16, 32] {
                for kind in &kinds {
                    let found = passages[..count].iter().filter(|p| kind.contains(&p.document));
                    let (found, fair) = (found.count(), count * kind.len() / passages.len());
                    assert!(found >= 1 && found.abs_diff(fair) <= 2, "{found} for {fair}");
                }
            }
        }
        assert_ne!(calibration(0)[0].document, calibration(1)[0].document);
    }
}
