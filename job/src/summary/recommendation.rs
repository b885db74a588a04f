//! Which of a batch's variants to ship, and why.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{JobRecord, JobState};
use crate::request::{Preference, ShipLimits};
use crate::units::{kl, percent, size};

/// The variant to ship, by the limits under a job file's `ship`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Recommendation {
    /// Its job's name; `None` if no variant meets the limits, or there are several `groups`.
    pub job: Option<String>,
    /// Why, as a sentence.
    pub reason: String,
    /// The limits.
    pub limits: ShipLimits,
    /// Each job that is out, with the reason.
    pub ruled_out: BTreeMap<String, String>,
    /// One choice for each group of comparable jobs. Empty if all jobs are comparable.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<GroupRecommendation>,
}

/// The variant to ship among jobs of the same kind of model on the same task file or, with no
/// task, of the same float model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GroupRecommendation {
    /// The task file or the float model.
    pub group: String,
    /// The names of its jobs that gave a model.
    pub jobs: Vec<String>,
    /// The one to ship; `None` if no variant meets the limits.
    pub job: Option<String>,
    /// Why, as a sentence.
    pub reason: String,
}

/// What a job shares with those that it can be compared with.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ComparisonKey {
    /// Its task file, or else its model and base, in full.
    pub identity: String,
    /// The same without local directories.
    pub label: String,
}

impl Recommendation {
    /// `keys` has one entry for each of `jobs`.
    pub(crate) fn of(jobs: &[JobRecord], keys: &[ComparisonKey], limits: &ShipLimits) -> Self {
        let objections =
            jobs.iter().filter_map(|job| Some((job.name.clone(), objection(job, limits)?)));
        let ruled_out: BTreeMap<_, _> = objections.collect();
        let mut groups: Vec<_> = group_jobs(jobs, keys)
            .into_iter()
            .map(|(key, members)| {
                let eligible = members.iter().filter(|job| !ruled_out.contains_key(&job.name));
                let (job, reason) = choose_job(&eligible.copied().collect::<Vec<_>>(), limits);
                let jobs = members.iter().map(|job| job.name.clone()).collect();
                GroupRecommendation { group: key.label.clone(), jobs, job, reason }
            })
            .collect();
        let (job, mut reason) = match groups.len() {
            group_count @ 2.. => (
                None,
                format!(
                    "The jobs are of different tasks or float models, so each of {group_count} \
                     groups has its own choice."
                ),
            ),
            _ => {
                groups.pop().map_or_else(|| choose_job(&[], limits), |only| (only.job, only.reason))
            }
        };
        if let pending @ 1.. = jobs.iter().filter(|job| job.status == JobState::Pending).count() {
            reason +=
                &format!(" This may change: {pending} of {} jobs have not run yet.", jobs.len());
        }
        Self { job, reason, limits: limits.clone(), ruled_out, groups }
    }
}

/// The jobs that gave a model, by key and metric, in the order of each group's first job.
fn group_jobs<'a>(
    jobs: &'a [JobRecord],
    keys: &'a [ComparisonKey],
) -> Vec<(&'a ComparisonKey, Vec<&'a JobRecord>)> {
    let mut groups: Vec<(&ComparisonKey, Vec<&JobRecord>)> = Vec::new();
    for (job, key) in jobs.iter().zip(keys).filter(|(job, _)| job.bytes.is_some()) {
        let comparable = groups.iter_mut().find(|(group_key, members)| {
            group_key.identity == key.identity && members[0].measure == job.measure
        });
        match comparable {
            Some((_, members)) => members.push(job),
            None => groups.push((key, vec![job])),
        }
    }
    groups
}

