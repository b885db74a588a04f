//! A config's RoPE parameters as one frequency for each pair of channels.

use std::f64::consts::TAU;

use ortq_folder::{Rope, RopeScaling};

pub(crate) struct Frequencies {
    /// Radians a position. A head's channels beyond twice this many are not turned.
    pub usual: Vec<f32>,
    pub long: Option<LongContext>,
    /// The factor on both cosine and sine.
    pub magnitude: f32,
}

/// LongRoPE's second set of frequencies, for any run that reaches position `from`.
pub(crate) struct LongContext {
    pub from: usize,
    pub frequencies: Vec<f32>,
}

impl Frequencies {
    pub fn of(rope: &Rope) -> Self {
        let Rope { base, width, .. } = *rope;
        // In float32, as transformers does: the last bit of a frequency shows at distant positions.
        let frequency = |pair: usize| (base as f32).powf((2 * pair) as f32 / width as f32).recip();
        let mut result =
            Self { usual: (0..width / 2).map(frequency).collect(), long: None, magnitude: 1.0 };
        result.usual.iter_mut().skip(rope.moving_pairs).for_each(|frequency| *frequency = 0.0);
        match rope.scaling {
            None => {}
            Some(RopeScaling::Linear { factor }) => result.slow_down(factor, |_, _| 1.0),
            Some(RopeScaling::Llama3 { factor, slow_turns, fast_turns, original_context }) => {
                let span = (fast_turns - slow_turns).max(f64::MIN_POSITIVE);
                result.slow_down(factor, |_, frequency| {
                    (fast_turns - original_context * frequency / TAU) / span
                });
            }
            Some(RopeScaling::Yarn {
                factor,
                slow_turns,
                fast_turns,
                original_context,
                truncate,
                attention_factor,
            }) => {
                let pairs = result.usual.len() as f64;
                let [first, last] = [fast_turns, slow_turns]
                    .map(|turns| pairs * (original_context / (turns * TAU)).ln() / base.ln());
                let (first, last) =
                    if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
                let span = if first == last { 0.001 } else { last - first };
                result.slow_down(factor, |pair, _| (pair as f64 - first) / span);
                result.magnitude = attention_factor as f32;
            }
            Some(RopeScaling::LongRope {
                ref short_factors,
                ref long_factors,
                original_context,
                attention_factor,
            }) => {
                let [short, long] = [short_factors, long_factors].map(|factors| {
                    result.usual.iter().zip(factors).map(|(usual, factor)| usual / factor).collect()
                });
                result.usual = short;
                result.long = Some(LongContext { from: original_context, frequencies: long });
                result.magnitude = attention_factor as f32;
            }
        }
        result
    }

    /// Moves each frequency towards a `factor`th of itself, by the share that `share(pair, frequency)` gives.
    fn slow_down(&mut self, factor: f64, share: impl Fn(usize, f64) -> f64) {
        for (pair, frequency) in self.usual.iter_mut().enumerate() {
            let fast = f64::from(*frequency);
            let share = share(pair, fast).clamp(0.0, 1.0);
            *frequency = (fast * (1.0 - share) + fast / factor * share) as f32;
        }
    }
}
