//! Takes a pass's rows through a program.

use std::cell::RefCell;
use std::io;
use std::ops::Range;

use ndarray::{ArrayViewMut2, Axis, s};

use super::pass::Pass;
use super::step::{Action, Program, Step};
use crate::floats::constants::aligned;
use crate::floats::row::{RowOperation, RowWork};
use crate::kernel::SupportedKernel;
use crate::matmuls::MatMuls;
use crate::team::{Parallel, Team};

/// The most rows that go through the steps together, and the most floats that they may take.
/// More would read the weights less often, but no longer stay in the cache.
const MOST_ROWS: usize = 128;
const MOST_FLOATS: usize = 8 << 20;
/// The rows of a task between MatMuls.
const ROWS_A_TASK: usize = 4;

/// The memory between steps. Programs can share one, which then grows to what the largest needs.
#[derive(Default)]
pub struct Workspace {
    rows: Vec<f32>,
    partials: Vec<f32>,
}

thread_local! {
    static SCRATCH_ROW: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

impl Program {
    /// Fills the pass's outputs, and appends to its caches.
    pub fn run(
        &self,
        matmuls: &MatMuls,
        pass: &mut Pass,
        workspace: &mut Workspace,
        pool: &dyn Parallel,
    ) -> io::Result<()> {
        let rows = pass.sequences.saturating_mul(pass.tokens);
        if rows == 0 {
            return Ok(());
        }
        self.steps.iter().try_for_each(|step| check(step, pass, rows)).map_err(io::Error::other)?;
        let most = (MOST_FLOATS / self.stride).clamp(1, MOST_ROWS);
        let together = match pass.sights.is_empty() {
            true => rows.div_ceil(rows.div_ceil(most)).next_multiple_of(8).min(rows),
            // An encoder's token needs the later ones, so sequences stay whole.
            false => most.next_multiple_of(pass.tokens),
        };
        let shared =
            self.steps.iter().rposition(Step::is_seen_by_others).map_or(0, |last| last + 1);
        let (steps, last_steps) =
            self.steps.split_at(if pass.unread_rows > 0 { shared } else { 0 });
        Team::gather(pool, matmuls.packed(), |team| {
            let mut run =
                Run { matmuls, kernel: matmuls.kernel(), pass, team, scratch: self.scratch };
            (0..rows).step_by(together).try_for_each(|first| {
                let shape = (together.min(rows - first), self.stride);
                let floats = aligned(&mut workspace.rows, shape.0 * shape.1);
                let mut rows =
                    ArrayViewMut2::from_shape(shape, floats).map_err(io::Error::other)?;
                run.steps(steps, first, rows.view_mut(), &mut workspace.partials)?;
                match run.pass.unread_rows.saturating_sub(first) {
                    unread if unread >= shape.0 => Ok(()),
                    unread => {
                        let rows = rows.slice_move(s![unread.., ..]);
                        run.steps(last_steps, first + unread, rows, &mut workspace.partials)
                    }
                }
            })
        })
    }
}

/// Whether the pass has what the step needs.
fn check(step: &Step, pass: &Pass, rows: usize) -> Result<(), &'static str> {
    let (fits, problem) = match &step.action {
        Action::Read(input) => {
            let (width, length) =
                (step.output.width, pass.inputs.get(*input).map_or(0, |x| x.len()));
            let fits = length > 0 && length.is_multiple_of(width);
            (fits && rows.is_multiple_of(length / width), "an input has the wrong size")
        }
        Action::Write(output) => {
            let length = pass.outputs.get(*output).map(|output| output.len());
            (
                length == Some(rows.saturating_mul(step.inputs[0].width)),
                "an output has the wrong size",
            )
        }
        Action::OnRow { operation: RowOperation::Rotate { pairs, .. }, angles } => {
            let angles = pass.angles.get(*angles);
            let has =
                |row| angles.is_some_and(|angles| angles.of(row, pass.tokens, *pairs).is_some());
            ((0..rows).all(has), "a position is outside the rotary tables")
        }
        Action::Append { attention, cache } => {
            let fits = |cache| attention.fits(cache, pass.sequences, pass.tokens);
            (
                pass.caches.get(*cache).is_some_and(fits),
                "the KV cache or the mask does not fit the tokens",
            )
        }
        Action::AttendBothWays { attention, sight } => {
            let fits = |sight| attention.fits(sight, pass.sequences, pass.tokens);
            (
                pass.sights.get(*sight).is_some_and(fits),
                "the mask or the bias does not fit the tokens",
            )
        }
        Action::OnRow { .. } | Action::Factored(_) | Action::MatMul(_) | Action::Attend { .. } => {
            return Ok(());
        }
    };
    if fits { Ok(()) } else { Err(problem) }
}

struct Run<'a, 'pass, 'team> {
    matmuls: &'a MatMuls,
    kernel: SupportedKernel,
    pass: &'a mut Pass<'pass>,
    team: &'a mut Team<'team>,
    /// The length of a scratch row.
    scratch: usize,
}

