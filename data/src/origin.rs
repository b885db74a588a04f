//! Where text comes from, as a job or a flag names it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::error::Result;
use crate::listing;

const HUB_PREFIX: &str = "hf:";
const BUILTIN: &str = "builtin";

/// Where text comes from. It is written as `builtin`, `hf:ID[:CONFIG[:SPLIT]]`, or a path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// The corpus that is compiled into ortq. It has no files.
    Builtin,
    /// A file, a folder, or a glob.
    Path(PathBuf),
    /// A data set on the Hugging Face Hub.
    Hub(Dataset),
}

/// A data set on the Hugging Face Hub.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dataset {
    /// Its repository, as `owner/name`.
    pub id: String,
    /// Which of its subsets to read, where it has several.
    pub config: Option<String>,
    /// Which split to read; `train` if none is named.
    pub split: Option<String>,
    /// Its downloaded files. This crate uses no network, so the caller fills them in.
    pub files: Vec<PathBuf>,
}

impl Dataset {
    /// A data set whose files have not been downloaded yet.
    pub fn new(id: String, config: Option<String>, split: Option<String>) -> Self {
        Self { id, config, split, files: Vec::new() }
    }
}

impl Origin {
    /// Every file that would be read, in order.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        match self {
            Self::Builtin => Ok(Vec::new()),
            Self::Path(path) => listing::files(path),
            Self::Hub(dataset) => Ok(dataset.files.clone()),
        }
    }

    /// Whether it names exactly one file, and not a folder, a glob or a data set.
    pub fn is_one_file(&self) -> bool {
        matches!(self, Self::Path(path) if path.exists() && !path.is_dir())
    }
}

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some(name) = text.strip_prefix(HUB_PREFIX) else {
            return match text {
                "" => Err("the name of a source is empty".into()),
                BUILTIN => Ok(Self::Builtin),
                path => Ok(Self::Path(path.into())),
            };
        };
        let mut parts = name.splitn(3, ':').map(|part| (!part.is_empty()).then(|| part.to_owned()));
        let mut part = || parts.next().flatten();
        let id = part().ok_or("`hf:` needs a data set's id after it")?;
        Ok(Self::Hub(Dataset::new(id, part(), part())))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Builtin => out.write_str(BUILTIN),
            Self::Path(path) => path.display().fmt(out),
            Self::Hub(Dataset { id, config, split, .. }) => {
                let [config, split] = [config, split].map(|part| part.as_deref().unwrap_or(""));
                out.write_str(format!("{HUB_PREFIX}{id}:{config}:{split}").trim_end_matches(':'))
            }
        }
    }
}
