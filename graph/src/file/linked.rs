//! A model as bytes that point at its weights where they already lie.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use prost::Message;

use super::encode::{Encoder, External, with_data_file};
use crate::{Error, Model, Result, Tensor};

/// Leaves room for the nodes within protobuf's 2 GiB.
const MOST_INLINE: usize = 2_000_000_000;

/// An edited model in a form that ONNX Runtime loads from memory, with no copy of its weights.
#[derive(Debug)]
#[non_exhaustive]
pub struct LinkedModel {
    /// What an `.onnx` file would hold. Tensors that no file in `folder` has are inline.
    pub bytes: Vec<u8>,
    /// The folder, free of links, that its external data is relative to. `None` if it has none.
    pub folder: Option<String>,
}

pub(super) fn link(model: &Model) -> Result<LinkedModel> {
    model.graph.validate()?;
    let resolved: HashMap<PathBuf, _> =
        model.files().into_iter().map(|file| (file.clone(), folder_and_name(&file))).collect();
    let folder = resolved.values().flatten().map(|(folder, _)| folder).min().cloned();

    let mut inline_bytes = 0;
    let mut place = |tensor: &Tensor| {
        let in_file = tensor.file_range().and_then(|(file, offset)| {
            let (parent, name) = resolved.get(file)?.as_ref()?;
            // The file is mapped, and an element must not straddle its alignment.
            let is_aligned = offset.is_multiple_of(tensor.dtype().bits()?.div_ceil(8) as u64);
            (is_aligned && Some(parent) == folder.as_ref())
                .then(|| External { location: name.clone(), offset })
        });
        inline_bytes += if in_file.is_none() { tensor.byte_len() } else { 0 };
        match inline_bytes <= MOST_INLINE {
            true => Ok(in_file),
            false => Err(Error::Invalid("its changed weights do not fit a protobuf".to_owned())),
        }
    };
    let bytes = Encoder { place: &mut place }.model(model)?.encode_to_vec();
    Ok(LinkedModel { bytes, folder })
}

pub(super) fn link_to_copy(model: &Model, directory: &Path) -> Result<LinkedModel> {
    model.graph.validate()?;
    let path = directory.join("weights");
    let mut file = File::create_new(&path).map_err(Error::io("write", &path))?;
    let (folder, name) = folder_and_name(&path)
        .ok_or_else(|| Error::io("write", &path)(io::ErrorKind::InvalidFilename.into()))?;
    let write = |bytes: &[u8]| file.write_all(bytes).map_err(Error::io("write", &path));
    let (bytes, _) = with_data_file(model, &name, write)?;
    Ok(LinkedModel { bytes, folder: Some(folder) })
}

pub(super) fn link_inline(model: &Model) -> Result<LinkedModel> {
    model.graph.validate()?;
    if model.graph.weight_bytes() > MOST_INLINE as u64 {
        return Err(Error::Invalid("its weights do not fit a protobuf".to_owned()));
    }
    let bytes = Encoder { place: &mut |_| Ok(None) }.model(model)?.encode_to_vec();
    Ok(LinkedModel { bytes, folder: None })
}

/// ONNX Runtime follows no link out of the folder that it is given, as a Hub cache's would lead.
fn folder_and_name(file: &Path) -> Option<(String, String)> {
    let file = file.canonicalize().ok()?;
    Some((file.parent()?.to_str()?.to_owned(), file.file_name()?.to_str()?.to_owned()))
}
