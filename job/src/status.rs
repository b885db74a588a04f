//! How a piece of work ended, as the exit codes and `summary.json` number it.

/// How a job or a command ended. `as u8` gives the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// The work was done, and its result passed any gate.
    Good = 0,
    /// There is no result.
    Failed = 1,
    /// The request was wrong.
    BadUsage = 2,
    /// There is a result, but it is too far from the float model.
    MissedGate = 3,
}

impl Status {
    /// The status of work that was done and judged.
    pub fn of_gate(passed: bool) -> Self {
        if passed { Self::Good } else { Self::MissedGate }
    }

    /// A job with no result is worse than one whose result missed its gate.
    #[cfg(feature = "full")]
    pub(crate) fn find_worst(exit_codes: impl Iterator<Item = u8> + Clone) -> Self {
        let occurs = |status: &Self| exit_codes.clone().any(|code| code == *status as u8);
        [Self::Failed, Self::BadUsage, Self::MissedGate]
            .into_iter()
            .find(occurs)
            .unwrap_or(Self::Good)
    }
}
