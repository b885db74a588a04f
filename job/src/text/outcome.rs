//! A job's result for the terminal: float beside quantized, and the verdict last.

use std::fmt;
use std::path::Path;

use ortq_evaluate::{CacheDifference, Divergence, Kernels, Speed};
use ortq_quantize::Precision;
use ortq_runtime::{Reply, StopReason};

use super::encoder::{self, Column};
use super::table;
use crate::pipeline::Outcome;
use crate::report::{Report, Trial};
use crate::units::{duration, kl, one_line, percent, size};

/// Longer lists are left to the report.
const EXCLUDED_SHOWN: usize = 12;
const WORST_SHOWN: usize = 8;
const TOKENS_SHOWN: usize = 3;

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let render = if self.up_to_date { render_unchanged } else { render };
        out.write_str(&render(&self.folder, self.unredacted.as_deref().unwrap_or(&self.report)))
    }
}

fn render(output: &Path, report: &Report) -> String {
    let title =
        one_line(&format!("{}, {} for the {} target", report.model, report.preset, report.target));
    let sections = [
        title,
        if report.gate.encoder.is_some() { encoder_figures(report) } else { figures(report) },
        report.gate.task.iter().map(|score| super::task::render("quantized", score)).collect(),
        worst_tokens(report),
        samples(report),
        precisions(report),
        notes(report),
        worst(report),
        verdict(output, report),
    ];
    sections
        .iter()
        .filter(|text| !text.is_empty())
        .map(|text| format!("\n{}\n", text.trim_end()))
        .collect()
}

/// For a result that an earlier run left.
fn render_unchanged(output: &Path, report: &Report) -> String {
    let verdict = if report.passed { "passed" } else { "MISSED" };
    one_line(&format!(
        "{} is up to date: {}, {} {}, {verdict} the quality gate. Its report.html has the rest; --fresh runs the job again.",
        output.display(),
        size(report.bytes),
        measure(report),
        kl(report.kl),
    ))
}

fn measure(report: &Report) -> &str {
    report.gate.encoder.as_ref().map_or("KL", |score| &score.measure)
}

/// What a site's sensitivity is given in.
fn site_measure(report: &Report) -> &str {
    report.gate.encoder.as_ref().map_or("KL", |score| score.task.divergence_name())
}

fn encoder_figures(Report { float, quantized, gate, .. }: &Report) -> String {
    let column = |name, trial: &Trial| Column {
        name,
        bytes: trial.bytes,
        score: None,
        sources: Vec::new(),
        speed: trial.encoder_speed,
    };
    let sources = gate.verification.sources.iter().map(|one| (&*one.source, one.divergence.kl));
    let own = Column {
        score: gate.encoder.as_ref(),
        sources: sources.collect(),
        ..column("quantized", quantized)
    };
    encoder::render(&[column("float", float), own])
}

