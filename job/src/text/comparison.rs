//! A comparison for the terminal: one column a model.

use std::fmt;

use ortq_evaluate::{Answer, Difference, Divergence};
use ortq_runtime::StopReason;

use super::encoder::{self, Column};
use super::table;
use crate::compare::{Candidate, CompareReport, Contender};
use crate::units::{kl, one_line, percent, size};

impl fmt::Display for CompareReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&render(self))
    }
}

fn render(report: &CompareReport) -> String {
    let mut lines: Vec<_> = report.warnings.iter().map(|text| format!("Warning: {text}")).collect();
    for Candidate { own, failures, .. } in &report.candidates {
        lines.extend(failures.iter().map(|failure| format!("FAILED: {}: {failure}", own.model)));
        let rates = own.footprint.as_ref().zip(report.float.footprint.as_ref());
        let ratio = rates.map(|(a, b)| a.decode_tokens_per_second / b.decode_tokens_per_second);
        if let Some(ratio) = ratio.filter(|ratio| *ratio < 0.95) {
            lines.push(format!(
                "{} is slower than float: it decodes at {ratio:.2} times the speed.",
                own.model
            ));
        }
    }
    if let Some(max_kl) = report.max_kl.filter(|_| report.passed) {
        lines.push(format!("Every model is within --max-kl {max_kl}."));
    }
    let task =
        |one: &Candidate| Some(super::task::render(&one.own.model, one.task.as_ref()?) + "\n");
    let tasks = report.candidates.iter().filter_map(task);
    let ending: String = tasks.chain(lines.iter().map(|line| one_line(line) + "\n")).collect();
    if report.candidates.iter().any(|one| one.encoder.is_some()) {
        return format!("{}\n{ending}", encoder_figures(report));
    }
    format!("{}\n{}{ending}", figures(report), replies(report))
}

fn encoder_figures(report: &CompareReport) -> String {
    fn column(own: &Contender) -> Column<'_> {
        Column {
            name: &own.model,
            bytes: own.bytes,
            score: None,
            sources: Vec::new(),
            speed: own.encoder_speed,
        }
    }
    let candidates = report.candidates.iter().map(|one| Column {
        score: one.encoder.as_ref(),
        sources: one.comparison.sources.iter().map(|own| (&*own.source, own.prompt.kl)).collect(),
        ..column(&one.own)
    });
    encoder::render(&[column(&report.float)].into_iter().chain(candidates).collect::<Vec<_>>())
}

struct Rows<'a> {
    report: &'a CompareReport,
    rows: Vec<Vec<String>>,
}

impl Rows<'_> {
    /// A row with no figure at all is left out.
    fn add(
        &mut self,
        label: &str,
        float: Option<String>,
        cell: impl Fn(&Candidate) -> Option<String>,
    ) {
        let cells: Vec<_> =
            [float].into_iter().chain(self.report.candidates.iter().map(cell)).collect();
        if cells.iter().any(Option::is_some) {
            let cells = cells.into_iter().map(Option::unwrap_or_default);
            self.rows.push([label.to_owned()].into_iter().chain(cells).collect());
        }
    }

    fn add_for_all(&mut self, label: &str, cell: fn(&Contender) -> Option<String>) {
        self.add(label, cell(&self.report.float), |candidate| cell(&candidate.own));
    }

    fn add_pass(&mut self, name: &str, pass: fn(&Candidate) -> Option<&Divergence>) {
        let Some(first) = self.report.candidates.iter().find_map(pass) else { return };
        self.rows.push(vec![format!("{name}, {} tokens", first.positions)]);
        let mut add = |label, float, cell: fn(&Divergence) -> Option<String>| {
            self.add(label, float, |candidate| cell(pass(candidate)?));
        };
        add("  KL", None, |pass| Some(mean(pass)));
        add("  KL p99, max", None, |pass| {
            Some(format!("{}, {}", kl(pass.kl_p99), kl(pass.kl_max)))
        });
        add("  same top token", None, |pass| Some(percent(pass.same_top)));
        let float = first.ppl_reference.map(|perplexity| format!("{perplexity:.2}"));
        add("  perplexity, ratio", float, |pass| {
            Some(format!("{:.2}, {:.4}", pass.ppl_candidate?, pass.ppl_ratio?))
        });
    }
}

