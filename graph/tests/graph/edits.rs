use ortq_graph::{DataType, Graph, Model, Node, Tensor, TensorType, ValueId, find_sites};

use crate::files::fixture;

fn float() -> TensorType {
    TensorType::any_shape(DataType::F32)
}

/// `y = relu(x W) + x W'`, with both products on one input.
fn two_products() -> (Graph, [ValueId; 4]) {
    let mut graph = Graph::new("test");
    let x = graph.add_input("x", float());
    let weight = graph.constant("w", Tensor::from_values([8, 8], vec![1.0f32; 64]).unwrap());
    let first = graph.op("MatMul", "first", [x, weight], []);
    let turned = graph.op("Transpose", "turn", [weight], []);
    let second = graph.op("MatMul", "second", [x, turned], []);
    let gated = graph.op("Relu", "gate", [first], []);
    let y = graph.op("Add", "join", [gated, second], []);
    graph.add_output(y, "y", float()).unwrap();
    (graph, [x, first, gated, y])
}

fn names(graph: &Graph) -> Vec<&str> {
    graph.topological_order().unwrap().into_iter().map(|id| graph.node(id).name.as_str()).collect()
}

#[test]
fn products_on_one_activation_are_one_site() {
    let (graph, [x, ..]) = two_products();
    let sites = find_sites(&graph);
    assert_eq!((sites.len(), sites[0].activation), (1, x));
    assert_eq!(
        sites[0].products.iter().map(|product| product.transposed).collect::<Vec<_>>(),
        [false, true]
    );
}

#[test]
fn an_inserted_node_reaches_readers_and_outputs() {
    let (mut graph, [_, first, _, y]) = two_products();
    graph.insert_after(first, Node::new("Neg", "inner")).unwrap();
    graph.insert_after(y, Node::new("Neg", "outer")).unwrap();
    graph.validate().unwrap();
    assert_eq!(names(&graph), ["first", "turn", "second", "inner", "gate", "join", "outer"]);
    assert_eq!(graph.producer(graph.find_value("y").unwrap()).unwrap().name, "outer");
}

#[test]
fn editing_a_clone_leaves_the_graph_as_it_was() {
    let (graph, [x, first, gated, _]) = two_products();
    let before = format!("{graph:?}");
    let mut copy = graph.clone();
    copy.replace_uses(first, x).unwrap();
    copy.set_input(copy.value(gated).producer().unwrap(), 0, first);
    copy.rename(gated, "renamed").unwrap();
    assert_ne!(format!("{copy:?}"), before);
    assert_eq!(format!("{graph:?}"), before);
}

#[test]
fn a_cut_must_be_closed() {
    let (graph, [x, first, gated, y]) = two_products();
    let part = graph.extract(&[(first, float())], &[gated]).unwrap();
    assert_eq!((names(&part), part.weight_bytes()), (vec!["gate"], 0));
    assert!(graph.extract(&[(first, float())], &[y]).unwrap_err().to_string().contains("`x`"));
    assert_eq!(
        names(&graph.extract(&[(first, float()), (x, float())], &[y]).unwrap()),
        ["turn", "second", "gate", "join"]
    );
}

#[test]
fn cycles_and_second_writers_are_refused() {
    let (mut graph, [x, first, _, y]) = two_products();
    assert!(
        graph.add_node(Node::new("Neg", "again").with_inputs([x]).with_outputs([first])).is_err()
    );
    graph.set_input(graph.value(first).producer().unwrap(), 0, y);
    assert!(graph.validate().unwrap_err().to_string().contains("cycle"));
}

#[test]
fn what_a_subgraph_reads_is_kept_and_cannot_be_renamed() {
    let mut graph = Model::load(fixture()).unwrap().graph;
    graph.prune();
    assert_eq!(names(&graph), ["add", "choose"]);
    let sum = graph.find_value("sum").unwrap();
    assert!(
        graph.rename(sum, "total").is_err() && graph.replace_uses(sum, graph.inputs()[0]).is_err()
    );
    let added = graph.add_value("more");
    assert_ne!(graph.value(added).name(), "more");
}
