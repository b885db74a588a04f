mod layers;

use ortq_graph::{DataType, Dim, Granularity, Graph, QuantizedWeight, Tensor, TensorType};
use ortq_kernels::{SupportedKernel, supported_kernels};

use super::*;
use crate::session::adapt::Rewritten;
use crate::session::{Adapted, builder, commit, saturation, values};
use crate::{Runtime, Session, SessionOptions};

const INPUTS: usize = 72;
const OUTPUTS: usize = 40;

#[derive(Clone, Copy, Debug)]
struct Form {
    dtype: DataType,
    is_static: bool,
    granularity: Granularity,
    zero_points: bool,
    /// As a head is: transposed, centred and biased.
    tied: bool,
    two_terms: bool,
}

const USUAL: Form = Form {
    dtype: DataType::U8,
    is_static: true,
    granularity: Granularity::Column,
    zero_points: true,
    tied: false,
    two_terms: false,
};

fn integers(dtype: DataType, dims: &[usize]) -> Tensor {
    let length = dims.iter().product::<usize>() * dtype.bits().unwrap() / 8;
    let bytes: Vec<u8> = (0..length).map(|index| (index * index * 89 % 251) as u8).collect();
    Tensor::from_bytes(dtype, dims, bytes).unwrap()
}

fn centre(form: Form) -> Vec<f32> {
    (0..INPUTS).map(|index| if form.tied { (index % 5) as f32 } else { 0.0 }).collect()
}

fn model(form: Form) -> Model {
    let mut graph = Graph::new("matmul");
    let rows = |width| TensorType::new(DataType::F32, [Dim::named("rows"), Dim::Fixed(width)]);
    let mut x = graph.add_input("x", rows(INPUTS));
    if form.tied {
        let centre = graph.constant("centre", Tensor::vector(centre(form)));
        x = graph.op("Sub", "centred", [x, centre], []);
    }
    if form.two_terms {
        x = graph.quantize_in_two_terms("a", x, 0.83);
    } else if form.is_static {
        x = graph.quantize_activation("a", x, 0.75, 100);
    }
    let by_block = match form.granularity {
        Granularity::Column => vec![OUTPUTS],
        Granularity::Block(size) => vec![INPUTS.div_ceil(size), OUTPUTS],
    };
    let scales = (0..by_block.iter().product()).map(|index: usize| (index % 7 + 1) as f32 / 64.0);
    let scales = Tensor::from_values(by_block.clone(), scales.collect()).unwrap();
    let stored = if form.tied { [OUTPUTS, INPUTS] } else { [INPUTS, OUTPUTS] };
    let stored = graph.constant("w", integers(form.dtype, &stored));
    let weight = QuantizedWeight {
        integers: if form.tied { graph.op("Transpose", "t", [stored], []) } else { stored },
        scales: graph.scales("scales", scales),
        zero_points: form.zero_points.then(|| graph.constant("z", integers(form.dtype, &by_block))),
        granularity: form.granularity,
    };
    let weight = graph.dequantize_weight("w", weight);
    let mut y = graph.op("MatMul", "matmul", [x, weight], []);
    if form.two_terms {
        graph.add_two_terms(graph.value(y).producer().unwrap()).unwrap();
    }
    if form.tied {
        let bias: Vec<_> = (0..OUTPUTS).map(|index| index as f32).collect();
        let bias = graph.constant("bias", Tensor::vector(bias));
        y = graph.op("Add", "biased", [y, bias], []);
    }
    graph.add_output(y, "y", rows(OUTPUTS)).unwrap();
    Model::new(graph)
}

/// Each block of 32 holds 127 and only integers, so rounding it by its extreme loses nothing.
fn feeds(form: Form) -> [(String, Tensor); 1] {
    let x = |index: usize| if (index % INPUTS).is_multiple_of(32) { 127 } else { index * 37 % 255 };
    let x = (0..6 * INPUTS).map(|index| x(index) as f32 - if x(index) > 127 { 255.0 } else { 0.0 });
    let x = x.zip(centre(form).into_iter().cycle()).map(|(x, centre)| x + centre);
    [("x".to_owned(), Tensor::from_values([6, INPUTS], x.collect()).unwrap())]
}

fn on_kernel(runtime: &Runtime, form: Form, kernel: SupportedKernel) -> Vec<f32> {
    let options = SessionOptions { threads: Some(2), ..SessionOptions::default() };
    let mut model = model(form);
    let operators =
        install(&mut model, Choice { kernel, with_signed: true }, options.threads).unwrap();
    model.graph.prune();
    assert_eq!((model.graph.nodes().count(), model.graph.weight_bytes()), (1, 0));
    let builder = builder(runtime, &model.graph, &options).unwrap();
    let graph = model.graph.clone();
    let rewritten = Some(Rewritten { model, operators, is_optional: false });
    let adapted = Adapted { graph, rewritten, fallback: None };
    let mut loaded = commit(builder, adapted, "unread.onnx".as_ref(), &Default::default()).unwrap();
    let [(name, x)] = feeds(form);
    let outputs = loaded.session.run(vec![(name, values::from_tensor(&x).unwrap())]).unwrap();
    outputs["y"].try_extract_tensor::<f32>().unwrap().1.to_vec()
}

