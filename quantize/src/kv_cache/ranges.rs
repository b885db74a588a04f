//! The grids of one layer's cache, from the keys and values of each calibration sample.

use std::f32::consts::TAU;

use ndarray::{Array2, ArrayView2, Axis};
use ortq_linalg::{product, seeded_rotation};
use rand::{Rng, RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::grid::{Grid, Observed};
use super::rotary_pairs::RotaryPairs;

/// How many turned keys each sample gives at least, however short it is.
const TURNED_KEYS: usize = 256;

pub(super) struct Ranges {
    rotary: Option<RotaryPairs>,
    mixes_keys: bool,
    seed: u64,
    random: ChaCha8Rng,
    /// What each head's keys must be multiplied by before they are cached.
    pub key_rotation: Option<Array2<f32>>,
    keys: Observed,
    values: Observed,
}

impl Ranges {
    pub(super) fn new(rotary: Option<RotaryPairs>, mixes_keys: bool, seed: u64) -> Self {
        let (key_rotation, keys, values) = Default::default();
        let random = ChaCha8Rng::seed_from_u64(seed);
        Self { rotary, mixes_keys, seed, random, key_rotation, keys, values }
    }

    /// Takes one sample's cache: for each head in turn, a row for each of its `tokens`.
    pub(super) fn observe(
        &mut self,
        keys: ArrayView2<f32>,
        values: ArrayView2<f32>,
        tokens: usize,
    ) {
        let tokens = tokens.max(1);
        let (mut keys, length) = at_any_position(keys, tokens, self.rotary, &mut self.random);
        if self.mixes_keys {
            let rotation =
                self.key_rotation.get_or_insert_with(|| seeded_rotation(keys.ncols(), self.seed));
            keys = product(keys.view(), rotation.view());
        }
        self.keys.add(keys.view(), length);
        self.values.add(values, tokens);
    }

    /// That of the keys and that of the values.
    pub(super) fn grids(&self, shifts_values: bool) -> [Grid; 2] {
        let values = if shifts_values { self.values.shifted() } else { self.values.symmetric() };
        [self.keys.symmetric(), values]
    }
}

/// Each head's keys, followed by copies in which each rotary pair is turned by a random angle; and
/// how many rows a head then has.
///
/// The slowest pairs are the largest, and hardly turn within a sample. Far beyond it, all of a
/// pair's length comes to lie in a channel that calibration saw near zero.
fn at_any_position(
    keys: ArrayView2<f32>,
    tokens: usize,
    rotary: Option<RotaryPairs>,
    random: &mut impl Rng,
) -> (Array2<f32>, usize) {
    let Some(rotary) = rotary else { return (keys.to_owned(), tokens) };
    let ((rows, size), length) = (keys.dim(), tokens + tokens.max(TURNED_KEYS));
    let head = |first| (first..rows.min(first + tokens)).cycle().take(length);
    let order: Vec<_> = (0..rows).step_by(tokens).flat_map(head).collect();
    let mut all = keys.select(Axis(0), &order);
    for (_, mut key) in all.outer_iter_mut().enumerate().filter(|(row, _)| row % length >= tokens) {
        for (first, second) in rotary.pairs(size) {
            let radius = key[first].hypot(key[second]);
            let (sine, cosine) = (TAU * random.random::<f32>()).sin_cos();
            (key[first], key[second]) = (radius * cosine, radius * sine);
        }
    }
    (all, length)
}
