//! `ortq bundle`: a model, a binary and ONNX Runtime in one folder that needs nothing else.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::ValueEnum;

use crate::cli::terminal::Terminal;
use crate::{Bundle, Status};

#[derive(clap::Args)]
pub struct Args {
    /// A folder that `ortq run` wrote, or any other model
    model: String,
    /// The folder to write
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Where it will run [default: that of --binary's archive, else this machine's]
    #[arg(long, value_enum)]
    platform: Option<Platform>,
    /// The ortq to put in it: a platform's wheel, its release archive, or a program [default: this one]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Platform {
    #[value(name = "linux-x86_64")]
    LinuxX86,
    #[value(name = "linux-aarch64", alias = "linux-arm64")]
    LinuxArm,
    #[value(name = "macos-aarch64", alias = "macos-arm64")]
    MacosArm,
    #[value(name = "windows-x86_64")]
    WindowsX86,
}

pub fn run(args: Args, terminal: &Terminal) -> Result<Status> {
    let binary = args.binary.or(terminal.program.clone()).context("give --binary")?;
    let mut bundle = Bundle::new(args.model, binary);
    bundle.platform = args.platform.map(|platform| match platform {
        Platform::LinuxX86 => crate::Platform::LinuxX86,
        Platform::LinuxArm => crate::Platform::LinuxArm,
        Platform::MacosArm => crate::Platform::MacosArm,
        Platform::WindowsX86 => crate::Platform::WindowsX86,
    });
    terminal.show(&bundle.write(args.output, &terminal.context)?)?;
    Ok(Status::Good)
}
