//! Tensors: a type, a shape, and bytes that are read only on demand.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use ndarray::{Array, Array2, Dimension};

use crate::proto::TensorProto;
use crate::storage::Storage;
use crate::{DataType, Element, Error, Result};

/// An immutable tensor. Cloning shares its bytes.
#[derive(Clone)]
pub struct Tensor {
    dtype: DataType,
    dims: Vec<usize>,
    byte_len: usize,
    storage: Storage,
    /// Fields of the source file that only need to be written back.
    pub(crate) passthrough: Option<Arc<TensorProto>>,
}

struct Elements<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// The bytes that `dims` elements take; `None` if the type has no fixed width.
pub(crate) fn packed_len(dtype: DataType, dims: &[usize]) -> Result<Option<usize>> {
    let bits = dims
        .iter()
        .try_fold(dtype.bits().unwrap_or(1), |bits, &dim| bits.checked_mul(dim))
        .ok_or_else(|| Error::Tensor(format!("the shape {dims:?} is too large")))?;
    Ok(dtype.bits().map(|_| bits.div_ceil(8)))
}

impl Tensor {
    pub(crate) fn stored(
        dtype: DataType,
        dims: Vec<usize>,
        byte_len: usize,
        storage: Storage,
    ) -> Result<Self> {
        match packed_len(dtype, &dims)? {
            Some(expected) if expected != byte_len => Err(Error::Tensor(format!(
                "{dtype} {dims:?} takes {expected} bytes, but there are {byte_len}"
            ))),
            _ => Ok(Self { dtype, dims, byte_len, storage, passthrough: None }),
        }
    }

    /// Wraps little-endian bytes. Two 4-bit elements share a byte, the first in its low half.
    pub fn from_bytes(
        dtype: DataType,
        dims: impl Into<Vec<usize>>,
        bytes: impl Into<Bytes>,
    ) -> Result<Self> {
        let bytes = bytes.into();
        Self::stored(dtype, dims.into(), bytes.len(), Storage::Memory(bytes))
    }

    /// Takes elements in row-major order. Fails unless they are as many as `dims` asks for.
    pub fn from_values<T: Element>(dims: impl Into<Vec<usize>>, values: Vec<T>) -> Result<Self> {
        Self::from_bytes(T::DTYPE, dims, Bytes::from_owner(Elements(values)))
    }

    /// One element, with no axes.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::exactly(Vec::new(), vec![value])
    }

    /// Elements along one axis.
    pub fn vector<T: Element>(values: impl Into<Vec<T>>) -> Self {
        let values = values.into();
        Self::exactly(vec![values.len()], values)
    }

    /// Takes an array's shape and elements, copying them only if they are not in row-major order.
    pub fn from_array<T: Element, D: Dimension>(array: Array<T, D>) -> Self {
        let (dims, count) = (array.shape().to_vec(), array.len());
        if !array.is_standard_layout() {
            return Self::exactly(dims, array.iter().copied().collect());
        }
        let (mut values, offset) = array.into_raw_vec_and_offset();
        values.drain(..offset.unwrap_or(0));
        values.truncate(count);
        Self::exactly(dims, values)
    }

    fn exactly<T: Element>(dims: Vec<usize>, values: Vec<T>) -> Self {
        let bytes = Bytes::from_owner(Elements(values));
        let byte_len = bytes.len();
        Self { dtype: T::DTYPE, dims, byte_len, storage: Storage::Memory(bytes), passthrough: None }
    }

    /// A tensor that `compute` makes each time it is read, and that holds no memory in between.
    pub fn deferred(
        dtype: DataType,
        dims: impl Into<Vec<usize>>,
        compute: impl Fn() -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Self> {
        let dims = dims.into();
        let byte_len = packed_len(dtype, &dims)?
            .ok_or_else(|| Error::Tensor(format!("{dtype} has no fixed width")))?;
        let promised = dims.clone();
        let checked = move || match compute()? {
            made if made.dtype == dtype && made.dims == promised => made.bytes(),
            made => Err(Error::Tensor(format!("expected {dtype} {promised:?}, found {made:?}"))),
        };
        Self::stored(dtype, dims, byte_len, Storage::Deferred(Arc::new(checked)))
    }

    /// Moves the bytes to a file in `folder`, which is removed with the last clone.
    pub fn spill(&self, folder: &Path) -> Result<Self> {
        Ok(Self { storage: Storage::scratch(folder, &self.bytes()?)?, ..self.clone() })
    }

    /// The same bytes under another shape.
    pub fn reshaped(&self, dims: impl Into<Vec<usize>>) -> Result<Self> {
        Self::stored(self.dtype, dims.into(), self.byte_len, self.storage.clone())
    }

    /// The file that holds its bytes, and where they begin.
    pub(crate) fn file_range(&self) -> Option<(&Path, u64)> {
        self.storage.file_range()
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DataType {
        self.dtype
    }

    /// The size of each axis, the outermost first.
    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// The product of its dimensions: one for a scalar.
    pub fn element_count(&self) -> usize {
        self.dims.iter().product()
    }

    /// The size of its data, which is known without reading it.
    pub fn byte_len(&self) -> usize {
        self.byte_len
    }

    /// The raw bytes, with no promise of alignment. Dropping them releases their memory.
    pub fn bytes(&self) -> Result<Bytes> {
        self.storage.read(self.byte_len)
    }

    /// Copies out the elements, which must be of exactly this type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if self.dtype != T::DTYPE {
            return Err(Error::Tensor(format!("expected {}, found {self:?}", T::DTYPE)));
        }
        Ok(bytemuck::pod_collect_to_vec(&self.bytes()?))
    }

    /// Copies out the elements of any float type.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        match self.dtype {
            DataType::F16 => Ok(self.to_vec::<f16>()?.to_f32_vec()),
            DataType::BF16 => Ok(self.to_vec::<bf16>()?.to_f32_vec()),
            DataType::F64 => Ok(self.to_vec::<f64>()?.into_iter().map(|x| x as f32).collect()),
            _ => self.to_vec(),
        }
    }

    /// Copies out int32 or int64 elements.
    pub fn to_i64(&self) -> Result<Vec<i64>> {
        match self.dtype {
            DataType::I32 => Ok(self.to_vec::<i32>()?.into_iter().map(i64::from).collect()),
            _ => self.to_vec(),
        }
    }

    /// Float elements as rows: the last axis gives the columns, and the others are flattened.
    pub fn to_matrix(&self) -> Result<Array2<f32>> {
        let (&columns, leading) = self.dims.split_last().unwrap_or((&1, &[]));
        Array2::from_shape_vec((leading.iter().product(), columns), self.to_f32()?)
            .map_err(|error| Error::Tensor(format!("{self:?}: {error}")))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.dims)
    }
}
