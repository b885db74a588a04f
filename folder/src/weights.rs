//! Which files hold a checkpoint's weights.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use crate::error::{Error, FileProblem, Result};
use crate::fields::Fields;
use crate::files::{self, CONFIG_FILE};

/// Each format's usual file name, best first. Shards are listed in that name plus [`INDEX`].
const FORMATS: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];
const INDEX: &str = ".index.json";
/// The key of `config.json` that names the weights' file in place of the usual ones.
pub(crate) const NAMED_IN_CONFIG: &str = "transformers_weights";

/// How a file stores tensors. A reader must handle every one, so a new variant should break its `match`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    /// A JSON header, then the raw tensors.
    Safetensors,
    /// A state dict written by `torch.save`.
    Torch,
}

/// The weights of a checkpoint on disk.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WeightFiles {
    /// The format of every shard.
    pub format: WeightFormat,
    /// The file that lists the shards, or else the first or only one.
    pub index: PathBuf,
    /// The files that hold tensors, in name order.
    pub shards: Vec<PathBuf>,
}

impl WeightFiles {
    /// Finds them in `folder`, preferring safetensors. Only the config and the index are opened.
    pub fn find(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let first = Self::choose(folder, &files::file_names(folder)?)?;
        let is_torch = first.trim_end_matches(INDEX).ends_with(".bin");
        let format = if is_torch { WeightFormat::Torch } else { WeightFormat::Safetensors };
        let index = folder.join(first);
        let shards = weight_shards(&index)?.iter().map(|shard| folder.join(shard)).collect();
        Ok(Self { format, index, shards })
    }

    /// As [`weights_file`], but obeying the config in `folder` if that names a file, and refusing
    /// to guess between sets of shards. The files of `names` need not be in `folder` yet.
    pub fn choose(folder: &Path, names: &[String]) -> Result<String> {
        let path = folder.join(CONFIG_FILE);
        let config = Fields::new(&path, files::optional(&path, files::object)?.unwrap_or_default());
        if let Some(named) = config.get::<String>(NAMED_IN_CONFIG)? {
            if !is_inside(&named) || named.contains('/') {
                return Err(config
                    .error(NAMED_IN_CONFIG, "must name a file directly in the model's folder"));
            }
            return Ok(named);
        }
        match (weights_file(names), shard_sets(names).as_slice()) {
            (None, _) => Err(Error::file(folder, FileProblem::NoWeights)),
            (Some(chosen), [first, second, ..]) if chosen == *first => Err(Error::invalid(
                folder,
                format!(
                    "{first} and {second} are of two sets of shards, and no index says which is the model"
                ),
            )),
            (Some(chosen), _) => Ok(chosen.to_owned()),
        }
    }
}

/// Picks, from the names in a folder or repository, the file that holds the weights or lists their
/// shards. Of shards that have no index it picks the first, which [`weight_shards`] completes.
pub fn weights_file(names: &[String]) -> Option<&str> {
    let usual = FORMATS.iter().flat_map(|name| [(*name).to_owned(), format!("{name}{INDEX}")]);
    let mut others = names.iter().filter(|name| may_be_safetensors(name) && !name.contains("-of-"));
    // GPTQ tools name a single file after its settings.
    let only_other = others.next().filter(|_| others.next().is_none());
    let usual = usual.filter_map(|wanted| names.iter().find(|name| **name == wanted)).next();
    let unlisted = || shard_sets(names).first().copied();
    usual.map(String::as_str).or_else(unlisted).or(only_other.map(String::as_str))
}

fn may_be_safetensors(name: &str) -> bool {
    name.ends_with(".safetensors") && !name.contains('/') && !name.starts_with("adapter")
}

/// A name such as `model-00002-of-00003.safetensors`, without its own number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ShardSet<'a> {
    stem: &'a str,
    count: &'a str,
    extension: &'a str,
}

impl<'a> ShardSet<'a> {
    fn of(name: &'a str) -> Option<Self> {
        let (rest, extension) = name.rsplit_once('.')?;
        let (rest, count) = rest.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let is_number =
            |text: &str| text.len() <= 6 && text.parse::<u32>().is_ok_and(|number| number > 0);
        (is_number(number) && is_number(count)).then_some(Self { stem, count, extension })
    }

    fn names(self) -> Vec<String> {
        let Self { stem, count, extension } = self;
        let digits = count.len();
        let name = |number: u32| format!("{stem}-{number:0digits$}-of-{count}.{extension}");
        (1..=count.parse().unwrap_or(0)).map(name).collect()
    }
}

/// The first file of each set of shards, in the best format that has any.
fn shard_sets(names: &[String]) -> Vec<&str> {
    let is_torch = |name: &str| name.starts_with("pytorch_model") && name.ends_with(".bin");
    let sets = |is_of_format: fn(&str) -> bool| {
        let mut seen = BTreeSet::new();
        let names = names.iter().map(String::as_str).filter(|name| is_of_format(name));
        names
            .filter(|name| ShardSet::of(name).is_some_and(|set| seen.insert(set)))
            .collect::<Vec<_>>()
    };
    let safetensors = sets(may_be_safetensors);
    if safetensors.is_empty() { sets(is_torch) } else { safetensors }
}

fn is_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// The files that `path` stands for, relative to its folder: the shards if it is an index or one of
/// a numbered set, else itself.
pub fn weight_shards(path: &Path) -> Result<Vec<String>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if !name.ends_with(INDEX) {
        return Ok(ShardSet::of(&name).map_or_else(|| vec![name.to_string()], ShardSet::names));
    }
    let index = files::object(path)?;
    let map = index.get("weight_map").and_then(|map| map.as_object());
    let mut shards = BTreeSet::new();
    for shard in map.ok_or_else(|| Error::invalid(path, "it has no `weight_map`"))?.values() {
        let name = shard.as_str().filter(|name| is_inside(name));
        shards.insert(
            name.ok_or_else(|| {
                Error::invalid(path, format!("{shard} is not a file in its folder"))
            })?,
        );
    }
    Ok(shards.into_iter().map(str::to_owned).collect())
}