/// The name of the best of `eligible`, and the reason.
fn choose_job(eligible: &[&JobRecord], limits: &ShipLimits) -> (Option<String>, String) {
    let (superlative, cost): (_, fn(&JobRecord) -> Option<f64>) = match limits.preference() {
        Preference::Size => ("is the smallest", |job| Some(job.bytes? as f64)),
        Preference::Speed => ("is the fastest", |job| Some(-job.speed()?)),
        Preference::Fidelity => ("is nearest its float model", |job| job.kl),
        Preference::Task => ("has the best task score", |job| Some(-job.task_score?)),
    };
    let costs = |job: &JobRecord| [cost(job), job.kl].map(|cost| cost.unwrap_or(f64::INFINITY));
    let best = eligible
        .iter()
        .min_by(|a, b| costs(a).partial_cmp(&costs(b)).unwrap_or(std::cmp::Ordering::Equal));
    let reason = match (best, eligible.len()) {
        (None, _) => "No variant both passed its gate and meets the limits.".to_owned(),
        (Some(best), 1) => format!(
            "It is the only variant that passed its gate and meets the limits: {}.",
            figures(best)
        ),
        (Some(best), count) => format!(
            "Of the {count} variants that passed their gate and meet the limits, it {superlative}: {}.",
            figures(best)
        ),
    };
    (best.map(|job| job.name.clone()), reason)
}

fn figures(job: &JobRecord) -> String {
    let measure = job.metric_name();
    let figures = [
        job.bytes.map(size),
        job.kl.map(|own| format!("{measure} {}", kl(own))),
        job.task_score.map(|own| format!("task score {}", percent(own))),
        job.decode_tokens_per_second.map(|own| format!("{own:.0} tokens/s")),
        job.texts_per_second.map(|own| format!("{own:.0} texts/s")),
    ];
    figures.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// A figure that is missing meets no limit.
fn objection(job: &JobRecord, limits: &ShipLimits) -> Option<String> {
    if job.status != JobState::Passed {
        return Some(job.status.in_words().to_owned());
    }
    let over = |own: Option<f64>, limit: Option<f64>| {
        limit.filter(|&limit| own.is_none_or(|own| own > limit))
    };
    let under = |own: Option<f64>, limit: Option<f64>| {
        limit.filter(|&limit| own.is_none_or(|own| own < limit))
    };
    let measure = job.metric_name();
    let broken = [
        over(job.bytes.map(|bytes| bytes as f64 / 1e6), limits.max_size_mb)
            .map(|limit| format!("over {limit} MB")),
        over(job.kl, limits.max_kl).map(|limit| format!("{measure} over {limit}")),
        under(job.task_score, limits.min_task_score)
            .map(|limit| format!("task score under {}", percent(limit))),
        under(job.speed(), limits.min_speed).map(|limit| format!("slower than {limit} a second")),
    ];
    Some(broken.into_iter().flatten().collect::<Vec<_>>().join(", "))
        .filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_best_within_the_limits_is_named_and_never_one_that_missed_its_gate() {
        let job = |name: &str, status, megabytes: u64, kl, speed, task| JobRecord {
            name: name.to_owned(),
            status,
            bytes: Some(megabytes * 1_000_000),
            kl: Some(kl),
            decode_tokens_per_second: Some(speed),
            task_score: Some(task),
            ..JobRecord::default()
        };
        let jobs = [
            job("broken", JobState::MissedGate, 1, 0.0, 999.0, 1.0),
            job("w8", JobState::Passed, 150, 0.001, 80.0, 0.6),
            job("w8a8", JobState::Passed, 140, 0.002, 120.0, 0.62),
            job("w4", JobState::Passed, 100, 0.05, 110.0, 0.5),
        ];
        for (limits, expected) in [
            (json!({}), Some("w8")),
            (json!({"max_size_mb": 140}), Some("w8a8")),
            (json!({"max_kl": 0.1}), Some("w4")),
            (json!({"min_task_score": 0.55}), Some("w8a8")),
            (json!({"min_speed": 100, "prefer": "size"}), Some("w4")),
            (json!({"prefer": "speed"}), Some("w8a8")),
            (json!({"max_size_mb": 120, "max_kl": 0.01}), None),
        ] {
            let group_choice = Recommendation::of(
                &jobs,
                &vec![ComparisonKey::default(); 4],
                &serde_json::from_value(limits.clone()).unwrap(),
            );
            assert_eq!(group_choice.job.as_deref(), expected, "{limits}");
            assert_eq!(group_choice.ruled_out["broken"], "missed its gate");
        }
    }
}
