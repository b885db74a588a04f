//! What one node of a graph becomes in a program of ortq's kernels.
//!
//! A program works on rows, one for each token. No shapes are inferred: a value is known to be rows
//! where a norm or a quantized MatMul reads it, and from there on through every node that is fused.

use std::collections::HashMap;

use ortq_graph::ValueId;
use ortq_kernels::program::{Operation, RowOperation};

use super::pattern::Found;

/// The shape of a value that is rows.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Form {
    /// Values of one frame have the same leading axes, whose product is the number of rows.
    pub frame: usize,
    /// The axes of one row.
    pub row: Vec<usize>,
}

impl Form {
    pub fn width(&self) -> usize {
        self.row.iter().product()
    }
}

pub(super) type Forms = HashMap<ValueId, Form>;

/// Where one of a fusion's rows comes from.
pub(super) enum Source {
    Value(ValueId, Form),
    /// With the earlier rows that it reads.
    Operation(Operation, Vec<usize>),
}

/// What a node reads and writes that is not rows.
#[derive(Clone, Copy)]
pub(super) enum Side<T> {
    Angles { positions: T, cosines: T, sines: T },
    Cache { pasts: [T; 2], presents: [T; 2], last_positions: T, total_length: T, bias: Option<T> },
    Sight { mask: T, bias: Option<T> },
}

impl Side<ValueId> {
    /// The same with each input and output as its place among an operator's.
    pub fn placed(
        self,
        mut input: impl FnMut(ValueId) -> usize,
        output: impl FnMut(ValueId) -> usize,
    ) -> Side<usize> {
        match self {
            Self::Angles { positions, cosines, sines } => {
                let [positions, cosines, sines] = [positions, cosines, sines].map(input);
                Side::Angles { positions, cosines, sines }
            }
            Self::Sight { mask, bias } => Side::Sight { mask: input(mask), bias: bias.map(input) },
            Self::Cache { pasts, presents, last_positions, total_length, bias } => Side::Cache {
                pasts: pasts.map(&mut input),
                presents: presents.map(output),
                last_positions: input(last_positions),
                total_length: input(total_length),
                bias: bias.map(input),
            },
        }
    }

    pub fn reads(self) -> Vec<ValueId> {
        match self {
            Self::Angles { positions, cosines, sines } => vec![positions, cosines, sines],
            Self::Sight { mask, bias } => [mask].into_iter().chain(bias).collect(),
            Self::Cache { pasts: [keys, values], last_positions, total_length, bias, .. } => {
                [keys, values, last_positions, total_length].into_iter().chain(bias).collect()
            }
        }
    }
}

/// Gives a node's outputs, perhaps from further back than its own inputs. A row is known by its
/// place in `rows`.
#[derive(Default)]
pub(super) struct Fusion {
    /// Each with its width. The first is a value, whose frame is the fusion's.
    pub rows: Vec<(Source, usize)>,
    /// The node's outputs that are rows: which row each is, and under what axes.
    pub results: Vec<(ValueId, usize, Vec<usize>)>,
    pub side: Option<Side<ValueId>>,
    /// How many leading axes the node takes its input to have, if it cares.
    pub leading_axes: Option<usize>,
    pub matmul: Option<Found>,
}

impl Fusion {
    /// One that begins with this value as its row 0.
    pub fn of(value: ValueId, form: &Form) -> Self {
        let mut fusion = Self::default();
        fusion.read(value, form.clone());
        fusion
    }

    pub fn read(&mut self, value: ValueId, form: Form) -> usize {
        let width = form.width();
        self.rows.push((Source::Value(value, form), width));
        self.rows.len() - 1
    }

    /// `None` if the operation does not fit those rows.
    pub fn push(&mut self, operation: Operation, inputs: &[usize]) -> Option<usize> {
        let widths: Vec<_> = inputs.iter().map(|&row| self.rows[row].1).collect();
        let width = operation.width(&widths)?;
        self.rows.push((Source::Operation(operation, inputs.to_vec()), width));
        Some(self.rows.len() - 1)
    }

    pub fn on_row(&mut self, operation: RowOperation, inputs: &[usize]) -> Option<usize> {
        self.push(Operation::OnRow(operation), inputs)
    }

    /// Makes its last row this value.
    pub fn giving(mut self, value: ValueId, axes: Vec<usize>) -> Self {
        self.results.push((value, self.rows.len() - 1, axes));
        self
    }

    pub fn values(&self) -> impl Iterator<Item = (ValueId, &Form)> {
        self.rows.iter().filter_map(|(source, _)| match source {
            Source::Value(value, form) => Some((*value, form)),
            Source::Operation(..) => None,
        })
    }

    pub fn frame(&self) -> usize {
        self.values().next().map_or(0, |(_, form)| form.frame)
    }

    pub fn reads(&self) -> impl Iterator<Item = ValueId> {
        self.values().map(|(value, _)| value).chain(self.side.into_iter().flat_map(Side::reads))
    }

    /// Whether it is worth leaving ONNX Runtime for.
    pub fn is_heavy(&self) -> bool {
        self.matmul.is_some() || matches!(self.side, Some(Side::Cache { .. } | Side::Sight { .. }))
    }
}
