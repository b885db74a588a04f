//! A block may hold hundreds of experts, too many for a run each. They never share a row, so all
//! those behind one Split are rounded at once, and the error is shared out by what each one's rows suffer.

use ndarray::Axis;
use ortq_calibrate::{Block, BlockRunner, Hidden};
use ortq_graph::{Model, ValueId};

use super::{Probe, pairs};
use crate::emit::emit;
use crate::error::Result;
use crate::site::Site;
use crate::summary::Precision;

impl Probe<'_> {
    /// Adds to each expert's totals, one for each of its candidates.
    pub(super) fn each_mixture(
        &self,
        block: &Block,
        before: &Hidden,
        mut experts: Vec<(&Site, &mut Vec<f64>)>,
        score: impl Fn(&Hidden) -> Result<f64>,
    ) -> Result<()> {
        let float_model = self.float_model;
        let result = |site: &Site| float_model.result(site.layers[0]);
        let results = experts.iter().map(|(site, _)| result(site)).collect::<Result<Vec<_>>>()?;
        let run = |model: &Model, wanted: &[ValueId]| -> Result<Hidden> {
            let mut after = before.clone();
            BlockRunner::open(model, before, wanted, self.workspace)?.run(&mut after)?;
            Ok(after)
        };
        let float = run(&float_model.model, &results)?;

        experts.sort_by_key(|(site, _)| site.dealer(float_model));
        for mixture in
            experts.chunk_by_mut(|(a, _), (b, _)| a.dealer(float_model) == b.dealer(float_model))
        {
            let results =
                mixture.iter().map(|(site, _)| result(site)).collect::<Result<Vec<_>>>()?;
            let rounded =
                mixture[0].0.candidates.iter().take_while(|one| one.precision != Precision::Float);
            for index in 0..rounded.count() {
                let mut model = float_model.model.clone();
                for (site, _) in mixture.iter() {
                    emit(&mut model.graph, float_model, site, &site.candidates[index])?;
                }
                let after = run(&model, &[&block.outputs[..], &results].concat())?;
                let errors = results.iter().map(|value| row_errors(&float, &after, *value));
                let errors = errors.collect::<Result<Vec<_>>>()?;
                let cost = score(&after)? / errors.iter().sum::<f64>().max(f64::MIN_POSITIVE);
                for ((_, totals), error) in
                    mixture.iter_mut().zip(errors).filter(|(_, error)| *error > 0.0)
                {
                    totals[index] += cost * error;
                }
            }
        }
        Ok(())
    }
}

/// The sum over rows of the squared error, relative to the row's own size and at most 1.
fn row_errors(float: &Hidden, other: &Hidden, value: ValueId) -> Result<f64> {
    let mut sum = 0.0;
    for (exact, rounded) in pairs(float, other, &[value]).filter(|(a, b)| a.dims() == b.dims()) {
        let exact = exact.to_matrix()?;
        let relative = (rounded.to_matrix()? - &exact).pow2().sum_axis(Axis(1))
            / (exact.pow2().sum_axis(Axis(1)) + 1e-20);
        sum += relative.iter().map(|error| f64::from(error.min(1.0))).sum::<f64>();
    }
    Ok(sum)
}
