//! Which of a repository's files make up one split of a data set, by the rules of the `datasets` library.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use globset::{GlobBuilder, GlobSet};
use serde::Deserialize;

use crate::yaml;

/// Each usual split, with the words that stand for it in the names of files and folders.
const KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
const NOT_DATA: [&str; 4] =
    ["config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"];
/// Each ending with the reader that takes it. Of equally many files, the earlier ending wins.
const ENDINGS: [(&str, &str); 8] = [
    ("parquet", "parquet"),
    ("arrow", "arrow"),
    ("jsonl", "json"),
    ("json", "json"),
    ("csv", "csv"),
    ("txt", "text"),
    ("tsv", "csv"),
    ("ndjson", "json"),
];

type Splits<'a> = BTreeMap<String, Vec<&'a str>>;

/// What the user named; `None` is the default.
#[derive(Clone, Copy, Default)]
pub struct Wanted<'a> {
    pub config: Option<&'a str>,
    pub split: Option<&'a str>,
}

/// The YAML at the top of a data set's `README.md`.
#[derive(Default, Deserialize)]
struct Card {
    configs: Option<Vec<Config>>,
}

#[derive(Default, Deserialize)]
struct Config {
    config_name: serde_json::Value,
    data_files: Option<DataFiles>,
    data_dir: Option<String>,
    default: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum DataFiles {
    Train(Patterns),
    Listed(Vec<Listed>),
    Named(BTreeMap<String, Patterns>),
}

#[derive(Deserialize)]
struct Listed {
    split: String,
    path: Patterns,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Patterns {
    One(String),
    Several(Vec<String>),
}

/// On the branch where the Hub has converted a data set to `CONFIG/SPLIT/NNNN.parquet`.
pub fn converted<'a>(names: &[&'a str], wanted: Wanted) -> Result<Vec<&'a str>> {
    let mut configs = BTreeMap::<String, Splits>::new();
    for &name in names.iter().filter(|name| name.ends_with(".parquet")) {
        let Some((config, rest)) = name.split_once('/') else { continue };
        // A split that was cut short is `partial-SPLIT`, and one of very many files is `SPLIT-partN`.
        let split = rest.split('/').next().unwrap_or(rest).trim_start_matches("partial-");
        let numbered = split.rsplit_once("-part").filter(|(_, part)| part.parse::<u32>().is_ok());
        let split = numbered.map_or(split, |(split, _)| split);
        configs.entry(config.into()).or_default().entry(split.into()).or_default().push(name);
    }
    ensure!(!configs.is_empty(), "it holds no Parquet file");
    pick("split", wanted.split, "train", pick("config", wanted.config, "default", configs)?)
}

/// Among the files as their owner uploaded them, where `readme` may declare configs.
pub fn uploaded<'a>(names: &[&'a str], readme: &str, wanted: Wanted) -> Result<Vec<&'a str>> {
    let config = config(readme, wanted.config)?;
    let folder =
        config.data_dir.as_deref().map(|folder| folder.trim_start_matches("./").trim_matches('/'));
    let folder =
        folder.filter(|folder| !["", "."].contains(folder)).map(|folder| format!("{folder}/"));
    let folder = folder.unwrap_or_default();
    let is_data = |name: &&str| {
        let is_special = name
            .split('/')
            .any(|part| part.starts_with('.') || part.starts_with("__") && !part.contains('.'));
        name.starts_with(&folder)
            && reader(name).is_some()
            && !is_special
            && !NOT_DATA.contains(&file_name(name))
    };
    let names: Vec<_> = names.iter().copied().filter(is_data).collect();
    match wanted.config {
        Some(named) if names.is_empty() => {
            bail!("it has no Parquet, JSON, CSV or text file for the config `{named}`")
        }
        _ => ensure!(!names.is_empty(), "it holds no Parquet, JSON, CSV or text file"),
    }
    let splits = match &config.data_files {
        Some(declared) => declared.splits(&names, &folder)?,
        None => splits_by_name(&names, &folder)?,
    };
    let usual = |named: &str| KEYWORDS.iter().find(|(_, words)| words.contains(&named));
    let renamed = wanted.split.filter(|named| !splits.contains_key(*named)).and_then(usual);
    let renamed = renamed.map(|(split, _)| *split).filter(|split| splits.contains_key(*split));
    let files = of_commonest_format(pick("split", renamed.or(wanted.split), "train", splits)?);
    ensure!(
        !files.is_empty(),
        "no Parquet, JSON, CSV or text file matches what its README.md declares"
    );
    let is_readable = |name: &&&str| {
        ENDINGS
            .iter()
            .any(|(ending, _)| name.to_lowercase().trim_end_matches(".gz").ends_with(ending))
    };
    match files.iter().find(|name| !is_readable(name)) {
        Some(name) => bail!(
            "ortq unpacks only gzip, and not {name}; download and unpack it, and name the file"
        ),
        None => Ok(files),
    }
}

