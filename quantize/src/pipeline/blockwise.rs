//! Runs the float model block by block, and fits each block's sites while its activations are held.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ortq_calibrate::{Block, ChannelFigures, Hidden, Workspace, cut_blocks};
use ortq_graph::{Norm, ValueId, find_norms};

use super::fitted::Fitted;
use crate::calibration::Calibration;
use crate::checkpoint::{Checkpoints, Snapshots};
use crate::error::{Error, Result};
use crate::experts::Pool;
use crate::fit::{Fitter, SiteData};
use crate::float_model::{FloatModel, LayerId};
use crate::math::site_transform::SiteTransform;
use crate::notes::Notes;
use crate::site::Site;
use crate::text::Text;

/// Fitting a small block leaves threads idle, so the next one runs meanwhile. A large one keeps them
/// busy, and two would take too much memory.
const SMALL_BLOCK_BYTES: u64 = 32 << 20;

/// What fitting a block gave: its sites with their transforms, and the notes so far.
type FittedBlock = (Vec<(Site, SiteTransform)>, Notes);

/// The model that the samples run through. It stays as it is, since transforms rescale what passes
/// between blocks.
pub(crate) struct Source<'a> {
    pub float_model: FloatModel<'a>,
    /// The values at which the graph is cut into blocks.
    pub ends: Vec<ValueId>,
    pub text: Text,
}

/// Fits each of `all`, which start as copies of `source` and agree on whether to use stored figures.
pub(super) fn run(
    source: &Source,
    all: &mut [Result<Fitted>],
    calibration: &Calibration,
    checkpoints: Checkpoints,
    workspace: &Workspace,
) -> Result<()> {
    let graph = source.float_model.graph();
    let (blocks, norms) = (cut_blocks(graph, &source.ends)?, find_norms(graph));
    let needs_replay = all.iter().flatten().any(|fitted| fitted.recipe.needs_replay());
    let stored = match calibration {
        Calibration::Statistics(statistics) if !needs_replay => Some(statistics.sites()),
        _ => None,
    };

    let name = |job: usize, block: usize| format!("fitted-{job}-{block}");
    let mut resumed = 0;
    while let Some(block) = blocks.get(resumed)
        && let Some(kept) = (0..all.len())
            .map(|job| checkpoints.load(&name(job, resumed)))
            .collect::<Option<Vec<_>>>()
    {
        workspace.runtime.check_cancelled()?;
        for (state, kept) in all.iter_mut().zip(kept) {
            attempt(state, |fitted| restore_block(fitted, block, &norms, kept, source, workspace));
        }
        resumed += 1;
        (workspace.progress)("resuming", resumed, blocks.len());
    }

    let mut snapshots = Snapshots::new(checkpoints, "fitted");
    let (first, mut hidden) = match snapshots.latest(graph, resumed, workspace) {
        Some((next, [hidden])) => (next, hidden),
        None => (0, Hidden::start(graph, &source.text.fitted, workspace)?),
    };
    let wanted = blocks.iter().enumerate().map(|(index, block)| {
        activations_in(block, if index < resumed { &[] } else { all }, &source.float_model)
    });
    let (wanted, quiet) = (wanted.collect::<Result<Vec<_>>>()?, workspace.quiet());
    let advance = |index: usize, mut hidden: Hidden| {
        let data = gather(source, &wanted[index], &blocks[index], stored, &mut hidden, &quiet())?;
        Ok::<_, Error>((data, hidden))
    };
    let runs_ahead = graph.weight_bytes() <= blocks.len() as u64 * SMALL_BLOCK_BYTES;
    let mut ahead = None;
    for (index, block) in blocks.iter().enumerate().skip(first) {
        if resumed == blocks.len() || all.iter().all(Result::is_err) {
            break;
        }
        workspace.runtime.check_cancelled()?;
        let data;
        (data, hidden) = ahead.unwrap_or_else(|| advance(index, hidden))?;
        let unfitted = if index < resumed { &mut [] } else { &mut *all };
        let fit = || {
            for (job, state) in unfitted.iter_mut().enumerate() {
                attempt(state, |fitted| {
                    let result = fit_block(fitted, block, &norms, &data, source, &quiet())?;
                    checkpoints.save(&name(job, index), &result);
                    Ok(())
                });
            }
        };
        let next = (runs_ahead && index + 1 < blocks.len()).then(|| hidden.clone());
        ((), ahead) = rayon::join(fit, || next.map(|hidden| advance(index + 1, hidden)));
        snapshots.offer(graph, index + 1, [&hidden]);
        (workspace.progress)("calibrating and rounding", index + 1, blocks.len());
    }
    // What the compared output does not depend on lies in no block, and so was never seen.
    all.iter_mut()
        .flatten()
        .for_each(|fitted| fitted.sites.retain(|site| !site.candidates.is_empty()));
    Ok(())
}

/// One of a sweep that fails does not stop the others.
fn attempt<'a>(state: &mut Result<Fitted<'a>>, step: impl FnOnce(&mut Fitted<'a>) -> Result<()>) {
    if let Ok(fitted) = state
        && let Err(error) = step(fitted)
    {
        *state = Err(error);
    }
}

