//! The transforms that take a whole matrix, where one can be had at no cost when the model runs.

use ndarray::{Array1, Array2, Axis};
use ortq_linalg::{add_gram, diagonalize_jointly, flat_orthogonal};

use super::choose::{SiteContext, WORTHWHILE};
use crate::error::Result;
use crate::float_model::FloatModel;
use crate::math::arrays::typical;
use crate::math::hadamard::OnlineHadamard;
use crate::math::head_bases::{HeadBases, Moments, balance_across, flattened};
use crate::math::site_transform::{Mixing, SiteTransform};
use crate::observe::{Wanted, observe};
use crate::text::Text;
use crate::trace::Values;

/// Added to the moments' diagonals for the embedding basis, as a share of their typical entry. It
/// bounds how far rounding noise in the table can be stretched on its way to the lookup.
const BASIS_DAMPING: f32 = 0.1;
/// How much the vocabulary counts evenly, beside each token's share of the text.
const UNSEEN_TOKENS: f32 = 0.3;
/// Tokens a channel that are enough for these moments.
const ENOUGH_TOKENS: usize = 8;

/// The moments about `centre`, with each column of the weights counted by its `share`.
fn moments(
    float_model: &FloatModel,
    site: &SiteContext,
    centre: &Option<Array1<f32>>,
    shares: Option<Array1<f32>>,
) -> Result<Moments> {
    let centring = SiteTransform { centre: centre.clone(), ..SiteTransform::default() };
    let wanted = Wanted { moments: Some(ENOUGH_TOKENS), ..Wanted::default() };
    let activations = observe(site.samples, &centring, wanted, site.runtime)?.moments;
    let mut weights = Array2::zeros((site.figures.channels(), site.figures.channels()));
    for &layer in site.layers {
        let mut columns = float_model.weights(layer)?;
        if let Some(shares) = shares.as_ref().filter(|shares| shares.len() == columns.ncols()) {
            columns *= &shares.sqrt().insert_axis(Axis(0));
        }
        add_gram(weights.view_mut(), columns.t());
    }
    let whole = |lower: Array2<f32>| {
        Array2::from_shape_fn(lower.dim(), |(i, j)| lower[(i.max(j), i.min(j))])
    };
    Ok(Moments { activations: whole(activations.unwrap_or_default()), weights: whole(weights) })
}

/// The basis in which rounding a tied table and the head's activation disturbs the logits least.
/// A logit matters as often as its token is likely. `None` if the moments do not factor.
pub(crate) fn embedding_basis(
    float_model: &FloatModel,
    site: &SiteContext,
    text: &Text,
) -> Result<Option<SiteTransform>> {
    let centre = site.recipe.channel_shift.then(|| site.figures.mean.clone());
    let vocabulary = float_model.layers[site.layers[0]].outputs;
    let shares = Array1::from(text.frequencies(vocabulary)) + UNSEEN_TOKENS / vocabulary as f32;
    let Moments { mut activations, mut weights } =
        moments(float_model, site, &centre, Some(shares))?;
    for moments in [&mut activations, &mut weights] {
        *moments /= typical(moments.diag());
        moments.diag_mut().mapv_inplace(|entry| entry + BASIS_DAMPING);
    }
    Ok(diagonalize_jointly(activations.view(), weights.view()).map(|basis| {
        let basis = flattened(Some(basis), &flat_orthogonal(site.figures.channels()));
        SiteTransform { centre, mixing: Some(Mixing::EmbeddingBasis(basis)), ..Default::default() }
    }))
}

/// The value rotation. With SmoothQuant, whose matrix form this is, it is fitted to the site.
pub(crate) fn head_bases(
    float_model: &FloatModel,
    site: &SiteContext,
    values: &Values,
) -> Result<SiteTransform> {
    let SiteContext { figures, recipe, .. } = *site;
    let is_off_centre = figures.mean.pow2().sum() > (1.0 - WORTHWHILE) * figures.mean_square.sum();
    let centre = (recipe.channel_shift && is_off_centre).then(|| figures.mean.clone());
    let moments =
        recipe.smoothquant.then(|| moments(float_model, site, &centre, None)).transpose()?;
    let shape = (values.columns.range.len() / values.head_size, values.head_size, values.repeats);
    let heads = HeadBases::new(shape, moments.as_ref(), recipe.seed);

    // A head that rested on all calibration text may wake on other text, and alone it would clip.
    let mut mixing = OnlineHadamard::across_heads(figures.channels(), values.head_size)
        .filter(|_| recipe.online_hadamard && site.format.block.is_none());
    if let Some((mixing, moments)) = mixing.as_mut().zip(moments) {
        balance_across(mixing, &heads.changed(moments));
    }
    let mixing = mixing.map(Mixing::OnlineHadamard);
    Ok(SiteTransform { centre, heads: Some(heads), mixing, ..SiteTransform::default() })
}
