//! Two models' attempts at the same rows, as a difference with its confidence interval.

use serde::{Deserialize, Serialize};

use super::entities::PairedF1;
use super::{Attempt, Row};

/// The normal quantile of a two-sided 95% interval.
pub(super) const Z: f64 = 1.959_964;
/// A drop of this share of the rows is tolerated where no limit is given.
const USUAL_MAX_DROP: f64 = 0.03;
/// The search for a sufficient row count stops here.
const MAX_REQUIRED_ROWS: usize = 100_000;
/// A report is to stay small.
const MOST_FLIPS: usize = 200;
const LONGEST_TEXT: usize = 400;

/// A quantized model's score on a task, beside its float model's. Scores are shares of the rows,
/// or a token classifier's entity F1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TaskScore {
    /// How many rows there are.
    pub rows: usize,
    /// Whether the scores are entity F1.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_entity_f1: bool,
    /// The float model's score.
    pub float: f64,
    /// The quantized model's.
    pub quantized: f64,
    /// The 95% confidence interval of `quantized - float`, paired by row.
    pub interval: [f64; 2],
    /// The rows that only the float model gets right.
    pub lost: usize,
    /// The rows that only the quantized model does.
    pub gained: usize,
    /// The drop that is tolerated.
    pub max_drop: f64,
    /// Whether the caller set `max_drop`. Such a limit passes only with [`TaskVerdict::Kept`].
    #[serde(default)]
    pub is_limit_explicit: bool,
    /// With [`TaskVerdict::TooFewRows`], the row count that would rule out a drop over `max_drop` at
    /// the measured flip rates. `None` if 100,000 rows would not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub required_rows: Option<usize>,
    /// What these rows show.
    pub verdict: TaskVerdict,
    /// The verdict in words.
    pub conclusion: String,
    /// The first 200 rows that were lost or gained, those lost first.
    pub flipped: Vec<Flip>,
}

/// What a task shows of a quantized model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TaskVerdict {
    /// A drop over the limit is ruled out.
    Kept,
    /// The drop is over the limit. This fails a gate.
    Worse,
    /// The interval leaves room for both.
    TooFewRows,
    /// The float model gets so few rows right that no drop could be over the limit.
    TooHard,
}

/// A row that only one of the two models gets right. Long texts are cut, and a stored report
/// has them empty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Flip {
    /// The file, and the line or row in it.
    pub place: String,
    /// Whether the float model is the one.
    pub lost: bool,
    /// The prompt, or the last message.
    pub prompt: String,
    /// What is right.
    pub expected: String,
    /// The float model's answer.
    pub float: String,
    /// The quantized model's.
    pub quantized: String,
}

