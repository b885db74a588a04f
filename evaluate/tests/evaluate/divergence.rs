use ndarray::{Array2, ArrayView1, array, s};
use ortq_evaluate::{Accumulator, Divergence, Error, mean_kl};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

fn noise(seed: u64, shape: (usize, usize), reach: f32) -> Array2<f32> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    Array2::from_shape_simple_fn(shape, || rng.random_range(-reach..reach))
}

fn log_softmax(row: ArrayView1<f32>) -> Vec<f64> {
    let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
    row.iter().map(|&logit| f64::from(logit) - total.ln()).collect()
}

/// The definition, in f64.
fn plain_kl(reference: ArrayView1<f32>, candidate: ArrayView1<f32>) -> f64 {
    log_softmax(reference).iter().zip(log_softmax(candidate)).map(|(p, q)| p.exp() * (p - q)).sum()
}

fn summary(reference: &Array2<f32>, candidate: &Array2<f32>, next: &[u32]) -> Divergence {
    let mut accumulator = Accumulator::default();
    accumulator.add(reference.view(), candidate.view(), next).unwrap();
    accumulator.summary().unwrap()
}

#[track_caller]
fn assert_near(actual: f64, expected: f64) {
    assert!((actual - expected).abs() < 5e-7 + 1e-5 * expected.abs(), "{actual} is not {expected}");
}

#[test]
fn kl_follows_its_definition_at_any_width_and_distance() {
    for (seed, width) in [1, 2, 15, 16, 17, 511, 513, 50_257].into_iter().enumerate() {
        for (reach, distance) in [(3.0, 0.01), (15.0, 0.3), (80.0, 40.0)] {
            let reference = noise(seed as u64, (2, width), reach);
            let candidate = &reference + &noise(99, (2, width), distance) + 5.0;
            let plain: f64 =
                (0..2).map(|row| plain_kl(reference.row(row), candidate.row(row))).sum();
            assert_near(mean_kl(reference.view(), candidate.view()), plain / 2.0);
        }
    }
}

#[test]
fn a_model_is_at_no_distance_from_itself() {
    let logits = noise(1, (4, 1000), 20.0);
    let divergence = summary(&logits, &logits, &[1, 2, 3]);
    assert_eq!((divergence.kl, divergence.same_top, divergence.ppl_ratio), (0.0, 1.0, Some(1.0)));
}

#[test]
fn every_figure_matches_a_case_worked_on_paper() {
    let reference = array![[0.8f32, 0.2], [0.8, 0.2]].mapv(f32::ln);
    let candidate = array![[0.8f32, 0.2], [0.4, 0.6]].mapv(f32::ln);
    let second = 0.8 * 2f64.ln() - 0.2 * 3f64.ln();
    let divergence = summary(&reference, &candidate, &[1, 0]);
    assert_near(divergence.kl, second / 2.0);
    assert_near(divergence.kl_stderr, second / 2.0);
    assert_near(divergence.kl_p99, second * 0.99);
    assert_near(divergence.kl_max, second);
    assert_near(divergence.same_top, 0.5);
    assert_near(divergence.ppl_reference.unwrap(), 2.5);
    assert_near(divergence.ppl_candidate.unwrap(), 0.08f64.powf(-0.5));
    assert_near(divergence.ppl_ratio.unwrap(), 2f64.sqrt());
}

#[test]
fn batches_and_memory_layout_change_nothing() {
    let (reference, candidate) = (noise(1, (6, 40), 4.0), noise(2, (6, 40), 4.0));
    let by_column = candidate.t().as_standard_layout().into_owned().reversed_axes();
    let mut total = Accumulator::default();
    for rows in [s![..2, ..], s![2.., ..]] {
        let mut part = Accumulator::default();
        part.add(reference.slice(rows), by_column.slice(rows), &[]).unwrap();
        total.merge(&part);
    }
    assert_eq!(total.summary().unwrap(), summary(&reference, &candidate, &[]));
}

#[test]
fn one_non_finite_logit_anywhere_makes_the_divergence_infinite() {
    let reference = noise(1, (3, 37), 4.0);
    for poison in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        for column in 0..37 {
            let mut broken = reference.clone();
            broken[[1, column]] = poison;
            let divergence = summary(&reference, &broken, &[0, 1, 2]);
            assert_eq!((divergence.kl, divergence.non_finite), (f64::INFINITY, 1));
            assert!(divergence.ppl_reference.unwrap().is_finite());
            let swapped = Accumulator::default().add(broken.view(), reference.view(), &[]);
            assert!(matches!(swapped, Err(Error::NonFiniteReference)));
        }
    }
}

#[test]
fn what_cannot_be_scored_is_never_a_good_score() {
    let (narrow, wide, empty) =
        (noise(1, (2, 3), 1.0), noise(1, (2, 4), 1.0), noise(1, (0, 3), 1.0));
    assert_eq!(mean_kl(narrow.view(), wide.view()), f64::INFINITY);
    assert_eq!(mean_kl(empty.view(), empty.view()), f64::INFINITY);
    let beyond = Accumulator::default().add(narrow.view(), narrow.view(), &[3]);
    assert!(matches!(beyond, Err(Error::Token { token: 3, vocabulary: 3 })));
}

#[test]
fn infinite_and_absent_figures_read_back_from_null() {
    let (reference, broken) = (array![[1.0, 0.0]], array![[f32::NAN, 0.0]]);
    for (next, ppl_candidate) in [(&[1][..], Some(f64::INFINITY)), (&[], None)] {
        let written = summary(&reference, &broken, next);
        let json = serde_json::to_value(&written).unwrap();
        assert!(json["kl"].is_null() && json["ppl_candidate"].is_null());
        let read: Divergence = serde_json::from_value(json).unwrap();
        assert_eq!((read.kl, read.ppl_candidate), (f64::INFINITY, ppl_candidate));
        assert_eq!(read, written);
    }
}
