//! Finds nodes for the passes, and takes the passes into nested graphs.

use crate::{Attribute, Graph, Node, NodeId, Result};

pub(super) fn find_node<'a>(graph: &'a Graph, matches: &dyn Fn(&Node) -> bool) -> Option<&'a Node> {
    graph.nodes().find_map(|(_, node)| {
        let nested = || node.subgraphs().find_map(|inner| find_node(inner, matches));
        matches(node).then_some(node).or_else(nested)
    })
}

/// The standard operators of one type, copied, so that the graph can be edited while going through them.
pub(super) fn nodes_of(graph: &Graph, op_type: &str) -> Vec<(NodeId, Node)> {
    let matching =
        graph.nodes().filter(|(_, node)| node.domain.is_empty() && node.op_type == op_type);
    matching.map(|(id, node)| (id, node.clone())).collect()
}

/// Applies a pass to a graph and to every graph nested in it.
pub(super) fn each_graph(graph: &mut Graph, pass: &dyn Fn(&mut Graph) -> Result<()>) -> Result<()> {
    let holders = graph.nodes().filter(|(_, node)| node.subgraphs().next().is_some());
    for (id, mut node) in holders.map(|(id, node)| (id, node.clone())).collect::<Vec<_>>() {
        for attribute in node.attributes.values_mut() {
            match attribute {
                Attribute::Graph(inner) => each_graph(inner, pass)?,
                Attribute::Graphs(all) => {
                    all.iter_mut().try_for_each(|inner| each_graph(inner, pass))?
                }
                _ => {}
            }
        }
        graph.replace_node(id, node)?;
    }
    pass(graph)
}
