use half::f16;

use crate::{
    Attribute, DataType, Dim, Graph, Model, Node, Tensor, TensorType, ValueId, find_norms,
    find_sites,
};

fn tokens(dtype: DataType) -> TensorType {
    TensorType::new(dtype, [Dim::named("batch_size"), Dim::named("sequence_length")])
}

fn counting(rows: usize, columns: usize) -> Tensor {
    Tensor::from_values([rows, columns], (0..rows * columns).map(|value| value as f32).collect())
        .unwrap()
}

/// The model `logits = body(x)` at an opset.
fn model(opset: i64, dtype: DataType, body: impl FnOnce(&mut Graph, ValueId) -> ValueId) -> Model {
    let mut graph = Graph::new("test");
    let x = graph.add_input("x", TensorType::any_shape(dtype));
    let y = body(&mut graph, x);
    graph.add_output(y, "logits", TensorType::any_shape(dtype)).unwrap();
    let mut model = Model::new(graph);
    model.opsets.insert(String::new(), opset);
    model
}

fn normalized(mut model: Model) -> Model {
    model.normalize().unwrap();
    model
}

fn refusal(mut model: Model) -> String {
    model.normalize().unwrap_err().to_string()
}

fn operators(graph: &Graph) -> Vec<&str> {
    graph
        .topological_order()
        .unwrap()
        .into_iter()
        .map(|id| graph.node(id).op_type.as_str())
        .collect()
}

fn only<'a>(graph: &'a Graph, op_type: &str) -> &'a Node {
    graph.nodes().map(|(_, node)| node).find(|node| node.op_type == op_type).unwrap()
}

/// An `If` on the input `condition`, whose branches compute from `x` by name.
fn branches(
    graph: &mut Graph,
    condition: &str,
    make: impl Fn(&mut Graph, ValueId, bool) -> ValueId,
) -> ValueId {
    let condition = graph.add_input(condition, TensorType::any_shape(DataType::BOOL));
    let branch = |taken| {
        let mut inner = Graph::new("branch");
        let x = inner.value_named("x");
        let y = make(&mut inner, x, taken);
        inner.set_outputs(vec![y]);
        Attribute::Graph(Box::new(inner))
    };
    graph.op(
        "If",
        "choice",
        [condition],
        [("then_branch", branch(true)), ("else_branch", branch(false))],
    )
}

#[test]
fn reductions_and_splits_take_their_opset_18_form_in_nested_graphs_too() {
    let model = normalized(model(14, DataType::F32, |graph, _| {
        let chosen = branches(graph, "flag", |inner, x, _| {
            inner.op("ReduceMax", "max", [x], [("axes", Attribute::Ints(vec![2]))])
        });
        let halves = [graph.add_value("first"), graph.add_value("second")];
        graph
            .add_node(Node::new("Split", "split").with_inputs([chosen]).with_outputs(halves))
            .unwrap();
        graph.op("ReduceMean", "mean", [halves[0]], [("axes", Attribute::Ints(vec![-1]))])
    }));
    let axes = |graph: &Graph, op_type| {
        assert!(only(graph, op_type).attributes.is_empty());
        graph.constant_ints(only(graph, op_type).input(1).unwrap()).unwrap()
    };
    assert_eq!(model.opset(), 21);
    assert_eq!(axes(&model.graph, "ReduceMean"), [-1]);
    assert_eq!(axes(only(&model.graph, "If").subgraphs().next().unwrap(), "ReduceMax"), [2]);
    assert_eq!(only(&model.graph, "Split").int("num_outputs"), Some(2));
}

