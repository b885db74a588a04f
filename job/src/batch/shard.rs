//! One machine's part of a job file.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use crate::error::Error;

const COUNT_VARIABLE: &str = "ORTQ_SHARDS";

/// One of several equal parts of a file's jobs. It parses from `I/N`, such as `2/4`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shard {
    /// From 0.
    index: u32,
    count: u32,
}

impl Shard {
    /// Neighbouring jobs stay together, since those of a sweep share their calibration.
    pub(crate) fn range(self, jobs: usize) -> Range<usize> {
        let edge =
            |index: u32| (jobs as u64 * u64::from(index)).div_ceil(self.count.into()) as usize;
        edge(self.index)..edge(self.index + 1)
    }

    /// The shard that a Slurm array or a Kubernetes Indexed Job gives this process.
    pub fn from_environment() -> Result<Option<Self>, Error> {
        Self::from_scheduler(|name| std::env::var(name).ok())
    }

    fn from_scheduler(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, Error> {
        let number = |name: &str| {
            let text = variable(name).filter(|text| !text.is_empty());
            let refuse = |text| Error::usage(format!("{name} is {text:?}, not a whole number"));
            text.map(|text| text.parse::<u32>().map_err(|_| refuse(text))).transpose()
        };
        let chosen_count = number(COUNT_VARIABLE)?;
        let (index, count) = match (number("SLURM_ARRAY_TASK_ID")?, number("JOB_COMPLETION_INDEX")?)
        {
            (None, None) => return Ok(None),
            (Some(id), _) if chosen_count.is_none() => {
                let (first, last) =
                    (number("SLURM_ARRAY_TASK_MIN")?, number("SLURM_ARRAY_TASK_MAX")?);
                let step = number("SLURM_ARRAY_TASK_STEP")?.unwrap_or(1).max(1);
                let place = |id: u32| Some(id.checked_sub(first?)? / step);
                let count = number("SLURM_ARRAY_TASK_COUNT")?;
                let is_even = last.and_then(place).and_then(|last| last.checked_add(1)) == count;
                place(id).zip(count).filter(|_| is_even).ok_or_else(|| {
                    Error::usage(format!(
                        "the Slurm array's tasks are not evenly spaced; give --shard I/N, or set {COUNT_VARIABLE}"
                    ))
                })?
            }
            (Some(index), _) | (None, Some(index)) => {
                let needed = format!(
                    "Kubernetes does not tell a pod how many there are; set {COUNT_VARIABLE} to the Job's `completions`"
                );
                (index, chosen_count.ok_or(Error::usage(needed))?)
            }
        };
        let shard = format!("{index}/{count}");
        shard.parse().map(Some).map_err(|why| Error::usage(format!("shard {shard}: {why}")))
    }
}

/// `N/N` is `0/N`, so that counting from 0 and from 1 both cover every job once.
impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers =
            text.split_once('/').and_then(|(i, n)| Some((i.parse().ok()?, n.parse().ok()?)));
        let valid = numbers.filter(|&(index, count): &(u32, u32)| count > 0 && index <= count);
        valid
            .map(|(index, count)| Self { index: index % count, count })
            .ok_or("expected I/N, with I at most N, such as 2/4")
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", self.index, self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given(variables: &str) -> Result<Option<String>, String> {
        let variable = |name: &str| {
            let name = format!("{}=", name.trim_start_matches("SLURM_ARRAY_TASK_"));
            variables.split(' ').find_map(|pair| pair.strip_prefix(&name)).map(str::to_owned)
        };
        Shard::from_scheduler(variable)
            .map(|shard| shard.map(|shard| shard.to_string()))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn shards_cover_each_job_once_and_evenly_from_0_or_from_1() {
        for (jobs, count, first) in [(7, 3, 0), (7, 3, 1), (2, 5, 1), (1000, 16, 0)] {
            let range = |index| format!("{index}/{count}").parse::<Shard>().unwrap().range(jobs);
            let ranges: Vec<_> = (first..first + count).map(range).collect();
            assert!(ranges.iter().all(|range| range.len() <= jobs.div_ceil(count)));
            let mut all: Vec<_> = ranges.into_iter().flatten().collect();
            all.sort();
            assert_eq!(all, Vec::from_iter(0..jobs));
        }
        assert!(["3/2", "0/0", "1", "-1/2"].iter().all(|text| text.parse::<Shard>().is_err()));
    }

    #[test]
    fn schedulers_are_read_and_never_guessed_at() {
        assert_eq!(given(""), Ok(None));
        assert_eq!(given("ID=14 MIN=10 MAX=16 STEP=2 COUNT=4"), Ok(Some("2/4".into())));
        assert_eq!(given("ID=2 MIN=2 MAX=2 COUNT=1 ORTQ_SHARDS=8"), Ok(Some("2/8".into())));
        assert!(given("ID=5 MIN=1 MAX=7 STEP=1 COUNT=3").unwrap_err().contains("evenly"));
        assert_eq!(given("JOB_COMPLETION_INDEX=1 ORTQ_SHARDS=3"), Ok(Some("1/3".into())));
        assert!(given("JOB_COMPLETION_INDEX=1").unwrap_err().contains("ORTQ_SHARDS"));
    }
}
