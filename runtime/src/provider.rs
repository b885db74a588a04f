//! The ONNX Runtime execution providers that a session can ask for.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// Where a graph runs. One that is not available is an error, never the CPU instead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    /// The processor.
    #[default]
    Cpu,
    /// The first NVIDIA GPU.
    Cuda,
}

impl FromStr for Provider {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda),
            _ => Err(Error::Setting { name: "provider", requirement: "cpu or cuda" }),
        }
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        })
    }
}

/// The driver's own words, which ONNX Runtime buries among C++ signatures.
pub(crate) fn cuda_failure(message: &str) -> Option<Error> {
    let (_, failure) = message.split_once("CUDA failure ")?;
    let (code, reason) = failure.split(" ;").next()?.split_once(": ")?;
    Some(Error::Cuda(format!("{} (CUDA error {code})", crate::error::one_line(reason))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drivers_failure_is_not_blamed_on_the_model() {
        let message = "cuda_call.cc:154 CudaCall(ERRTYPE) [with THRW = true; SUCCTYPE = cudaError] \
            CUDA failure 100: no CUDA-capable device is detected ; GPU=-1 ; line=282";
        assert_eq!(
            cuda_failure(message).unwrap().to_string(),
            "cannot run on CUDA: no CUDA-capable device is detected (CUDA error 100)"
        );
        assert!(cuda_failure("Invalid model").is_none());
    }
}
