//! A state dict written by `torch.save`: the zip form, and the plain form used before PyTorch 1.6.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Id, Pickle, Value};
use super::stored::{Element, Stored, Tensors, open_with_length};
use crate::error::{Error, Result};

const MOST_AXES: usize = 8;

/// A tensor as the pickle describes it: a view of a named storage.
struct View<'a> {
    name: &'a str,
    storage_type: &'a str,
    storage: &'a str,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

/// Each storage's place in the file.
type Storages = HashMap<String, Range<u64>>;

pub(super) fn index(path: &Path) -> Result<Tensors> {
    let (file, length) = open_with_length(path)?;
    read(BufReader::new(file), length, &path.into()).map_err(|error| Error::damaged(path, error))
}

fn read(mut file: BufReader<File>, length: u64, path: &Arc<Path>) -> io::Result<Tensors> {
    let mut magic = [0; 2];
    file.read_exact(&mut magic)?;
    file.rewind()?;
    let (pickle, top, storages) = if &magic == b"PK" { read_zip(file)? } else { read_plain(file)? };
    let stored = |view: View| {
        let storage = storages.get(view.storage).filter(|storage| storage.end <= length);
        let stored = storage.and_then(|storage| view.locate(storage, path));
        let lost =
            || io::Error::other(format!("the data of {:?} is missing or cut off", view.name));
        Ok((view.name.to_owned(), stored.ok_or_else(lost)?))
    };
    views(&pickle, top)?.into_iter().map(stored).collect()
}

fn read_zip(file: BufReader<File>) -> io::Result<(Pickle, Id, Storages)> {
    let mut archive = ZipArchive::new(file)
        .map_err(|error| io::Error::other(format!("it may be cut off: {error}")))?;
    let (mut state, mut storages) = (None, Storages::new());
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let name = name.split_once('/').map_or("", |(_, inside)| inside);
        if name == "data.pkl" {
            state = Some(Pickle::read(&mut BufReader::new(entry.take(1 << 28)))?);
        } else if name == "byteorder" {
            let mut order = String::new();
            (&mut entry).take(8).read_to_string(&mut order)?;
            if order != "little" {
                return Err(io::Error::other("it is not little-endian"));
            }
        } else if let (Some(key), Some(start)) = (name.strip_prefix("data/"), entry.data_start()) {
            if entry.compression() != CompressionMethod::Stored {
                return Err(io::Error::other(
                    "its tensors are compressed, which torch.save never does",
                ));
            }
            storages.insert(key.to_owned(), start..start.saturating_add(entry.size()));
        }
    }
    let (pickle, top) = state.ok_or_else(|| io::Error::other("it holds no data.pkl"))?;
    Ok((pickle, top, storages))
}

/// Three pickles about the format, the state dict, the storages' order, then each storage after its element count.
fn read_plain(mut file: BufReader<File>) -> io::Result<(Pickle, Id, Storages)> {
    for _ in 0..3 {
        Pickle::read(&mut file)?;
    }
    let (pickle, top) = Pickle::read(&mut file)?;
    let types: HashMap<_, _> =
        views(&pickle, top)?.iter().map(|view| (view.storage, view.storage_type)).collect();
    let (order, keys) = Pickle::read(&mut file)?;
    let mut storages = Storages::new();
    for &key in sequence(&order, keys).unwrap_or_default() {
        let unknown = || io::Error::other("it lists a storage that no tensor uses");
        let key = text(&order, key).ok_or_else(unknown)?;
        let (_, size) = element(types.get(key).ok_or_else(unknown)?);
        let mut count = [0; 8];
        file.read_exact(&mut count).map_err(|_| io::Error::other("it is cut off"))?;
        let start = file.stream_position()?;
        let end = start.saturating_add(u64::from_le_bytes(count).saturating_mul(size as u64));
        file.seek(SeekFrom::Start(end))?;
        storages.insert(key.to_owned(), start..end);
    }
    Ok((pickle, top, storages))
}

