use ortq_evaluate::Kernels;
use ortq_graph::{
    DataType, Dim, Granularity, Graph, Model, QuantizedWeight, Tensor, TensorType, ValueId,
};
use ortq_runtime::{Runtime, SessionOptions, optimized_nodes};

const WIDTH: usize = 32;

fn weight(graph: &mut Graph, name: &str, fill: u8) -> ValueId {
    let weight = QuantizedWeight {
        integers: graph.constant(
            name,
            Tensor::from_values([WIDTH, WIDTH], vec![fill; WIDTH * WIDTH]).unwrap(),
        ),
        scales: graph.constant(&format!("{name}/scales"), Tensor::vector([0.1f32; WIDTH])),
        zero_points: Some(graph.constant(&format!("{name}/zeros"), Tensor::vector([128u8; WIDTH]))),
        granularity: Granularity::Column,
    };
    graph.dequantize_weight(name, weight)
}

#[test]
fn written_matmuls_are_counted_against_the_kernels_that_run() {
    let mut graph = Graph::new("MatMuls");
    let rows = TensorType::new(
        DataType::F32,
        [Dim::named("batch"), Dim::named("tokens"), Dim::Fixed(WIDTH as _)],
    );
    let mut x = graph.add_input("x", rows.clone());
    for (name, is_static) in [("a", true), ("b", false), ("c", true)] {
        x = graph.op("Tanh", &format!("{name}/tanh"), [x], []);
        if is_static {
            x = graph.quantize_activation(&format!("{name}/input"), x, 0.1, 128);
        }
        let weight = weight(&mut graph, name, name.as_bytes()[0]);
        x = graph.op("MatMul", &format!("{name}/MatMul"), [x, weight], []);
    }
    let float = graph.constant(
        "float",
        Tensor::from_values([WIDTH, WIDTH], vec![0.5f32; WIDTH * WIDTH]).unwrap(),
    );
    let y = graph.op("MatMul", "float/MatMul", [x, float], []);
    graph.add_output(y, "y", rows).unwrap();
    let (model, folder) = (Model::new(graph), tempfile::tempdir().unwrap());
    let path = folder.path().join("model.onnx");
    model.save(&path).unwrap();

    let count = |unoptimized| {
        let options = SessionOptions { threads: Some(1), unoptimized, ..SessionOptions::default() };
        Kernels::count(
            &model.graph,
            &optimized_nodes(&Runtime::load().unwrap(), &path, &options, &folder).unwrap(),
        )
    };
    let fused = count(false);
    assert_eq!(
        fused,
        Kernels { static_written: 2, integer: 2, weight_only_written: 1, matmul_nbits: 1 }
    );
    assert_eq!((fused.unfused(), count(true).unfused()), (0, 3));
}
