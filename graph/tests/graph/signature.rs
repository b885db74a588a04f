use ortq_graph::{DataType, Graph, Port, Role, Signature, Tensor, TensorType};

fn graph(inputs: &[&str], outputs: &[&str]) -> Graph {
    let declared = || TensorType::any_shape(DataType::F32);
    let mut graph = Graph::new("model");
    let inputs: Vec<_> = inputs.iter().map(|name| graph.add_input(name, declared())).collect();
    for name in outputs {
        let copy = graph.op("Identity", "copy", [inputs[0]], []);
        graph.add_output(copy, name, declared()).unwrap();
    }
    graph
}

fn presents(inputs: &[&str], outputs: &[&str]) -> Vec<Option<String>> {
    let states = Signature::of(&graph(inputs, outputs)).states;
    states.into_iter().map(|state| Some(state.present?.name)).collect()
}

#[test]
fn inputs_are_sorted_by_role_and_one_with_a_default_needs_none() {
    let inputs = ["input_ids", "pixels", "logits_to_keep", "temperature", "past_key_values.0.key"];
    let mut graph = graph(&inputs, &["hidden", "logits"]);
    graph.set_initializer(graph.inputs()[3], Tensor::scalar(1f32));
    let signature = Signature::of(&graph);
    let name = |port: &Port| port.name.clone();

    let roles: Vec<_> = signature.inputs.iter().map(|(role, _)| *role).collect();
    assert_eq!(roles, [Role::Ids, Role::LogitsToKeep]);
    assert_eq!(signature.input(Role::LogitsToKeep).unwrap().value, graph.inputs()[2]);
    assert_eq!(signature.input(Role::Mask), None);
    assert_eq!(signature.unknown_inputs.iter().map(name).collect::<Vec<_>>(), ["pixels"]);
    assert_eq!(signature.states[0].past.name, "past_key_values.0.key");
    assert_eq!(signature.logits.unwrap().value, graph.outputs()[1]);
}

#[test]
fn an_inner_value_named_logits_is_not_the_output() {
    let mut graph = graph(&["input_ids"], &["scores"]);
    graph.add_value("logits");
    assert_eq!(Signature::of(&graph).logits, None);
}

#[test]
fn state_is_paired_by_name_else_by_order_else_not_at_all() {
    let some = |names: [&str; 2]| names.map(|name| Some(name.to_owned()));
    let pasts = ["past_key_values.0.key", "past_1"];
    assert_eq!(
        presents(&pasts, &["present_1", "present.0.key"]),
        some(["present.0.key", "present_1"])
    );
    assert_eq!(presents(&pasts, &["present_b", "present_a"]), some(["present_b", "present_a"]));
    assert_eq!(presents(&pasts, &["present.0.key"]), [None, None]);
}