fn config(readme: &str, named: Option<&str>) -> Result<Config> {
    let header = super::front_matter(readme);
    // Most cards declare none, and then nothing else in them can matter.
    if !header.lines().any(|line| line.starts_with("configs:")) {
        let data_dir = named.filter(|name| *name != "default").map(str::to_owned);
        return Ok(Config { data_dir, ..Config::default() });
    }
    let card = yaml::parse(header).map_err(|why| anyhow!(why));
    let card: Card = card
        .and_then(|card| Ok(serde_json::from_value(card)?))
        .context("cannot read the configs in its README.md")?;
    let name = |config: &Config| {
        config.config_name.as_str().map_or(config.config_name.to_string(), str::to_owned)
    };
    let configs = card.configs.filter(|configs| !configs.is_empty());
    let Some(configs) = configs else { return config("", named) };
    let marked = configs.iter().find(|config| config.default == Some(true)).map(name);
    let configs = configs.into_iter().map(|config| (name(&config), config)).collect();
    pick("config", named, marked.as_deref().unwrap_or("default"), configs)
}

impl DataFiles {
    fn splits<'a>(&self, names: &[&'a str], folder: &str) -> Result<Splits<'a>> {
        let declared: Vec<(&str, &Patterns)> = match self {
            Self::Train(patterns) => vec![("train", patterns)],
            Self::Listed(splits) => {
                splits.iter().map(|one| (one.split.as_str(), &one.path)).collect()
            }
            Self::Named(splits) => {
                splits.iter().map(|(split, paths)| (split.as_str(), paths)).collect()
            }
        };
        let files = |(split, patterns): (&str, &Patterns)| {
            let patterns = match patterns {
                Patterns::One(only) => std::slice::from_ref(only),
                Patterns::Several(all) => all,
            };
            let each = patterns.iter().map(|pattern| matching(names, folder, [pattern.clone()]));
            Ok((split.to_owned(), each.collect::<Result<Vec<_>>>()?.concat()))
        };
        declared.into_iter().map(files).collect()
    }
}

/// By the first of these that fits any file: `data/SPLIT-00000-of-00001`, a keyword in a folder's
/// name, a keyword in a file's name. Otherwise every file is for training.
fn splits_by_name<'a>(names: &[&'a str], folder: &str) -> Result<Splits<'a>> {
    let number = "[0-9]".repeat(5);
    let mut sharded = Splits::new();
    for name in matching(names, folder, [format!("data/*-{number}-of-{number}*.*")])? {
        let split = file_name(name).split('-').next().unwrap_or_default();
        sharded.entry(split.to_owned()).or_default().push(name);
    }
    if !sharded.is_empty() {
        return Ok(sharded);
    }
    for forms in
        [&["**/K/**", "**/K_*/**", "**/*_K/**", "**/*_K_*/**"][..], &["**/K_*", "**/*_K_*"]]
    {
        let mut splits = Splits::new();
        for (split, words) in KEYWORDS {
            let spelt = |word| {
                forms.iter().map(move |form| form.replace('_', "[-._ 0-9]").replace('K', word))
            };
            let files = matching(names, folder, words.iter().copied().flat_map(spelt))?;
            splits.extend((!files.is_empty()).then(|| (split.to_owned(), files)));
        }
        if !splits.is_empty() {
            return Ok(splits);
        }
    }
    Ok(Splits::from([("train".to_owned(), names.to_vec())]))
}

