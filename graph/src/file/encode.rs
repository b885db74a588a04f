//! From a [`Model`] to its two files, one tensor in memory at a time.

use std::io::{self, Write};
use std::path::Path;

use prost::Message;
use tempfile::NamedTempFile;

use crate::digest::Hasher;
use crate::proto::{
    AttributeProto, EXTERNAL, EntryProto, GraphProto, ModelProto, NodeProto, OperatorSetProto,
    TensorProto, ValueInfoProto, attribute_type,
};
use crate::{Attribute, Error, Graph, Model, Node, Result, Tensor, ValueId};

/// Shape inference cannot read external data, so small tensors stay inline.
const LARGEST_INLINE: usize = 1024;
const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;

pub(crate) fn save(model: &Model, path: &Path) -> Result<()> {
    model.graph.validate()?;
    let name = path.file_name().and_then(|name| name.to_str());
    let name =
        name.ok_or_else(|| Error::io("write", path)(io::ErrorKind::InvalidFilename.into()))?;
    let location = format!("{name}_data");
    let data_path = path.with_file_name(&location);

    let mut data = pending(&data_path)?;
    let write =
        |bytes: &[u8]| data.as_file_mut().write_all(bytes).map_err(Error::io("write", &data_path));
    let (encoded, has_data) = with_data_file(model, &location, write)?;

    let mut file = pending(path)?;
    file.as_file_mut().write_all(&encoded).map_err(Error::io("write", path))?;
    if has_data {
        data.persist(&data_path).map_err(|failed| Error::io("write", &data_path)(failed.error))?;
    }
    file.persist(path).map(drop).map_err(|failed| Error::io("write", path)(failed.error))
}

pub(crate) fn content_hash(model: &Model) -> Result<String> {
    let mut hasher = Hasher::default();
    let (encoded, _) = with_data_file(model, "", |bytes| {
        hasher.update(bytes);
        Ok(())
    })?;
    hasher.update(&encoded);
    Ok(hasher.finish())
}

/// The model's bytes, and whether any of its tensors went to `write` as the file at `location`.
pub(super) fn with_data_file(
    model: &Model,
    location: &str,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<(Vec<u8>, bool)> {
    let mut written = 0usize;
    let mut place = |tensor: &Tensor| {
        let bytes = tensor.bytes()?;
        let alignment = if bytes.len() >= 64 * PAGE { PAGE } else { CACHE_LINE };
        let offset = written.next_multiple_of(alignment);
        write(&[0; PAGE][..offset - written])?;
        write(&bytes)?;
        written = offset + bytes.len();
        Ok(Some(External { location: location.to_owned(), offset: offset as u64 }))
    };
    let encoded = Encoder { place: &mut place }.model(model)?.encode_to_vec();
    Ok((encoded, written > 0))
}

/// A file that will be renamed to `path`, with ordinary permissions and not a temporary's.
fn pending(path: &Path) -> Result<NamedTempFile> {
    let create = |path: &Path| std::fs::File::create_new(path);
    tempfile::Builder::new()
        .make_in(path.with_file_name("."), create)
        .map_err(Error::io("write", path))
}

/// Where a tensor's bytes lie, outside the graph's file.
pub(super) struct External {
    pub location: String,
    pub offset: u64,
}

pub(super) struct Encoder<'a> {
    /// Asked for each large tensor. `None` keeps it inline.
    pub place: &'a mut dyn FnMut(&Tensor) -> Result<Option<External>>,
}

fn entry(key: &str, value: impl ToString) -> EntryProto {
    EntryProto { key: key.to_owned(), value: value.to_string() }
}

