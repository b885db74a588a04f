//! Hashes the sources that decide what a job writes, for the stage cache's keys.
//!
//! The version alone would not do, since a fix to the quantizer need not change it. Nor would the
//! running executable, which is often someone else's program.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{env, fs, io};

use walkdir::WalkDir;

const CRATES: [&str; 11] = [
    "calibrate",
    "data",
    "evaluate",
    "export",
    "folder",
    "graph",
    "job",
    "kernels",
    "linalg",
    "quantize",
    "runtime",
];

fn main() -> io::Result<()> {
    // `cargo vendor` names each folder after its package.
    let folders = CRATES.iter().flat_map(|name| [name.to_string(), format!("ortq-{name}")]);
    let parts = folders
        .flat_map(|name| ["src", "corpus", "Cargo.toml"].map(|part| format!("{name}/{part}")));
    let parts = parts.chain(["Cargo.lock".to_owned()]).map(|part| Path::new("..").join(part));

    let mut hasher = DefaultHasher::new();
    env::var_os("TARGET").hash(&mut hasher);
    for part in parts.filter(|part| part.exists()) {
        println!("cargo::rerun-if-changed={}", part.display());
        for entry in WalkDir::new(part).sort_by_file_name() {
            let entry = entry?;
            if entry.file_type().is_file() {
                (entry.path(), fs::read(entry.path())?).hash(&mut hasher);
            }
        }
    }
    println!("cargo::rustc-env=ORTQ_SOURCES={:016x}", hasher.finish());
    Ok(())
}
