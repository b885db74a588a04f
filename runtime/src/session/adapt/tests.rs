use ortq_graph::{DataType, Dim, Granularity, Node, QuantizedWeight, Tensor, TensorType};
use ortq_testing::TinyModel;
use tempfile::TempDir;

use super::*;
use crate::session::{builder, commit, values};
use crate::{Decoder, Keep, Runtime, Session};

/// The processor runs float16 attention too, so the graph that CUDA would get is checked here.
#[test]
fn attention_adapted_for_cuda_gives_the_same_logits_with_or_without_a_narrow_cache() {
    let folder = TempDir::new().unwrap();
    TinyModel::default().write_onnx(folder.path());
    let (runtime, tokens) = (Runtime::load().unwrap(), [5, 9, 13, 7, 21, 3]);
    let open = |path: &Path| Decoder::open(&runtime, path, &SessionOptions::default()).unwrap();
    let mut float = open(folder.path());
    let expected = float.logits(&tokens, Keep::Last).unwrap();
    for (with_cache, dtype) in [(true, DataType::F16), (false, DataType::F32)] {
        let model = Model::load(&float.files().graph).unwrap();
        let adapted = Adapted::for_provider(model, Provider::Cuda, with_cache).unwrap();
        assert!(adapted.graph.float32_attention().is_empty());
        let past = adapted.graph.value(adapted.graph.find_value("past_key_values.0.key").unwrap());
        assert_eq!(past.tensor_type().unwrap().dtype, dtype);
        let path = folder.path().join("narrow.onnx");
        adapted.rewritten.unwrap().model.save(&path).unwrap();

        let mut decoder = open(&path);
        let mut cache = decoder.cache(8);
        decoder.feed(&mut cache, &tokens[..5], Keep::Last).unwrap();
        let logits = decoder.feed(&mut cache, &tokens[5..], Keep::Last).unwrap();
        let errors: Vec<_> =
            logits.last().iter().zip(expected.last()).map(|(a, b)| (a - b).abs()).collect();
        assert!(
            errors.iter().all(|error| *error < 0.02) && errors.iter().any(|error| *error > 0.0),
            "{errors:?}"
        );
    }
}

#[test]
fn on_cuda_static_matmuls_become_weight_only() {
    let (integers, input) = ([3i8, -7, 100, 20], [0.31f32, -5.0]);
    let mut graph = Graph::new("static");
    let matrix = TensorType::new(DataType::F32, [Dim::Fixed(1), Dim::Fixed(2)]);
    let x = graph.add_input("x", matrix.clone());
    // The scale is so coarse, and the range so small, that any rounding left in the graph shows.
    let activations =
        [graph.quantize_activation("one", x, 0.2, 3), graph.quantize_in_two_terms("two", x, 0.01)];
    for (name, activation) in ["one_term", "two_terms"].into_iter().zip(activations) {
        let weight = QuantizedWeight {
            integers: graph
                .constant("integers", Tensor::from_values([2, 2], integers.to_vec()).unwrap()),
            scales: graph.constant("scales", Tensor::vector([0.5f32, 0.25])),
            zero_points: None,
            granularity: Granularity::Column,
        };
        let weight = graph.dequantize_weight(name, weight);
        let product = graph.op("MatMul", &format!("{name}/product"), [activation, weight], []);
        if name == "two_terms" {
            graph.add_two_terms(graph.value(product).producer().unwrap()).unwrap();
        }
        graph.add_output(product, name, matrix.clone()).unwrap();
    }
    assert!(adapt_for_cuda(&mut graph).unwrap());
    assert_eq!(graph.nodes().count(), 4);

    let options = SessionOptions { unoptimized: true, ..SessionOptions::default() };
    let mut session =
        Session::of_model(&Runtime::load().unwrap(), Model::new(graph), &options).unwrap();
    let feeds = [("x".to_owned(), Tensor::from_values([1, 2], input.to_vec()).unwrap())];
    let expected = [0.5 * (0.31 * 3.0 - 5.0 * 100.0), 0.25 * (0.31 * -7.0 - 5.0 * 20.0)];
    for (name, output) in session.run(&feeds).unwrap() {
        let mut errors =
            output.to_f32().unwrap().into_iter().zip(expected).map(|(a, b)| (a - b).abs());
        assert!(errors.all(|error| error < 1e-3), "{name}");
    }
}

