//! A benchmark as a table: one column a model.

use std::fmt;

use ortq_evaluate::ReplyKind;

use super::table;
use crate::bench::{BenchReport, Spread, Timed, TimedSpeculation};
use crate::environment::Environment;
use crate::units;

impl fmt::Display for BenchReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&render(self))?;
        match self.speculation.as_slice() {
            [] => Ok(()),
            timed => write!(out, "\n\n{}", render_speculation(timed).trim_end()),
        }
    }
}

fn render(report: &BenchReport) -> String {
    let row = |label: &str, cell: &dyn Fn(&Timed) -> String| {
        [label.to_owned()].into_iter().chain(report.models.iter().map(cell)).collect()
    };
    let mut rows =
        vec![row("", &|one| one.model.clone()), row("size", &|one| units::size(one.bytes))];
    let load = row("load, ms", &|one| shown(one.load_seconds, 1e3, 0));
    if report.models.iter().all(|one| one.encoder.is_some()) {
        rows.push(load);
    } else {
        rows.extend([
            row("prompt + new tokens", &|one| {
                format!("{} + {}", one.prompt_tokens, one.new_tokens)
            }),
            load,
            row("first token, ms", &|one| shown(one.first_token_seconds, 1e3, 0)),
            row("prompt tokens/s", &|one| shown(one.prompt_tokens_per_second, 1.0, 0)),
            row("decode tokens/s", &|one| shown(one.decode_tokens_per_second, 1.0, 1)),
            row("  with no cache", &|one| shown(one.uncached_tokens_per_second, 1.0, 1)),
        ]);
    }
    if let Some(read) = report.models.iter().find_map(|one| one.encoder) {
        let batch = format!("texts/s, {} x {} tokens", read.texts, read.text_tokens);
        let query = format!("one query of {}, ms", read.query_tokens);
        rows.push(row(&batch, &|one| shown(one.texts_per_second, 1.0, 1)));
        rows.push(row(&query, &|one| shown(one.query_seconds, 1e3, 2)));
    }
    rows.push(row("peak memory, MB", &|one| shown(one.peak_memory_bytes, 1e-6, 0)));
    let Environment { onnxruntime, provider, threads, .. } = &report.environment;
    let threads = threads.unwrap_or(1);
    format!(
        "{}\nMedians and ranges of {} rounds, on {threads} threads, in ONNX Runtime {onnxruntime} ({provider}).",
        table::render(&[], rows),
        report.rounds
    )
}

fn render_speculation(timed: &[TimedSpeculation]) -> String {
    let row = |one: &TimedSpeculation| {
        let reply = if one.reply == ReplyKind::Copied { "copied" } else { "free" };
        vec![
            one.model.clone(),
            reply.to_owned(),
            shown(one.plain_tokens_per_second, 1.0, 1),
            shown(one.speculative_tokens_per_second, 1.0, 1),
            shown(one.speedup, 1.0, 2),
            format!("{} of {}", one.speculated.accepted, one.speculated.guessed),
        ]
    };
    let header =
        ["Speculative decoding", "reply", "plain tokens/s", "speculative", "speedup", "accepted"];
    table::render(&header, timed.iter().map(row))
}

fn shown(spread: Option<Spread>, unit: f64, decimals: usize) -> String {
    spread.map_or("-".to_owned(), |Spread { median, min, max }| {
        let [median, min, max] = [median, min, max].map(|figure| figure * unit);
        format!("{median:.decimals$} ({min:.decimals$} to {max:.decimals$})")
    })
}
