//! Records in a folder.
//!
//! A record is a list of tensors, in an ONNX file with no nodes and a digest beside it. One that is
//! missing or damaged is only made again, and one that cannot be written costs only a later resume.

use std::fs;
use std::path::{Path, PathBuf};

use ortq_graph::{Graph, Model, Tensor};

use super::record::Record;

#[derive(Clone, Copy)]
pub(crate) struct Checkpoints<'a> {
    /// `None` keeps nothing.
    pub folder: Option<&'a Path>,
}

impl Checkpoints<'_> {
    /// The record's file and its digest's.
    fn paths(self, name: &str) -> Option<(PathBuf, PathBuf)> {
        let path = |extension| Some(self.folder?.join(format!("{name}.{extension}")));
        path("onnx").zip(path("sha256"))
    }

    pub(crate) fn save(self, name: &str, record: &impl Record) {
        let Some((path, digest)) = self.paths(name) else { return };
        let (mut tensors, mut graph) = (Vec::new(), Graph::new(name));
        record.write(&mut tensors);
        for (index, tensor) in tensors.into_iter().enumerate() {
            graph.constant(&index.to_string(), tensor);
        }
        let model = Model::new(graph);
        if let Ok(hash) = model.save(path).and_then(|()| model.content_hash()) {
            let _ = fs::write(digest, hash);
        }
    }

    pub(crate) fn load<T: Record>(self, name: &str) -> Option<T> {
        let (path, digest) = self.paths(name)?;
        let (expected, model) = (fs::read_to_string(digest).ok()?, Model::load(path).ok()?);
        let graph = (model.content_hash().ok()? == expected).then_some(&model.graph)?;
        let tensor = |index: usize| -> Option<Tensor> {
            graph.constant_value(graph.find_value(&index.to_string())?).cloned()
        };
        T::read(&mut (0..).map_while(tensor))
    }
}
