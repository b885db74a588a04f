//! `ortq cache`: see or clear the cached stages.

use anyhow::Result;

use crate::cli::terminal::Terminal;
use crate::{StageCache, Status};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum, default_value = "list")]
    action: Action,
}

#[derive(Clone, PartialEq, clap::ValueEnum)]
enum Action {
    List,
    Clear,
}

pub fn run(args: Args, terminal: &Terminal) -> Result<Status> {
    let cache = StageCache::from_environment()?;
    terminal.show(&if args.action == Action::Clear { cache.clear()? } else { cache.list() })?;
    Ok(Status::Good)
}
