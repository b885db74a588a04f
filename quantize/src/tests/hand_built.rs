//! Graph forms that other exporters write, and structures under which a transform must decline.

use ndarray::{Array1, Array2};
use ortq_graph::{Attribute, DataType, Dim, Graph, Model, Tensor, TensorType, ValueId, names};
use serde_json::json;

use super::bench::{Bench, samples};
use super::transforms::everything;
use crate::Calibration;
use crate::math::testing::noise;

const WIDTH: usize = 32;
const VOCABULARY: usize = 256;

#[derive(Clone, Copy, Default)]
struct Shape {
    /// The residual sum adds to the norm's output, as after a post-LayerNorm.
    post_norm: bool,
    /// The head is a second copy of the table.
    copied_head: bool,
    poisoned: bool,
}

struct Builder {
    graph: Graph,
    seed: u64,
}

impl Builder {
    fn matrix(&mut self, rows: usize, columns: usize) -> Array2<f32> {
        self.seed += 1;
        noise(rows, columns, self.seed) / (columns as f32).sqrt()
    }

    fn vector(&mut self, middle: f32, scale: f32) -> ValueId {
        let values: Array1<f32> = self.matrix(1, WIDTH).row(0).mapv(|x| middle + scale * x);
        self.graph.constant("vector", Tensor::from_array(values))
    }

    fn op(&mut self, op_type: &str, inputs: &[ValueId]) -> ValueId {
        self.graph.op(op_type, op_type, inputs.iter().copied(), [])
    }

    fn reshape(&mut self, x: ValueId, shape: &[i64]) -> ValueId {
        let shape = self.graph.constant("shape", Tensor::vector(shape));
        self.op("Reshape", &[x, shape])
    }

    /// LayerNorm in plain arithmetic, with a bias that puts the channels far from zero.
    fn norm(&mut self, x: ValueId) -> ValueId {
        let last = self.graph.constant("axes", Tensor::vector([-1i64]));
        let [two, epsilon] =
            [2.0f32, 1e-5].map(|value| self.graph.constant("scalar", Tensor::scalar(value)));
        let mean = self.op("ReduceMean", &[x, last]);
        let centred = self.op("Sub", &[x, mean]);
        let mut variance = centred;
        for (op_type, operand) in [("Pow", two), ("ReduceMean", last), ("Add", epsilon)] {
            variance = self.op(op_type, &[variance, operand]);
        }
        let deviation = self.op("Sqrt", &[variance]);
        let normalized = self.op("Div", &[centred, deviation]);
        let (gain, bias) = (self.vector(1.0, 2.0), self.vector(0.0, 12.0));
        let scaled = self.op("Mul", &[gain, normalized]);
        self.op("Add", &[scaled, bias])
    }

    /// A square, transposed and scaled Gemm on flattened tokens.
    fn gemm(&mut self, name: &str, x: ValueId) -> ValueId {
        let rows = self.reshape(x, &[-1, WIDTH as i64]);
        let mut weights = self.matrix(WIDTH, WIDTH);
        weights.row_mut(3).mapv_inplace(|w| w * 4.0);
        let (weights, bias) =
            (self.graph.constant(name, Tensor::from_array(weights)), self.vector(0.0, 1.0));
        let attributes = [
            ("transB", Attribute::Int(1)),
            ("alpha", Attribute::Float(0.5)),
            ("beta", Attribute::Float(2.0)),
        ];
        let attributes = attributes.into_iter().take(if name == "up" { 2 } else { 3 });
        let output = self.graph.op("Gemm", name, [rows, weights, bias], attributes);
        self.reshape(output, &[1, -1, WIDTH as i64])
    }
}

fn model(shape: Shape) -> Model {
    let mut b = Builder { graph: Graph::new("hand-built"), seed: 0 };
    let tokens = [Dim::Fixed(1), Dim::named("tokens")];
    let ids = b.graph.add_input(names::INPUT_IDS, TensorType::new(DataType::I64, tokens.clone()));
    let mut rows = b.matrix(VOCABULARY, WIDTH);
    if shape.poisoned {
        rows[(samples(1, 1)[0][0] as usize, 0)] = f32::NAN;
    }
    let table = b.graph.constant("table", Tensor::from_array(rows.clone()));
    let stream = b.op("Gather", &[table, ids]);
    let normed = b.norm(stream);
    let up = b.gemm("up", normed);
    let inner = b.op("Relu", &[up]);
    let down = b.gemm("down", inner);
    let stream = b.op("Add", &[if shape.post_norm { normed } else { stream }, down]);
    let normed = b.norm(stream);
    let head = match shape.copied_head {
        true => b.graph.constant("head", Tensor::from_array(rows.reversed_axes())),
        false => b.op("Transpose", &[table]),
    };
    let logits = b.graph.op("MatMul", "head", [normed, head], []);
    let declared =
        TensorType::new(DataType::F32, tokens.into_iter().chain([Dim::Fixed(VOCABULARY)]));
    b.graph.add_output(logits, names::LOGITS, declared).unwrap();
    Model::new(b.graph)
}

#[test]
fn gemms_and_spelled_out_layer_norms_take_every_transform() {
    let bench = Bench::new(model(Shape::default()));
    let (applied, _) = bench.transformed(everything());
    for name in ["rotate", "spikes", "spread", "balance"] {
        assert!(applied.iter().any(|done| done == name), "{name}");
    }
    assert!(bench.transformed(json!({"centre": true})).0.contains(&"centre".to_owned()));
    assert!(bench.transformed(json!({"smooth": true})).0.contains(&"smooth".to_owned()));
}

#[test]
fn a_gemm_with_a_bias_stays_an_integer_kernel() {
    let bench = Bench::new(model(Shape::default()));
    for preset in ["minmax", "w8a8"] {
        let quantized = bench.quantize(json!({"preset": preset, "min_static_share": 1})).model;
        assert_eq!(bench.kernels(&quantized).get("MatMulIntegerToFloat"), Some(&3), "{preset}");
        assert!(bench.kl(&quantized) < 2e-3, "{preset}");
    }
}

#[test]
fn a_post_norm_declines_the_rotation_and_keeps_factors_out_of_its_gain() {
    let bench = Bench::new(model(Shape { post_norm: true, ..Shape::default() }));
    bench.transformed(everything());
    let summary = bench.quantize(json!({"transforms": {"rotate": true}})).summary;
    let declined = summary.declined.iter().find(|declined| declined.transform == "rotate").unwrap();
    assert!(declined.reason.contains("residual stream"), "{}", declined.reason);
}

#[test]
fn a_table_that_the_source_holds_twice_is_stored_once() {
    let bench = Bench::new(model(Shape { copied_head: true, ..Shape::default() }));
    for settings in [json!({}), json!({"preset": "w4"}), json!({"exclude": ["head"]})] {
        let quantized = bench.quantize(settings.clone()).model;
        let tensors = quantized.graph.values().filter_map(|(_, value)| value.initializer());
        assert_eq!(
            tensors.filter(|tensor| tensor.element_count() == VOCABULARY * WIDTH).count(),
            1,
            "{settings}"
        );
        assert!(bench.kl(&quantized) < 0.02, "{settings}");
    }
}

#[test]
fn nan_in_the_float_model_is_an_error() {
    let bench = Bench::new(model(Shape { poisoned: true, ..Shape::default() }));
    let error = bench.quantize_with(Calibration::Samples(samples(2, 1)), json!({})).err().unwrap();
    assert!(error.to_string().contains("NaN"), "{error}");
}