#[test]
fn opset_11_gets_its_axes_as_inputs_and_a_softmax_over_all_later_axes() {
    let Model { graph, .. } = normalized(model(11, DataType::F32, |graph, x| {
        let wider = graph.op("Unsqueeze", "wider", [x], [("axes", Attribute::Ints(vec![1]))]);
        let joint = graph.op("Softmax", "joint", [wider], [("axis", Attribute::Int(2))]);
        graph.op("LogSoftmax", "last", [joint], [("axis", Attribute::Int(-1))])
    }));
    assert_eq!(graph.constant_ints(only(&graph, "Unsqueeze").input(1).unwrap()).unwrap(), [1]);
    let (rows, softmax) = (only(&graph, "Flatten"), only(&graph, "Softmax"));
    assert_eq!((rows.int("axis"), softmax.int("axis")), (Some(2), None));
    assert_eq!(softmax.input(0), rows.output(0));
    let restored = only(&graph, "Reshape");
    assert_eq!(restored.inputs, [softmax.output(0), only(&graph, "Shape").output(0)]);
    assert_eq!(only(&graph, "LogSoftmax").input(0), restored.output(0));
}

#[test]
fn later_opsets_stay_and_what_cannot_be_raised_is_refused_by_name() {
    let one = |opset, op_type: &'static str| {
        model(opset, DataType::F32, |graph, x| graph.op(op_type, "odd", [x], []))
    };
    assert_eq!(normalized(one(23, "GroupNormalization")).opset(), 23);
    assert!(refusal(one(18, "GroupNormalization")).contains("GroupNormalization node `odd`"));
    assert!(refusal(one(10, "Relu")).contains("opset 10"));
}

#[test]
fn a_quantized_model_is_refused_even_inside_a_branch() {
    let model = model(21, DataType::F32, |graph, _| {
        branches(graph, "flag", |inner, x, _| inner.op("MatMulNBits", "q", [x], []))
    });
    assert!(refusal(model).contains("already quantized"));
}

#[test]
fn a_half_precision_weight_behind_constant_identity_and_cast_becomes_a_float32_site() {
    let model = normalized(model(17, DataType::F16, |graph, x| {
        let stored = Tensor::from_values([8, 8], vec![f16::from_f32(0.25); 64]).unwrap();
        let half = || ("to", Attribute::Int(DataType::F16.0.into()));
        let weight = graph.op("Constant", "w", [], [("value", Attribute::Tensor(stored))]);
        let weight = graph.op("Identity", "same", [weight], []);
        let weight = graph.op("Cast", "cast_weight", [weight], [half()]);
        let x = graph.op("Cast", "cast_input", [x], [half()]);
        graph.op("MatMul", "", [x, weight], [])
    }));
    let graph = &model.graph;
    assert_eq!(operators(graph), ["MatMul"]);
    assert_eq!(only(graph, "MatMul").name, "logits/MatMul");
    let weight = graph.constant_value(find_sites(graph)[0].products[0].weight).unwrap();
    assert_eq!(weight.to_vec::<f32>().unwrap(), [0.25; 64]);
    assert_eq!(graph.value(graph.outputs()[0]).tensor_type().unwrap().dtype, DataType::F32);
}

#[test]
fn a_cast_that_changes_the_type_stays() {
    let model = normalized(model(21, DataType::I64, |graph, x| {
        let cast = graph.op("Cast", "cast", [x], [("to", Attribute::Int(DataType::F32.0.into()))]);
        graph.op("Relu", "relu", [cast], [])
    }));
    assert_eq!(operators(&model.graph), ["Cast", "Relu"]);
}

#[test]
fn only_inputs_and_outputs_keep_their_declared_types() {
    let graph = normalized(model(21, DataType::F32, |graph, x| {
        let inner = graph.op("Neg", "inner", [x], []);
        graph.set_type(inner, Some(TensorType::new(DataType::F32, [Dim::Fixed(7)])));
        graph.op("Relu", "relu", [inner], [])
    }))
    .graph;
    let declared = graph.values().filter(|(_, value)| value.tensor_type().is_some());
    assert_eq!(declared.map(|(_, value)| value.name()).collect::<Vec<_>>(), ["x", "logits"]);
}

