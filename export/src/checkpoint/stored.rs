//! Where a checkpoint's tensors lie in their files, and reading them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use half::{bf16, f16};

use crate::error::{Error, Result};

pub(crate) type Tensors = BTreeMap<String, Stored>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Element {
    F64,
    F32,
    F16,
    Bf16,
    I32,
    /// A type that weights never have, by its name in the file.
    Other(String),
}

impl Element {
    fn bytes(&self) -> Option<usize> {
        match self {
            Self::F64 => Some(8),
            Self::F32 | Self::I32 => Some(4),
            Self::F16 | Self::Bf16 => Some(2),
            Self::Other(_) => None,
        }
    }

    pub fn is_float(&self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::Bf16)
    }

    /// Little-endian values of a floating-point type as float32.
    pub fn to_floats(&self, bytes: &[u8]) -> Vec<f32> {
        fn each<const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0.iter().map(|&value| convert(value)).collect()
        }
        match self {
            Self::F64 => each(bytes, |value| f64::from_le_bytes(value) as f32),
            Self::F32 => each(bytes, f32::from_le_bytes),
            Self::F16 => each(bytes, |value| f16::from_le_bytes(value).to_f32()),
            Self::Bf16 => each(bytes, |value| bf16::from_le_bytes(value).to_f32()),
            Self::I32 | Self::Other(_) => Vec::new(),
        }
    }
}

/// Where one tensor lies. Its reader has checked that the span is inside the file and holds every element.
#[derive(Clone)]
pub(crate) struct Stored {
    pub element: Element,
    pub shape: Vec<usize>,
    pub(super) file: Arc<Path>,
    /// Gives float32 values that stand in for the file's contents.
    pub(super) computed: Option<Arc<dyn Fn() -> Result<Vec<f32>> + Send + Sync>>,
    pub(super) start: u64,
    pub(super) length: usize,
    /// In elements, unless the tensor is row-major without gaps.
    pub(super) strides: Option<Vec<usize>>,
}

impl Stored {
    /// The elements in row-major order. Read, not mapped, so that a large checkpoint never counts as our memory.
    pub fn bytes(&self) -> Result<Vec<u8>> {
        if let Some(rows) = self.spaced_rows() {
            return rows.map_err(Error::reading(&self.file));
        }
        let span = self.span()?;
        let (Some(strides), Some(size)) = (&self.strides, self.element.bytes()) else {
            return Ok(span);
        };
        let count: usize = self.shape.iter().product();
        let mut ordered = Vec::with_capacity(count * size);
        for flat in 0..count {
            let axes = self.shape.iter().zip(strides).rev();
            let (_, at) = axes.fold((flat, 0), |(rest, at), (length, stride)| {
                (rest / length, at + rest % length * stride)
            });
            ordered.extend_from_slice(&span[at * size..][..size]);
        }
        Ok(ordered)
    }

    /// Reads some columns of a matrix row by row, since the whole may take gigabytes.
    fn spaced_rows(&self) -> Option<io::Result<Vec<u8>>> {
        let (&[rows, columns], &[stride, 1]) = (&self.shape[..], self.strides.as_deref()?) else {
            return None;
        };
        let size = self
            .element
            .bytes()
            .filter(|_| columns > 0 && stride > columns && self.computed.is_none())?;
        Some(File::open(&self.file).and_then(|mut file| {
            let mut bytes = vec![0; rows * columns * size];
            for (index, row) in bytes.chunks_mut(columns * size).enumerate() {
                file.seek(SeekFrom::Start(self.start + (index * stride * size) as u64))?;
                file.read_exact(row)?;
            }
            Ok(bytes)
        }))
    }