fn figures(report: &Report) -> String {
    let mut rows = Vec::new();
    let mut row = |label: &str, float: String, quantized: String, note: String| {
        rows.push(vec![label.to_owned(), float, quantized, note]);
    };
    let (float, quantized, gate) = (&report.float, &report.quantized, &report.gate.verification);
    let none = String::new;
    let times = |ratio: f64| format!("{ratio:.2} times float");
    row(
        "size",
        size(float.bytes),
        size(quantized.bytes),
        times(quantized.bytes as f64 / float.bytes as f64),
    );

    let Divergence { kl_stderr, kl_p99, positions, .. } = gate.prompt;
    row(
        "KL",
        none(),
        kl(gate.prompt.kl),
        format!("± {}, p99 {}, on {positions} tokens", kl(kl_stderr), kl(kl_p99)),
    );
    for one in gate.sources.iter().filter(|_| gate.sources.len() > 1) {
        row("  by source", none(), kl(one.divergence.kl), one.source.clone());
    }
    if let Some(decode) = &gate.decode {
        let note = format!(
            "prompt pass on the same {} tokens: {}",
            decode.prompt.positions,
            kl(decode.prompt.kl)
        );
        row("  cached steps", none(), kl(decode.cached.kl), note);
    }
    if let Some(long) = &gate.long {
        row("  long window", none(), kl(long.kl), format!("on {} tokens", long.positions));
    }
    if let Some(worst) =
        report.gate.rare_inputs.iter().max_by(|a, b| a.divergence.kl.total_cmp(&b.divergence.kl))
    {
        let note =
            format!("the worst of {} kinds: {}", report.gate.rare_inputs.len(), worst.source);
        row("  rare inputs", none(), kl(worst.divergence.kl), note);
    }
    if let Some(check) = report.gate.own_kernels.last() {
        let Divergence { positions, kl: stock, .. } = check.stock;
        let note = format!("stock kernels on the same {positions} tokens: {}", kl(stock));
        row("  ortq's kernels", none(), kl(check.own.kl), note);
    }
    row("same top token", none(), percent(report.same_top), none());
    if let Some(task) = &report.gate.task {
        row(
            "task score",
            percent(task.float),
            percent(task.quantized),
            format!("on {} rows", task.rows),
        );
    }
    if let Divergence {
        ppl_reference: Some(a),
        ppl_candidate: Some(b),
        ppl_ratio: Some(ratio),
        ..
    } = gate.prompt
    {
        row("perplexity", format!("{a:.2}"), format!("{b:.2}"), format!("ratio {ratio:.4}"));
    }

    let mut speed = |label, rate: fn(Speed) -> f64| {
        let (float, Some(quantized)) = (float.speed.map(rate), quantized.speed.map(rate)) else {
            return;
        };
        let note = float.map(|float| {
            times(quantized / float) + if quantized < float { ": slower" } else { "" }
        });
        row(
            label,
            float.map_or("-".into(), |rate| format!("{rate:.1}")),
            format!("{quantized:.1}"),
            note.unwrap_or_default(),
        );
    };
    speed("decode tokens/s", |speed| speed.decode_tokens_per_second);
    speed("prompt tokens/s", |speed| speed.prompt_tokens_per_second);
    table::render(&["", "float", "quantized"], rows)
}

fn worst_tokens(report: &Report) -> String {
    let rows = report.gate.worst_tokens.iter().take(TOKENS_SHOWN).flat_map(|token| {
        let cause = token.cause().map(|cause| vec![String::new(), cause]);
        [vec![kl(token.kl), token.to_string()]].into_iter().chain(cause)
    });
    titled("Worst tokens, by the KL of what follows each", rows.collect())
}

fn samples(report: &Report) -> String {
    let mut rows = Vec::new();
    for (model, Trial { sample, .. }) in
        [("float", &report.float), ("quantized", &report.quantized)]
    {
        let Some(sample) = sample else { continue };
        let replies = [("KV cache", sample.cached.as_ref()), ("no cache", Some(&sample.uncached))];
        rows.extend(
            replies
                .into_iter()
                .filter_map(|(mode, reply)| Some(vec![format!("{model}, {mode}"), quote(reply?)])),
        );
        rows.extend(sample.difference.iter().map(|one| vec![String::new(), parting(one)]));
    }
    titled(&format!("Greedy replies to \"{}\"", report.prompt), rows)
}

fn parting(difference: &CacheDifference) -> String {
    let CacheDifference { token, cached_token, uncached_token, margin, .. } = difference;
    let verdict = if difference.near_tie { "a near-tie, and no fault" } else { "not a near-tie" };
    format!(
        "^ token {token}: {cached_token:?} with the cache and {uncached_token:?} without, by a \
         logit margin of {margin:.2}: {verdict}"
    )
}

fn quote(reply: &Reply) -> String {
    format!(
        "{}{}",
        reply.text,
        if reply.stop_reason == StopReason::MaxNewTokens { " ..." } else { "" }
    )
}

