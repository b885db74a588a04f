use std::io::{Cursor, Write};
use std::thread;

use ortq_testing::http::{Response, Server};

use super::*;

const LIBRARY: &str = "libonnxruntime.so.1.32.0";

/// An ELF header whose section table ends with the file.
fn library_bytes() -> Vec<u8> {
    let mut bytes: Vec<u8> = (0..4096u32).map(|index| (index * index / 7) as u8).collect();
    bytes[..6].copy_from_slice(b"\x7fELF\x02\x01");
    bytes[40..48].copy_from_slice(&(4096u64 - 128).to_le_bytes());
    bytes[58..62].copy_from_slice(&[64, 0, 2, 0]);
    bytes
}

fn tgz(name: &str) -> Vec<u8> {
    let mut archive =
        tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for (path, content) in
        [(format!("top/lib/{name}"), library_bytes()), (format!("top/a.dSYM/{name}"), vec![0; 99])]
    {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, path, content.as_slice()).unwrap();
    }
    archive.into_inner().unwrap().finish().unwrap()
}

fn zip() -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    archive
        .start_file(format!("onnxruntime/capi/{LIBRARY}"), zip::write::SimpleFileOptions::default())
        .unwrap();
    archive.write_all(&library_bytes()).unwrap();
    archive.finish().unwrap().into_inner()
}

/// Answers every request alike.
fn serve(status: u16, body: Vec<u8>) -> Server {
    Server::start(move |_| Response::status(status).with_body(body.clone()))
}

fn without_pip<'a>(cache: &Path, url: &str) -> Installer<'a> {
    let build = platform::build("linux", "x86_64", Provider::Cpu).unwrap();
    Installer {
        cache: cache.to_owned(),
        build,
        pip_commands: &[&["no-such-pip"]],
        releases_url: url.to_owned(),
    }
}

fn folders(cache: &Path) -> usize {
    fs::read_dir(cache).unwrap().flatten().filter(|entry| entry.path().is_dir()).count()
}

#[test]
fn installers_that_start_together_download_the_release_once() {
    let cache = tempfile::tempdir().unwrap();
    let server = serve(200, tgz(LIBRARY));
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                let library = without_pip(cache.path(), &server.url).library(&|_| {}).unwrap();
                assert_eq!(fs::read(library).unwrap(), library_bytes());
            });
        }
    });
    let paths: Vec<_> = server.requests().into_iter().map(|request| request.path).collect();
    assert_eq!(paths, ["/v1.32.0/onnxruntime-linux-x64-1.32.0.tgz"]);
    assert_eq!(folders(cache.path()), 1);
}

#[test]
fn a_cut_off_library_in_the_cache_is_replaced() {
    let cache = tempfile::tempdir().unwrap();
    let mut installer = without_pip(cache.path(), &serve(200, zip()).url);
    installer.build.archive = Some(("win-x64", "zip"));
    let library = installer.library(&|_| {}).unwrap();
    fs::write(&library, &library_bytes()[..2000]).unwrap();
    assert_eq!(fs::read(installer.library(&|_| {}).unwrap()).unwrap(), library_bytes());
}

#[test]
fn a_failed_download_says_what_to_do_and_installs_nothing() {
    let whole = tgz(LIBRARY);
    let mut wrong_checksum = whole.clone();
    wrong_checksum[whole.len() - 6] ^= 1;
    let cases = [
        (404, Vec::new(), "404"),
        (200, whole[..whole.len() / 2].to_vec(), ".tgz: "),
        (200, wrong_checksum, "checksum"),
        (200, tgz("other.so"), "no usable libonnxruntime"),
    ];
    for (status, body, cause) in cases {
        let cache = tempfile::tempdir().unwrap();
        let message = without_pip(cache.path(), &serve(status, body).url)
            .library(&|_| {})
            .unwrap_err()
            .to_string();
        for part in ["pip: not installed", cause, "set ORT_DYLIB_PATH"] {
            assert!(message.contains(part), "{message}");
        }
        assert_eq!(folders(cache.path()), 0);
    }
}

#[cfg(unix)]
#[test]
fn a_wheel_is_installed_only_if_its_sha256_matches() {
    let cache = tempfile::tempdir().unwrap();
    let wheel = cache.path().join("source.whl");
    fs::write(&wheel, zip()).unwrap();
    let pip = ["sh", "-c", r#"[ "$1" = --version ] || cp "$0" ."#, wheel.to_str().unwrap()];
    let pip_commands = [pip.as_slice()];
    let server = serve(200, tgz(LIBRARY));
    let mut installer =
        Installer { pip_commands: &pip_commands, ..without_pip(cache.path(), &server.url) };

    assert!(installer.library(&|_| {}).unwrap_err().to_string().contains("its sha256 is"));
    assert_eq!(folders(cache.path()), 0);

    let sha256 = digest::of_bytes(fs::read(&wheel).unwrap());
    installer.build.wheel_sha256 = &sha256;
    assert_eq!(fs::read(installer.library(&|_| {}).unwrap()).unwrap(), library_bytes());
    assert!(server.requests().is_empty());
}

#[cfg(unix)]
#[test]
fn a_failing_pip_is_quoted_after_the_release_fails_too() {
    let cache = tempfile::tempdir().unwrap();
    let pip: &[&str] =
        &["sh", "-c", r#"[ "$0" = --version ] || { echo "ERROR: no index" >&2; exit 1; }"#];
    let server = serve(503, Vec::new());
    let pip_commands = [pip];
    let installer =
        Installer { pip_commands: &pip_commands, ..without_pip(cache.path(), &server.url) };
    assert!(installer.library(&|_| {}).unwrap_err().to_string().contains("pip: ERROR: no index"));
    assert_eq!(server.requests().len(), 1);
}