#[test]
fn every_stored_form_gives_what_the_unfused_graph_gives() {
    let (runtime, folder) = (Runtime::load().unwrap(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model.onnx");
    let bytes = [DataType::U8, DataType::I8];
    let kinds = bytes.map(|dtype| (dtype, Granularity::Column)).into_iter();
    let blockwise = bytes.into_iter().chain([DataType::U4, DataType::I4]);
    let kinds = kinds.chain(blockwise.map(|dtype| (dtype, Granularity::Block(32))));
    for (dtype, granularity) in kinds {
        let is_static = granularity == Granularity::Column;
        let plain = [(false, false, false), (true, false, false), (true, true, false)];
        let in_two_terms = [(true, false, true), (true, true, true)].into_iter();
        for (zero_points, tied, two_terms) in
            plain.into_iter().chain(in_two_terms.filter(|_| is_static))
        {
            let form = Form { dtype, is_static, granularity, zero_points, tied, two_terms };
            model(form).save(&path).unwrap();
            let as_written = SessionOptions { unoptimized: true, ..SessionOptions::default() };
            let expected = Session::open(&runtime, &path, &as_written).unwrap().run(&feeds(form));
            let expected = expected.unwrap()[0].1.to_f32().unwrap();
            let limit = 1e-5 * expected.iter().fold(0.0f32, |most, y| most.max(y.abs()));
            for kernel in supported_kernels() {
                let found = on_kernel(&runtime, form, kernel);
                assert_eq!(found.len(), expected.len());
                let agree = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < limit);
                assert!(agree, "{kernel:?}, {form:?}");
            }
        }
    }
}

#[test]
fn other_forms_are_left_alone() {
    let kernel = supported_kernels().next().unwrap();
    let is_left = |mut model: Model, with_signed| {
        install(&mut model, Choice { kernel, with_signed }, None).unwrap().is_none()
    };
    let signed = Form { dtype: DataType::I8, ..USUAL };
    assert!(!is_left(model(USUAL), false) && !is_left(model(signed), true));
    assert!(is_left(model(signed), false));
    for form in [
        Form { dtype: DataType::U4, ..USUAL },
        Form { is_static: false, ..USUAL },
        Form { granularity: Granularity::Block(32), ..USUAL },
        Form { is_static: false, granularity: Granularity::Block(16), ..USUAL },
    ] {
        assert!(is_left(model(form), true), "{form:?}");
    }
    for (name, tensor) in [
        ("a/scale", Tensor::vector([1f32; INPUTS])),
        ("a/zero_point", Tensor::scalar(0i8)),
        ("scales", Tensor::vector([1f32; 3])),
        ("z", Tensor::vector([0i8; OUTPUTS])),
    ] {
        let mut model = model(USUAL);
        model.graph.set_initializer(model.graph.find_value(name).unwrap(), tensor);
        assert!(is_left(model, true), "{name}");
    }
}

#[test]
fn a_kernel_is_forced_by_name_and_another_name_lists_those_that_work() {
    for kernel in supported_kernels() {
        let choice = Choice::forced(kernel.name().as_ref()).unwrap();
        assert_eq!((choice.kernel.name(), choice.with_signed), (kernel.name(), true));
    }
    let error = Choice::forced("avx3".as_ref()).unwrap_err().to_string();
    assert!(
        error.starts_with("ORTQ_KERNEL must be one of") && error.ends_with("scalar"),
        "{error}"
    );
}

#[test]
fn stock_kernels_get_the_file_itself() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    model(USUAL).save(&path).unwrap();
    let is_rewritten = |stock_kernels| {
        let options = SessionOptions { stock_kernels, ..SessionOptions::default() };
        Adapted::for_decoder(&path, &options).unwrap().rewritten.is_some()
    };
    assert!(!is_rewritten(true));
    assert_eq!(is_rewritten(false), ortq_kernels::best_kernel().is_some());
}

#[test]
fn only_static_signed_weights_can_saturate() {
    let signed = Form { dtype: DataType::I8, ..USUAL };
    let weight_only = Form { is_static: false, granularity: Granularity::Block(32), ..signed };
    let found = [signed, Form { tied: true, ..signed }, USUAL, weight_only]
        .map(|form| saturation::multiplies_signed_integers(&model(form).graph));
    assert_eq!(found, [true, true, false, false]);
}
