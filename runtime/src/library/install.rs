//! Filling the cache: Microsoft's wheel through pip, else the GitHub release archive.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use ortq_graph::digest;

use super::integrity::check_whole;
use super::platform::{self, Build, VERSION};
use super::unpack;
use crate::error::one_line;
use crate::host::{cache_folder, variable};
use crate::{Error, Provider, Result};

const RELEASES_URL: &str = "https://github.com/microsoft/onnxruntime/releases/download";
const PIP_COMMANDS: &[&[&str]] =
    &[&["python3", "-m", "pip"], &["pip3"], &["pip"], &["python", "-m", "pip"]];
const BY_HAND: &str =
    "install pip, or download ONNX Runtime yourself and set ORT_DYLIB_PATH to its library file";

pub(super) struct Installer<'a> {
    cache: PathBuf,
    build: Build<'a>,
    pip_commands: &'a [&'a [&'a str]],
    releases_url: String,
}

impl Installer<'_> {
    pub fn new(os: &str, arch: &str, provider: Provider) -> Result<Self> {
        let build = platform::build(os, arch, provider).ok_or_else(|| {
            Error::Library(format!(
                "no {provider} build is known for {os} on {arch}; set ORT_DYLIB_PATH to your own"
            ))
        })?;
        let cache = cache_folder().ok_or_else(|| {
            Error::Library("this user has no cache folder; set ORTQ_CACHE".into())
        })?;
        let releases_url = variable("ORTQ_RELEASES_URL")
            .map_or(RELEASES_URL.into(), |url| url.to_string_lossy().into_owned());
        Ok(Self { cache, build, pip_commands: PIP_COMMANDS, releases_url })
    }

    /// The cached library, installed first if it is missing or cut off.
    pub fn library(&self, progress: &dyn Fn(&str)) -> Result<PathBuf> {
        let name = format!("{}-{VERSION}-{}", self.build.package, self.build.wheel_platform);
        let folder = self.cache.join(&name);
        let library = folder.join(self.build.library);
        if check_whole(&library).is_ok() {
            return Ok(library);
        }
        let unwritable = |error: io::Error| {
            Error::Library(format!(
                "cannot write to {}: {error}; set ORTQ_CACHE to another folder",
                self.cache.display()
            ))
        };
        fs::create_dir_all(&self.cache).map_err(unwritable)?;
        // Not emptied, in case it is a link.
        let lock =
            File::options().create(true).append(true).open(self.cache.join(format!("{name}.lock")));
        let lock = lock.map_err(unwritable)?;
        lock.lock().map_err(unwritable)?;
        if check_whole(&library).is_ok() {
            return Ok(library);
        }

        // The lock makes this name ours, and a fixed name clears what a killed process left.
        let staging = self.cache.join(format!("{name}.partial"));
        let unpacked = staging.join("unpacked");
        remove_folder(&staging).and_then(|()| fs::create_dir_all(&unpacked)).map_err(unwritable)?;
        let installed = self.download(&staging, &unpacked, progress).and_then(|()| {
            remove_folder(&folder).and_then(|()| fs::rename(&unpacked, &folder)).map_err(unwritable)
        });
        let cleared = remove_folder(&staging).map_err(unwritable);
        installed.and(cleared).map(|()| library)
    }

    fn download(&self, staging: &Path, unpacked: &Path, progress: &dyn Fn(&str)) -> Result<()> {
        let has_library = || {
            check_whole(&unpacked.join(self.build.library)).map_err(|error| {
                io::Error::other(format!("no usable {} in it: {error}", self.build.library))
            })
        };
        let pip_error = match self.download_wheel(staging, progress) {
            // A wheel that is not Microsoft's is a reason to stop, not to try another source.
            Ok(wheel) => {
                return check_sha256(&wheel, self.build.wheel_sha256)
                    .and_then(|()| unpack::from_zip(&wheel, self.build.library, unpacked))
                    .and_then(|()| has_library())
                    .map_err(|error| {
                        Error::Library(format!("the wheel that pip fetched is refused: {error}"))
                    });
            }
            Err(error) => error,
        };
        self.unpack_release(staging, unpacked, progress).and_then(|()| has_library()).map_err(
            |error| {
                Error::Library(one_line(format!(
                    "pip: {pip_error}; release archive: {error}; {BY_HAND}"
                )))
            },
        )
    }

    fn download_wheel(&self, folder: &Path, progress: &dyn Fn(&str)) -> io::Result<PathBuf> {
        let command = |words: &[&str]| {
            let mut command = Command::new(words[0]);
            // `python -m` imports from the working directory first.
            command.args(&words[1..]).current_dir(folder).stdin(Stdio::null());
            command
        };
        let works = |words: &&&[&str]| {
            command(words).arg("--version").output().is_ok_and(|run| run.status.success())
        };
        let pip = self
            .pip_commands
            .iter()
            .find(works)
            .ok_or_else(|| io::Error::other("not installed"))?;
        progress(&format!("Downloading ONNX Runtime {VERSION} through pip"));
        let run = command(pip)
            .args([
                "download",
                "--no-deps",
                "--only-binary",
                ":all:",
                "--python-version",
                "3.11",
                "--dest",
                ".",
            ])
            .args([
                "--platform",
                self.build.wheel_platform,
                &format!("{}=={VERSION}", self.build.package),
            ])
            .output()?;
        if !run.status.success() {
            let messages = String::from_utf8_lossy(&run.stderr);
            let cause = messages
                .lines()
                .rfind(|line| line.starts_with("ERROR"))
                .or(messages.lines().next_back());
            return Err(io::Error::other(cause.map_or(run.status.to_string(), str::to_owned)));
        }
        let mut files = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
        files
            .find(|path| path.extension().is_some_and(|end| end == "whl"))
            .ok_or(io::Error::other("it saved no wheel"))
    }

    fn unpack_release(
        &self,
        staging: &Path,
        unpacked: &Path,
        progress: &dyn Fn(&str),
    ) -> io::Result<()> {
        let (platform, extension) =
            self.build.archive.ok_or_else(|| io::Error::other("none for this build"))?;
        let name = format!("onnxruntime-{platform}-{VERSION}.{extension}");
        let url = format!("{}/v{VERSION}/{name}", self.releases_url.trim_end_matches('/'));
        progress(&format!("Downloading {url}"));
        let archive = staging.join(name);
        let unpack = if extension == "zip" { unpack::from_zip } else { unpack::from_tgz };
        fetch(&url, &archive)
            .and_then(|()| unpack(&archive, self.build.library, unpacked))
            .map_err(|error| io::Error::other(format!("{url}: {error}")))
    }
}

fn fetch(url: &str, destination: &Path) -> io::Result<()> {
    #[allow(deprecated, reason = "its successor adds post-quantum ciphers and a long C build")]
    let cryptography = rustls::crypto::ring::default_provider().into();
    let tls = ureq::tls::TlsConfig::builder().unversioned_rustls_crypto_provider(cryptography);
    let mut config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .https_only(url.starts_with("https:"))
        .timeout_connect(Some(Duration::from_secs(20)))
        .timeout_global(Some(Duration::from_secs(900)));
    if url.starts_with("http://127.0.0.1:") {
        config = config.proxy(None);
    }
    let response = config.build().new_agent().get(url).call().map_err(io::Error::other)?;
    io::copy(&mut response.into_body().into_reader(), &mut File::create(destination)?).map(drop)
}

fn check_sha256(path: &Path, expected: &str) -> io::Result<()> {
    let actual = digest::of_file(path)?;
    if actual == expected {
        Ok(())
    } else {
        Err(io::Error::other(format!("its sha256 is {actual}, not {expected}")))
    }
}

fn remove_folder(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

#[cfg(test)]
mod tests;