#[test]
fn a_private_norm_with_a_computed_gain_becomes_a_standard_one() {
    let model = normalized(model(21, DataType::F32, |graph, x| {
        let (one, weight) = (
            graph.constant("one", Tensor::scalar(1f32)),
            graph.constant("w", Tensor::vector([0.5f32, -1.0])),
        );
        let gain = graph.op("Add", "gain", [one, weight], []);
        graph.op("SimplifiedLayerNormalization", "norm", [x, gain], [])
    }));
    assert!(!operators(&model.graph).contains(&"SimplifiedLayerNormalization"));
    assert_eq!(
        find_norms(&model.graph)[0].gain.constant(&model.graph).unwrap().to_f32().unwrap(),
        [1.5, 0.0]
    );
}

#[test]
fn a_head_shares_the_table_only_if_every_value_is_equal() {
    let weight_bytes = |change: f32| {
        let mut head = counting(100, 8).to_matrix().unwrap().reversed_axes();
        head[[7, 99]] += change;
        let model = model(21, DataType::F32, |graph, ids| {
            let (table, head) = (
                graph.constant("table", counting(100, 8)),
                graph.constant("head", Tensor::from_array(head)),
            );
            let x = graph.op("Gather", "lookup", [table, ids], []);
            graph.op("MatMul", "lm_head", [x, head], [])
        });
        normalized(model).graph.weight_bytes()
    };
    assert_eq!((weight_bytes(0.0), weight_bytes(1.0)), (3200, 6400));
}

#[test]
fn a_table_stored_as_the_head_is_turned_into_rows() {
    let graph = normalized(model(21, DataType::F32, |graph, ids| {
        let head = graph.constant("head", counting(8, 100));
        let table = graph.op("Transpose", "table", [head], []);
        let x = graph.op("Gather", "lookup", [table, ids], []);
        graph.op("MatMul", "lm_head", [x, head], [])
    }))
    .graph;
    let table = only(&graph, "Gather").input(0).unwrap();
    assert_eq!(graph.constant_value(table).unwrap().to_matrix().unwrap()[[3, 1]], 103.0);
    assert_eq!((find_sites(&graph)[0].products[0].weight, graph.weight_bytes()), (table, 3200));
}

/// Two branches that multiply by one outer weight. The cached one may lack the causal mask.
fn two_branches(condition: &str, masks_steps: bool) -> Model {
    model(14, DataType::F32, |graph, _| {
        graph.add_input("input_ids", tokens(DataType::I64));
        graph.add_input("attention_mask", tokens(DataType::I64));
        graph.constant("weight", counting(8, 8));
        branches(graph, condition, |inner, x, cached| {
            let weight = inner.value_named("weight");
            let mut scores =
                inner.op("MatMul", if cached { "step" } else { "prompt" }, [x, weight], []);
            if masks_steps || !cached {
                scores = inner.op("Trilu", "mask", [scores], []);
            }
            inner.op("Softmax", "softmax", [scores], [])
        })
    })
}

#[test]
fn a_merged_decoder_becomes_its_cached_branch() {
    let graph = normalized(two_branches("use_cache_branch", true)).graph;
    assert_eq!(operators(&graph), ["MatMul", "Trilu", "Softmax", "Identity"]);
    assert_eq!((only(&graph, "MatMul").name.as_str(), graph.weight_bytes()), ("step", 256));
    assert!(graph.inputs().iter().all(|input| graph.value(*input).name() != "use_cache_branch"));
}

#[test]
fn a_cached_branch_traced_without_a_causal_mask_gets_one() {
    let graph = normalized(two_branches("use_cache_branch", false)).graph;
    assert_eq!(graph.producer(only(&graph, "Softmax").input(0).unwrap()).unwrap().op_type, "Where");
}

#[test]
fn products_in_any_other_branch_are_refused() {
    assert!(refusal(two_branches("flag", true)).contains("If node `choice`"));
}
