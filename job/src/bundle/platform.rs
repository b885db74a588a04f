//! The systems that ONNX Runtime can be fetched for.

use std::env::consts::{ARCH, OS};
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::{Serialize, Serializer};

/// An operating system on a kind of processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Platform {
    /// Linux on x86-64.
    LinuxX86,
    /// Linux on ARM64.
    LinuxArm,
    /// macOS on Apple silicon.
    MacosArm,
    /// Windows on x86-64.
    WindowsX86,
}

impl Platform {
    const ALL: [Self; 4] = [Self::LinuxX86, Self::LinuxArm, Self::MacosArm, Self::WindowsX86];

    pub(crate) fn os_and_arch(self) -> (&'static str, &'static str) {
        match self {
            Self::LinuxX86 => ("linux", "x86_64"),
            Self::LinuxArm => ("linux", "aarch64"),
            Self::MacosArm => ("macos", "aarch64"),
            Self::WindowsX86 => ("windows", "x86_64"),
        }
    }

    pub(crate) fn own() -> Option<Self> {
        Self::ALL.into_iter().find(|platform| platform.os_and_arch() == (OS, ARCH))
    }

    /// `None` if the file is no program for any of them.
    pub(crate) fn of_program(file: &Path) -> io::Result<Option<Self>> {
        let mut header = [0; 20];
        let is_whole = File::open(file)?.read_exact(&mut header).is_ok();
        Ok(Self::ALL.into_iter().find(|platform| is_whole && platform.runs(&header)))
    }

    pub(crate) fn program(self) -> &'static str {
        if self == Self::WindowsX86 { "ortq.exe" } else { "ortq" }
    }

    /// By the file format's mark, and the processor's number in its header.
    fn runs(self, header: &[u8; 20]) -> bool {
        match self {
            Self::LinuxX86 => header.starts_with(b"\x7fELF") && header[18..] == [62, 0],
            Self::LinuxArm => header.starts_with(b"\x7fELF") && header[18..] == [183, 0],
            Self::MacosArm => header.starts_with(b"\xcf\xfa\xed\xfe\x0c"),
            Self::WindowsX86 => header.starts_with(b"MZ"),
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (os, arch) = self.os_and_arch();
        write!(out, "{os}-{arch}")
    }
}

impl Serialize for Platform {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}
