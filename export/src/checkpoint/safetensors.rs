//! The header of a safetensors file.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::stored::{Element, Stored, Tensors, open_with_length};
use crate::error::{Error, Result};

/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;

pub(super) fn index(path: &Path) -> Result<Tensors> {
    let (mut file, length) = open_with_length(path)?;
    let cut_off =
        |needed: u64| Error::damaged(path, format!("it is cut off at {length} bytes of {needed}"));
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix)
        .map_err(|_| Error::damaged(path, "it is too short to be a safetensors file"))?;
    let header_length = u64::from_le_bytes(prefix);
    if header_length > LARGEST_HEADER {
        return Err(Error::damaged(
            path,
            "it does not start with a safetensors header of at most 100 MB",
        ));
    }
    let data_start = 8 + header_length;
    if data_start > length {
        return Err(cut_off(data_start));
    }
    let mut header = vec![0; header_length as usize];
    file.read_exact(&mut header).map_err(Error::reading(path))?;
    // Parsing also checks each tensor's span against its shape and its neighbours.
    let metadata: Metadata =
        serde_json::from_slice(&header).map_err(|error| Error::damaged(path, error))?;
    let end = data_start.saturating_add(metadata.data_len() as u64);
    if end > length {
        return Err(cut_off(end));
    }
    let file: Arc<Path> = path.into();
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let element = match info.dtype {
            Dtype::F64 => Element::F64,
            Dtype::F32 => Element::F32,
            Dtype::F16 => Element::F16,
            Dtype::BF16 => Element::Bf16,
            Dtype::I32 => Element::I32,
            other => Element::Other(other.to_string()),
        };
        let (from, to) = info.data_offsets;
        let start = data_start + from as u64;
        (
            name,
            Stored {
                element,
                shape: info.shape.clone(),
                file: file.clone(),
                computed: None,
                start,
                length: to - from,
                strides: None,
            },
        )
    });
    Ok(tensors.collect())
}
