//! How fitting differs for an expert.

use super::{Fitter, SiteData};
use crate::error::Result;
use crate::experts::{Pool, RARELY_REACHED};
use crate::math::gptq::Gptq;
use crate::math::site_transform::{Mixing, SiteTransform};
use crate::recipe::Recipe;
use crate::site::Site;
use crate::trace::Origin;
use crate::transform::choose::{self, SiteContext};

/// Under this many rows, an expert's own say nothing of its range.
const FEWEST_ROWS: u64 = 32;
/// A rarely reached expert's range is this many times the extremes that were seen.
pub(super) const RARE_MARGIN: f32 = 1.25;

impl SiteData {
    pub(super) fn is_rare_expert(&self) -> bool {
        self.pool.is_some() && Gptq::is_scarce(self.figures.tokens, self.figures.channels())
    }
}

impl Fitter<'_, '_> {
    /// Notes a rarely reached expert, and lends it the others' rows where those are better than none.
    pub(super) fn with_borrowed_rows(
        &mut self,
        site: &Site,
        data: &SiteData,
    ) -> Result<Option<SiteData>> {
        let Some(pool) = data.pool.as_ref().filter(|_| data.is_rare_expert()) else {
            return Ok(None);
        };
        self.notes.warn(RARELY_REACHED, &self.float_model.layers[site.layers[0]].name);
        // Any token could be sent to it, whereas another's inner channels are like its own only in size.
        let is_alike = matches!(self.origin(site)?, Origin::Norm { .. });
        Ok((is_alike || data.figures.tokens < FEWEST_ROWS).then(|| {
            let mut figures = pool.figures.clone();
            figures.tokens = data.figures.tokens;
            let samples = [&data.samples[..], &pool.samples].concat();
            SiteData { figures, samples, pool: Some(pool.clone()) }
        }))
    }

    pub(super) fn expert_transform(
        &mut self,
        site: &Site,
        data: &SiteData,
        pool: &Pool,
    ) -> Result<SiteTransform> {
        let (origin, is_rare) = (self.origin(site)?, data.is_rare_expert());
        let folds = matches!(origin, Origin::Inner(Some(_)));
        // Factors that were fitted to a few rows would blow up the channels that happened to rest.
        let recipe = Recipe {
            outlier_channels: 0,
            smoothquant: self.recipe.smoothquant && !(folds && is_rare),
            channel_shift: self.recipe.channel_shift && !(folds && is_rare),
            ..self.recipe.clone()
        };
        let own = SiteContext { recipe: &recipe, ..self.context(site, data, &origin) };
        if folds {
            return choose::site_transform(self.float_model, &own);
        }

        let dealer = self.float_model.layers[site.layers[0]].dealer;
        let common = match self.common.take().filter(|(of, _)| *of == dealer) {
            Some((_, common)) => common,
            None => {
                let Pool { layers, figures, samples } = pool;
                choose::site_transform(
                    self.float_model,
                    &SiteContext { layers, figures, samples, ..own },
                )?
            }
        };
        let transform = SiteTransform {
            centre: recipe.channel_shift.then(|| data.figures.mean.clone()),
            factors: common.factors.clone(),
            mixing: match &common.mixing {
                Some(Mixing::OnlineHadamard(hadamard)) => {
                    Some(Mixing::OnlineHadamard(hadamard.clone()))
                }
                _ => None,
            },
            ..SiteTransform::default()
        };
        self.common = Some((dealer, common));
        Ok(transform)
    }
}
