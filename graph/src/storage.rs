//! Where a tensor's bytes are. A file is mapped for each read and unmapped after it, so resident
//! memory follows the weights in use and not the size of the model.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use memmap2::MmapOptions;
use tempfile::{NamedTempFile, TempPath};

use crate::{Error, Result};

#[derive(Clone)]
pub(crate) enum Storage {
    Memory(Bytes),
    Range {
        file: Arc<DataFile>,
        offset: u64,
    },
    /// Removed with its last user. Not kept open: there can be thousands.
    Scratch(Arc<TempPath>),
    Deferred(Arc<dyn Fn() -> Result<Bytes> + Send + Sync>),
}

impl Storage {
    pub(crate) fn scratch(folder: &Path, bytes: &[u8]) -> Result<Self> {
        let mut file = NamedTempFile::new_in(folder).map_err(Error::io("write in", folder))?;
        file.as_file_mut().write_all(bytes).map_err(Error::io("write in", folder))?;
        Ok(Self::Scratch(Arc::new(file.into_temp_path())))
    }

    pub(crate) fn file_range(&self) -> Option<(&Path, u64)> {
        match self {
            Self::Range { file, offset } => Some((&file.path, *offset)),
            Self::Scratch(path) => Some((path, 0)),
            Self::Memory(_) | Self::Deferred(_) => None,
        }
    }

    pub(crate) fn read(&self, length: usize) -> Result<Bytes> {
        match self {
            Self::Memory(bytes) => Ok(bytes.clone()),
            Self::Range { file, offset } => file.map(*offset, length),
            Self::Scratch(path) => DataFile::open(path)?.map(0, length),
            Self::Deferred(compute) => compute(),
        }
    }
}

/// An open file. Holding it keeps a model readable after its path is replaced.
pub(crate) struct DataFile {
    file: File,
    path: PathBuf,
}

impl DataFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io("open", path))?;
        Ok(Self { file, path: path.to_owned() })
    }

    pub(crate) fn length(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(Error::io("read", &self.path))?.len())
    }

    pub(crate) fn check_range(&self, offset: u64, length: usize) -> Result<()> {
        let (size, end) = (self.length()?, offset.saturating_add(length as u64));
        if end > size {
            let path = self.path.display();
            return Err(Error::Tensor(format!("{path} is cut off: it has {size} bytes of {end}")));
        }
        Ok(())
    }

    #[allow(unsafe_code)]
    pub(crate) fn map(&self, offset: u64, length: usize) -> Result<Bytes> {
        if length == 0 {
            return Ok(Bytes::new());
        }
        self.check_range(offset, length)?;
        // SAFETY: the range was just checked against the file. ortq replaces model files by
        // renaming and never writes them in place, and a mapping lasts for one read.
        let map = unsafe { MmapOptions::new().offset(offset).len(length).map(&self.file) };
        Ok(Bytes::from_owner(map.map_err(Error::io("read", &self.path))?))
    }
}
