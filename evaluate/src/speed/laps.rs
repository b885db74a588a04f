//! The stopwatch behind every figure of speed.

use std::time::Instant;

use crate::Error;

/// A coarse clock can give zero, which no rate can be taken from.
const SHORTEST_SECONDS: f64 = 1e-9;

/// The seconds that a prompt took, and each step of one token after it.
pub(super) struct Laps {
    pub prompt: f64,
    steps: Vec<f64>,
}

impl Laps {
    /// Times each item as it is computed. The first is the prompt.
    pub fn of<T>(passes: impl Iterator<Item = ortq_runtime::Result<T>>) -> Result<Self, Error> {
        let (mut seconds, mut started) = (Vec::new(), Instant::now());
        for pass in passes {
            pass?;
            let now = Instant::now();
            seconds.push((now - started).as_secs_f64().max(SHORTEST_SECONDS));
            started = now;
        }
        let (&prompt, steps) = seconds.split_first().ok_or(Error::NothingScored)?;
        Ok(Self { prompt, steps: steps.to_vec() })
    }

    /// Steps a second over all of them; `None` if there was none.
    pub fn mean_rate(&self) -> Option<f64> {
        (!self.steps.is_empty()).then(|| self.steps.len() as f64 / self.steps.iter().sum::<f64>())
    }

    /// Steps a second at the pace of the median one; `None` if there was none.
    pub fn median_rate(&self) -> Option<f64> {
        let mut steps = self.steps.clone();
        steps.sort_by(f64::total_cmp);
        steps.get(steps.len() / 2).map(|seconds| seconds.recip())
    }
}

#[cfg(test)]
mod tests {
    use super::Laps;

    #[test]
    fn one_slow_step_moves_the_mean_rate_and_not_the_median() {
        let laps = Laps { prompt: 9.0, steps: vec![0.25, 5.5, 0.25] };
        assert_eq!((laps.mean_rate(), laps.median_rate()), (Some(0.5), Some(4.0)));
        let prompt_only = Laps { prompt: 9.0, steps: Vec::new() };
        assert_eq!((prompt_only.mean_rate(), prompt_only.median_rate()), (None, None));
    }
}
