//! Finds a stored tensor's bytes: inline, in typed fields, or in a file beside the model.

use std::collections::HashMap;
use std::mem::take;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::location::{confined, open_fetched};
use crate::proto::{EXTERNAL, EntryProto, TensorProto};
use crate::storage::{DataFile, Storage};
use crate::tensor::packed_len;
use crate::{DataType, Error, Result, Tensor};

/// Inline tensors up to this size are copied; larger ones stay in the model's file.
const LARGEST_COPIED: usize = 4096;

pub(super) struct TensorReader<'a> {
    path: &'a Path,
    file: Arc<DataFile>,
    /// The mapped model file, of which every `raw_data` is a slice.
    contents: Bytes,
    external: HashMap<String, Arc<DataFile>>,
}

impl<'a> TensorReader<'a> {
    pub(super) fn new(path: &'a Path, file: DataFile, contents: Bytes) -> Self {
        Self { path, file: Arc::new(file), contents, external: HashMap::new() }
    }

    pub(super) fn read(&mut self, mut proto: TensorProto) -> Result<Tensor> {
        let mut tensor = self.take_data(&mut proto).map_err(|error| Error::StoredTensor {
            name: proto.name.clone(),
            reason: error.to_string(),
        })?;
        tensor.passthrough = (proto != TensorProto::default()).then(|| Arc::new(proto));
        Ok(tensor)
    }

    fn take_data(&mut self, proto: &mut TensorProto) -> Result<Tensor> {
        let dtype = DataType(take(&mut proto.data_type));
        let dims: Result<Vec<_>, _> =
            take(&mut proto.dims).into_iter().map(usize::try_from).collect();
        let dims = dims.map_err(|_| Error::Tensor("a dimension is negative".to_owned()))?;
        let raw = proto.raw_data.take();
        let entries = take(&mut proto.external_data);
        if take(&mut proto.data_location) == EXTERNAL {
            return self.external_tensor(dtype, dims, &entries);
        }
        let Some(raw) = raw else {
            return Tensor::from_bytes(dtype, dims, take_typed_fields(proto, dtype));
        };
        match self.offset_in_file(&raw) {
            Some(offset) if raw.len() > LARGEST_COPIED => {
                let storage = Storage::Range { file: self.file.clone(), offset };
                Tensor::stored(dtype, dims, raw.len(), storage)
            }
            _ => Tensor::from_bytes(dtype, dims, raw.to_vec()),
        }
    }

    fn offset_in_file(&self, slice: &[u8]) -> Option<u64> {
        let whole = self.contents.as_ptr_range();
        whole.contains(&slice.as_ptr()).then(|| (slice.as_ptr().addr() - whole.start.addr()) as u64)
    }

    fn external_tensor(
        &mut self,
        dtype: DataType,
        dims: Vec<usize>,
        entries: &[EntryProto],
    ) -> Result<Tensor> {
        let entry = |key: &str| entries.iter().find(|entry| entry.key == key).map(|e| &e.value);
        let number = |key: &str| {
            let parsed = entry(key).map(|text| text.parse::<usize>()).transpose();
            parsed.map_err(|_| Error::Tensor(format!("its external `{key}` is not a number")))
        };
        let missing = |key| Error::Tensor(format!("its external data has no `{key}`"));
        let location = entry("location").ok_or_else(|| missing("location"))?;
        let length =
            number("length")?.or(packed_len(dtype, &dims)?).ok_or_else(|| missing("length"))?;
        let offset = number("offset")?.unwrap_or(0) as u64;

        let file = match self.external.get(location) {
            Some(file) => file.clone(),
            None => Arc::new(open_fetched(&confined(self.path, location)?)?),
        };
        self.external.insert(location.clone(), file.clone());
        file.check_range(offset, length)?;
        Tensor::stored(dtype, dims, length, Storage::Range { file, offset })
    }
}

/// The typed fields hold one element each, or one packed byte of narrower ones, in a wider integer.
fn take_typed_fields(proto: &mut TensorProto, dtype: DataType) -> Vec<u8> {
    let width = dtype.bits().unwrap_or(8).div_ceil(8);
    let mut bytes = Vec::new();
    bytes.extend(take(&mut proto.float_data).into_iter().flat_map(f32::to_le_bytes));
    bytes.extend(take(&mut proto.double_data).into_iter().flat_map(f64::to_le_bytes));
    bytes.extend(take(&mut proto.int64_data).into_iter().flat_map(i64::to_le_bytes));
    for element in take(&mut proto.int32_data) {
        bytes.extend(element.to_le_bytes().into_iter().take(width));
    }
    for element in take(&mut proto.uint64_data) {
        bytes.extend(element.to_le_bytes().into_iter().take(width));
    }
    bytes
}
