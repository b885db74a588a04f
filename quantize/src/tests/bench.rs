//! Runs models for the tests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ndarray::Array2;
use ortq_calibrate::Workspace;
use ortq_evaluate::mean_kl;
use ortq_graph::{Model, names};
use ortq_runtime::{Runtime, Session, SessionOptions, optimized_nodes, prompt_feeds};
use ortq_testing::TinyModel;
use rand::{RngExt, SeedableRng};
use serde_json::Value;
use tempfile::TempDir;

use crate::pipeline::fit;
use crate::{Calibration, Quantized, Result, quantize};

pub(super) struct Bench {
    pub float: Model,
    runtime: Runtime,
    folder: TempDir,
}

pub(super) fn samples(count: usize, seed: u64) -> Vec<Vec<u32>> {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    (0..count).map(|index| (0..48 + index).map(|_| random.random_range(0..200)).collect()).collect()
}

impl Bench {
    pub(super) fn new(float: Model) -> Self {
        Self { float, runtime: Runtime::load().unwrap(), folder: tempfile::tempdir().unwrap() }
    }

    pub(super) fn tiny(model: TinyModel) -> Self {
        Self::written(|folder| model.write_onnx(folder))
    }

    /// `write` exports a model into the folder, and returns its graph's path.
    pub(super) fn written(write: impl Fn(&Path) -> PathBuf) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let float = Model::load(write(folder.path())).unwrap();
        Self { folder, ..Self::new(float) }
    }

    pub(super) fn workspace(&self) -> Workspace<'_> {
        Workspace {
            provider: ortq_runtime::Provider::Cpu,
            runtime: &self.runtime,
            threads: Some(1),
            scratch: self.folder.path(),
            folder: None,
            progress: &|_, _, _| {},
        }
    }

    pub(super) fn quantize_with(
        &self,
        calibration: Calibration,
        settings: Value,
    ) -> Result<Quantized> {
        quantize(
            self.float.clone(),
            calibration,
            &serde_json::from_value(settings).unwrap(),
            &self.workspace(),
        )
    }

    pub(super) fn quantize(&self, settings: Value) -> Quantized {
        self.quantize_with(Calibration::Samples(samples(12, 1)), settings).unwrap()
    }

    /// Asserts that these transforms leave the logits as they were, and returns the names of those
    /// that sites took, with the transformed float model.
    pub(super) fn transformed(&self, transforms: Value) -> (Vec<String>, Model) {
        let settings = serde_json::json!({"preset": "minmax", "transforms": transforms});
        let (calibration, settings) =
            (Calibration::Samples(samples(6, 1)), serde_json::from_value(settings).unwrap());
        let (_, fitted) =
            fit(self.float.clone(), &calibration, &settings, &self.workspace()).unwrap();
        let (before, after) = (self.logits(&self.float), self.logits(&fitted.float_model.model));
        let worst = (&before - &after)
            .fold(0.0, |a: f32, b| if b.is_nan() { f32::MAX } else { a.max(b.abs()) });
        // Alone, the Hadamard transform adds channels to others a thousand times their size, which
        // costs float32 three of its seven digits.
        let limit = if transforms == serde_json::json!({"spread": true}) { 1e-3 } else { 2e-4 };
        assert!(worst < limit * before.std(0.0), "{transforms} moved the logits by {worst}");
        let applied =
            fitted.sites.iter().flat_map(|site| &site.transforms).chain(&fitted.notes.transforms);
        (applied.cloned().collect(), fitted.float_model.model)
    }

    fn saved(&self, model: &Model) -> PathBuf {
        let path = self.folder.path().join("candidate.onnx");
        model.save(&path).unwrap();
        path
    }

    /// On tokens that calibration has not seen.
    pub(super) fn logits(&self, model: &Model) -> Array2<f32> {
        let options = SessionOptions { threads: Some(1), ..Default::default() };
        let mut session = Session::open(&self.runtime, self.saved(model), &options).unwrap();
        let outputs = session
            .run(&prompt_feeds(&model.graph, &samples(3, 2).concat(), None).unwrap())
            .unwrap();
        outputs.iter().find(|(name, _)| name == names::LOGITS).unwrap().1.to_matrix().unwrap()
    }

    pub(super) fn kl(&self, model: &Model) -> f64 {
        mean_kl(self.logits(&self.float).view(), self.logits(model).view())
    }

    /// How many of each operator ONNX Runtime runs.
    pub(super) fn kernels(&self, model: &Model) -> BTreeMap<String, usize> {
        let nodes = optimized_nodes(
            &self.runtime,
            self.saved(model),
            &SessionOptions::default(),
            self.folder.path(),
        );
        let mut counts = BTreeMap::new();
        nodes.unwrap().into_iter().for_each(|node| *counts.entry(node.op_type).or_default() += 1);
        counts
    }
}
