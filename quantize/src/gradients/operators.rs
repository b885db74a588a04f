//! The derivatives of the operators that a dense decoder is made of.

use ndarray::{Array2, ArrayD, Axis, IxDyn, Slice};
use ortq_graph::grouped_attention;
use ortq_graph::{MICROSOFT_DOMAIN, Node, Tensor};
use ortq_linalg::product;

use super::attention;

/// A node that has run, so that its shapes agree.
pub(super) struct Step<'a> {
    pub node: &'a Node,
    pub inputs: Vec<Option<&'a Tensor>>,
    /// The gradient by each output that has one.
    pub outputs: Vec<Option<ArrayD<f32>>>,
}

/// The gradients by a node's first inputs. `None` for a form of the operator that is not covered.
pub(super) type Gradients = Option<Vec<ArrayD<f32>>>;

pub(super) fn derivative(node: &Node) -> Option<fn(&Step) -> Gradients> {
    Some(match node.op_type.as_str() {
        "MatMul" => matmul,
        "Add" | "Sum" | "Sub" | "Mul" | "Div" => arithmetic,
        "Sigmoid" | "Tanh" | "Relu" | "Gelu" | "FastGelu" | "Sqrt" | "Pow" => function,
        "Reshape" => |step| Some(vec![step.shaped_as(0, step.gradient()?.clone())?]),
        "Split" => split,
        "ReduceMean" => mean,
        "LayerNormalization" | "SimplifiedLayerNormalization" | "RMSNormalization" => norm,
        "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => norm,
        "RotaryEmbedding" if node.domain == MICROSOFT_DOMAIN => attention::rotary,
        grouped_attention::OP_TYPE => attention::grouped,
        _ => return None,
    })
}

impl Step<'_> {
    pub(super) fn tensor(&self, index: usize) -> Option<&Tensor> {
        *self.inputs.get(index)?
    }

    pub(super) fn input(&self, index: usize) -> Option<ArrayD<f32>> {
        let tensor = self.tensor(index)?;
        ArrayD::from_shape_vec(tensor.dims(), tensor.to_f32().ok()?).ok()
    }

    /// By the first output.
    pub(super) fn gradient(&self) -> Option<&ArrayD<f32>> {
        self.outputs.first()?.as_ref()
    }

    pub(super) fn shaped_as(&self, input: usize, gradient: ArrayD<f32>) -> Option<ArrayD<f32>> {
        gradient.into_shape_clone(self.tensor(input)?.dims()).ok()
    }

    /// Adds up the gradients of all the places that an input was broadcast to.
    fn summed_to(&self, input: usize, mut gradient: ArrayD<f32>) -> Option<ArrayD<f32>> {
        let dims = self.tensor(input)?.dims();
        while gradient.ndim() > dims.len() {
            gradient = gradient.sum_axis(Axis(0));
        }
        for axis in (0..gradient.ndim()).filter(|axis| dims[*axis] == 1).map(Axis) {
            gradient = gradient.sum_axis(axis).insert_axis(axis);
        }
        Some(gradient)
    }
}

/// With the last axis as its columns.
pub(super) fn rows(array: &ArrayD<f32>) -> Option<Array2<f32>> {
    let columns = (*array.shape().last()?).max(1);
    Some(array.to_shape((array.len() / columns, columns)).ok()?.into_owned())
}

fn matmul(step: &Step) -> Gradients {
    let weights = step.tensor(1).filter(|weights| weights.dims().len() == 2)?.to_matrix().ok()?;
    let gradient = product(rows(step.gradient()?)?.view(), weights.t());
    Some(vec![step.shaped_as(0, gradient.into_dyn())?])
}

fn arithmetic(step: &Step) -> Gradients {
    let gradient = step.gradient()?;
    let each = match step.node.op_type.as_str() {
        "Sub" => vec![gradient.clone(), -gradient],
        "Mul" => vec![gradient * &step.input(1)?, gradient * &step.input(0)?],
        "Div" => {
            let (dividend, divisor) = (step.input(0)?, step.input(1)?);
            let share = gradient / &divisor;
            vec![share.clone(), -share * dividend / divisor]
        }
        _ => vec![gradient.clone(); step.inputs.len()],
    };
    each.into_iter().enumerate().map(|(input, one)| step.summed_to(input, one)).collect()
}

