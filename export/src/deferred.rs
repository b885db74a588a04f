//! Tensors whose values are computed only when they are read, which keeps an export's memory small.

use ortq_graph::{DataType, Tensor};

use crate::error::{Error, Result};

pub(crate) fn deferred_floats(
    dims: Vec<usize>,
    compute: impl Fn() -> Result<Vec<f32>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let make = move |dims: &[usize]| Ok(Tensor::from_values(dims, compute()?)?);
    deferred(DataType::F32, dims, make)
}

pub(crate) fn deferred(
    dtype: DataType,
    dims: Vec<usize>,
    make: impl Fn(&[usize]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    let wrap = |error: Error| ortq_graph::Error::Deferred(Box::new(error));
    Ok(Tensor::deferred(dtype, dims.clone(), move || make(&dims).map_err(wrap))?)
}
