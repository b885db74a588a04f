//! Replies that loop or do not end, and whether the template, a stop token or rounding is to blame.

use ortq_runtime::{GenerationSettings, Generator, Reply, StopReason};

use super::finding::{Finding, Kind, Severity, count};
use super::patient::Patient;
use super::template::{declared_stop_tokens, list_them};
use super::trace::{BrokenPass, Pass};
use crate::Error;
use crate::replies::{Difference, greedy, reply};

const MAX_NEW_TOKENS: usize = 96;
/// A declared stop token this soon after the turn's end does no harm.
const HARMLESS_OVERRUN: usize = 3;

fn settings() -> GenerationSettings {
    GenerationSettings { stop_on_loop: true, ..greedy(MAX_NEW_TOKENS) }
}

fn ends(reply: &Reply) -> bool {
    reply.stop_reason == StopReason::StopToken
}

/// Returns the first pass that gave NaN or infinity, if any did.
pub(super) fn examine(
    patient: &mut Patient,
    generator: &mut Generator,
    mut reference: Option<&mut Generator>,
) -> Result<Option<BrokenPass>, Error> {
    let prompts = patient.examination.prompts;
    let mut findings: Vec<Finding> = Vec::new();
    let (mut tried, mut ended) = (0, 0);
    for (index, prompt) in prompts.iter().enumerate() {
        patient.progress("checking that replies end", index, prompts.len());
        let tokenizer = generator.tokenizer();
        let templated = tokenizer.encode_prompt(prompt).ok().filter(|_| !patient.examination.raw);
        let tokens = templated.map_or_else(|| tokenizer.encode(prompt, true), Ok)?;
        let reply = match generate(generator, &tokens, prompt)? {
            Outcome::Reply(reply) => reply,
            Outcome::NonFinite(broken) => return Ok(Some(broken)),
            Outcome::TooLong => continue,
        };
        (tried, ended) = (tried + 1, ended + usize::from(ends(&reply)));
        let case = Case { patient, prompt, tokens: &tokens, reply: &reply };
        let finding = if ends(&reply) {
            case.overrun(generator)?
        } else {
            case.blame(generator, reference.as_deref_mut())?
        };
        // One example of each kind is enough.
        let is_new = |new: &Finding| {
            findings.iter().all(|old| (old.kind, old.severity) != (new.kind, new.severity))
        };
        findings.extend(finding.filter(is_new));
    }
    if findings.iter().any(|finding| finding.kind == Kind::StopToken) {
        let known = &mut patient.diagnosis.findings;
        known.retain(|old| (old.kind, old.severity) != (Kind::StopToken, Severity::Warning));
    }
    patient.diagnosis.findings.extend(findings);
    patient.checked(format!(
        "greedy replies to {}: {ended} ended on a stop token",
        count(tried, "prompt")
    ));
    Ok(None)
}

enum Outcome {
    Reply(Reply),
    NonFinite(BrokenPass),
    TooLong,
}