fn mean(pass: &Divergence) -> String {
    if pass.kl.is_finite() {
        format!("{} ± {}", kl(pass.kl), kl(pass.kl_stderr))
    } else {
        kl(pass.kl)
    }
}

fn figures(report: &CompareReport) -> String {
    let mut table = Rows { report, rows: Vec::new() };
    table.add_pass("Prompt pass", |candidate| Some(&candidate.comparison.prompt));
    let sources = report.candidates.first().map_or(&[][..], |first| &first.comparison.sources);
    for (index, source) in sources.iter().enumerate().filter(|_| sources.len() > 1) {
        table.add(&format!("  KL on {}", source.source), None, |candidate| {
            Some(mean(&candidate.comparison.sources.get(index)?.prompt))
        });
    }
    table.add_pass("Cached steps", |candidate| Some(&candidate.comparison.decode.as_ref()?.cached));
    table.add("  KL of the prompt pass there", None, |candidate| {
        Some(mean(&candidate.comparison.decode.as_ref()?.prompt))
    });
    let float_score =
        report.candidates.iter().find_map(|one| Some(percent(one.task.as_ref()?.float)));
    table.add("Task score", float_score, |one| Some(percent(one.task.as_ref()?.quantized)));
    table.add_for_all("Replies that loop", |m| Some(percent(m.replies.as_ref()?.repetition_rate)));
    table.add_for_all("Replies that stop", |m| Some(percent(m.replies.as_ref()?.stop_rate)));
    table.add_for_all("Size", |m| Some(size(m.bytes)));
    table.add_for_all("Peak memory", |m| m.footprint.as_ref()?.peak_memory_bytes.map(size));
    table.add_for_all("Prompt tokens/s", |m| {
        Some(format!("{:.1}", m.footprint.as_ref()?.prompt_tokens_per_second))
    });
    table.add_for_all("Decode tokens/s", |m| {
        Some(format!("{:.1}", m.footprint.as_ref()?.decode_tokens_per_second))
    });
    let names = report.candidates.iter().map(|candidate| candidate.own.model.as_str());
    let names: Vec<_> = ["", "float"].into_iter().chain(names).map(one_line).collect();
    table::render(&names.iter().map(String::as_str).collect::<Vec<_>>(), table.rows)
}

fn replies(report: &CompareReport) -> String {
    let expected = report.float.replies.iter().flat_map(|replies| &replies.generations);
    let side_by_side = expected.enumerate().map(|(index, expected)| {
        let mut rows = vec![vec!["  float".to_owned(), quote(expected)]];
        for Candidate { own, .. } in &report.candidates {
            let Some(answer) = own.replies.as_ref().and_then(|r| r.generations.get(index)) else {
                continue;
            };
            let is_same = answer.reply == expected.reply;
            let text = if is_same { "(the same)".to_owned() } else { quote(answer) };
            rows.push(vec![format!("  {}", own.model), text]);
            rows.extend(answer.difference.iter().map(|found| vec![String::new(), parting(found)]));
        }
        format!("> {}\n{}\n", one_line(&expected.prompt), table::render(&[], rows))
    });
    side_by_side.collect()
}

fn quote(answer: &Answer) -> String {
    let Some(reply) = &answer.reply else {
        return format!("(failed: {})", answer.error.as_deref().unwrap_or_default());
    };
    let cut = if reply.stop_reason == StopReason::StopToken { "" } else { " ..." };
    format!("{}{cut}{}", reply.text, if reply.repetition.is_some() { " (loops)" } else { "" })
}

fn parting(difference: &Difference) -> String {
    let Difference {
        token,
        reference_token,
        candidate_token,
        reference_margin,
        candidate_margin,
        ..
    } = difference;
    let verdict = if difference.near_tie { "a near-tie" } else { "not a near-tie" };
    format!(
        "^ token {token}: {candidate_token:?} leads by {candidate_margin:.2} here, and \
         {reference_token:?} by {reference_margin:.2} in float: {verdict}"
    )
}