const WIDTH: usize = 512;

/// Loads a file that adds ones to its input, as `rewrite` changes it. Gives the first sum of zeros,
/// and why the rewritten graph did not run.
fn run_rewritten(path: &Path, rewrite: impl Fn(&mut Graph)) -> (f32, Option<String>) {
    let (runtime, options) = (Runtime::load().unwrap(), SessionOptions::default());
    let mut model = Model::load(path).unwrap();
    let graph = model.graph.clone();
    rewrite(&mut model.graph);
    let builder = builder(&runtime, &graph, &options).unwrap();
    let rewritten = Some(Rewritten { model, operators: None, is_optional: true });
    let adapted = Adapted { graph, rewritten, fallback: None };
    let mut loaded = commit(builder, adapted, path, &Default::default()).unwrap();
    let x = values::from_tensor(&Tensor::vector([0f32; WIDTH])).unwrap();
    let outputs = loaded.session.run(vec![("x", x)]).unwrap();
    (outputs["y"].try_extract_tensor::<f32>().unwrap().1[0], loaded.fallback)
}

fn write_adder(path: &Path) {
    let mut graph = Graph::new("adder");
    let row = TensorType::new(DataType::F32, [Dim::Fixed(WIDTH)]);
    let x = graph.add_input("x", row.clone());
    let ones = graph.constant("ones", Tensor::vector([1f32; WIDTH]));
    let y = graph.op("Add", "add", [x, ones], []);
    graph.add_output(y, "y", row).unwrap();
    Model::new(graph).save(path).unwrap();
}

fn add_twos(graph: &mut Graph) {
    let twos = graph.constant("twos", Tensor::vector([2f32; WIDTH]));
    graph.insert_after(graph.outputs()[0], Node::new("Add", "more").with_inputs([twos])).unwrap();
}

#[test]
fn a_rewritten_graph_reads_stored_weights_where_they_lie_and_holds_new_ones() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.onnx");
    write_adder(&path);
    assert_eq!(run_rewritten(&path, add_twos), (3.0, None));

    assert!(Model::load(&path).unwrap().linked().unwrap().bytes.len() < WIDTH);
}

#[test]
#[cfg(unix)]
fn a_rewritten_graph_loads_from_a_snapshot_of_links() {
    let folder = TempDir::new().unwrap();
    let [blobs, snapshot] = ["blobs", "snapshot"].map(|name| folder.path().join(name));
    [&blobs, &snapshot].map(std::fs::create_dir).into_iter().for_each(Result::unwrap);
    write_adder(&blobs.join("model.onnx"));
    for (name, blob) in [("model.onnx", "a1"), ("model.onnx_data", "b2")] {
        std::fs::rename(blobs.join(name), blobs.join(blob)).unwrap();
        std::os::unix::fs::symlink(blobs.join(blob), snapshot.join(name)).unwrap();
    }
    assert_eq!(run_rewritten(&snapshot.join("model.onnx"), add_twos), (3.0, None));
}

#[test]
fn a_refused_rewrite_gives_way_to_the_file_and_the_reason_is_kept() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.onnx");
    write_adder(&path);
    let (sum, fallback) = run_rewritten(&path, |graph| {
        graph.insert_after(graph.outputs()[0], Node::new("NoSuchOperator", "odd")).unwrap();
    });
    assert_eq!(sum, 1.0);
    assert!(fallback.unwrap().contains("NoSuchOperator"));
}
