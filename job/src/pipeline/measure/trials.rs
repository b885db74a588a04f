//! Each model's speed and sample text.

use anyhow::Result;
use ortq_evaluate::{CacheDifference, Kernels};
use ortq_runtime::{GenerationSettings, Generator, Reply};

use crate::report::{Sample, Trial};
use crate::request::TrialSettings;

/// Float weights up to this size are loaded whole, for their sample text and speed.
const SMALL_FLOAT_BYTES: u64 = 2_000_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Float,
    Quantized,
}

pub struct Trials<'a> {
    pub settings: &'a TrialSettings,
    /// What the timed runs read.
    pub tokens: Vec<u32>,
    /// Why the gate is missed, beyond its own passes.
    pub failures: Vec<String>,
    pub warnings: Vec<String>,
}

impl Trials<'_> {
    /// Takes the generator, so that its session is gone before the next one opens.
    pub fn run(&mut self, side: Side, mut generator: Generator) -> Result<Trial> {
        let name = if side == Side::Float { "float" } else { "quantized" };
        let speed = self
            .settings
            .speed
            .then(|| ortq_evaluate::measure_speed(generator.decoder_mut(), &self.tokens));
        let sample = (self.settings.max_new_tokens > 0).then(|| self.sample(side, &mut generator));
        let sample = sample.transpose().unwrap_or_else(|error| {
            match error.downcast_ref() {
                Some(ortq_runtime::Error::NonFiniteLogits { .. }) => {
                    self.failures.push(format!("{name} sample text: {error}"))
                }
                // A prompt that does not suit the model is no reason to lose the result.
                _ => self.warnings.push(format!("no sample text from the {name} model: {error}")),
            }
            None
        });
        let difference = sample.as_ref().and_then(|sample| sample.difference.as_ref());
        if let Some(CacheDifference { token, margin, near_tie: false, .. }) = difference {
            self.warnings.push(format!(
                "the {name} model's replies with and without the cache part at token {token}, by \
                 a logit margin of {margin:.2}, which is more than rounding explains"
            ));
        }
        Ok(Trial { speed: speed.transpose()?, sample, ..Trial::default() })
    }

    fn sample(&self, side: Side, generator: &mut Generator) -> Result<Sample> {
        let prompt = generator.tokenizer().encode_prompt(&self.settings.prompt)?;
        if !generator.decoder_mut().has_cache() {
            let uncached = self.reply(generator, &prompt, false)?;
            return Ok(Sample { cached: None, uncached, difference: None });
        }
        let cached = self.reply(generator, &prompt, true)?;
        // In float, one pass tells what a pass for each token would. Integers round less alike.
        let is_confirmed = side == Side::Float
            && ortq_evaluate::uncached_reply_agrees(generator.decoder_mut(), &prompt, &cached)?;
        let uncached =
            if is_confirmed { cached.clone() } else { self.reply(generator, &prompt, false)? };
        let difference = CacheDifference::find(generator, &prompt, &cached, &uncached)?;
        Ok(Sample { cached: Some(cached), uncached, difference })
    }

    fn reply(&self, generator: &mut Generator, prompt: &[u32], use_cache: bool) -> Result<Reply> {
        let max_new_tokens = self.settings.max_new_tokens;
        let settings =
            GenerationSettings { max_new_tokens, use_cache, ..generator.defaults().greedy() };
        Ok(generator.generate(prompt, &settings)?.finish()?)
    }
}

pub fn reason_to_skip_float(settings: &TrialSettings, float_bytes: u64) -> Option<&'static str> {
    match settings.run_float {
        _ if !settings.speed && settings.max_new_tokens == 0 => {
            Some("the job asks for no timing and no sample")
        }
        Some(false) => Some("compare.run_float is false"),
        None if float_bytes > SMALL_FLOAT_BYTES => {
            Some("it is over 2 GB; set compare.run_float to load it whole")
        }
        _ => None,
    }
}

pub fn speed_warnings(
    kernels: Kernels,
    float: &Trial,
    quantized: &Trial,
) -> impl Iterator<Item = String> {
    let unfused = (kernels.unfused() > 0).then(|| {
        format!(
            "{} quantized MatMuls got no fused kernel in this ONNX Runtime, and run slowly",
            kernels.unfused()
        )
    });
    let speeds = float.speed.zip(quantized.speed);
    let ratio = speeds.map(|(float, quantized)| {
        quantized.decode_tokens_per_second / float.decode_tokens_per_second
    });
    let slower = ratio.filter(|&ratio| ratio < 1.0).map(|ratio| {
        format!("the quantized model was slower than float in this run: it decoded at {ratio:.2} times the speed")
    });
    unfused.into_iter().chain(slower)
}

#[cfg(test)]
mod tests {
    use ortq_evaluate::Speed;

    use super::*;

    #[test]
    fn a_large_float_model_is_loaded_only_on_request() {
        let skipped = |run_float, bytes| {
            reason_to_skip_float(&TrialSettings { run_float, ..TrialSettings::default() }, bytes)
        };
        assert_eq!(skipped(None, 540_000_000), None);
        assert!(skipped(None, 6_800_000_000).unwrap().contains("over 2 GB"));
        assert_eq!(skipped(Some(true), 6_800_000_000), None);
    }

    #[test]
    fn slower_than_float_and_missing_kernels_are_said_plainly() {
        let at = |rate| Trial {
            speed: Some(Speed {
                prompt_tokens: 1,
                prompt_tokens_per_second: 1.0,
                decode_tokens_per_second: rate,
            }),
            ..Trial::default()
        };
        let fused = Kernels { static_written: 4, integer: 4, ..Kernels::default() };
        assert_eq!(speed_warnings(fused, &at(10.0), &at(20.0)).count(), 0);
        let warnings: Vec<_> =
            speed_warnings(Kernels { integer: 1, ..fused }, &at(10.0), &at(7.0)).collect();
        assert!(warnings[0].starts_with("3 quantized MatMuls"), "{warnings:?}");
        assert!(
            warnings[1].contains("slower than float") && warnings[1].contains("0.70"),
            "{warnings:?}"
        );
    }
}
