//! A job file's `ship` key: what the variant to ship must meet.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::keys::Mistake;

/// What the variant to ship must meet, besides its quality gate.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ShipLimits {
    /// The most megabytes (10^6 bytes) that it may take.
    pub max_size_mb: Option<f64>,
    /// The most KL from its float model, or an encoder's error.
    pub max_kl: Option<f64>,
    /// The least share of the rows of `gate.task` that it must get right.
    pub min_task_score: Option<f64>,
    /// The fewest tokens a second that it may decode, or an encoder's texts a second.
    pub min_speed: Option<f64>,
    /// What decides among those within the limits. By default `size` if quality has a limit, and else `fidelity`.
    pub prefer: Option<Preference>,
}

/// What decides among variants that all meet the limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Preference {
    /// The smallest.
    Size,
    /// The fastest.
    Speed,
    /// The lowest KL.
    Fidelity,
    /// The highest task score.
    Task,
}

impl ShipLimits {
    pub(crate) fn preference(&self) -> Preference {
        let limits_quality = self.max_kl.is_some() || self.min_task_score.is_some();
        self.prefer.unwrap_or(if limits_quality { Preference::Size } else { Preference::Fidelity })
    }

    /// A limit on what a job does not measure would only show after the whole batch.
    pub(super) fn check<'a>(
        &self,
        mut jobs: impl Iterator<Item = &'a Job> + Clone,
    ) -> Result<(), Mistake> {
        let is_positive = |limit: Option<f64>| limit.is_none_or(|limit| limit > 0.0);
        let has_task = jobs.clone().all(|job| job.gate.task.is_some());
        let is_timed = jobs.all(|job| job.compare.speed);
        let (needs_task, needs_speed) =
            ("needs a `gate.task` in every job", "needs `compare.speed` in every job");
        let rules = [
            ("max_size_mb", is_positive(self.max_size_mb), "must be above 0"),
            ("max_kl", is_positive(self.max_kl), "must be above 0"),
            ("min_speed", is_positive(self.min_speed), "must be above 0"),
            (
                "min_task_score",
                self.min_task_score.is_none_or(|share| (0.0..=1.0).contains(&share)),
                "must be a share from 0 to 1",
            ),
            ("min_task_score", self.min_task_score.is_none() || has_task, needs_task),
            ("prefer", self.prefer != Some(Preference::Task) || has_task, needs_task),
            ("min_speed", self.min_speed.is_none() || is_timed, needs_speed),
            ("prefer", self.prefer != Some(Preference::Speed) || is_timed, needs_speed),
        ];
        let broken = rules.into_iter().find(|(_, holds, _)| !holds);
        broken.map_or(Ok(()), |(key, _, message)| Err(Mistake::at(&["ship", key], message)))
    }
}
