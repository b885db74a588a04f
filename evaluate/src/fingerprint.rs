//! A small record of how a model behaved when it was made, to replay where no float model is.

mod setting;

use std::fs;
use std::path::Path;

use ortq_runtime::{FINGERPRINT_FILE, GenerationSettings, Generator, Provider, Runtime};
use serde::{Deserialize, Serialize};
pub(crate) use setting::Setting;

use crate::Error;
use crate::replies::{decode, greedy, reply};

const VERSION: u64 = 1;
const PROMPTS: [&str; 2] =
    ["Describe a lighthouse at night.", "List the steps to sort 3 numbers in Python."];
const NEW_TOKENS: usize = 16;
const TOP_TOKENS: usize = 8;
const BEAMS: usize = 4;

/// Probe prompts with the model's top tokens and replies, and all that those depend on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fingerprint {
    version: u64,
    pub(crate) setting: Setting,
    pub(crate) probes: Vec<Probe>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Probe {
    pub prompt: String,
    /// `None` if the prompt could not be templated or did not fit, and plain text was cut to fit.
    pub templated: Option<Vec<u32>>,
    pub prompt_tokens: Vec<u32>,
    pub greedy_tokens: Vec<u32>,
    /// For each greedy token, the likeliest tokens with their log-probabilities.
    pub top: Vec<Vec<(u32, f32)>>,
    pub beams: usize,
    pub max_new_tokens: usize,
    pub beam_tokens: Vec<u32>,
}

impl Fingerprint {
    /// Runs the probe prompts, and notes the files, library and processor that answered them.
    pub fn record(
        generator: &mut Generator,
        runtime: &Runtime,
        provider: Provider,
    ) -> Result<Self, Error> {
        let setting = Setting::observe(generator.decoder_mut().files(), runtime, provider)?;
        let probes = PROMPTS.iter().map(|prompt| Probe::record(generator, prompt));
        Ok(Self { version: VERSION, setting, probes: probes.collect::<Result<_, _>>()? })
    }

    /// Writes `fingerprint.json` in the model's folder.
    pub fn save(&self, folder: &Path) -> Result<(), Error> {
        let path = folder.join(FINGERPRINT_FILE);
        let text = serde_json::to_string(self).map_err(|error| Error::file(&path, error))?;
        fs::write(&path, text + "\n").map_err(|error| Error::file(&path, error))
    }

    /// `None` if the folder has no fingerprint.
    pub(crate) fn load(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join(FINGERPRINT_FILE);
        if !path.exists() {
            return Ok(None);
        }
        let text = fs::read_to_string(&path).map_err(|error| Error::file(&path, error))?;
        let damaged = |error| Error::file(&path, format!("not a fingerprint: {error}"));
        let stored: serde_json::Value = serde_json::from_str(&text).map_err(damaged)?;
        if stored["version"].as_u64().is_some_and(|version| version > VERSION) {
            return Err(Error::file(&path, "written by a newer ortq: upgrade to replay it"));
        }
        serde_json::from_value(stored).map(Some).map_err(damaged)
    }
}

impl Probe {
    fn record(generator: &mut Generator, prompt: &str) -> Result<Self, Error> {
        let context = generator.decoder_mut().context_length().unwrap_or(usize::MAX);
        let templated = generator.tokenizer().encode_prompt(prompt).ok();
        let mut prompt_tokens = match &templated {
            Some(tokens) => tokens.clone(),
            None => generator.tokenizer().encode(prompt, true)?,
        };
        prompt_tokens.truncate(context / 2);

        let stop_tokens = generator.stop_tokens().to_vec();
        let most = NEW_TOKENS.min(context - prompt_tokens.len());
        let (mut greedy_tokens, mut top) = (Vec::new(), Vec::new());
        decode(generator.decoder_mut(), &prompt_tokens, most, |_, log_probabilities| {
            let ranked = likeliest(log_probabilities);
            let &(token, _) = ranked.first()?;
            greedy_tokens.push(token);
            top.push(ranked);
            Some(token).filter(|token| !stop_tokens.contains(token))
        })?;
        let mut probe = Self {
            prompt: prompt.to_owned(),
            templated,
            prompt_tokens,
            greedy_tokens,
            top,
            beams: BEAMS,
            max_new_tokens: NEW_TOKENS,
            beam_tokens: Vec::new(),
        };
        probe.beam_tokens = probe.search(generator)?;
        Ok(probe)
    }

    /// What beam search gives now.
    pub fn search(&self, generator: &mut Generator) -> Result<Vec<u32>, Error> {
        let settings = GenerationSettings { num_beams: self.beams, ..greedy(self.max_new_tokens) };
        Ok(reply(generator, &self.prompt_tokens, &settings)?.token_ids)
    }
}

/// Likeliest first; of equals, the lowest id, as greedy decoding chooses.
pub(crate) fn likeliest(log_probabilities: &[f32]) -> Vec<(u32, f32)> {
    let mut ranked: Vec<_> = (0..).zip(log_probabilities.iter().copied()).collect();
    let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    if ranked.len() > TOP_TOKENS {
        ranked.select_nth_unstable_by(TOP_TOKENS, order);
        ranked.truncate(TOP_TOKENS);
    }
    // JSON has no infinity, and a suppressed token says nothing.
    ranked.retain(|(_, log_probability)| log_probability.is_finite());
    ranked.sort_by(order);
    ranked
}