impl Run<'_, '_, '_> {
    /// `rows` are those of the pass from `first` on.
    fn steps(
        &mut self,
        mut steps: &[Step],
        first: usize,
        mut rows: ArrayViewMut2<f32>,
        partials: &mut Vec<f32>,
    ) -> io::Result<()> {
        self.expect(steps);
        while let Some(step) = steps.first() {
            let mut done = 1;
            match &step.action {
                Action::Read(_) | Action::OnRow { .. } | Action::Factored(_) => {
                    done = steps.iter().take_while(|step| step.is_small()).count();
                    self.on_rows(&steps[..done], first, rows.view_mut());
                }
                Action::Write(output) => {
                    let source = step.inputs[0];
                    let output = &mut self.pass.outputs[*output][first * source.width..];
                    for (output, row) in output.chunks_exact_mut(source.width).zip(rows.rows()) {
                        output
                            .copy_from_slice(&row.to_slice().unwrap_or_default()[source.columns()]);
                    }
                }
                Action::MatMul(index) => {
                    let (input, output) = (step.inputs[0].columns(), step.output.columns());
                    let (input, output) = rows.multi_slice_mut((s![.., input], s![.., output]));
                    self.matmuls.multiply_on(self.team, *index, input.view(), output)?;
                    self.expect(&steps[1..]);
                }
                Action::AttendBothWays { attention, sight } => {
                    let (sight, tokens) = (&self.pass.sights[*sight], self.pass.tokens);
                    let (place, width) = (step.output.start, step.output.width);
                    for (sequence, _, part) in sequences(first..first + rows.nrows(), tokens) {
                        let (before, rest) = rows.slice_mut(s![part, ..]).split_at(Axis(1), place);
                        let (output, after) = rest.split_at(Axis(1), width);
                        let inputs = [0, 1, 2].map(|input| {
                            let input = step.inputs[input];
                            match input.start.checked_sub(place + width) {
                                Some(start) => after.slice(s![.., start..start + input.width]),
                                None => before.slice(s![.., input.columns()]),
                            }
                        });
                        attention.attend(
                            (self.kernel, self.team),
                            (sight, sequence),
                            inputs,
                            output,
                        );
                    }
                }
                Action::Append { attention, cache } => {
                    let (cache, tokens) = (&mut self.pass.caches[*cache], self.pass.tokens);
                    for (sequence, token, part) in sequences(first..first + rows.nrows(), tokens) {
                        let new = |input: usize| {
                            rows.slice(s![part.clone(), step.inputs[input].columns()])
                        };
                        attention
                            .on(self.kernel, cache, sequence, tokens, token)
                            .append([0, 1].map(new));
                    }
                }
                Action::Attend { attention, cache } => {
                    let (cache, tokens) = (&mut self.pass.caches[*cache], self.pass.tokens);
                    for (sequence, token, part) in sequences(first..first + rows.nrows(), tokens) {
                        let rows = rows.slice_mut(s![part, ..]);
                        let layer = attention.on(self.kernel, cache, sequence, tokens, token);
                        let (queries, output) = (step.inputs[0].columns(), step.output.columns());
                        let (queries, output) =
                            rows.multi_slice_move((s![.., queries], s![.., output]));
                        layer.attend(self.team, queries.view(), output, |length| {
                            aligned(partials, length)
                        });
                    }
                }
            }
            steps = &steps[done..];
        }
        Ok(())
    }

    /// While the leader does small steps, the other threads fetch the weights that come next.
    fn expect(&self, steps: &[Step]) {
        let next = steps.iter().find_map(|step| match step.action {
            Action::MatMul(index) => self.matmuls.place(index),
            _ => None,
        });
        self.team.expect(next.unwrap_or_default());
    }

    fn on_rows(&mut self, steps: &[Step], first: usize, rows: ArrayViewMut2<f32>) {
        let (kernel, pass, length) = (self.kernel, &*self.pass, self.scratch);
        self.team.share(rows, Axis(0), ROWS_A_TASK, &|task, mut rows| {
            SCRATCH_ROW.with_borrow_mut(|scratch| {
                let scratch = aligned(scratch, length);
                for (index, row) in (first + task * ROWS_A_TASK..).zip(rows.rows_mut()) {
                    let row = row.into_slice().unwrap_or_default();
                    steps.iter().for_each(|step| on_row(kernel, step, pass, index, [row, scratch]));
                }
            });
        });
    }
}

/// Each sequence that has some of these rows, its first token among them, and which they are.
fn sequences(
    rows: Range<usize>,
    tokens: usize,
) -> impl Iterator<Item = (usize, usize, Range<usize>)> {
    (rows.start / tokens..rows.end.div_ceil(tokens)).map(move |sequence| {
        let (start, end) =
            (rows.start.max(sequence * tokens), rows.end.min((sequence + 1) * tokens));
        (sequence, start % tokens, start - rows.start..end - rows.start)
    })
}

fn on_row(
    kernel: SupportedKernel,
    step: &Step,
    pass: &Pass,
    index: usize,
    [row, scratch]: [&mut [f32]; 2],
) {
    let place = step.output.columns();
    let (own, other) = if step.output.is_scratch { (scratch, row) } else { (row, scratch) };
    let (before, rest) = own.split_at_mut(place.start);
    let (output, after) = rest.split_at_mut(place.len());
    let mut operands = [[].as_slice(); 3];
    for (operand, input) in operands.iter_mut().zip(&step.inputs) {
        *operand = match input.start.checked_sub(place.end) {
            _ if input.is_scratch != step.output.is_scratch => &other[input.columns()],
            Some(start) => &after[start..][..input.width],
            None => &before[input.columns()],
        };
    }
    match &step.action {
        Action::Read(input) => {
            let input = pass.inputs[*input];
            output.copy_from_slice(&input[index * place.len() % input.len()..][..place.len()]);
        }
        Action::OnRow { operation, angles } => {
            if let RowOperation::Rotate { pairs, .. } = operation {
                let angles = pass.angles[*angles].of(index, pass.tokens, *pairs);
                [operands[1], operands[2]] = angles.unwrap_or_default();
            }
            kernel.compute(RowWork::Operation(operation, operands), output);
        }
        Action::Factored(matrix) => kernel.compute(RowWork::Factored(matrix, operands[0]), output),
        _ => {}
    }
}