fn views(pickle: &Pickle, top: Id) -> io::Result<Vec<View<'_>>> {
    let Value::Dict(items) = pickle.get(top) else {
        return Err(io::Error::other("it is not a state dict; pickled objects are never executed"));
    };
    let view = |&[key, value]: &[Id; 2]| {
        let name = text(pickle, key).filter(|name| name.len() < 1024);
        let name =
            name.ok_or_else(|| io::Error::other("its state dict has a key that is not a name"))?;
        let refused = || {
            io::Error::other(format!(
                "{name:?} is not a plain tensor; pickled objects are never executed"
            ))
        };
        View::parse(pickle, name, value).ok_or_else(refused)
    };
    items.as_chunks().0.iter().map(view).collect()
}

impl<'a> View<'a> {
    fn parse(pickle: &'a Pickle, name: &'a str, value: Id) -> Option<Self> {
        let tensor = call(pickle, value, "torch._utils._rebuild_parameter")
            .and_then(<[Id]>::first)
            .unwrap_or(&value);
        let &[storage, offset, shape, strides, ..] =
            call(pickle, *tensor, "torch._utils._rebuild_tensor_v2")?
        else {
            return None;
        };
        let Value::Persistent(storage) = pickle.get(storage) else { return None };
        let &[_, storage_type, key, ..] = sequence(pickle, *storage)? else { return None };
        let Value::Global(storage_type) = pickle.get(storage_type) else { return None };
        let size = |id: Id| {
            if let Value::Int(size) = pickle.get(id) { usize::try_from(*size).ok() } else { None }
        };
        let sizes = |id: Id| -> Option<Vec<usize>> {
            sequence(pickle, id)
                .filter(|axes| axes.len() <= MOST_AXES)?
                .iter()
                .map(|&id| size(id))
                .collect()
        };
        let (shape, strides) = (sizes(shape)?, sizes(strides)?);
        let (storage, offset) = (text(pickle, key)?, size(offset)?);
        (shape.len() == strides.len()).then_some(Self {
            name,
            storage_type,
            storage,
            offset,
            shape,
            strides,
        })
    }

    /// The view's place in the file, if all of it lies inside `storage`.
    fn locate(&self, storage: &Range<u64>, path: &Arc<Path>) -> Option<Stored> {
        let (element, size) = element(self.storage_type);
        let (mut count, mut last, mut row_major) = (1usize, 0usize, true);
        for (&length, &stride) in self.shape.iter().zip(&self.strides).rev() {
            row_major &= length == 1 || stride == count;
            count = count.checked_mul(length)?;
            last = last.checked_add(length.saturating_sub(1).checked_mul(stride)?)?;
        }
        let span = if count == 0 { 0 } else { last.checked_add(1)? };
        let length = span.checked_mul(size)?;
        let start = storage.start.checked_add(self.offset.checked_mul(size)? as u64)?;
        // A view that repeats elements is a buffer such as a mask, never a weight.
        let element =
            if count > span { Element::Other("a broadcast view".to_owned()) } else { element };
        let strides = (!row_major).then(|| self.strides.clone());
        let stored = Stored {
            element,
            shape: self.shape.clone(),
            file: path.clone(),
            computed: None,
            start,
            length,
            strides,
        };
        (start.checked_add(length as u64)? <= storage.end).then_some(stored)
    }
}

fn element(storage_type: &str) -> (Element, usize) {
    let other = |size| (Element::Other(storage_type.escape_debug().to_string()), size);
    match storage_type.strip_prefix("torch.").unwrap_or_default() {
        "DoubleStorage" => (Element::F64, 8),
        "FloatStorage" => (Element::F32, 4),
        "HalfStorage" => (Element::F16, 2),
        "BFloat16Storage" => (Element::Bf16, 2),
        "IntStorage" => (Element::I32, 4),
        "LongStorage" => other(8),
        "ShortStorage" => other(2),
        _ => other(1),
    }
}

fn text(pickle: &Pickle, id: Id) -> Option<&str> {
    if let Value::Text(text) = pickle.get(id) { Some(text) } else { None }
}

fn sequence(pickle: &Pickle, id: Id) -> Option<&[Id]> {
    if let Value::Sequence(items) = pickle.get(id) { Some(items) } else { None }
}

/// The arguments, if the value is a call of `wanted`.
fn call<'a>(pickle: &'a Pickle, id: Id, wanted: &str) -> Option<&'a [Id]> {
    let Value::Call { function, arguments } = pickle.get(id) else { return None };
    matches!(pickle.get(*function), Value::Global(name) if name == wanted)
        .then(|| sequence(pickle, *arguments))?
}
