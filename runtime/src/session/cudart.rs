//! The CUDA runtime calls that ONNX Runtime does not expose: device allocation and strided copies.
//!
//! The CUDA provider links this library, so it is already loaded once a CUDA session exists.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::sync::LazyLock;

use libloading::Library;

use super::device_lock::lock_device;
use crate::{Error, Provider, Result};

/// One name for each major version and system that ONNX Runtime is built for.
const LIBRARY_NAMES: [&str; 4] =
    ["libcudart.so.13", "libcudart.so.12", "cudart64_13.dll", "cudart64_12.dll"];
/// `cudaMemcpyDefault`: the direction is inferred from the addresses.
const INFERRED_DIRECTION: c_int = 4;
/// `cudaStreamPerThread`, which does not synchronize with other streams.
const THREAD_STREAM: usize = 2;

/// A pointer to host or device memory, with the distance in bytes between its rows.
#[derive(Clone, Copy)]
pub(super) struct Strided {
    pub address: usize,
    pub pitch: usize,
}

type Memcpy2d =
    unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, c_int, usize) -> c_int;

pub(super) struct Cudart {
    malloc: unsafe extern "C" fn(*mut usize, usize) -> c_int,
    free: unsafe extern "C" fn(usize) -> c_int,
    memset_async: unsafe extern "C" fn(usize, c_int, usize, usize) -> c_int,
    memcpy_2d_async: Memcpy2d,
    stream_synchronize: unsafe extern "C" fn(usize) -> c_int,
    get_error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    _library: Library,
}

impl Cudart {
    pub fn get() -> Result<&'static Self> {
        static CUDART: LazyLock<Option<Cudart>> =
            LazyLock::new(|| LIBRARY_NAMES.into_iter().find_map(|name| Cudart::load(name).ok()));
        CUDART.as_ref().ok_or_else(|| Error::Cuda(format!("cannot load any of {LIBRARY_NAMES:?}")))
    }

    fn load(name: &str) -> Result<Self, libloading::Error> {
        // SAFETY: the field types are the documented signatures, with pointers as `usize`.
        unsafe {
            let library = Library::new(name)?;
            Ok(Self {
                malloc: *library.get(b"cudaMalloc")?,
                free: *library.get(b"cudaFree")?,
                memset_async: *library.get(b"cudaMemsetAsync")?,
                memcpy_2d_async: *library.get(b"cudaMemcpy2DAsync")?,
                stream_synchronize: *library.get(b"cudaStreamSynchronize")?,
                get_error_string: *library.get(b"cudaGetErrorString")?,
                _library: library,
            })
        }
    }

    /// Returns the address of `byte_count` uninitialized bytes of device memory.
    pub fn allocate(&self, byte_count: usize) -> Result<usize> {
        let (_guard, mut address) = (lock_device(Provider::Cuda), 0);
        // SAFETY: `address` is writable.
        self.check_status(unsafe { (self.malloc)(&mut address, byte_count) })?;
        Ok(address)
    }

    /// # Safety
    /// `address` must come from [`Self::allocate`], and must not be used again.
    pub unsafe fn deallocate(&self, address: usize) {
        let _guard = lock_device(Provider::Cuda);
        // SAFETY: the caller's contract. The call fails only if the device is already lost.
        unsafe { (self.free)(address) };
    }

    /// # Safety
    /// `byte_count` bytes of device memory at `address` must be writable until the next [`Self::synchronize`].
    pub unsafe fn enqueue_zeros(&self, address: usize, byte_count: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        self.check_status(unsafe { (self.memset_async)(address, 0, byte_count, THREAD_STREAM) })
    }

    /// Enqueues a copy of `row_count` rows of `row_bytes` bytes.
    ///
    /// # Safety
    /// The rows must lie within their allocations. Device memory must outlive the next
    /// [`Self::synchronize`]; pageable host memory is not accessed after this call returns.
    pub unsafe fn enqueue_copy(
        &self,
        target: Strided,
        source: Strided,
        row_bytes: usize,
        row_count: usize,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        self.check_status(unsafe {
            (self.memcpy_2d_async)(
                target.address,
                target.pitch,
                source.address,
                source.pitch,
                row_bytes,
                row_count,
                INFERRED_DIRECTION,
                THREAD_STREAM,
            )
        })
    }

    /// Waits for the copies that this thread has enqueued.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the per-thread stream always exists.
        self.check_status(unsafe { (self.stream_synchronize)(THREAD_STREAM) })
    }

    fn check_status(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the function returns a static C string for any status.
        let reason = unsafe { CStr::from_ptr((self.get_error_string)(status)) };
        Err(Error::Cuda(format!("{} (CUDA error {status})", reason.to_string_lossy())))
    }
}
