//! Asking a library for its version before anything else is called in it.

use std::error::Error as _;
use std::ffi::CStr;
use std::path::Path;

use libloading::Library;

/// 1.23 lets a sliding window see one token too many, and 1.22 aborts as a session is built.
pub(super) const OLDEST_MINOR: u32 = 24;

/// The loaded library with its version, or the reason why it cannot be used.
#[allow(unsafe_code)]
pub(super) fn open_supported(path: &Path) -> Result<(Library, String), String> {
    type GetApiBase = unsafe extern "system" fn() -> *const ort::sys::OrtApiBase;
    let cause = |error: libloading::Error| error.source().unwrap_or(&error).to_string();
    // SAFETY: this runs the library's initializers, which whoever named it has asked for.
    let library = unsafe { Library::new(path) }.map_err(cause)?;
    // SAFETY: every ONNX Runtime has this entry point, with this signature and this table. The
    // pointers are checked, and the text is copied while the library is loaded.
    let version = unsafe {
        let base = library.get::<GetApiBase>("OrtGetApiBase").map_err(cause)?().as_ref();
        let text = base.map(|base| (base.GetVersionString)()).filter(|text| !text.is_null());
        CStr::from_ptr(text.ok_or("it gives no version")?).to_string_lossy().into_owned()
    };
    if !is_at_least(&version, OLDEST_MINOR) {
        return Err(format!("it is ONNX Runtime {version}, which is too old"));
    }
    Ok((library, version))
}

pub(super) fn is_at_least(version: &str, minor: u32) -> bool {
    let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
    (numbers.next().flatten(), numbers.next().flatten()) >= (Some(1), Some(minor))
}

#[cfg(test)]
mod tests {
    #[test]
    fn versions_are_compared_as_numbers() {
        let is_supported = |version| super::is_at_least(version, 24);
        let supported = ["1.24.0", "1.32.0-dev", "1.100.1"].map(is_supported);
        let refused = ["1.23.2", "1.9.0", "0.99.0", "1", ""].map(is_supported);
        assert_eq!((supported, refused), ([true; 3], [false; 5]));
    }
}
