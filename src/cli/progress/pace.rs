//! How long a stage has left, from how it has gone so far.

use std::time::Duration;

use crate::duration;

/// Enough to remember the recent pace; a download reports thousands of times.
const SAMPLE_GAP: Duration = Duration::from_millis(500);

/// A stage's counts, each with the time since the stage began.
#[derive(Default)]
pub struct Pace {
    earlier: Vec<(Duration, usize)>,
    latest: (Duration, usize),
    total: usize,
}

impl Pace {
    pub fn record(&mut self, now: Duration, done: usize, total: usize) {
        if done < self.latest.1 {
            self.earlier.clear();
        }
        (self.latest, self.total) = ((now, done), total);
        match self.earlier.last_mut() {
            // Such as the blocks that a resumed job skips.
            Some((at, count)) if now < *at + SAMPLE_GAP && at.is_zero() => *count = done,
            Some((at, _)) if now < *at + SAMPLE_GAP => {}
            _ => self.earlier.push((if now < SAMPLE_GAP { Duration::ZERO } else { now }, done)),
        }
    }

    /// The share that is done, and once it can be told, the time left at `now`.
    pub fn status(&self, now: Duration) -> String {
        let percent = (100 * self.latest.1 as u128 / self.total.max(1) as u128).min(100);
        match self.seconds_left(now) {
            Some(left) => format!("{percent}%, ETA {}", duration(left.max(1.0))),
            None => format!("{percent}%"),
        }
    }

    /// The first quarter of the time is left out of the pace, since a stage starts unevenly.
    fn seconds_left(&self, now: Duration) -> Option<f64> {
        let (at, done) = self.latest;
        let settled = self.earlier.iter().rfind(|(then, _)| *then <= at / 4);
        let &(since, before) = settled.or(self.earlier.first())?;
        let steps = done.checked_sub(before).filter(|steps| *steps > 0)?;
        let pace = at.saturating_sub(since).as_secs_f64() / steps as f64;
        Some(pace * self.total.saturating_sub(done) as f64 - now.saturating_sub(at).as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of a stage of 100 steps, after these `(seconds, done)`.
    fn status(counts: &[(u64, usize)], now: u64) -> String {
        let mut pace = Pace::default();
        counts.iter().for_each(|&(at, done)| pace.record(Duration::from_secs(at), done, 100));
        pace.status(Duration::from_secs(now))
    }

    #[test]
    fn the_estimate_counts_down_between_steps() {
        assert_eq!(status(&[(0, 0), (30, 25)], 30), "25%, ETA 1m 30s");
        assert_eq!(status(&[(0, 0), (30, 25)], 40), "25%, ETA 1m 20s");
        assert_eq!(status(&[(0, 0), (30, 25)], 500), "25%, ETA 1s");
    }

    #[test]
    fn work_that_was_skipped_or_slow_to_start_does_not_set_the_pace() {
        assert_eq!(status(&[(30, 25)], 30), "25%");
        assert_eq!(status(&[(0, 0), (0, 80), (10, 81)], 10), "81%, ETA 3m 10s");
        assert_eq!(status(&[(0, 0), (2, 80), (12, 81)], 12), "81%, ETA 3m 10s");
        assert_eq!(status(&[(0, 0), (20, 1), (80, 61)], 80), "61%, ETA 39s");
    }
}