fn function(step: &Step) -> Gradients {
    let x = step.input(0)?;
    let slopes = match step.node.op_type.as_str() {
        "Sigmoid" => x.mapv(|x| 0.25 * (1.0 - (0.5 * x).tanh().powi(2))),
        "Tanh" => x.mapv(|x| 1.0 - x.tanh().powi(2)),
        "Relu" => x.mapv(|x| f32::from(x > 0.0)),
        "Sqrt" => x.mapv(|x| 0.5 / x.sqrt()),
        "Pow" => {
            let power = *step.input(1).filter(|power| power.len() == 1)?.first()?;
            x.mapv(|x| power * x.powf(power - 1.0))
        }
        _ if step.inputs.len() == 1 => x.mapv(gelu_slope),
        _ => return None,
    };
    Some(vec![step.shaped_as(0, slopes * step.gradient()?)?])
}

/// Of the tanh form, whose slope is within a thousandth of the exact one's.
fn gelu_slope(x: f32) -> f32 {
    let (factor, cubic) = ((2.0 / std::f32::consts::PI).sqrt(), 0.044_715);
    let tanh = (factor * (x + cubic * x.powi(3))).tanh();
    0.5 * (1.0 + tanh + x * (1.0 - tanh * tanh) * factor * (1.0 + 3.0 * cubic * x * x))
}

fn split(step: &Step) -> Gradients {
    let mut whole = ArrayD::zeros(step.tensor(0)?.dims());
    let rank = whole.ndim() as i64;
    let axis = Axis(step.node.int("axis").unwrap_or(0).checked_rem_euclid(rank)? as usize);
    let mut start = 0;
    for part in &step.outputs {
        let part = part.as_ref()?;
        let end = start + part.len_of(axis);
        whole.slice_axis_mut(axis, Slice::from(start..end)).assign(part);
        start = end;
    }
    Some(vec![whole])
}

fn mean(step: &Step) -> Gradients {
    let (dims, gradient) = (step.tensor(0)?.dims(), step.gradient()?);
    let spread = gradient.broadcast(IxDyn(dims)).filter(|_| gradient.ndim() == dims.len())?;
    Some(vec![&spread * (gradient.len() as f32 / spread.len() as f32)])
}

/// Over the last axis. One that adds its first two inputs may give out their sum too.
fn norm(step: &Step) -> Gradients {
    let kind = step.node.op_type.as_str();
    let (adds, centres) =
        (kind.starts_with("Skip"), !kind.contains("Simpl") && !kind.contains("RMS"));
    let addends = if adds { 2 } else { 1 };
    let mut x = step.input(0)?;
    for addend in [1, 3 + usize::from(centres)].into_iter().filter(|_| adds) {
        x = step.input(addend).into_iter().fold(x, |sum, more| sum + more);
    }
    let last = Axis(x.ndim().checked_sub(1)?);
    let is_last = |axis: &i64| *axis == -1 || *axis == last.index() as i64;
    Some(step.node.int("axis").unwrap_or(-1)).filter(is_last)?;

    let mean = |array: &ArrayD<f32>| Some(array.mean_axis(last)?.insert_axis(last));
    let centred = |array: ArrayD<f32>| Some(if centres { &array - &mean(&array)? } else { array });
    let mut gradient = ArrayD::zeros(x.shape());
    if let Some(by_output) = step.gradient() {
        let x = centred(x)?;
        let size = (mean(&x.pow2())? + step.node.float("epsilon").unwrap_or(1e-5)).sqrt();
        let (unit, by_unit) = (x / &size, centred(by_output * &step.input(addends)?)?);
        gradient = (&by_unit - &unit * &mean(&(&by_unit * &unit))?) / size;
    }
    if let Some(Some(by_sum)) = step.outputs.get(3).filter(|_| adds) {
        gradient += by_sum;
    }
    (0..addends).map(|input| step.summed_to(input, gradient.clone())).collect()
}
