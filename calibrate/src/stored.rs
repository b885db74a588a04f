//! One value's tensors for all samples: in memory within the budget, and in scratch files past it.
//!
//! Spilling a sample leaves no allocation of its own behind. Small ones that outlive a run would
//! pin the large buffers freed around them, and memory would grow with the samples.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use ortq_graph::{DataType, Error, Result, Tensor};
use tempfile::{NamedTempFile, TempPath};

use crate::memory::Lease;
use crate::runs;

/// Values up to this size, such as shapes, are not worth a file.
const LARGEST_IN_MEMORY: usize = 128;

struct Entry {
    sample: usize,
    dtype: DataType,
    /// In [`Part::dims`].
    dims: Range<usize>,
    /// In [`Part::memory`] or the file, by their length.
    bytes: Range<usize>,
    /// The size of an element, if the bytes are runs.
    run_width: Option<u8>,
    /// The tensor itself, if the budget had room for it.
    held: Option<Tensor>,
}

/// The samples that one thread stored, in rising order.
#[derive(Default)]
struct Part {
    entries: Vec<Entry>,
    dims: Vec<usize>,
    memory: Vec<u8>,
    lease: Lease,
    /// Removed with the part. Not kept open: a graph can hold hundreds of values.
    file: Option<TempPath>,
}

/// Stores one value of some samples, which must come in rising order.
#[derive(Default)]
pub(crate) struct Writer {
    /// What all activations in memory may take.
    budget: usize,
    part: Part,
    file: Option<NamedTempFile>,
    written: usize,
}

impl Writer {
    pub fn within(budget: usize) -> Self {
        Self { budget, ..Self::default() }
    }

    pub fn push(&mut self, sample: usize, tensor: &Tensor, scratch: &Path) -> Result<()> {
        let (whole, elements) = (tensor.bytes()?, tensor.element_count());
        let width = u8::try_from(whole.len() / elements.max(1)).unwrap_or(1).max(1);
        let rows = elements / tensor.dims().last().map_or(1, |size| *size.max(&1));
        let runs = runs::encode(&whole, width.into(), rows);
        let bytes = runs.as_deref().unwrap_or(&whole);
        let is_held = runs.is_none()
            && bytes.len() > LARGEST_IN_MEMORY
            && self.part.lease.extend(bytes.len(), self.budget);
        let start = if is_held {
            0
        } else if bytes.len() <= LARGEST_IN_MEMORY {
            self.part.memory.extend(bytes);
            self.part.memory.len() - bytes.len()
        } else {
            self.write(bytes, scratch).map_err(failed("write in", scratch))?
        };
        let Part { entries, dims, .. } = &mut self.part;
        entries.push(Entry {
            sample,
            dtype: tensor.dtype(),
            dims: dims.len()..dims.len() + tensor.dims().len(),
            bytes: start..start + bytes.len(),
            run_width: runs.is_some().then_some(width),
            held: is_held.then(|| tensor.clone()),
        });
        dims.extend(tensor.dims());
        Ok(())
    }

    /// Returns where in the file the bytes start.
    fn write(&mut self, bytes: &[u8], scratch: &Path) -> io::Result<usize> {
        let file = self.file.take().map_or_else(|| NamedTempFile::new_in(scratch), Ok)?;
        self.file.insert(file).as_file_mut().write_all(bytes)?;
        self.written += bytes.len();
        Ok(self.written - bytes.len())
    }
}

/// One value in every sample. Cloning shares it.
#[derive(Clone)]
pub(crate) struct Stored(Arc<[Part]>);

impl FromIterator<Writer> for Stored {
    fn from_iter<T: IntoIterator<Item = Writer>>(writers: T) -> Self {
        let close = |Writer { part, file, .. }| Part {
            file: file.map(NamedTempFile::into_temp_path),
            ..part
        };
        Self(writers.into_iter().map(close).collect())
    }
}

impl Stored {
    /// A tensor that is read when it is used. `None` if the sample was never stored.
    pub fn tensor(&self, sample: usize) -> Option<Tensor> {
        let (part, entry) = self.0.iter().enumerate().find_map(|(index, part)| {
            Some((index, part.entries.binary_search_by_key(&sample, |entry| entry.sample).ok()?))
        })?;
        let Entry { dtype, dims, .. } = &self.0[part].entries[entry];
        let parts = Arc::clone(&self.0);
        Tensor::deferred(*dtype, &self.0[part].dims[dims.clone()], move || parts[part].read(entry))
            .ok()
    }
}

impl Part {
    fn read(&self, entry: usize) -> Result<Tensor> {
        let Entry { dtype, dims, bytes, run_width, held, .. } = &self.entries[entry];
        if let Some(tensor) = held {
            return Ok(tensor.clone());
        }
        let bytes = match self.file.as_ref().filter(|_| bytes.len() > LARGEST_IN_MEMORY) {
            Some(path) => read_range(path, bytes).map_err(failed("read", path))?,
            None => self.memory[bytes.clone()].to_vec(),
        };
        let bytes = match *run_width {
            Some(width) => runs::decode(&bytes, width.into()),
            None => bytes,
        };
        Tensor::from_bytes(*dtype, &self.dims[dims.clone()], bytes)
    }
}

fn read_range(path: &Path, range: &Range<usize>) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (File::open(path)?, vec![0; range.len()]);
    file.seek(SeekFrom::Start(range.start as u64))?;
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { action, path: path.to_owned(), cause }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_of_any_size_come_back_by_sample_and_take_their_files_with_them() {
        let scratch = tempfile::tempdir().unwrap();
        let tensors = [
            Tensor::vector((0..500i64).collect::<Vec<_>>()),
            Tensor::scalar(7i32),
            Tensor::from_values([1, 0, 4], Vec::<f32>::new()).unwrap(),
            Tensor::from_values(
                [90, 90],
                (0..8100).map(|at| f32::from(at % 90 > at / 90)).collect(),
            )
            .unwrap(),
            Tensor::vector((9..700i64).collect::<Vec<_>>()),
            Tensor::vector(vec![1i64; 500]),
        ];
        let mut writers = [Writer::within(0), Writer::within(usize::MAX)];
        for (sample, tensor) in tensors.iter().enumerate() {
            writers[usize::from(sample >= 4)].push(sample, tensor, scratch.path()).unwrap();
        }
        let stored = Stored::from_iter(writers);
        assert_eq!(scratch.path().read_dir().unwrap().count(), 1);
        for (sample, tensor) in tensors.iter().enumerate() {
            let found = stored.tensor(sample).unwrap();
            assert_eq!((found.dtype(), found.dims()), (tensor.dtype(), tensor.dims()));
            assert_eq!(found.bytes().unwrap(), tensor.bytes().unwrap());
        }
        assert!(stored.tensor(tensors.len()).is_none());
        drop(stored);
        assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    }
}
