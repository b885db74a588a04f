use ortq_graph::{Attribute, DataType, Dim, Graph, Model, Tensor, TensorType};
use ortq_runtime::{
    Decoder, Keep, Provider, Runtime, Session, SessionOptions, optimized_nodes, prompt_feeds,
};
use ortq_testing::TinyModel;

use crate::support::{assert_fails, exported, largest_difference, options, runtime};
use crate::table::{op, save};

const WIDTH: usize = 64;

/// u8 activations times s8 weights of 127, where pairs of products overflow 16 bits.
fn signed_matmul(transposed: bool, zero_points: bool) -> Graph {
    let mut graph = Graph::new("matmul");
    let rows = TensorType::new(
        DataType::F32,
        [Dim::named("batch"), Dim::named("tokens"), Dim::Fixed(WIDTH)],
    );
    let x = graph.add_input("x", rows.clone());
    let (scale, zero) = (
        graph.constant("scale", Tensor::scalar(1f32)),
        graph.constant("zero", Tensor::scalar(0u8)),
    );
    let integers = op(&mut graph, "QuantizeLinear", [x, scale, zero]);
    let x = op(&mut graph, "DequantizeLinear", [integers, scale, zero]);
    let mut weight = graph.constant(
        "weight",
        Tensor::from_values([WIDTH, WIDTH], vec![127i8; WIDTH * WIDTH]).unwrap(),
    );
    if transposed {
        weight = op(&mut graph, "Transpose", [weight]);
    }
    let scales = graph.constant("scales", Tensor::vector([0.5f32; WIDTH]));
    let zeros = zero_points.then(|| graph.constant("zeros", Tensor::vector([0i8; WIDTH])));
    let weight = graph.op(
        "DequantizeLinear",
        "weight",
        [weight, scales].into_iter().chain(zeros),
        [("axis", Attribute::Int(1))],
    );
    let y = graph.op("MatMul", "projection", [x, weight], []);
    graph.add_output(y, "y", rows).unwrap();
    graph
}

#[test]
fn signed_weights_compute_exactly_on_an_integer_kernel() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    for (transposed, zero_points) in [(false, true), (true, true), (false, false), (true, false)] {
        save(signed_matmul(transposed, zero_points), &path);
        let feeds =
            [("x".into(), Tensor::from_values([1, 2, WIDTH], vec![255f32; 2 * WIDTH]).unwrap())];
        let outputs = Session::open(&runtime(), &path, &options()).unwrap().run(&feeds).unwrap();
        assert_eq!(
            outputs[0].1.to_f32().unwrap(),
            [255.0 * 127.0 * 0.5 * WIDTH as f32; 2 * WIDTH],
            "{transposed} {zero_points}"
        );

        let nodes = optimized_nodes(&runtime(), &path, &options(), &folder).unwrap();
        let matmul = nodes.iter().find(|node| node.outputs == ["y"]).unwrap();
        assert_eq!(
            (matmul.op_type.as_str(), matmul.name.as_str()),
            ("MatMulIntegerToFloat", "projection")
        );
    }
    let as_written = optimized_nodes(
        &runtime(),
        &path,
        &SessionOptions { unoptimized: true, ..options() },
        &folder,
    )
    .unwrap();
    assert!(as_written.iter().any(|node| node.op_type == "MatMul"));
}

#[test]
fn tensors_of_any_type_pass_through_and_extra_feeds_are_skipped() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let (mut graph, mut feeds) = (Graph::new("copies"), Vec::new());
    for (dtype, length) in
        [(DataType::BOOL, 3), (DataType::F16, 3), (DataType::I64, 2), (DataType::F32, 0)]
    {
        let input = graph.add_input(&dtype.to_string(), TensorType::any_shape(dtype));
        let output = op(&mut graph, "Identity", [input]);
        graph.add_output(output, &format!("{dtype} copy"), TensorType::any_shape(dtype)).unwrap();
        let bytes: Vec<u8> =
            [1, 0, 1].into_iter().cycle().take(length * dtype.bits().unwrap() / 8).collect();
        feeds.push((dtype.to_string(), Tensor::from_bytes(dtype, [length], bytes).unwrap()));
    }
    save(graph, &path);
    feeds.push(("unused".into(), Tensor::scalar(1f32)));
    let mut session =
        Session::open(&runtime(), &path, &SessionOptions { one_shot: true, ..options() }).unwrap();
    let outputs = session.run(&feeds).unwrap();
    assert_eq!(outputs.len(), 4);
    for ((_, fed), (_, given)) in feeds.iter().zip(outputs) {
        assert_eq!(
            (given.dtype(), given.dims(), given.bytes().unwrap()),
            (fed.dtype(), fed.dims(), fed.bytes().unwrap())
        );
    }
    assert_fails(session.run(&[("bool".into(), Tensor::vector([1f32]))]), "data type");
}

#[test]
fn prompt_feeds_give_a_session_the_decoders_logits() {
    let folder = exported(TinyModel::default());
    let path = folder.path().join("onnx/model.onnx");
    let feeds = prompt_feeds(&Model::load(&path).unwrap().graph, &[5, 6, 7], None).unwrap();
    let outputs = Session::open(&runtime(), &path, &options()).unwrap().run(&feeds).unwrap();
    let (_, logits) = outputs.iter().find(|(name, _)| name == "logits").unwrap();
    let expected = Decoder::open(&runtime(), &path, &options())
        .unwrap()
        .logits(&[5, 6, 7], Keep::All)
        .unwrap();
    assert!(largest_difference(&logits.to_f32().unwrap(), expected.as_slice()) < 1e-6);
}

#[test]
fn cuda_never_becomes_the_cpu_in_silence() {
    let cuda = SessionOptions { provider: Provider::Cuda, ..options() };
    assert_fails(
        Decoder::open(&runtime(), exported(TinyModel::default()), &cuda),
        "cannot run on CUDA",
    );
}

#[test]
fn a_process_keeps_its_one_library() {
    let runtime = runtime();
    assert!(runtime.version().starts_with("1."));
    assert_eq!(std::env::var("ORT_DISABLE_TELEMETRY").unwrap(), "1");
    assert!(Runtime::load_with(Some(runtime.library()), Provider::Cpu, &|_| {}).is_ok());
    assert_fails(
        Runtime::load_with(Some("other.so".as_ref()), Provider::Cpu, &|_| {}),
        "already uses",
    );
}