impl TaskScore {
    /// A drop over `max_drop` is [`TaskVerdict::Worse`]. With no limit given, it must be over 0.03
    /// and also more than chance explains.
    pub fn new(
        rows: &[Row],
        float: &[Attempt],
        quantized: &[Attempt],
        max_drop: Option<f64>,
    ) -> Self {
        let pairs = rows.iter().zip(float).zip(quantized);
        let mut flips: Vec<_> = pairs.filter(|((_, a), b)| a.is_right != b.is_right).collect();
        flips.sort_by_key(|(_, own)| own.is_right);
        let lost = flips.iter().filter(|(_, own)| !own.is_right).count();
        let (gained, count) = (flips.len() - lost, rows.len().max(1) as f64);
        let share = |all: &[Attempt]| all.iter().filter(|one| one.is_right).count() as f64 / count;
        let entity_f1 = PairedF1::new(float, quantized);
        let (scores, drop) = match entity_f1 {
            Some(PairedF1 { scores, .. }) => (scores, scores[0] - scores[1]),
            None => ([share(float), share(quantized)], (lost as f64 - gained as f64) / count),
        };
        // The interval of `scale` times as many rows, at the same flip rates.
        let scale_interval = |scale: f64| match entity_f1 {
            Some(f1) => f1.compute_interval(scale),
            None => paired_interval(
                scale * rows.len() as f64,
                scale * lost as f64,
                scale * gained as f64,
            ),
        };
        let (interval @ [low, high], limit) =
            (scale_interval(1.0), max_drop.unwrap_or(USUAL_MAX_DROP));
        let is_enough = |row_count: &usize| scale_interval(*row_count as f64 / count)[0] >= -limit;
        let verdict = if drop > limit && (max_drop.is_some() || high < 0.0) {
            TaskVerdict::Worse
        } else if scores[0] <= limit {
            TaskVerdict::TooHard
        } else if low >= -limit {
            TaskVerdict::Kept
        } else {
            TaskVerdict::TooFewRows
        };
        let cut = |text: &str| text.chars().take(LONGEST_TEXT).collect();
        let flip = |((row, float), own): ((&Row, &Attempt), &Attempt)| Flip {
            place: row.place.clone(),
            lost: float.is_right,
            prompt: cut(row.question()),
            expected: cut(&row.right_answer()),
            float: cut(&float.answer),
            quantized: cut(&own.answer),
        };
        let mut score = Self {
            rows: rows.len(),
            is_entity_f1: entity_f1.is_some(),
            float: scores[0],
            quantized: scores[1],
            interval,
            lost,
            gained,
            max_drop: limit,
            is_limit_explicit: max_drop.is_some(),
            required_rows: (verdict == TaskVerdict::TooFewRows)
                .then(|| (rows.len() + 1..=MAX_REQUIRED_ROWS).find(is_enough))
                .flatten(),
            verdict,
            conclusion: String::new(),
            flipped: flips.into_iter().take(MOST_FLIPS).map(flip).collect(),
        };
        score.conclusion = score.conclude();
        score
    }

    /// Why a gate is missed, if it is.
    pub fn failure(&self) -> Option<String> {
        let is_unproven = self.is_limit_explicit && self.verdict != TaskVerdict::Kept;
        (self.verdict == TaskVerdict::Worse || is_unproven).then(|| self.conclusion.clone())
    }

    /// What must not go unsaid of a model that passes.
    pub fn warning(&self) -> Option<String> {
        let may_be_worse =
            self.verdict == TaskVerdict::TooFewRows && self.float - self.quantized > self.max_drop;
        let is_inconclusive = may_be_worse || self.verdict == TaskVerdict::TooHard;
        (is_inconclusive && !self.is_limit_explicit).then(|| self.conclusion.clone())
    }

    fn conclude(&self) -> String {
        let [float, own, limit, low, high] =
            [self.float, self.quantized, self.max_drop, self.interval[0], self.interval[1]]
                .map(|share| 100.0 * share);
        let rows = self.rows;
        let metric = if self.is_entity_f1 { "entity F1" } else { "task score" };
        let change = format!(
            "the {metric} goes from {float:.1}% to {own:.1}% ({:+.1} points; 95% interval {low:+.1} to {high:+.1})",
            own - float
        );
        match self.verdict {
            TaskVerdict::Kept => format!("{change}, which rules out a drop over {limit:.1}"),
            TaskVerdict::Worse => format!("{change}, a drop over the limit of {limit:.1}"),
            TaskVerdict::TooFewRows => {
                let requirement = match self.required_rows {
                    Some(row_count) => format!("{row_count} rows would rule that out"),
                    None => format!("even {MAX_REQUIRED_ROWS} rows would not rule that out"),
                };
                format!(
                    "{change}; {rows} rows are too few to tell whether it drops by over {limit:.1}: \
                     at these flip rates, {requirement}"
                )
            }
            TaskVerdict::TooHard => {
                format!(
                    "the float model itself scores {float:.1}% on the task, so no drop could show"
                )
            }
        }
    }
}

/// Agresti and Min's interval for a difference of paired proportions (2005): Wald's, with half a
/// row added to each of the four outcomes, which keeps it honest where few rows flip.
fn paired_interval(rows: f64, lost: f64, gained: f64) -> [f64; 2] {
    let (rows, lost, gained) = (rows + 2.0, lost + 0.5, gained + 0.5);
    let margin = Z * (lost + gained - (gained - lost).powi(2) / rows).sqrt();
    [-margin, margin].map(|side| ((gained - lost + side) / rows).clamp(-1.0, 1.0))
}

