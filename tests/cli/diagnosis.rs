//! `ortq compare`, `ortq doctor` and `report.html`, on tiny models with planted faults.

mod cases;
mod compare;
mod gate_limits;
mod graph_faults;
#[cfg(target_arch = "x86_64")]
mod old_runtime;
mod page;
mod planted;
mod verdicts;
mod weights;

use serde_json::Value;

use crate::sandbox::{Run, Sandbox};

/// Quantizes `float` with little calibration.
fn quantize(sandbox: &Sandbox, args: &[&str]) -> Run {
    let quick = ["--samples", "8", "--set", "gate.tokens=512", "--set", "compare.speed=false"];
    sandbox.run(&[&["quantize", "float"], &quick[..], args].concat())
}

#[track_caller]
fn doctor(sandbox: &Sandbox, args: &[&str], code: i32) -> Value {
    sandbox.run(&[&["doctor", "--json"], args].concat()).exits(code).json()
}

/// The kinds of the findings that are more than notes.
fn alarms(diagnosis: &Value) -> Vec<&str> {
    let findings = diagnosis["findings"].as_array().unwrap().iter();
    let alarms = findings.filter(|finding| finding["severity"] != "note");
    alarms.map(|finding| finding["kind"].as_str().unwrap()).collect()
}

/// The finding of this kind and severity, whose summary, cause and remedy hold all of `words`.
#[track_caller]
fn finding<'a>(diagnosis: &'a Value, kind: &str, severity: &str, words: &[&str]) -> &'a Value {
    let mut findings = diagnosis["findings"].as_array().unwrap().iter();
    let found = findings.find(|one| one["kind"] == kind && one["severity"] == severity);
    let found =
        found.unwrap_or_else(|| panic!("no {kind} {severity} in {:#}", diagnosis["findings"]));
    let parts = ["summary", "cause", "remedy"].map(|part| found[part].as_str().unwrap());
    assert!(parts.iter().all(|part| !part.is_empty()), "{found:#}");
    for word in words {
        assert!(parts.join(" ").contains(word), "{word:?} is not in {found:#}");
    }
    found
}
