//! What was asked: a job, whether code, flags or a job file gave it.

mod file;
mod job;
mod keys;
mod lines;
mod matrix;
mod overrides;
mod paths;
mod schema;
mod ship;
mod stored;

pub use self::file::JobFile;
pub use self::job::{GateSettings, Job, TrialSettings, is_rereadable};
pub use self::keys::suggest;
pub use self::paths::recognize_dataset;
pub use self::schema::job_schema;
pub use self::ship::{Preference, ShipLimits};

#[cfg(test)]
mod tests;