#[cfg(test)]
mod tests {
    use ortq_runtime::Text;
    use rand::{RngExt, SeedableRng};

    use super::super::{Expected, Input};
    use super::*;

    #[test]
    fn the_interval_holds_the_truth_19_times_in_20() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for (rows, loss, gain) in [(30, 0.2, 0.1), (200, 0.05, 0.03), (1000, 0.02, 0.02)] {
            let holds = |_: &usize| {
                let draws: Vec<f64> = (0..rows).map(|_| random.random()).collect();
                let count =
                    |is: &dyn Fn(f64) -> bool| draws.iter().filter(|&&draw| is(draw)).count();
                let [low, high] = paired_interval(
                    rows as f64,
                    count(&|draw| draw < loss) as f64,
                    count(&|draw| draw > 1.0 - gain) as f64,
                );
                (low..=high).contains(&(gain - loss))
            };
            let held = (0..2000).filter(holds).count();
            assert!((1870..=1950).contains(&held), "{rows} rows: {held} of 2000");
        }
    }

    /// Each model gets the first rows right.
    fn score_rows(
        row_count: usize,
        float_correct: usize,
        quantized_correct: usize,
        max_drop: Option<f64>,
    ) -> TaskScore {
        let row =
            Row::new(String::new(), Input::Text(Text::new("")), Expected::Label(String::new()));
        let [float, quantized] = [float_correct, quantized_correct].map(|correct| {
            let attempt = |index| Attempt {
                is_right: index < correct,
                answer: String::new(),
                entity_counts: None,
            };
            (0..row_count).map(attempt).collect::<Vec<_>>()
        });
        TaskScore::new(&vec![row; row_count], &float, &quantized, max_drop)
    }

    #[test]
    fn an_explicit_limit_passes_only_when_a_larger_drop_is_ruled_out() {
        // With no flips the lower bound is -1.96 / (rows + 2), which reaches -0.03 at 64 rows.
        let failure = score_rows(10, 8, 8, Some(0.03)).failure().unwrap();
        assert!(failure.contains("64 rows would rule that out"), "{failure}");
        assert!(score_rows(63, 50, 50, Some(0.03)).failure().is_some());
        assert_eq!(score_rows(64, 50, 50, Some(0.03)).failure(), None);
        assert_eq!(score_rows(10, 8, 8, None).failure(), None);
        assert!(score_rows(500, 0, 0, Some(0.03)).failure().is_some());
        assert!(score_rows(500, 400, 400, Some(0.0)).failure().unwrap().contains("would not"));

        let required_rows = score_rows(50, 40, 39, Some(0.05)).required_rows.unwrap();
        let flip_count = required_rows.div_ceil(50);
        let passes = |flips: usize| score_rows(50 * flips, 40 * flips, 39 * flips, Some(0.05));
        assert!(passes(flip_count).failure().is_none());
        assert!(passes(flip_count - 1).failure().is_some());
    }

    #[test]
    fn only_enough_rows_give_a_verdict() {
        let verdict = |row_count, float_correct, quantized_correct, max_drop| {
            score_rows(row_count, float_correct, quantized_correct, max_drop).verdict
        };
        assert_eq!(verdict(10, 8, 8, None), TaskVerdict::TooFewRows);
        assert_eq!(verdict(10, 8, 7, None), TaskVerdict::TooFewRows);
        assert_eq!(verdict(10, 8, 7, Some(0.05)), TaskVerdict::Worse);
        assert_eq!(verdict(10, 8, 0, None), TaskVerdict::Worse);
        assert_eq!(verdict(500, 400, 398, None), TaskVerdict::Kept);
        assert_eq!(verdict(500, 400, 370, None), TaskVerdict::Worse);
        assert_eq!(verdict(500, 0, 0, None), TaskVerdict::TooHard);
    }
}