fn generate(generator: &mut Generator, prompt: &[u32], text: &str) -> Result<Outcome, Error> {
    let mut generation = match generator.generate(prompt, &settings()) {
        Err(ortq_runtime::Error::ContextExceeded { .. }) => return Ok(Outcome::TooLong),
        other => other?,
    };
    let mut tokens = prompt.to_vec();
    for piece in &mut generation {
        match piece {
            Ok(piece) => tokens.push(piece.token),
            Err(ortq_runtime::Error::NonFiniteLogits { step, .. }) => {
                let pass =
                    if tokens.len() == prompt.len() { Pass::Prompt } else { Pass::CachedStep };
                let occasions = format!("at step {step} of the reply to {text:?}");
                drop(generation);
                let pass = if generator.decoder_mut().has_cache() { pass } else { Pass::Prompt };
                return Ok(Outcome::NonFinite(BrokenPass { tokens, pass, occasions }));
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(Outcome::Reply(generation.finish()?))
}

struct Case<'a> {
    patient: &'a Patient<'a>,
    prompt: &'a str,
    tokens: &'a [u32],
    reply: &'a Reply,
}

impl Case<'_> {
    /// Whether a reply that ended here would run on in a client that knows only `eos_token_id`.
    fn overrun(&self, generator: &mut Generator) -> Result<Option<Finding>, Error> {
        let declared = declared_stop_tokens(&self.patient.files.folder)?;
        let Some(last) = self.reply.token_ids.last().filter(|last| !declared.contains(last)) else {
            return Ok(None);
        };
        let limit = self.reply.token_ids.len() + HARMLESS_OVERRUN;
        let plain = GenerationSettings { ignore_eos: true, stop_tokens: declared, ..greedy(limit) };
        Ok((!ends(&reply(generator, self.tokens, &plain)?)).then(|| {
            let summary = format!("With its declared stop tokens alone, the reply to {:?} runs past its end.", self.prompt);
            Finding::fault(Kind::StopToken, summary)
                .cause(format!("A stop token: the model ends its answer with token {last}, which eos_token_id lacks. ortq stops there; other clients start the answer again."))
                .remedy(list_them(generator.stop_tokens()))
        }))
    }

    /// Why a reply did not end.
    fn blame(
        &self,
        generator: &mut Generator,
        reference: Option<&mut Generator>,
    ) -> Result<Option<Finding>, Error> {
        let is_chat = generator.tokenizer().has_chat_template();
        let (kind, symptom) = match self.reply.repetition {
            Some(found) => (Kind::Loop, format!("loops every {}", count(found.period, "token"))),
            None => (
                Kind::MissedStop,
                format!("does not end within {}", count(self.reply.token_ids.len(), "token")),
            ),
        };
        let summary = format!("The reply to {:?} {symptom}.", self.prompt);
        let note = Finding::new(Severity::Note, kind, &summary);

        if is_chat
            && self.patient.examination.raw
            && let Ok(templated) = generator.tokenizer().encode_prompt(self.prompt)
            && reply(generator, &templated, &settings()).is_ok_and(|reply| ends(&reply))
        {
            return Ok(Some(
                Finding::fault(Kind::Template, summary)
                    .cause("The template: the prompt skips it. Through the chat template, the same model answers and stops.")
                    .remedy("Apply the chat template with add_generation_prompt=True. Here, leave out --raw."),
            ));
        }
        // A model that is not for chat has no reason to stop.
        if !is_chat && kind == Kind::MissedStop {
            return Ok(None);
        }
        let Some(reference) = reference else {
            return Ok(Some(
                note.cause("Unknown without the float model: sound small models do this too under greedy decoding.")
                    .remedy("Pass --reference to learn whether the quantization is to blame."),
            ));
        };
        let expected = reply(reference, self.tokens, &settings())?;
        if !ends(&expected) && (kind == Kind::MissedStop || expected.repetition.is_some()) {
            return Ok(Some(
                note.cause("Not the quantization: the float model does the same with these tokens.")
                    .remedy("Mend any fault of the template; else change the prompt, sample, or set a repetition penalty."),
            ));
        }
        let parting =
            Difference::find(self.tokens, (reference, &expected), (generator, self.reply))?;
        let Some(Difference { token, reference_margin, near_tie, .. }) = parting else {
            // The same tokens, and only the reference stopped: its lost stop token is reported.
            return Ok(None);
        };
        let diagnosis = &self.patient.diagnosis;
        let parts = format!(
            "The replies part at token {token}, where the float model's choice leads by {reference_margin:.2}."
        );
        let is_close = diagnosis.kl.is_some_and(|kl| kl <= diagnosis.max_kl);
        // A longer answer is not a broken one, unless the model is far off in general.
        Ok(Some(if is_close && (near_tie || kind == Kind::MissedStop) {
            note.cause(format!("Chance: the float model does not, but the two are close. {parts}"))
                .remedy("None is needed. Sampling or a repetition penalty makes it rarer.")
        } else {
            Finding::fault(kind, summary)
                .cause(format!(
                    "The quantization: with the same tokens the float model does not. {parts}"
                ))
                .remedy("Use more bits, or leave the worst sites in float.")
        }))
    }
}
