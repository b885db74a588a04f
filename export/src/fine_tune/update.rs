//! The arithmetic of a merge, in float32. Callers have checked every shape.

use ndarray::Array2;
use ndarray::linalg::general_mat_mul;

use crate::checkpoint::Stored;
use crate::error::{Error, Result};

/// LoRA (Hu et al., 2021) adds `scaling · up · down` to a weight. DoRA (Liu et al., 2024) then gives
/// each output's weights the length that it has learnt.
pub(super) struct LowRank {
    /// `[rank, inputs]`.
    pub down: Stored,
    /// `[outputs, rank]`.
    pub up: Stored,
    pub scaling: f32,
    pub magnitudes: Option<Stored>,
    /// Whether the weight is stored as `[inputs, outputs]`.
    pub is_transposed: bool,
}

impl LowRank {
    pub fn added_to(self, weight: Stored) -> Stored {
        weight.changed(move |weight| {
            let mut stored = matrix(weight)?;
            let view = stored.view_mut();
            let mut sum = if self.is_transposed { view.reversed_axes() } else { view };
            general_mat_mul(self.scaling, &matrix(&self.up)?, &matrix(&self.down)?, 1.0, &mut sum);
            if let Some(magnitudes) = &self.magnitudes {
                for (mut row, magnitude) in sum.rows_mut().into_iter().zip(magnitudes.floats()?) {
                    let length = row.iter().map(|&one| f64::from(one).powi(2)).sum::<f64>().sqrt();
                    row *= if length > 0.0 { magnitude / length as f32 } else { 0.0 };
                }
            }
            Ok(stored.into_raw_vec_and_offset().0)
        })
    }
}

/// `table` with each of `rows` at its place.
pub(super) fn with_rows(table: Stored, places: Vec<usize>, rows: Stored) -> Stored {
    table.changed(move |table| {
        let mut table = matrix(table)?;
        for (&place, row) in places.iter().zip(matrix(&rows)?.rows()) {
            table.row_mut(place).assign(&row);
        }
        Ok(table.into_raw_vec_and_offset().0)
    })
}

pub(super) fn with_added(vector: Stored, change: Stored, scaling: f32) -> Stored {
    vector.changed(move |vector| {
        let pairs = vector.floats()?.into_iter().zip(change.floats()?);
        Ok(pairs.map(|(value, change)| value + scaling * change).collect())
    })
}

fn matrix(stored: &Stored) -> Result<Array2<f32>> {
    Array2::from_shape_vec((stored.shape[0], stored.shape[1]), stored.floats()?)
        .map_err(|error| Error::tensor("of an adapter", error.to_string()))
}
