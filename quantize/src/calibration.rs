//! The data that the quantizer is given.

use ortq_calibrate::Statistics;

/// The text that the quantizer may learn from.
pub enum Calibration {
    /// The token ids of each sample.
    Samples(Vec<Vec<u32>>),
    /// What an earlier calibration of the same model measured. Its figures are used where they are
    /// enough, and its tokens are replayed where not.
    Statistics(Statistics),
}

impl Calibration {
    pub(crate) fn samples(&self) -> &[Vec<u32>] {
        match self {
            Self::Samples(samples) => samples,
            Self::Statistics(statistics) => statistics.samples(),
        }
    }
}
