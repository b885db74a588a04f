//! Faults of the chat template and the stop tokens that show without running the model.

use std::path::Path;

use ortq_folder::{Config, GenerationConfig};
use ortq_runtime::{Chat, Generator, Tokenizer};

use super::finding::{Finding, Kind, Severity};
use super::patient::Patient;
use crate::Error;

const REPLY: &str = "\u{E000}reply";

pub(super) fn examine(
    patient: &mut Patient,
    generator: &Generator,
    reference: Option<&Generator>,
) -> Result<(), Error> {
    let tokenizer = generator.tokenizer();
    let findings = [
        reference.and_then(|reference| lost_template(tokenizer, reference.tokenizer())),
        reference.and_then(|reference| lost_stop_tokens(generator, reference)),
        tokenizer.has_chat_template().then(|| unusable_template(tokenizer)).flatten(),
        undeclared_end_of_turn(generator, &patient.files.folder)?,
    ];
    patient.diagnosis.findings.extend(findings.into_iter().flatten());
    Ok(())
}

fn render(tokenizer: &Tokenizer, reply: Option<&str>, opens: bool) -> ortq_runtime::Result<String> {
    let mut chat = Chat { add_generation_prompt: opens, ..Chat::default() };
    chat.push("user", "Hello");
    if let Some(reply) = reply {
        chat.push("assistant", reply);
    }
    tokenizer.render_chat(&chat)
}

fn lost_template(tokenizer: &Tokenizer, reference: &Tokenizer) -> Option<Finding> {
    let expected = render(reference, None, true).ok()?;
    let summary = match render(tokenizer, None, true) {
        Ok(found) if found == expected => return None,
        Ok(found) => {
            format!("The chat template writes {found:?}, and the reference's {expected:?}.")
        }
        Err(_) if tokenizer.has_chat_template() => return None,
        Err(_) => "The model has no chat template, and its reference has one.".to_owned(),
    };
    let finding = Finding::fault(Kind::Template, summary)
        .cause("The model is prompted in a form that it was not trained on, so it rambles or repeats itself.")
        .remedy("Copy chat_template.jinja and tokenizer_config.json from the reference.");
    Some(finding)
}

fn unusable_template(tokenizer: &Tokenizer) -> Option<Finding> {
    let prompt = match render(tokenizer, None, true) {
        Ok(prompt) => prompt,
        Err(error) => {
            let finding = Finding::fault(Kind::Template, "The chat template cannot be applied.")
                .cause(error.to_string())
                .remedy("Restore the publisher's chat_template.jinja or tokenizer_config.json.");
            return Some(finding);
        }
    };
    // Some templates need no generation prompt, since a user's turn ends with the reply's header.
    let answered = render(tokenizer, Some(REPLY), false).ok()?;
    let header = answered.split_once(REPLY)?.0.strip_prefix(&prompt)?.trim();
    let ignores_request = render(tokenizer, None, false).ok()? == prompt;
    (ignores_request && !header.is_empty()).then(|| {
        Finding::fault(Kind::Template, format!("Prompts lack the assistant's header, {header:?}."))
            .cause("The template ignores add_generation_prompt. The model goes on with the user's text instead of answering, often without end.")
            .remedy("End the template with that header inside `{% if add_generation_prompt %}`.")
    })
}

fn lost_stop_tokens(generator: &Generator, reference: &Generator) -> Option<Finding> {
    let mut lost = reference.stop_tokens().to_vec();
    lost.retain(|token| !generator.stop_tokens().contains(token));
    (!lost.is_empty()).then(|| {
        Finding::fault(
            Kind::StopToken,
            format!("The reference stops at tokens {lost:?}, and this model does not."),
        )
        .cause(
            "Its configs lost them. It runs past the end of its answer, and often starts it again.",
        )
        .remedy(list_them(reference.stop_tokens()))
    })
}

fn undeclared_end_of_turn(generator: &Generator, folder: &Path) -> Result<Option<Finding>, Error> {
    let answered = render(generator.tokenizer(), Some(REPLY), false).unwrap_or_default();
    let Some((_, ending)) = answered.split_once(REPLY) else { return Ok(None) };
    let ending = generator.tokenizer().encode(ending, false)?;
    let end_of_turn = ending.into_iter().find(|token| generator.stop_tokens().contains(token));
    let declared = declared_stop_tokens(folder)?;
    let undeclared = end_of_turn.filter(|token| !declared.contains(token));
    Ok(undeclared.map(|token| {
        let summary =
            format!("The template ends a reply with token {token}, which eos_token_id lacks.");
        Finding::new(Severity::Warning, Kind::StopToken, summary)
            .cause(
                "ortq stops there all the same, but a client that reads only eos_token_id runs on.",
            )
            .remedy(list_them(generator.stop_tokens()))
    }))
}

pub(super) fn list_them(tokens: &[u32]) -> String {
    format!(
        "Set \"eos_token_id\": {tokens:?} in generation_config.json, and pass them all to any client."
    )
}

/// The tokens at which transformers stops, which may be fewer than those at which ortq does.
pub(super) fn declared_stop_tokens(folder: &Path) -> Result<Vec<u32>, Error> {
    Ok(Config::read(folder)?.declared_stop_tokens(&GenerationConfig::read(folder)?))
}
