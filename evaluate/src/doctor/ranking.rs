//! Which sites cost most, and which to exclude.

use ndarray::Array2;
use ortq_graph::Model;
use ortq_runtime::{ModelFiles, Task};

use super::diagnosis::{RankedSite, Ranking};
use super::finding::count;
use super::patient::{Patient, Readings};
use super::switchboard::{Reading, Switchboard};
use super::wiring;
use crate::{Error, sensitivity};

/// Each KL costs a pass, so only this many of the sites with the largest errors get their own.
const MEASURED_ALONE: usize = 10;
/// Past one MatMul in this many, exclusion gives up too much of the size and speed.
const EXCLUDE_ONE_IN: usize = 6;
/// Errors may cancel, but one site does not cost this many times what all do.
const ALONE_AT_MOST: f64 = 5.0;

/// Ranks the sites. With no reference, returns the KL that the rounding of activations adds.
pub(super) fn examine(patient: &mut Patient, readings: &Readings) -> Result<Option<f64>, Error> {
    if !wiring::is_quantized(&patient.model.graph) {
        return Ok(None);
    }
    let Some(mut bench) = Bench::open(patient, readings)? else { return Ok(None) };
    let as_run = bench.kl(&readings.own);
    let ranking = bench.rank(patient, as_run)?;
    drop(bench);
    patient.checked(format!("the rounding error of {}", count(ranking.sites.len(), "site")));
    patient.diagnosis.ranking = Some(ranking);
    Ok(readings.reference.is_none().then_some(as_run))
}

struct Bench<'a> {
    task: Box<dyn Task + 'a>,
    board: Switchboard,
    reference: Option<&'a Array2<f32>>,
    /// With every switch off.
    float: Reading,
    includes_weights: bool,
}

impl<'a> Bench<'a> {
    fn open(patient: &'a Patient, readings: &'a Readings) -> Result<Option<Self>, Error> {
        patient.progress("measuring the sites", 0, 0);
        let open = |weights: Option<&Model>| -> Result<Option<Self>, Error> {
            let graph = weights.map(|model| &model.graph);
            let Some(mut board) = Switchboard::open(patient, graph, readings.tokens)? else {
                return Ok(None);
            };
            let float = board.run(|_| false, false)?;
            let (reference, includes_weights) =
                (readings.reference.as_ref(), board.has_float_weights);
            let task = patient.task()?;
            let is_finite = float.logits.iter().all(|logit| logit.is_finite());
            Ok(is_finite.then_some(Self { task, board, reference, float, includes_weights }))
        };
        if let (Some(path), Some(kl)) = (patient.examination.reference, patient.diagnosis.kl) {
            let reference = Model::load(ModelFiles::locate(path)?.graph)?;
            if let Some(mut bench) = open(Some(&reference)).ok().flatten()
                && bench.has_fitting_weights(kl)?
            {
                return Ok(Some(bench));
            }
        }
        open(None)
    }

    /// The reference's weights do not fit a graph that was smoothed or rotated. That shows as a
    /// graph that is no better in float than its `kl` as written or, where one layer undoes
    /// another's transform, as one site that alone costs far more than all.
    fn has_fitting_weights(&mut self, kl: f64) -> Result<bool, Error> {
        let errors = &self.float.errors;
        let worst = sensitivity::rank(0..errors.len(), |site| errors[*site]).first().copied();
        Ok(!self.includes_weights
            || self.kl(&self.float.logits) <= kl / 2.0
                && self.kl_with(|site| Some(site) == worst, false)? <= ALONE_AT_MOST * kl)
    }

    fn kl(&self, logits: &Array2<f32>) -> f64 {
        let baseline = self.reference.unwrap_or(&self.float.logits);
        self.task.divergence(baseline.view(), logits.view())
    }

    fn kl_with(
        &mut self,
        quantized: impl Fn(usize) -> bool,
        elsewhere: bool,
    ) -> Result<f64, Error> {
        let reading = self.board.run(quantized, elsewhere)?;
        Ok(self.kl(&reading.logits))
    }

    fn rank(&mut self, patient: &Patient, as_run: f64) -> Result<Ranking, Error> {
        let max_kl = patient.diagnosis.max_kl;
        let errors = self.float.errors.clone();
        let mut order = sensitivity::rank(0..errors.len(), |site| errors[*site]);

        let mut alone = vec![None; errors.len()];
        let measured = if self.reference.is_some() { MEASURED_ALONE.min(order.len()) } else { 0 };
        for (done, &site) in order[..measured].iter().enumerate() {
            patient.progress("ranking the sites", done, measured);
            alone[site] = Some(self.kl_with(|other| other == site, false)?);
        }
        let rest = order.split_off(measured);
        let order = [sensitivity::rank(order, |site| alone[*site].unwrap_or(0.0)), rest].concat();

        let has_others = self.board.has_other_quantizers();
        let kl_elsewhere = has_others.then(|| self.kl_with(|_| false, true)).transpose()?;
        let is_plainly_sound = as_run <= max_kl && !has_others;
        let kl_sites = if is_plainly_sound { as_run } else { self.kl_with(|_| true, false)? };
        let (excluded, kl_excluded) = self.shortest_exclusion(patient, &order, kl_sites)?;

        let ranked = |&index: &usize| {
            let site = &self.board.sites[index];
            RankedSite {
                nodes: site.nodes.clone(),
                error: errors[index],
                kl: alone[index],
                range: site.range,
            }
        };
        let sites: Vec<_> = order.iter().map(ranked).collect();
        let exclude = sites[..excluded].iter().flat_map(|site| site.nodes.clone()).collect();
        let includes_weights = self.includes_weights;
        Ok(Ranking { sites, includes_weights, kl_sites, kl_elsewhere, exclude, kl_excluded })
    }

    /// How many of the worst sites to exclude, and the KL that leaves. The longest list allowed is
    /// halved for as long as it meets the limit.
    fn shortest_exclusion(
        &mut self,
        patient: &Patient,
        order: &[usize],
        kl_sites: f64,
    ) -> Result<(usize, f64), Error> {
        let (max_kl, mut best) = (patient.diagnosis.max_kl, (0, kl_sites));
        if kl_sites <= max_kl {
            return Ok(best);
        }
        patient.progress("choosing what to exclude", 0, 0);
        let sizes = || order.iter().map(|site| self.board.sites[*site].nodes.len());
        let mut room = sizes().sum::<usize>() / EXCLUDE_ONE_IN;
        let fitting =
            sizes().take_while(|size| room.checked_sub(*size).map(|left| room = left).is_some());
        let mut length = fitting.count().max(1).min(order.len());
        while length > 0 {
            let kl = self.kl_with(|site| !order[..length].contains(&site), false)?;
            if kl <= max_kl || best.0 == 0 && kl < kl_sites {
                best = (length, kl);
            }
            length = if kl <= max_kl { length / 2 } else { 0 };
        }
        Ok(best)
    }
}
