//! A model's or a data set's name on the Hub.

use std::fmt;

const DEFAULT_REVISION: &str = "main";

#[derive(Clone, Copy)]
pub enum Kind {
    Model,
    Dataset,
}

impl Kind {
    /// As the Hub's routes and the cache's folders spell it.
    pub fn plural(self) -> &'static str {
        match self {
            Self::Model => "models",
            Self::Dataset => "datasets",
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct RepositoryId {
    /// `owner/model`, or `model` alone for the oldest ones.
    pub name: String,
    pub revision: String,
}

impl RepositoryId {
    /// Reads `name` or `name@revision`. `None` if the text can only be meant as a path.
    pub fn parse(text: &str) -> Option<Self> {
        let (name, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        let is_file = [".onnx", ".safetensors", ".yaml", ".yml", ".json", ".bin"]
            .iter()
            .any(|ending| name.ends_with(ending));
        let is_id =
            name.split('/').count() <= 2 && is_plain(name) && is_plain(revision) && !is_file;
        is_id.then(|| Self { name: name.to_owned(), revision: revision.to_owned() })
    }
}

impl fmt::Display for RepositoryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            DEFAULT_REVISION => f.write_str(&self.name),
            revision => write!(f, "{}@{revision}", self.name),
        }
    }
}

/// Whether the text is safe both in a URL and as a path inside the cache.
pub(super) fn is_plain(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.+".contains(&byte);
    text.split('/')
        .all(|part| !part.is_empty() && !part.starts_with('.') && part.bytes().all(allowed))
}

/// Whether a file's name in a repository stays inside a snapshot, on every system.
pub(super) fn is_inside(name: &str) -> bool {
    let is_part = |part: &str| !part.trim_matches(['.', ' ']).is_empty();
    name.split('/').all(is_part)
        && !name.contains(|letter: char| letter.is_control() || "\\:".contains(letter))
}

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_and_revisions_are_read() {
        for (text, name, revision) in
            [("gpt2", "gpt2", "main"), ("a/b-1.5B@refs/pr/3", "a/b-1.5B", "refs/pr/3")]
        {
            let id = RepositoryId::parse(text).unwrap();
            assert_eq!(
                (id.name.as_str(), id.revision.as_str(), id.to_string().as_str()),
                (name, revision, text)
            );
        }
    }

    #[test]
    fn a_listed_name_may_be_any_text_that_stays_in_its_folder() {
        assert!(["a b/données (1).csv", ".gitattributes"].into_iter().all(is_inside));
        assert!(
            !["../a", "a/../../b", "/a", "a\\b", "C:a", ".. /a", ""].into_iter().any(is_inside)
        );
    }

    #[test]
    fn paths_are_not_sent_to_the_hub() {
        for text in [
            "",
            "./a",
            "../a",
            "/a/b",
            "a/b/c",
            "a/b/",
            "out/model.onnx",
            "a b",
            "a/b@../c",
            "a/b@",
            "C:\\a",
        ] {
            assert_eq!(RepositoryId::parse(text), None, "{text}");
        }
    }
}
