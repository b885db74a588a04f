//! An ONNX Runtime that is too old, played by a library that aborts if asked for more than its version.

use std::process::Command;

use ortq_testing::TinyModel;

use crate::sandbox::{Run, Sandbox};

const LIBRARY: &str = r#"
#[repr(C)]
pub struct Base(extern "C" fn(u32) -> *const u8, extern "C" fn() -> *const u8);
extern "C" fn api(_: u32) -> *const u8 { std::process::abort() }
extern "C" fn version() -> *const u8 { b"1.23.2\0".as_ptr() }
#[no_mangle]
pub extern "C" fn OrtGetApiBase() -> &'static Base { &Base(api, version) }
"#;

#[test]
fn an_old_onnx_runtime_is_refused_before_any_call() {
    let sandbox = Sandbox::new();
    TinyModel::default().write_onnx(sandbox.path("model"));
    sandbox.write("old.rs", LIBRARY);
    let mut rustc = Command::new("rustc");
    rustc.arg("--crate-type=cdylib").arg(sandbox.path("old.rs"));
    Run::of(rustc.arg("-o").arg(sandbox.path("old.so"))).succeeds();
    let run = sandbox.run(&["doctor", "model", "--ort-library", "old.so"]);
    run.fails(1, &["old.so", "1.23.2, which is too old", "1.24 or newer"]);
}
