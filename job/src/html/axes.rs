//! Scales for charts. Places are percentages of an axis.

use serde::Serialize;

#[derive(Serialize)]
pub struct Axis {
    pub ticks: Vec<Tick>,
    #[serde(skip)]
    ends: [f64; 2],
    #[serde(skip)]
    is_logarithmic: bool,
}

#[derive(Serialize)]
pub struct Tick {
    label: String,
    place: f64,
}

/// Smaller divergences are rounding noise, and lie on the axis.
const LEAST: f64 = 1e-7;

impl Axis {
    /// From 0 to a round number past the largest value.
    pub fn linear(values: impl Iterator<Item = f64>) -> Self {
        let largest = values.filter(|value| value.is_finite()).fold(LEAST, f64::max);
        let power = (largest / 4.0).log10().floor();
        let steps = [1.0, 2.0, 5.0, 10.0].map(|factor| factor * 10f64.powf(power));
        let step = steps.into_iter().find(|step| 4.0 * step > largest).unwrap_or(steps[3]);
        let count = (largest / step).floor() as u8 + 1;
        let decimals = (-step.log10().floor()).max(0.0) as usize;
        let ticks = (0..=count).map(|index| (f64::from(index) * step, decimals));
        Self::new([0.0, f64::from(count) * step], false, ticks)
    }

    /// Over whole powers of ten.
    pub fn logarithmic(values: impl Iterator<Item = f64> + Clone) -> Self {
        let powers = values.map(|value| value.clamp(LEAST, 1e3).log10().floor() as i32);
        let (low, high) = (powers.clone().min().unwrap_or(0), powers.max().unwrap_or(0) + 1);
        let ticks = (low..=high).map(|power| (10f64.powi(power), (-power).max(0) as usize));
        Self::new([low, high].map(f64::from), true, ticks)
    }

    pub fn place(&self, value: f64) -> f64 {
        let ([low, high], own) =
            (self.ends, if self.is_logarithmic { value.max(LEAST).log10() } else { value });
        (100.0 * (own - low) / (high - low)).clamp(0.0, 100.0)
    }

    fn new(
        ends: [f64; 2],
        is_logarithmic: bool,
        ticks: impl Iterator<Item = (f64, usize)>,
    ) -> Self {
        let axis = Self { ticks: Vec::new(), ends, is_logarithmic };
        let tick = |(value, decimals)| Tick {
            label: format!("{value:.decimals$}"),
            place: axis.place(value),
        };
        Self { ticks: ticks.map(tick).collect(), ..axis }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_enclose_the_values() {
        let labels = |axis: &Axis| {
            axis.ticks.iter().map(|tick| tick.label.as_str()).collect::<Vec<_>>().join(" ")
        };
        let (linear, log) = (
            Axis::linear([143.0, 99.0].into_iter()),
            Axis::logarithmic([0.0015, 0.05].into_iter()),
        );
        assert_eq!(
            (labels(&linear), labels(&log)),
            ("0 50 100 150".into(), "0.001 0.01 0.1".into())
        );
        assert_eq!((linear.place(75.0), log.place(0.01), log.place(0.0)), (50.0, 50.0, 0.0));
        assert_eq!(labels(&Axis::linear([0.0031].into_iter())), "0.000 0.001 0.002 0.003 0.004");
    }
}