/// Each activation that one of `all` quantizes in this block, with a layer that reads it.
fn activations_in(
    block: &Block,
    all: &[Result<Fitted>],
    float_model: &FloatModel,
) -> Result<BTreeMap<ValueId, LayerId>> {
    let sites = all.iter().flatten().flat_map(|fitted| &fitted.sites);
    let here = sites.filter(|site| site.is_fitted_in(block, float_model));
    let layers = here.filter_map(|site| site.layers.first());
    layers.map(|layer| Ok((float_model.activation(*layer)?, *layer))).collect()
}

/// What calibration has on each of those activations.
fn gather(
    Source { float_model, .. }: &Source,
    layers: &BTreeMap<ValueId, LayerId>,
    block: &Block,
    stored: Option<&BTreeMap<String, ChannelFigures>>,
    hidden: &mut Hidden,
    workspace: &Workspace,
) -> Result<HashMap<ValueId, SiteData>> {
    let activations: Vec<_> = layers.keys().copied().collect();
    let observed = match stored {
        Some(_) => vec![Vec::new(); activations.len()],
        None => block.run(&float_model.model, hidden, &activations, workspace)?,
    };
    let mut seen = Vec::new();
    for ((&activation, &layer), samples) in layers.iter().zip(observed) {
        workspace.runtime.check_cancelled()?;
        let name = float_model.graph().value(activation).name();
        let figures = match stored {
            Some(stored) => stored.get(name).cloned(),
            None if samples.iter().all(|rows| rows.element_count() == 0) => None,
            None => Some(ChannelFigures::of(name, &samples)?),
        };
        let figures = figures.filter(|own| own.channels() == float_model.layers[layer].inputs);
        seen.push((activation, layer, figures, samples));
    }

    let mut experts = HashMap::<_, Vec<_>>::new();
    for (_, layer, figures, samples) in &seen {
        if let Some((dealer, figures)) = float_model.layers[*layer].dealer.zip(figures.as_ref()) {
            experts.entry(dealer).or_default().push((*layer, figures, &samples[..]));
        }
    }
    let pool = |(dealer, experts): (_, Vec<_>)| Some((dealer, Arc::new(Pool::of(&experts)?)));
    let pools: HashMap<_, _> = experts.into_iter().filter_map(pool).collect();
    let data = seen.into_iter().map(|(activation, layer, figures, samples)| {
        let layer = &float_model.layers[layer];
        let pool = layer.dealer.and_then(|dealer| pools.get(&dealer)).cloned();
        let unreached = || Some(ChannelFigures { tokens: 0, ..pool.as_ref()?.figures.clone() });
        let figures = figures.or_else(unreached).ok_or_else(|| Error::NoFigures {
            activation: float_model.graph().value(activation).name().to_owned(),
            channels: layer.inputs,
        })?;
        Ok((activation, SiteData { figures, samples, pool }))
    });
    data.collect()
}

/// The block's sites, last first: a site folds its transform into the weights of the one before
/// it, which then transforms them.
fn open_block<'a, 'b>(
    fitted: &'a mut Fitted<'b>,
    block: &Block,
    norms: &'a [Norm],
    source: &'a Source,
    workspace: &'a Workspace,
) -> (Fitter<'a, 'b>, Vec<&'a mut Site>) {
    let Fitted { float_model, sites, notes, recipe, is_rotated, .. } = fitted;
    let here =
        sites.iter_mut().rev().filter(|site| site.is_fitted_in(block, float_model)).collect();
    let (text, runtime, is_rotated) = (&source.text, workspace.runtime, *is_rotated);
    (Fitter { float_model, recipe, norms, text, is_rotated, notes, runtime, common: None }, here)
}

fn fit_block(
    fitted: &mut Fitted,
    block: &Block,
    norms: &[Norm],
    data: &HashMap<ValueId, SiteData>,
    source: &Source,
    workspace: &Workspace,
) -> Result<FittedBlock> {
    let (mut fitter, sites) = open_block(fitted, block, norms, source, workspace);
    let mut results = Vec::new();
    for site in sites {
        workspace.runtime.check_cancelled()?;
        let activation = site.layers.first().map(|layer| source.float_model.activation(*layer));
        let transform = match activation.transpose()?.and_then(|value| data.get(&value)) {
            Some(data) => fitter.fit_site(site, data)?,
            None => fitter.fit_table(site).map(|()| SiteTransform::default())?,
        };
        results.push((site.clone(), transform));
    }
    Ok((results, fitter.notes.clone()))
}

fn restore_block(
    fitted: &mut Fitted,
    block: &Block,
    norms: &[Norm],
    (kept, notes): FittedBlock,
    source: &Source,
    workspace: &Workspace,
) -> Result<()> {
    let (mut fitter, sites) = open_block(fitted, block, norms, source, workspace);
    for (site, (kept, transform)) in sites.into_iter().zip(kept) {
        *site = kept;
        fitter.apply(site, &transform)?;
    }
    *fitter.notes = notes;
    Ok(())
}
