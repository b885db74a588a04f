//! Telling a whole library file from one that was cut off.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Loading a cut-off ELF file kills the process with SIGBUS. Its section table comes last.
pub(super) fn check_whole(path: &Path) -> io::Result<()> {
    let cut_off = || io::Error::other("the file is cut off");
    let mut file = File::open(path)?;
    let mut header = [0; 64];
    file.read_exact(&mut header).map_err(|error| {
        if error.kind() == io::ErrorKind::UnexpectedEof { cut_off() } else { error }
    })?;
    if !header.starts_with(b"\x7fELF\x02\x01") {
        return Ok(());
    }
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
    let table_end =
        number(&header[40..48]).saturating_add(number(&header[58..60]) * number(&header[60..62]));
    if file.metadata()?.len() < table_end { Err(cut_off()) } else { Ok(()) }
}
