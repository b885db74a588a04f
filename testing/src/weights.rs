//! Random weights, scaled so that every part of the model moves the logits.

use std::collections::BTreeMap;
use std::path::Path;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

const OUTLIER_CHANNELS: [usize; 3] = [3, 17, 42];
/// The standard deviation of the logits.
const LOGIT_SPREAD: f32 = 2.0;

/// Float32 tensors by name: each a shape and its values in row-major order.
#[derive(Clone, Debug, Default)]
pub struct Weights(pub BTreeMap<String, (Vec<usize>, Vec<f32>)>);

impl Weights {
    /// Writes them as a safetensors file.
    pub fn write(&self, path: &Path) {
        let bytes = |values: &[f32]| values.iter().flat_map(|value| value.to_le_bytes()).collect();
        let data: Vec<Vec<u8>> = self.0.values().map(|(_, values)| bytes(values)).collect();
        let views = self.0.iter().zip(&data).map(|((name, (shape, _)), data)| {
            (name, TensorView::new(Dtype::F32, shape.clone(), data).unwrap())
        });
        let format = [("format".to_owned(), "pt".to_owned())];
        safetensors::serialize_to_file(views, Some(format.into()), path).unwrap();
    }

    /// Multiplies the outlier channels' slices along one axis of a matrix or vector.
    pub(crate) fn scale_channels(&mut self, name: &str, axis: usize, factor: f32) {
        let (shape, values) = self.0.get_mut(name).unwrap();
        let stride: usize = shape[axis + 1..].iter().product();
        for (index, value) in values.iter_mut().enumerate() {
            if OUTLIER_CHANNELS.contains(&(index / stride % shape[axis])) {
                *value *= factor;
            }
        }
    }
}

pub(crate) struct Maker {
    pub weights: Weights,
    random: ChaCha8Rng,
}

impl Maker {
    pub fn new(weights: Weights, seed: u64) -> Self {
        Self { weights, random: ChaCha8Rng::seed_from_u64(seed) }
    }

    pub fn add(&mut self, name: String, shape: &[usize], mean: f32, deviation: f32) {
        // The sum of three uniform values in -1..1 has variance 1 and is nearly normal.
        let mut bell = || (0..3).map(|_| self.random.random_range(-1.0..1.0)).sum::<f32>();
        let values =
            (0..shape.iter().product::<usize>()).map(|_| mean + deviation * bell()).collect();
        self.weights.0.insert(name, (shape.to_vec(), values));
    }

    pub fn matrix(&mut self, module: &str, shape: [usize; 2], inputs: usize) {
        self.add(format!("{module}.weight"), &shape, 0.0, (inputs as f32).sqrt().recip());
    }

    /// A linear layer that is stored as `[outputs, inputs]`.
    pub fn linear(&mut self, module: &str, outputs: usize, inputs: usize) {
        self.matrix(module, [outputs, inputs], inputs);
    }

    /// Removes every tensor whose name starts so.
    pub fn remove(&mut self, prefix: &str) {
        self.weights.0.retain(|name, _| !name.starts_with(prefix));
    }

    pub fn gain(&mut self, module: &str, width: usize, mean: f32) {
        self.add(format!("{module}.weight"), &[width], mean, 0.1);
    }

    pub fn bias(&mut self, module: &str, width: usize) {
        self.add(format!("{module}.bias"), &[width], 0.0, 0.1);
    }

    pub fn layer_norm(&mut self, module: &str, width: usize) {
        self.gain(module, width, 1.0);
        self.bias(module, width);
    }

    pub fn table(&mut self, module: &str, rows: usize, width: usize) {
        self.add(
            format!("{module}.weight"),
            &[rows, width],
            0.0,
            LOGIT_SPREAD / (width as f32).sqrt(),
        );
    }
}
