//! From a file to a [`Model`].

use std::mem::take;
use std::path::Path;

use prost::Message;

use super::location::open_fetched;
use super::tensor_data::TensorReader;
use crate::proto::{
    AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, attribute_type,
};
use crate::{Attribute, Error, Graph, Model, Node, OpaqueAttribute, Result, ValueId};

pub(crate) fn load(path: &Path) -> Result<Model> {
    let malformed = |reason: &str| Error::Malformed { path: path.into(), reason: reason.into() };
    let file = open_fetched(path)?;
    let length = usize::try_from(file.length()?).map_err(|_| malformed("it is too large"))?;
    let contents = file.map(0, length)?;
    let mut proto = ModelProto::decode(contents.clone()).map_err(|e| malformed(&e.to_string()))?;
    let graph = proto.graph.take().ok_or_else(|| malformed("it has no graph"))?;
    if proto.opset_import.is_empty() {
        return Err(malformed("it names no operator set"));
    }

    let graph = decode_graph(graph, &mut TensorReader::new(path, file, contents))?;
    graph.validate()?;
    let opsets = take(&mut proto.opset_import)
        .into_iter()
        .map(|set| (domain(set.domain.unwrap_or_default()), set.version.unwrap_or(1)))
        .collect();
    let metadata = take(&mut proto.metadata_props).into_iter().map(|e| (e.key, e.value)).collect();
    let ir_version = proto.ir_version.unwrap_or(0);
    Ok(Model { graph, ir_version, opsets, metadata, passthrough: Box::new(proto) })
}

/// The standard domain has two spellings.
fn domain(name: String) -> String {
    if name == "ai.onnx" { String::new() } else { name }
}

fn decode_graph(mut proto: GraphProto, tensors: &mut TensorReader) -> Result<Graph> {
    let mut graph = Graph::new(&take(&mut proto.name));
    for initializer in take(&mut proto.initializer) {
        let id = graph.value_named(&initializer.name);
        graph.set_initializer(id, tensors.read(initializer)?);
    }
    declare(&mut graph, take(&mut proto.value_info));
    graph.inputs = declare(&mut graph, take(&mut proto.input));
    graph.outputs = declare(&mut graph, take(&mut proto.output));
    for node in take(&mut proto.node) {
        let node = decode_node(node, &mut graph, tensors)?;
        graph.add_node(node)?;
    }
    graph.passthrough = Box::new(proto);
    Ok(graph)
}

fn declare(graph: &mut Graph, infos: Vec<ValueInfoProto>) -> Vec<ValueId> {
    let declare_one = |info: ValueInfoProto| {
        let id = graph.value_named(&info.name);
        graph.values[id.0].info = Some(Box::new(info));
        id
    };
    infos.into_iter().map(declare_one).collect()
}

fn decode_node(
    mut proto: NodeProto,
    graph: &mut Graph,
    tensors: &mut TensorReader,
) -> Result<Node> {
    let mut ids = |names: Vec<String>| -> Vec<_> {
        names.iter().map(|name| (!name.is_empty()).then(|| graph.value_named(name))).collect()
    };
    let mut node = Node::new(&take(&mut proto.op_type), &take(&mut proto.name))
        .in_domain(&domain(take(&mut proto.domain)))
        .with_inputs(ids(take(&mut proto.input)))
        .with_outputs(ids(take(&mut proto.output)));
    for attribute in take(&mut proto.attribute) {
        let name = attribute.name.clone();
        if let Some(doc) = &attribute.doc_string {
            let doc_string = Some(doc.clone());
            proto.attribute.push(AttributeProto {
                name: name.clone(),
                doc_string,
                ..Default::default()
            });
        }
        node.attributes.insert(name, decode_attribute(attribute, tensors)?);
    }
    node.passthrough = (proto != NodeProto::default()).then(|| Box::new(proto));
    Ok(node)
}

fn decode_attribute(proto: AttributeProto, tensors: &mut TensorReader) -> Result<Attribute> {
    Ok(match proto.r#type {
        attribute_type::FLOAT => Attribute::Float(proto.f.unwrap_or_default()),
        attribute_type::INT => Attribute::Int(proto.i.unwrap_or_default()),
        attribute_type::STRING => Attribute::String(proto.s.unwrap_or_default()),
        attribute_type::FLOATS => Attribute::Floats(proto.floats),
        attribute_type::INTS => Attribute::Ints(proto.ints),
        attribute_type::TENSOR => Attribute::Tensor(tensors.read(proto.t.unwrap_or_default())?),
        attribute_type::GRAPH => {
            Attribute::Graph(Box::new(decode_graph(proto.g.unwrap_or_default(), tensors)?))
        }
        attribute_type::TENSORS => {
            let each = proto.tensors.into_iter().map(|tensor| tensors.read(tensor));
            Attribute::Tensors(each.collect::<Result<_>>()?)
        }
        attribute_type::GRAPHS => {
            let each = proto.graphs.into_iter().map(|graph| decode_graph(graph, tensors));
            Attribute::Graphs(each.collect::<Result<_>>()?)
        }
        _ => Attribute::Opaque(OpaqueAttribute(Box::new(proto))),
    })
}
