//! `ortq._native`. Requests and results cross as JSON; the package around it gives them types.

mod encoder;
mod errors;
mod generator;
mod host;
mod operations;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use ortq::cli::Installation;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::encoder::Encoder;
    #[pymodule_export]
    use crate::generator::Generator;
    #[pymodule_export]
    use crate::operations::{compare, doctor, quantize, run};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The `ortq` command.
    #[pyfunction]
    fn main(
        py: Python,
        arguments: Vec<OsString>,
        program: Option<PathBuf>,
        library: Option<PathBuf>,
    ) -> u8 {
        py.detach(|| ortq::cli::main(arguments, Installation { program, library }))
    }

    #[pymodule_init]
    fn init(_module: &Bound<PyModule>) -> PyResult<()> {
        // The hook is this module's own: no other extension shares its copy of the standard library.
        ortq::cli::silence_caught_panics();
        Ok(())
    }
}