impl Encoder<'_> {
    pub fn model(&mut self, model: &Model) -> Result<ModelProto> {
        let opset = |(domain, version): (&String, &i64)| OperatorSetProto {
            domain: Some(domain.clone()),
            version: Some(*version),
        };
        Ok(ModelProto {
            ir_version: Some(model.ir_version),
            opset_import: model.opsets.iter().map(opset).collect(),
            metadata_props: model.metadata.iter().map(|(key, value)| entry(key, value)).collect(),
            graph: Some(self.graph(&model.graph)?),
            ..(*model.passthrough).clone()
        })
    }

    fn graph(&mut self, graph: &Graph) -> Result<GraphProto> {
        let info = |id: &ValueId| {
            let value = graph.value(*id);
            let declared = value.info.as_deref().cloned().unwrap_or_default();
            ValueInfoProto { name: value.name().to_owned(), ..declared }
        };
        let mut proto = GraphProto {
            name: graph.name.clone(),
            input: graph.inputs.iter().map(info).collect(),
            output: graph.outputs.iter().map(info).collect(),
            ..(*graph.passthrough).clone()
        };
        for (id, value) in graph.values() {
            if let Some(tensor) = &value.initializer {
                proto
                    .initializer
                    .push(TensorProto { name: value.name().to_owned(), ..self.tensor(tensor)? });
            }
            if value.info.is_some() && !graph.inputs.contains(&id) && !graph.outputs.contains(&id) {
                proto.value_info.push(info(&id));
            }
        }
        for id in graph.topological_order()? {
            proto.node.push(self.node(graph, graph.node(id))?);
        }
        Ok(proto)
    }

    fn node(&mut self, graph: &Graph, node: &Node) -> Result<NodeProto> {
        let name = |id: &Option<ValueId>| {
            id.map(|id| graph.value(id).name().to_owned()).unwrap_or_default()
        };
        let kept = node.passthrough.as_deref().cloned().unwrap_or_default();
        let mut attribute = Vec::new();
        for (name, value) in &node.attributes {
            let documented = kept.attribute.iter().find(|kept| kept.name == *name);
            let doc_string = documented.and_then(|kept| kept.doc_string.clone());
            attribute.push(AttributeProto {
                name: name.clone(),
                doc_string,
                ..self.attribute(value)?
            });
        }
        Ok(NodeProto {
            name: node.name.clone(),
            op_type: node.op_type.clone(),
            domain: node.domain.clone(),
            input: node.inputs.iter().map(name).collect(),
            output: node.outputs.iter().map(name).collect(),
            attribute,
            ..kept
        })
    }

    fn attribute(&mut self, attribute: &Attribute) -> Result<AttributeProto> {
        use attribute_type::{FLOAT, FLOATS, GRAPH, GRAPHS, INT, INTS, STRING, TENSOR, TENSORS};
        let mut proto = AttributeProto::default();
        match attribute {
            Attribute::Float(value) => (proto.r#type, proto.f) = (FLOAT, Some(*value)),
            Attribute::Int(value) => (proto.r#type, proto.i) = (INT, Some(*value)),
            Attribute::String(value) => (proto.r#type, proto.s) = (STRING, Some(value.clone())),
            Attribute::Floats(values) => (proto.r#type, proto.floats) = (FLOATS, values.clone()),
            Attribute::Ints(values) => (proto.r#type, proto.ints) = (INTS, values.clone()),
            Attribute::Tensor(tensor) => {
                (proto.r#type, proto.t) = (TENSOR, Some(self.tensor(tensor)?))
            }
            Attribute::Graph(graph) => (proto.r#type, proto.g) = (GRAPH, Some(self.graph(graph)?)),
            Attribute::Tensors(tensors) => {
                proto.r#type = TENSORS;
                proto.tensors = tensors.iter().map(|t| self.tensor(t)).collect::<Result<_>>()?;
            }
            Attribute::Graphs(graphs) => {
                proto.r#type = GRAPHS;
                proto.graphs = graphs.iter().map(|g| self.graph(g)).collect::<Result<_>>()?;
            }
            Attribute::Opaque(opaque) => proto = (*opaque.0).clone(),
        }
        Ok(proto)
    }

    fn tensor(&mut self, tensor: &Tensor) -> Result<TensorProto> {
        let mut proto = tensor.passthrough.as_deref().cloned().unwrap_or_default();
        proto.data_type = tensor.dtype().0;
        proto.dims = tensor.dims().iter().map(|dim| *dim as i64).collect();
        let external =
            if tensor.byte_len() > LARGEST_INLINE { (self.place)(tensor)? } else { None };
        let Some(External { location, offset }) = external else {
            let bytes = tensor.bytes()?;
            // Strings have no raw form.
            proto.raw_data =
                (tensor.dtype().bits().is_some() || !bytes.is_empty()).then_some(bytes);
            return Ok(proto);
        };
        proto.data_location = EXTERNAL;
        proto.external_data = vec![
            entry("location", location),
            entry("offset", offset),
            entry("length", tensor.byte_len()),
        ];
        Ok(proto)
    }
}
