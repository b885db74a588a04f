use half::f16;
use ortq_graph::{
    Attribute, DataType, Granularity, Graph, MatMulForm, Node, QuantizedMatMul, QuantizedWeight,
    Scaling, Tensor, TensorType, ValueId,
};

fn with_input() -> (Graph, ValueId) {
    let mut graph = Graph::new("layer");
    let x = graph.add_input("x", TensorType::any_shape(DataType::F32));
    (graph, x)
}

fn zeros(graph: &mut Graph, dtype: DataType, dims: &[usize]) -> ValueId {
    let bytes = vec![0; dims.iter().product::<usize>() * dtype.bits().unwrap() / 8];
    graph.constant("stored", Tensor::from_bytes(dtype, dims, bytes).unwrap())
}

/// Dequantizes a `[4, 6]` weight by column.
fn dequantized(graph: &mut Graph, integers: ValueId) -> ValueId {
    let scales = graph.constant("scales", Tensor::vector([0.5f32; 6]));
    let weight =
        QuantizedWeight { integers, scales, zero_points: None, granularity: Granularity::Column };
    graph.dequantize_weight("w", weight)
}

fn weight(graph: &mut Graph) -> ValueId {
    let integers = zeros(graph, DataType::I8, &[4, 6]);
    dequantized(graph, integers)
}

fn only(graph: &Graph) -> QuantizedMatMul<'_> {
    let mut found = QuantizedMatMul::all(graph);
    assert_eq!(found.len(), 1);
    found.remove(0)
}

fn static_layer() -> (Graph, ValueId) {
    let (mut graph, x) = with_input();
    let (rounded, weight) = (graph.quantize_activation("a", x, 0.25, 100), weight(&mut graph));
    graph.op("MatMul", "layer", [rounded, weight], []);
    (graph, x)
}

#[test]
fn a_static_layer_is_described_whole() {
    let (graph, x) = static_layer();
    let found = QuantizedMatMul::at(&graph, only(&graph).id).unwrap();
    assert!(found.form == MatMulForm::MatMul && found.multiplies_integers());

    let (activation, weight) = (found.activation.unwrap(), found.weight);
    let quantizer = activation.static_quantizer().unwrap();
    assert_eq!((quantizer.input, quantizer.scale, quantizer.zero_point), (x, 0.25, 100));
    assert_eq!((activation.dtype(), activation.scaling), (Some(DataType::U8), Scaling::PerTensor));
    assert!(activation.stored().is_none());
    assert!(weight.is_plain_qdq() && weight.zero_points.is_none());
    assert_eq!((weight.dtype(), weight.bits()), (Some(DataType::I8), Some(8)));
    assert_eq!(weight.granularity(), Some(Granularity::Column));
    assert_eq!(weight.dequantizer().unwrap().1.name, "w/dequantize");
}

#[test]
fn a_tied_blockwise_weight_is_found_behind_its_transpose_and_cast() {
    let (mut graph, x) = with_input();
    let table = zeros(&mut graph, DataType::I4, &[6, 4]);
    let scales = graph.scales("scales", Tensor::from_values([6, 2], vec![f16::ONE; 12]).unwrap());
    let shape = graph.constant("shape", Tensor::vector([2i64, 6]));
    let fill = Attribute::Tensor(Tensor::from_bytes(DataType::I4, [1], vec![0]).unwrap());
    let weight = QuantizedWeight {
        integers: graph.op("Transpose", "table", [table], []),
        scales: graph.op("Transpose", "scales", [scales], []),
        zero_points: Some(graph.op("ConstantOfShape", "zeros", [shape], [("value", fill)])),
        granularity: Granularity::Block(2),
    };
    let weight = graph.dequantize_weight("w", weight);
    graph.op("MatMul", "head", [x, weight], []);

    assert!(!only(&graph).multiplies_integers());
    let weight = only(&graph).weight;
    assert_eq!((weight.bits(), weight.granularity()), (Some(4), Some(Granularity::Block(2))));
    assert_eq!(weight.integers.matrix().unwrap().shape(), (4, 6));
    let scales = weight.scales.unwrap();
    assert_eq!((scales.dtype(), scales.matrix().unwrap().shape()), (Some(DataType::F32), (2, 6)));
    assert!(weight.zero_points.unwrap().is_zero_fill() && !scales.is_zero_fill());
}

#[test]
fn each_integer_operator_gives_its_weight_and_scales() {
    // The positions of the weight and its scales, from each operator's specification.
    for (op_type, weight, scales, has_activation) in [
        ("MatMulInteger", 1, None, true),
        ("MatMulIntegerToFloat", 1, Some(3), true),
        ("DynamicQuantizeMatMul", 1, Some(2), false),
        ("QLinearMatMul", 3, Some(4), true),
        ("QGemm", 3, Some(4), true),
        ("QAttention", 1, Some(4), true),
    ] {
        let mut graph = Graph::new("layer");
        let inputs = [(); 8].map(|()| zeros(&mut graph, DataType::I8, &[4, 6]));
        graph.op(op_type, "layer", inputs, []);
        let found = only(&graph);
        assert!(found.multiplies_integers() && !found.is_qdq(), "{op_type}");
        assert_eq!(found.activation.is_some(), has_activation, "{op_type}");
        assert_eq!(found.weight.integers.source, inputs[weight], "{op_type}");
        let found_scales = found.weight.scales.map(|scales| scales.source);
        assert_eq!(found_scales, scales.map(|slot: usize| inputs[slot]), "{op_type}");
    }
}

