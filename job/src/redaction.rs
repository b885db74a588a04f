//! Removes the user's rows from everything that is stored with a result, since results are published.
//!
//! Excerpts stay in the text for the terminal, and in a private entry of the stage cache.

use std::path::{Path, PathBuf};

use ortq_evaluate::EncoderScore;
use ortq_evaluate::task::TaskScore;
use serde::Serialize;

use crate::cache::{EXCERPTS, StageCache};
use crate::compare::CompareReport;
use crate::error::Error;
use crate::progress::Progress;
use crate::report::{REPORT_FILE, Report};
use crate::{digest, files};

/// `report` without the user's text, or `None` if it holds none.
pub fn redact_report(report: &Report) -> Option<Report> {
    let mut redacted = report.clone();
    let (gate, has_user_text) = (&mut redacted.gate, report.job.has_user_text());
    if has_user_text {
        for token in &mut gate.worst_tokens {
            let texts = [
                &mut token.context,
                &mut token.token,
                &mut token.float_next,
                &mut token.quantized_next,
            ];
            texts.into_iter().for_each(String::clear);
        }
        gate.encoder.iter_mut().for_each(redact_encoder_score);
    }
    if has_user_text || gate.task.is_some() {
        gate.task.iter_mut().for_each(redact_task_score);
        gate.failures.iter_mut().chain(&mut redacted.warnings).for_each(elide_quotations);
    }
    keep_if_changed(redacted, report)
}

/// As [`redact_report`]. `has_user_text` says whether any source is not the built-in corpus.
pub fn redact_comparison(report: &CompareReport, has_user_text: bool) -> Option<CompareReport> {
    let mut redacted = report.clone();
    for candidate in &mut redacted.candidates {
        candidate.task.iter_mut().for_each(redact_task_score);
        candidate.encoder.iter_mut().filter(|_| has_user_text).for_each(redact_encoder_score);
    }
    if has_user_text || report.candidates.iter().any(|candidate| candidate.task.is_some()) {
        redacted.warnings.iter_mut().for_each(elide_quotations);
    }
    keep_if_changed(redacted, report)
}

/// The message of `error` for a summary. Of an error about rows, only its location is kept.
pub fn redact_error(error: &Error) -> String {
    let mut message = error.to_string();
    if error.may_quote_rows() {
        if let Some(location_end) = message.find(": ") {
            message.replace_range(
                location_end..,
                ": the cause is in the job's log, since it may quote a row",
            );
        }
        elide_quotations(&mut message);
    }
    message
}

/// Saves the unredacted report of the directory `output`, and tells the observer where.
pub fn save_excerpts(
    report: &impl Serialize,
    output: &Path,
    cache: &StageCache,
    progress: &Progress,
) -> Option<PathBuf> {
    let label = output.to_string_lossy();
    let key = digest::of_value(&label.as_ref().into());
    let path = cache.working_folder(EXCERPTS, &key, &label)?.join(REPORT_FILE);
    match files::json_text(report).and_then(|text| Ok(files::write_private(&path, &text)?)) {
        Ok(()) => {
            let path_text = path.display();
            progress.note(&format!("the stored report omits your rows; {path_text} quotes them"));
            Some(path)
        }
        Err(error) => {
            progress.warn(&format!("cannot write {}: {error}", path.display()));
            None
        }
    }
}

fn keep_if_changed<T: Serialize>(redacted: T, original: &T) -> Option<T> {
    (serde_json::to_string(&redacted).ok() != serde_json::to_string(original).ok())
        .then_some(redacted)
}

/// Each flipped row keeps its file and line.
fn redact_task_score(score: &mut TaskScore) {
    for flip in &mut score.flipped {
        let texts = [&mut flip.prompt, &mut flip.expected, &mut flip.float, &mut flip.quantized];
        texts.into_iter().for_each(String::clear);
    }
}

fn redact_encoder_score(score: &mut EncoderScore) {
    score.changes.clear();
}

/// Messages put cells in double quotes. A cell can hold quotes too, so the whole span goes.
fn elide_quotations(message: &mut String) {
    if let Some((first, last)) = message.find('"').zip(message.rfind('"')) {
        message.replace_range(first..=last, "\"...\"");
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn only_an_error_about_rows_loses_its_cause() {
        let cause = || anyhow!(Error::usage("task.csv, line 3: bad regex (secret"));
        let error = Error::from(Error::in_rows(cause()));
        assert_eq!(error.to_string(), "task.csv, line 3: bad regex (secret");
        assert_eq!(error.status(), crate::Status::BadUsage);
        assert!(redact_error(&error).starts_with("task.csv, line 3: the cause is in"));
        assert!(redact_error(&cause().into()).ends_with("(secret"));
    }

    #[test]
    fn quoted_cells_are_elided_once() {
        let mut message = format!("took {:?}, {:?} as the header", "a \"secret\"", "secret");
        for _ in 0..2 {
            elide_quotations(&mut message);
            assert_eq!(message, "took \"...\" as the header");
        }
    }
}
