//! The program inside a wheel or a release archive.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;
use flate2::read::GzDecoder;

use crate::error::Error;

const PROGRAMS: [&str; 2] = ["ortq", "ortq.exe"];
const LARGEST: u64 = 1 << 30;

/// Unpacks the program into `scratch`. `None` if `file` is not named as an archive is.
pub fn unpack_program(file: &Path, scratch: &Path) -> Result<Option<PathBuf>> {
    let name = file.to_string_lossy().to_lowercase();
    let unpack = match () {
        () if name.ends_with(".whl") || name.ends_with(".zip") => from_zip,
        () if name.ends_with(".tar.gz") || name.ends_with(".tgz") => from_tar,
        () => return Ok(None),
    };
    crate::files::create_folder(scratch)?;
    let program = scratch.join(PROGRAMS[0]);
    let problem = match File::open(file).and_then(|archive| unpack(archive, &program)) {
        Ok(true) => return Ok(Some(program)),
        Ok(false) => "it holds no ortq program".to_owned(),
        Err(error) => format!("cannot unpack it: {error}"),
    };
    Err(Error::usage(format!("{}: {problem}", file.display())).into())
}

fn from_zip(file: File, program: &Path) -> io::Result<bool> {
    let mut archive = zip::ZipArchive::new(file)?;
    for index in 0..archive.len() {
        let member = archive.by_index(index)?;
        if member.is_file() && member.enclosed_name().is_some_and(|path| is_program(&path)) {
            return save(member, program);
        }
    }
    Ok(false)
}

fn from_tar(file: File, program: &Path) -> io::Result<bool> {
    for member in tar::Archive::new(GzDecoder::new(file)).entries()? {
        let member = member?;
        if member.header().entry_type().is_file() && is_program(&member.path()?) {
            return save(member, program);
        }
    }
    Ok(false)
}

fn is_program(path: &Path) -> bool {
    PROGRAMS.iter().any(|name| path.ends_with(name))
}

fn save(member: impl Read, program: &Path) -> io::Result<bool> {
    match io::copy(&mut member.take(LARGEST), &mut File::create(program)?)? {
        LARGEST => Err(io::Error::other("its program is over 1 GB")),
        _ => Ok(true),
    }
}