#[test]
fn matmul_nbits_has_the_width_of_its_attribute() {
    let (mut graph, x) = with_input();
    let packed = zeros(&mut graph, DataType::U8, &[6, 1, 8]);
    let scales = zeros(&mut graph, DataType::F32, &[6]);
    let attributes = [("bits", Attribute::Int(2)), ("block_size", Attribute::Int(32))];
    graph.op("MatMulNBits", "layer", [x, packed, scales], attributes);
    let found = only(&graph);
    assert_eq!((found.form, found.weight.bits()), (MatMulForm::NBits, Some(2)));
    assert_eq!(found.weight.granularity(), Some(Granularity::Block(32)));
}

#[test]
fn a_branch_finds_a_weight_that_the_outer_graph_dequantizes() {
    let (mut graph, x) = with_input();
    let weight = weight(&mut graph);
    let mut branch = Graph::new("branch");
    let inputs = [x, weight].map(|outer| branch.value_named(graph.value(outer).name()));
    branch.op("Gemm", "layer", inputs, []);
    graph.op("If", "choice", [x], [("then_branch", Attribute::Graph(Box::new(branch)))]);

    let found = only(&graph);
    assert_eq!((found.graph.name.as_str(), found.form), ("branch", MatMulForm::Gemm));
    assert_eq!(found.weight.stored().unwrap().dims(), [4, 6]);
}

#[test]
fn a_weight_that_is_rounded_at_run_time_has_its_quantizers_type() {
    let (mut graph, x) = with_input();
    let float = zeros(&mut graph, DataType::F32, &[4, 6]);
    let [scale, zero] = [DataType::F32, DataType::I8].map(|dtype| zeros(&mut graph, dtype, &[]));
    let integers = graph.op("QuantizeLinear", "round", [float, scale, zero], []);
    let weight = dequantized(&mut graph, integers);
    graph.op("MatMul", "layer", [x, weight], []);

    let weight = only(&graph).weight;
    assert_eq!(weight.dtype(), Some(DataType::I8));
    assert_eq!(weight.stored().unwrap().dtype(), DataType::F32);
    assert!(weight.integers.matrix().is_none());
}

#[test]
fn what_is_not_a_quantized_matmul_is_declined() {
    let (mut graph, x) = with_input();
    let (rounded, weight) = (graph.quantize_activation("a", x, 0.25, 100), weight(&mut graph));
    let float = zeros(&mut graph, DataType::F32, &[4, 6]);
    graph.op("MatMul", "float weight", [rounded, float], []);
    graph.op("Mul", "other operator", [rounded, weight], []);
    graph.op("MatMul", "one input", [weight], []);
    let changed = graph.op("Relu", "changed", [weight], []);
    graph.op("MatMul", "computed weight", [rounded, changed], []);
    let [y, cycle] = ["y", "cycle"].map(|name| graph.add_value(name));
    let foreign = Node::new("MatMul", "other domain").in_domain("example");
    graph.add_node(foreign.with_inputs([rounded, weight]).with_outputs([y])).unwrap();
    graph.add_node(Node::new("Identity", "").with_inputs([cycle]).with_outputs([cycle])).unwrap();
    graph.op("MatMul", "cyclic weight", [rounded, cycle], []);
    assert_eq!(QuantizedMatMul::all(&graph).len(), 0);
}

#[test]
fn a_weight_that_is_changed_on_the_way_is_not_taken_as_stored() {
    let (mut graph, x) = with_input();
    let integers = zeros(&mut graph, DataType::I8, &[4, 6]);
    let unswapped = graph.op("Transpose", "t", [integers], [("perm", Attribute::Ints(vec![0, 1]))]);
    let weight = dequantized(&mut graph, unswapped);
    let narrow = graph.op("Cast", "narrow", [weight], [("to", Attribute::Int(10))]);
    graph.op("MatMul", "layer", [x, narrow], []);
    let weight = only(&graph).weight;
    assert!(!weight.is_plain_qdq() && weight.integers.matrix().is_none());
    assert_eq!(weight.steps()[0].name, "narrow");

    let (mut graph, _) = static_layer();
    graph.set_inputs(vec![graph.find_value("stored").unwrap()]);
    let overridable = only(&graph).weight;
    assert!(overridable.stored().is_none() && overridable.dtype() == Some(DataType::I8));
}

#[test]
fn only_one_unsigned_grid_on_both_sides_is_a_static_quantizer() {
    for (slot, tensor) in [
        (1, Tensor::scalar(0.5f32)),
        (1, Tensor::vector([0.25f32; 4])),
        (2, Tensor::scalar(101u8)),
        (2, Tensor::scalar(100i8)),
    ] {
        let (mut graph, _) = static_layer();
        let (dequantizer, _) = only(&graph).activation.unwrap().dequantizer().unwrap();
        let other = graph.constant("other", tensor.clone());
        graph.set_input(dequantizer, slot, other);
        assert_eq!(only(&graph).activation.unwrap().static_quantizer(), None, "{tensor:?}");
    }
}
