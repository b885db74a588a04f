//! The tensors of a checkpoint folder: found and checked up front, read only when asked for.

mod pickle;
mod safetensors;
mod stored;
mod torch;

use std::path::Path;

use ortq_folder::{WeightFiles, WeightFormat};

pub(crate) use self::stored::{Element, Stored, Tensors};
use crate::error::{Error, Result};

pub(crate) fn open(folder: &Path) -> Result<Tensors> {
    let files = WeightFiles::find(folder)?;
    let mut tensors = Tensors::new();
    for shard in &files.shards {
        for (name, stored) in open_file(shard, files.format)? {
            insert_once(&mut tensors, name, stored)?;
        }
    }
    Ok(tensors)
}

pub(crate) fn open_file(path: &Path, format: WeightFormat) -> Result<Tensors> {
    match format {
        WeightFormat::Safetensors => safetensors::index(path),
        WeightFormat::Torch => torch::index(path),
    }
}

/// Fails if `name` is already there with other values, since either might be the model's.
pub(crate) fn insert_once(tensors: &mut Tensors, name: String, stored: Stored) -> Result<()> {
    match tensors.get(&name) {
        Some(earlier) if !earlier.same_values(&stored)? => {
            Err(Error::tensor(&name, "is stored twice, with different values"))
        }
        _ => {
            tensors.insert(name, stored);
            Ok(())
        }
    }
}