    /// The `index`th of `count` equal parts along `axis`, of a tensor that is not empty.
    pub fn part(&self, axis: usize, index: usize, count: usize) -> Self {
        let row_major = |shape: &[usize]| -> Vec<usize> {
            (1..=shape.len()).map(|next| shape[next..].iter().product()).collect()
        };
        let strides = self.strides.clone().unwrap_or_else(|| row_major(&self.shape));
        let size = self.element.bytes().unwrap_or(0);
        let mut shape = self.shape.clone();
        shape[axis] /= count;
        let start = self.start + (index * shape[axis] * strides[axis] * size) as u64;
        let last: usize =
            shape.iter().zip(&strides).map(|(length, step)| (length - 1) * step).sum();
        let strides = Some(strides).filter(|strides| *strides != row_major(&shape));
        Self { shape, start, length: (last + 1) * size, strides, ..self.clone() }
    }

    /// The `index`th of the matrices that lie along the first axis.
    pub fn unstacked(&self, index: usize) -> Self {
        let mut one = self.part(0, index, self.shape[0]);
        one.shape.remove(0);
        one.strides = one.strides.map(|strides| strides[1..].to_vec());
        one
    }

    /// A tensor of the same shape, whose values `change` makes from this one each time they are read.
    pub fn changed(
        self,
        change: impl Fn(&Self) -> Result<Vec<f32>> + Send + Sync + 'static,
    ) -> Self {
        let (shape, file) = (self.shape.clone(), self.file.clone());
        let length = shape.iter().product::<usize>() * size_of::<f32>();
        let computed = Some(Arc::new(move || change(&self)) as Arc<_>);
        Self { element: Element::F32, shape, file, computed, start: 0, length, strides: None }
    }

    fn span(&self) -> Result<Vec<u8>> {
        let mut span = vec![0; self.length];
        if let Some(compute) = &self.computed {
            let values = compute()?.into_iter().skip(self.start as usize / size_of::<f32>());
            span.as_chunks_mut()
                .0
                .iter_mut()
                .zip(values)
                .for_each(|(to, from)| *to = from.to_le_bytes());
            return Ok(span);
        }
        File::open(&self.file)
            .and_then(|mut file| {
                file.seek(SeekFrom::Start(self.start)).and_then(|_| file.read_exact(&mut span))
            })
            .map_err(Error::reading(&self.file))?;
        Ok(span)
    }

    pub fn floats(&self) -> Result<Vec<f32>> {
        Ok(self.element.to_floats(&self.bytes()?))
    }

    /// Whether the two are equal in float32. They are read piece by piece, to the first difference.
    pub fn same_values(&self, other: &Self) -> Result<bool> {
        const PIECE: usize = 1 << 18;
        let same = |a: &Self, b: &Self| -> Result<bool> {
            if a.element == b.element && a.bytes()? == b.bytes()? {
                return Ok(true);
            }
            Ok(a.element.is_float() && b.element.is_float() && a.floats()? == b.floats()?)
        };
        if self.shape != other.shape {
            return Ok(false);
        }
        for first in (0..self.shape.iter().product()).step_by(PIECE) {
            match (self.piece(first, PIECE), other.piece(first, PIECE)) {
                (Some(a), Some(b)) if same(&a, &b)? => {}
                (Some(_), Some(_)) => return Ok(false),
                _ => return same(self, other),
            }
        }
        Ok(true)
    }

    /// Up to `most` elements from the `first`, if they lie in order.
    fn piece(&self, first: usize, most: usize) -> Option<Self> {
        let size =
            self.element.bytes().filter(|_| self.strides.is_none() && self.computed.is_none())?;
        let count = most.min((self.length / size).checked_sub(first)?);
        let start = self.start + (first * size) as u64;
        Some(Self { shape: vec![count], start, length: count * size, ..self.clone() })
    }

    pub fn words(&self) -> Result<Vec<u32>> {
        Ok(self.bytes()?.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect())
    }
}

pub(super) fn open_with_length(path: &Path) -> Result<(File, u64)> {
    let file = ortq_folder::open_file(path)?;
    let length = file.metadata().map_err(Error::reading(path))?.len();
    Ok((file, length))
}
