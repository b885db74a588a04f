//! The `ortq` program.

use std::env;
use std::process::ExitCode;

use ortq::cli::{self, Installation};

fn main() -> ExitCode {
    let installation = Installation { program: env::current_exe().ok(), library: None };
    cli::main(env::args_os(), installation).into()
}
