//! The time that each stage takes, to a tenth of a second.

use std::time::Instant;

use crate::report::Seconds;

pub struct Stopwatch {
    started: Instant,
    lapped: Instant,
    seconds: Seconds,
}

impl Stopwatch {
    pub fn start() -> Self {
        let now = Instant::now();
        Self { started: now, lapped: now, seconds: Seconds::default() }
    }

    /// Adds the time since the last lap to a stage.
    pub fn lap(&mut self, stage: fn(&mut Seconds) -> &mut f64) {
        let lap = std::mem::replace(&mut self.lapped, Instant::now()).elapsed().as_secs_f64();
        let seconds = stage(&mut self.seconds);
        *seconds = to_a_tenth(*seconds + lap);
    }

    pub fn finish(self) -> Seconds {
        Seconds { total: to_a_tenth(self.started.elapsed().as_secs_f64()), ..self.seconds }
    }
}

fn to_a_tenth(seconds: f64) -> f64 {
    (seconds * 10.0).round() / 10.0
}
