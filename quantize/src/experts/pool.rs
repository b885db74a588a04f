//! What calibration has on all the experts behind one Split together. Their common transform is
//! chosen from it, and it stands in for the text that a rarely reached expert lacks.

use ortq_calibrate::ChannelFigures;
use ortq_graph::Tensor;

use crate::float_model::LayerId;
use crate::observe::tokens;

/// The warning under which such experts are noted.
pub(crate) const RARELY_REACHED: &str = "calibration rarely reached this expert, so it has a wide range and no fitted transform of its own; `rare_experts` in report.json lists all, and more samples or other text would help";

/// A common transform is judged on the weights of this many experts.
const SAMPLED_LAYERS: usize = 4;
/// About as many rows as this, for each channel, are kept of all.
const ROWS_A_CHANNEL: usize = 8;

pub(crate) struct Pool {
    /// A few, spread over the experts.
    pub layers: Vec<LayerId>,
    pub figures: ChannelFigures,
    /// Some of the rows, spread over the experts and the text.
    pub samples: Vec<Tensor>,
}

impl Pool {
    /// Of the experts that calibration reached. `None` if there are none.
    pub(crate) fn of(experts: &[(LayerId, &ChannelFigures, &[Tensor])]) -> Option<Self> {
        let figures =
            experts.iter().map(|expert| expert.1.clone()).reduce(|all, more| all.merged(&more))?;
        let layers = experts.iter().step_by(experts.len().div_ceil(SAMPLED_LAYERS));
        // An odd stride does not keep meeting the same sample of each expert.
        let stride = (figures.tokens as usize / (ROWS_A_CHANNEL * figures.channels())) | 1;
        let samples = experts.iter().flat_map(|expert| expert.2).filter(|rows| tokens(rows) > 0);
        Some(Self {
            layers: layers.map(|expert| expert.0).collect(),
            samples: samples.step_by(stride).cloned().collect(),
            figures,
        })
    }
}