fn matching<'a>(
    names: &[&'a str],
    folder: &str,
    patterns: impl IntoIterator<Item = String>,
) -> Result<Vec<&'a str>> {
    let compile = |pattern: String| {
        GlobBuilder::new(pattern.trim_start_matches("./")).literal_separator(true).build()
    };
    let patterns = GlobSet::new(patterns.into_iter().map(compile).collect::<Result<Vec<_>, _>>()?)?;
    Ok(names.iter().copied().filter(|name| patterns.is_match(&name[folder.len()..])).collect())
}

/// One reader takes a whole data set, so files in other formats are no part of it.
fn of_commonest_format(mut files: Vec<&str>) -> Vec<&str> {
    let count = |ending: &str| {
        files.iter().filter(|name| reader(name).is_some_and(|(found, _)| found == ending)).count()
    };
    let commonest = ENDINGS.into_iter().rev().max_by_key(|(ending, _)| count(ending));
    files.retain(|name| {
        reader(name).map(|(_, reader)| reader) == commonest.map(|(_, reader)| reader)
    });
    files
}

fn reader(name: &str) -> Option<(&'static str, &'static str)> {
    let endings: BTreeSet<_> = file_name(name).split('.').skip(1).map(str::to_lowercase).collect();
    ENDINGS.into_iter().find(|(ending, _)| endings.contains(*ending))
}

fn file_name(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

/// The one that is named, or the only one, or the usual one.
fn pick<T>(
    kind: &str,
    named: Option<&str>,
    usual: &str,
    mut found: BTreeMap<String, T>,
) -> Result<T> {
    let only = found.keys().next().filter(|_| found.len() == 1).cloned();
    let wanted = named.or(only.as_deref()).unwrap_or(usual);
    found.remove(wanted).ok_or_else(|| {
        let some = found.keys().take(20).cloned().collect::<Vec<_>>().join(", ");
        anyhow!("it has no {kind} `{wanted}`; name one of: {some}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Deserialize)]
    struct Case {
        files: Vec<String>,
        readme: String,
        config: Option<String>,
        /// As `datasets` resolves them, by `scripts/dataset_fixtures.py`.
        splits: BTreeMap<String, Vec<String>>,
    }

    #[test]
    fn each_split_has_the_files_that_the_datasets_library_gives_it() {
        for line in include_str!("data_files.jsonl").lines() {
            let case: Case = serde_json::from_str(line).unwrap();
            let mut names: Vec<_> = case.files.iter().map(String::as_str).collect();
            names.sort();
            let files = |split| {
                uploaded(
                    &names,
                    &case.readme,
                    Wanted { config: case.config.as_deref(), split: Some(split) },
                )
            };
            for (split, expected) in &case.splits {
                let expected = BTreeSet::from_iter(expected.iter().map(String::as_str));
                assert_eq!(BTreeSet::from_iter(files(split).unwrap()), expected, "{line}");
            }
            for (absent, _) in
                KEYWORDS.iter().filter(|(split, _)| !case.splits.contains_key(*split))
            {
                assert!(files(absent).is_err(), "{absent} in {line}");
            }
        }
    }

    #[test]
    fn a_packing_that_cannot_be_read_is_named_and_not_passed_over() {
        let error = uploaded(&["a.jsonl", "b.jsonl.zst"], "", Wanted::default()).unwrap_err();
        assert!(error.to_string().contains("b.jsonl.zst"), "{error}");
    }

    #[test]
    fn a_converted_split_has_its_partial_and_numbered_parts() {
        let names =
            ["en/partial-train/0.parquet", "en/third-party/0.parquet", "en/train-part1/0.parquet"];
        assert_eq!(converted(&names, Wanted::default()).unwrap(), [names[0], names[2]]);
        assert_eq!(
            converted(&names, Wanted { split: Some("third-party"), config: None }).unwrap(),
            [names[1]]
        );
    }
}
