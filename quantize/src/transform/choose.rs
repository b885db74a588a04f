//! Decides which transforms a site takes, from what calibration saw of its activation.

use ndarray::{Array1, Array2};
use ortq_calibrate::ChannelFigures;
use ortq_graph::Tensor;
use ortq_runtime::Runtime;

use crate::error::Result;
use crate::float_model::{FloatModel, LayerId};
use crate::math::grid::Format;
use crate::math::hadamard::OnlineHadamard;
use crate::math::site_transform::{Mixing, SiteTransform};
use crate::math::smoothquant::{Channels, Problem, row_energies};
use crate::math::tails::fit_to_tails;
use crate::observe::largest_tokens;
use crate::recipe::Recipe;
use crate::trace::Origin;

/// Columns of each layer that predictions are made from.
const SAMPLED_COLUMNS: usize = 256;
/// A step costs nodes, so it must cut the predicted error to this share.
pub(super) const WORTHWHILE: f32 = 0.95;
/// How many of the largest tokens a static site's factors are fitted to.
const LARGEST_TOKENS: usize = 256;

/// What is known of a site when its transforms are chosen.
pub(crate) struct SiteContext<'a> {
    pub layers: &'a [LayerId],
    pub origin: &'a Origin,
    pub figures: &'a ChannelFigures,
    /// The activation in each sample; empty where the figures come from a file.
    pub samples: &'a [Tensor],
    pub format: Format,
    /// Whether a rotation has already mixed its channels.
    pub is_rotated: bool,
    pub recipe: &'a Recipe,
    /// Says when to stop.
    pub runtime: &'a Runtime,
}

pub(crate) fn channels(figures: &ChannelFigures, centred: bool, outliers: &[usize]) -> Channels {
    let centre = if centred { figures.mean.clone() } else { Array1::zeros(figures.channels()) };
    let mut channels = Channels {
        low: &figures.min - &centre,
        high: &figures.max - &centre,
        energy: (&figures.mean_square - centre.pow2()).mapv(|energy| energy.max(0.0)),
    };
    for &outlier in outliers {
        (channels.low[outlier], channels.high[outlier], channels.energy[outlier]) = (0.0, 0.0, 0.0);
    }
    channels
}

fn sampled_weights(float_model: &FloatModel, site: &SiteContext) -> Result<Array2<f32>> {
    let outputs: usize = site.layers.iter().map(|layer| float_model.layers[*layer].outputs).sum();
    // An odd stride does not keep meeting the same channel of each head.
    let stride = outputs.div_ceil(SAMPLED_COLUMNS * site.layers.len()) | 1;
    let mut columns = Vec::new();
    for &layer in site.layers {
        columns.extend(
            float_model
                .weights(layer)?
                .columns()
                .into_iter()
                .step_by(stride)
                .map(|column| column.to_owned()),
        );
    }
    Ok(Array2::from_shape_fn((site.figures.channels(), columns.len()), |(row, column)| {
        columns[column][row]
    }))
}

/// The channels whose peaks would move the output most.
fn outlier_channels(figures: &ChannelFigures, weights: &Array2<f32>, count: usize) -> Vec<usize> {
    let impact = figures.peaks() * row_energies(weights).sqrt();
    let mut channels: Vec<usize> = (0..impact.len()).collect();
    channels.sort_by(|a, b| impact[*b].total_cmp(&impact[*a]));
    channels.truncate(count.min(impact.len() / 8));
    channels.sort_unstable();
    channels
}

/// Outlier channels, channel shift, SmoothQuant and the online Hadamard transform, each where the
/// recipe allows it and it pays.
pub(crate) fn site_transform(
    float_model: &FloatModel,
    site: &SiteContext,
) -> Result<SiteTransform> {
    let recipe = site.recipe;
    let is_tied = site.layers.iter().any(|layer| float_model.table_of(*layer).is_some());
    let is_inner = matches!(site.origin, Origin::Inner(_)) && !is_tied;
    let mut weights = sampled_weights(float_model, site)?;
    let outliers = outlier_channels(
        site.figures,
        &weights,
        if is_inner { recipe.outlier_channels } else { 0 },
    );
    outliers.iter().for_each(|&outlier| weights.row_mut(outlier).fill(0.0));

    let is_unmixed_norm =
        matches!(site.origin, Origin::Norm { .. }) && !site.is_rotated && !is_tied;
    let hadamard = match site.origin {
        _ if !recipe.online_hadamard => None,
        // A head that rested on all calibration text may wake on other text, and alone it would clip.
        Origin::Attention(values) if site.format.block.is_none() => {
            OnlineHadamard::across_heads(weights.nrows(), values.head_size)
        }
        _ if is_inner || is_unmixed_norm => {
            OnlineHadamard::new(weights.nrows(), recipe.hadamard_width)
        }
        _ => None,
    };
    let groups = match site.origin {
        Origin::Attention(values) => Some(values.sources()),
        _ => None,
    };

    let best_factors = |centred: bool| {
        let channels = channels(site.figures, centred, &outliers);
        let (format, width) = (site.format, hadamard.as_ref().map(OnlineHadamard::width));
        let problem = Problem {
            channels,
            weights: &weights,
            format,
            hadamard: width,
            groups: groups.as_deref(),
        };
        let plain = problem.plain_error();
        let smoothed = recipe.smoothquant.then(|| problem.best_factors()).flatten();
        match smoothed.filter(|(_, error)| *error < WORTHWHILE * plain) {
            Some((factors, error)) => (Some(factors), error),
            None => (None, plain),
        }
    };
    let ((mut factors, plain), centred) =
        rayon::join(|| best_factors(false), || recipe.channel_shift.then(|| best_factors(true)));
    let mut centre = None;
    if let Some((centred_factors, _)) = centred.filter(|(_, error)| *error < WORTHWHILE * plain) {
        (factors, centre) = (centred_factors, Some(site.figures.mean.clone()));
    }
    for &outlier in &outliers {
        factors.get_or_insert_with(|| Array1::ones(weights.nrows()))[outlier] = 0.0;
    }
    let is_free = recipe.smoothquant && groups.is_none();
    if let Some(hadamard) = hadamard.as_ref().filter(|_| is_free && site.format.block.is_none()) {
        let start = factors.clone().unwrap_or_else(|| Array1::ones(weights.nrows()));
        let middle = centre.clone().unwrap_or_else(|| Array1::zeros(weights.nrows()));
        let largest = largest_tokens(site.samples, &middle, &start, LARGEST_TOKENS)?;
        let energy = channels(site.figures, centre.is_some(), &outliers).energy;
        factors =
            fit_to_tails(start, &largest, &energy, &row_energies(&weights), hadamard).or(factors);
    }
    let mixing = hadamard.map(Mixing::OnlineHadamard);
    Ok(SiteTransform { centre, outliers, heads: None, factors, mixing })
}
