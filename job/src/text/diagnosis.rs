//! A diagnosis for the terminal, with the verdict last.

use std::fmt;

use ortq_evaluate::{Finding, Kind, Ranking, Severity, Verdict, measure_name};

use super::table;
use crate::doctor::DoctorReport;
use crate::units::{kl, one_line, percent};

/// `--json` has them all.
const NODES_SHOWN: usize = 3;
const SITES_SHOWN: usize = 10;

impl fmt::Display for DoctorReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&render(self))
    }
}

fn render(report: &DoctorReport) -> String {
    let (diagnosis, measure) = (&report.diagnosis, measure_name(report.task));
    let checked = diagnosis.checked.iter().map(|what| format!("  {}\n", one_line(what)));
    let mut sections = vec![format!("Checked:\n{}", checked.collect::<String>())];
    sections.extend(diagnosis.findings.iter().map(finding));
    let has_reference = diagnosis.kl.is_some();
    let ranking = diagnosis.ranking.as_ref().filter(|ranking| !ranking.sites.is_empty());
    let is_damaged = diagnosis.findings.iter().any(|finding| finding.kind == Kind::Damage);
    sections.extend(
        ranking.filter(|_| has_reference || is_damaged).map(|ranking| sites(ranking, measure)),
    );
    sections.extend(
        ranking
            .filter(|ranking| is_damaged && !ranking.exclude.is_empty())
            .map(|ranking| exclusions(ranking, measure)),
    );
    sections.push(verdict(report));
    sections.join("\n")
}

fn finding(finding: &Finding) -> String {
    let severity = match finding.severity {
        Severity::Fault => "FAULT",
        Severity::Warning => "Warning",
        Severity::Note => "Note",
    };
    let mut lines = vec![
        format!("{severity}: {}", finding.summary),
        format!("  Cause:  {}", finding.cause),
        format!("  Remedy: {}", finding.remedy),
    ];
    let (shown, more) = finding.nodes.split_at(finding.nodes.len().min(NODES_SHOWN));
    if !shown.is_empty() {
        let more =
            if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
        lines.push(format!("  Nodes:  {}{more}", shown.join(", ")));
    }
    lines.iter().map(|line| one_line(line) + "\n").collect()
}

fn sites(ranking: &Ranking, measure: &str) -> String {
    let rows = ranking.sites.iter().take(SITES_SHOWN).map(|site| {
        vec![
            site.kl.map_or("-".to_owned(), kl),
            percent(site.error),
            site.range.map_or("-".to_owned(), |range| format!("{range:.1}")),
            site.nodes.join(", "),
        ]
    });
    let scope = if ranking.includes_weights { "" } else { ", by the rounding of activations only" };
    let table =
        table::render(&[&format!("{measure} alone"), "output error", "input range", "nodes"], rows);
    format!("The worst of {} sites{scope}:\n{table}", ranking.sites.len())
}

/// A JSON list is valid in YAML and in Python.
fn exclusions(ranking: &Ranking, measure: &str) -> String {
    let names = ranking.exclude.iter().map(|name| one_line(&serde_json::json!(name).to_string()));
    format!(
        "Excluding these takes the linear layers' {measure} from {} to {}.\n\
         Paste into a job on the model that this one was made from, or give the list to \
         ONNX Runtime's quantizer as nodes_to_exclude:\n\
         exclude: [\n{}  ]\n",
        kl(ranking.kl_sites),
        kl(ranking.kl_excluded),
        names.map(|name| format!("  {name},\n")).collect::<String>(),
    )
}

fn verdict(DoctorReport { model, verdict, diagnosis, task, .. }: &DoctorReport) -> String {
    let count = |severity| diagnosis.findings.iter().filter(|f| f.severity == severity).count();
    let (faults, limit) = (count(Severity::Fault), diagnosis.max_kl);
    let verdict = match verdict {
        Verdict::Healthy => "no fault found".to_owned(),
        Verdict::Unmeasured => {
            "no fault found, but its quality was NOT MEASURED: that takes --reference".to_owned()
        }
        Verdict::Degraded if diagnosis.findings.iter().any(|f| f.kind == Kind::MissedGate) => {
            "DEGRADED: it works, but missed its job's quality gate".to_owned()
        }
        Verdict::Degraded => {
            format!("DEGRADED: it works, but is over its limit of {} {limit}", measure_name(*task))
        }
        _ => format!("BROKEN, with {faults} fault(s)"),
    };
    let warnings = match count(Severity::Warning) {
        0 => String::new(),
        warnings => format!("; {warnings} warning(s)"),
    };
    one_line(&format!("{model}: {verdict}{warnings}."))
}