fn precisions(report: &Report) -> String {
    let Kernels { static_written, integer, weight_only_written, matmul_nbits } = report.kernels;
    let mut text = format!("Static QDQ: {} of the weights\n", percent(report.static_share));
    let in_two_terms = report.quantization.sites.iter().filter(|site| site.two_terms);
    if let count @ 1.. = in_two_terms.map(|site| site.nodes.len()).sum::<usize>() {
        text += &format!("Activations in two terms: {count} of the static MatMuls\n");
    }
    let in_two_terms = report.quantization.sites.iter().filter(|site| site.two_term_weights);
    if let count @ 1.. = in_two_terms.map(|site| site.nodes.len()).sum::<usize>() {
        text += &format!("Weights in two terms too: {count} of those\n");
    }
    if static_written > 0 {
        text += &format!("Integer kernels: {integer} for {static_written} static MatMuls\n");
    }
    if weight_only_written > 0 {
        text += &format!(
            "MatMulNBits kernels: {matmul_nbits} for {weight_only_written} weight-only MatMuls\n"
        );
    }
    let mut excluded: Vec<_> = report.excluded.iter().collect();
    if excluded.is_empty() {
        return text + "Excluded nodes: none";
    }
    // The user's own exclusions, which have no measured error, come first.
    excluded.sort_by(|a, b| {
        b.error.unwrap_or(f64::INFINITY).total_cmp(&a.error.unwrap_or(f64::INFINITY))
    });
    let rows = excluded.iter().take(EXCLUDED_SHOWN).map(|node| {
        let error =
            node.error.map(|error| format!("would add {} {}", site_measure(report), kl(error)));
        vec![
            node.node.clone(),
            precision(node.precision).into(),
            error.unwrap_or_else(|| node.reason.clone()),
        ]
    });
    text += &titled(&format!("Excluded nodes: {}", excluded.len()), rows.collect());
    if excluded.len() > EXCLUDED_SHOWN {
        text += &format!("  and {} more, listed in report.json", excluded.len() - EXCLUDED_SHOWN);
    }
    text
}

fn precision(precision: Precision) -> &'static str {
    match precision {
        Precision::Static => "static int8",
        Precision::Weights4 => "4-bit weights",
        Precision::Weights8 => "8-bit weights",
        Precision::Float => "float",
        _ => "other",
    }
}

fn notes(report: &Report) -> String {
    let skipped = report
        .float
        .skipped
        .iter()
        .map(|why| format!("The float model was not run by itself: {why}."));
    let warnings = report.warnings.iter().map(|warning| format!("Warning: {warning}"));
    skipped.chain(warnings).map(|line| one_line(&line) + "\n").collect()
}

fn worst(report: &Report) -> String {
    let sites = report.quantization.worst_sites(if report.passed { 0 } else { WORST_SHOWN });
    let rows = sites.iter().map(|site| {
        let outlier = site.standout.filter(|&times| times >= 10.0);
        let outlier = outlier.map(|times| format!("one token is {times:.0} times the usual size"));
        vec![kl(site.remaining_harm), site.nodes.join(", "), outlier.unwrap_or_default()]
    });
    titled(&format!("Worst nodes, by the {} that each adds", site_measure(report)), rows.collect())
}

fn verdict(output: &Path, report: &Report) -> String {
    let memory =
        report.peak_memory_bytes.map(|bytes| format!(", with {} of memory at most", size(bytes)));
    let wrote = format!(
        "Wrote {} in {}{}.",
        output.display(),
        duration(report.seconds.total),
        memory.unwrap_or_default()
    );
    let gate = if report.passed {
        let tail = report.gate.max_token_kl.map(|limit| format!(" and max_token_kl {limit}"));
        format!(
            "Passed the quality gate, {} {}{}.\n",
            report
                .gate
                .encoder
                .as_ref()
                .map_or("max_kl".to_owned(), |own| format!("{} at most", own.measure)),
            report.gate.max_kl,
            tail.unwrap_or_default()
        )
    } else {
        titled(
            "MISSED the quality gate",
            report.gate.failures.iter().map(|failure| vec![failure.clone()]).collect(),
        )
    };
    gate + &one_line(&wrote)
}

/// An indented table under a title, or nothing if there are no rows.
fn titled(title: &str, rows: Vec<Vec<String>>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let indented = rows.into_iter().map(|row| [String::new()].into_iter().chain(row).collect());
    format!("{}\n{}", one_line(title), table::render(&[], indented))
}
