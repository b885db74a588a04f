//! Fetching the files of one split of a data set.
//!
//! The Hub converts public data sets to Parquet on a branch of their own, which is read if it
//! exists. Any other branch holds whatever its owner uploaded.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ortq_calibrate::{Dataset, Origin, Source};

use super::cache::Cache;
use super::card::CARD;
use super::data_files::{self, Wanted};
use super::failure::Failure;
use super::id::{Kind, RepositoryId};
use super::repository::{Listing, Repository};
use super::settings::is_offline;
use crate::files;
use crate::progress::Progress;

const CONVERTED: &str = "refs/convert/parquet";
/// Samples are a few hundred rows, so no further file is fetched once this much has been.
const ENOUGH_BYTES: u64 = 256 << 20;

/// Each file's size, by its name in the repository.
type Tree = BTreeMap<String, u64>;

/// Downloads a source's files and fills them in, if it is a data set on the Hub.
pub fn fetch_dataset(source: &mut Source, progress: &Progress) -> Result<()> {
    let name = source.to_string();
    if let Origin::Hub(dataset) = &mut source.origin {
        dataset.files = fetch(dataset, progress).with_context(|| format!("cannot get {name}"))?;
    }
    Ok(())
}

fn fetch(dataset: &Dataset, progress: &Progress) -> Result<Vec<PathBuf>> {
    let id = RepositoryId::parse(&dataset.id).context("expected an id such as owner/name")?;
    let wanted = Wanted { config: dataset.config.as_deref(), split: dataset.split.as_deref() };
    let own = id.revision.as_str();
    let revisions = if dataset.id.contains('@') { vec![own] } else { vec![CONVERTED, own] };
    let cache = Cache::of(Kind::Dataset, &id);
    let cached = || {
        let found = revisions.iter().find_map(|&revision| Some((revision, cache.find(revision)?)));
        found.map(|(revision, snapshot)| in_snapshot(&cache, &snapshot, wanted, revision))
    };
    if is_offline() {
        return cached().context("it is not in the Hugging Face cache; unset HF_HUB_OFFLINE")?;
    }
    let repository = Repository::open(Kind::Dataset, &id, progress)?;
    let (revision, commit, tree) = match list(&repository, &revisions) {
        Ok(listing) => listing,
        Err(failure) if failure.is_passing() => {
            return cached().unwrap_or_else(|| Err(failure.into()));
        }
        Err(failure) => return Err(failure.into()),
    };
    let snapshot = cache.snapshot(&commit);
    if revision != CONVERTED && tree.contains_key(CARD) {
        repository.download(&commit, CARD)?;
    }
    let all = choose(&tree, &snapshot, wanted, revision)?;
    let chosen = enough(&all, &tree);
    if chosen.len() < all.len() {
        progress.note(&format!(
            "{id}: sampling from the first {} of {} files",
            chosen.len(),
            all.len()
        ));
    }
    chosen.iter().try_for_each(|name| repository.download(&commit, name))?;
    cache.record_tree(&snapshot, &tree);
    cache.record(revision, &commit);
    Ok(chosen.iter().map(|name| snapshot.join(name)).collect())
}

/// The first of the revisions that exists, with its commit and files.
fn list<'a>(
    repository: &Repository,
    revisions: &[&'a str],
) -> Result<(&'a str, String, Tree), Failure> {
    let (&revision, rest) = revisions.split_first().unwrap_or((&CONVERTED, &[]));
    match repository.list(revision) {
        Err(Failure::NoRevision { .. }) if !rest.is_empty() => list(repository, rest),
        Err(failure) => Err(failure),
        Ok(Listing { commit, .. }) => repository.tree(&commit).map(|tree| (revision, commit, tree)),
    }
}

/// The files that would be chosen online. A snapshot holds only those that were ever needed, so
/// without the repository's listing, its only split or config is not taken for the default.
fn in_snapshot(
    cache: &Cache,
    snapshot: &Path,
    wanted: Wanted,
    revision: &str,
) -> Result<Vec<PathBuf>> {
    let (tree, wanted) = match cache.tree(snapshot) {
        Some(tree) => (tree, wanted),
        None => {
            let sized = |name: String| Some((snapshot.join(&name).metadata().ok()?.len(), name));
            let present = files::files_below(snapshot)?.into_iter().filter_map(sized);
            let config = wanted.config.or((revision == CONVERTED).then_some("default"));
            (
                present.map(|(size, name)| (name, size)).collect(),
                Wanted { config, split: wanted.split.or(Some("train")) },
            )
        }
    };
    let all = choose(&tree, snapshot, wanted, revision).context("in the Hugging Face cache")?;
    let cached = |name: &&str| {
        let path = snapshot.join(name);
        ensure!(
            path.exists(),
            "its {name} is not in the Hugging Face cache; run once with the Hub in reach"
        );
        Ok(path)
    };
    enough(&all, &tree).iter().map(cached).collect()
}

fn choose<'a>(
    tree: &'a Tree,
    snapshot: &Path,
    wanted: Wanted,
    revision: &str,
) -> Result<Vec<&'a str>> {
    let names: Vec<_> = tree.keys().map(String::as_str).collect();
    if revision == CONVERTED {
        return data_files::converted(&names, wanted);
    }
    let card = fs::read(snapshot.join(CARD)).unwrap_or_default();
    data_files::uploaded(&names, &String::from_utf8_lossy(&card), wanted)
}

fn enough<'a>(names: &[&'a str], tree: &Tree) -> Vec<&'a str> {
    let mut bytes = 0u64;
    let is_needed = |name: &&str| {
        let before = bytes;
        bytes = bytes.saturating_add(tree.get(*name).copied().unwrap_or(0));
        before < ENOUGH_BYTES
    };
    names.iter().copied().take_while(is_needed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_files_of_a_large_split_are_wanted() {
        let names = ["a", "b", "c"];
        let first = |size| enough(&names, &names.map(|name| (name.to_owned(), size)).into());
        assert_eq!(first(1 << 30), ["a"]);
        assert_eq!(first(200 << 20), ["a", "b"]);
        assert_eq!(first(1), names);
    }
}
