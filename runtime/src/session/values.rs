//! Between the graph crate's tensors and ONNX Runtime's.

use ort::memory::{AllocationDevice, Allocator, AllocatorType, MemoryInfo, MemoryType};
use ort::value::{DynTensor, DynValue, TensorElementType as Type};
use ortq_graph::{DataType, Tensor};

use crate::{Error, Provider, Result};

/// By ONNX's numbers.
const TYPES: [(i32, Type); 15] = [
    (1, Type::Float32),
    (2, Type::Uint8),
    (3, Type::Int8),
    (4, Type::Uint16),
    (5, Type::Int16),
    (6, Type::Int32),
    (7, Type::Int64),
    (9, Type::Bool),
    (10, Type::Float16),
    (11, Type::Float64),
    (12, Type::Uint32),
    (13, Type::Uint64),
    (16, Type::Bfloat16),
    (21, Type::Uint4),
    (22, Type::Int4),
];

pub(super) fn element_type(dtype: DataType) -> Result<Type> {
    let known = TYPES.iter().find(|(number, _)| *number == dtype.0);
    Ok(known.ok_or_else(|| Error::run(format!("cannot feed a tensor of {dtype}")))?.1)
}

pub(crate) fn zeros(dtype: DataType, dims: &[usize]) -> Result<DynTensor> {
    DynTensor::new(&Allocator::default(), element_type(dtype)?, dims).map_err(Error::run)
}

/// Ids, positions or a mask, in the type that an input declares.
pub(crate) fn typed(dtype: DataType, dims: Vec<usize>, values: Vec<i64>) -> Result<Tensor> {
    Ok(match dtype {
        DataType::I32 => {
            Tensor::from_values(dims, values.iter().map(|&value| value as i32).collect())
        }
        DataType::F32 => {
            Tensor::from_values(dims, values.iter().map(|&value| value as f32).collect())
        }
        DataType::BOOL => Tensor::from_bytes(
            DataType::BOOL,
            dims,
            values.iter().map(|&value| value as u8).collect::<Vec<_>>(),
        ),
        _ => Tensor::from_values(dims, values),
    }?)
}

pub(crate) fn from_tensor(tensor: &Tensor) -> Result<DynTensor> {
    let mut value = zeros(tensor.dtype(), tensor.dims())?;
    bytes_mut(&mut value).copy_from_slice(&tensor.bytes()?);
    Ok(value)
}

pub(crate) fn to_tensor(value: DynValue) -> Result<Tensor> {
    let value: DynTensor = value.downcast().map_err(Error::run)?;
    Ok(Tensor::from_bytes(dtype(&value)?, dims(&value), bytes(&value).to_vec())?)
}

pub(crate) fn is_on_device(value: &DynTensor) -> bool {
    !value.memory_info().is_cpu_accessible()
}

pub(crate) fn memory_info(provider: Provider) -> Result<MemoryInfo<'static>> {
    let device = match provider {
        Provider::Cpu => AllocationDevice::CPU,
        Provider::Cuda => AllocationDevice::CUDA,
    };
    MemoryInfo::new(device, 0, AllocatorType::Device, MemoryType::Default).map_err(Error::run)
}

pub(crate) fn dtype(value: &DynTensor) -> Result<DataType> {
    let known = TYPES.iter().find(|(_, element)| element == value.data_type());
    let (number, _) = known
        .ok_or_else(|| Error::run(format!("cannot read a tensor of {}", value.data_type())))?;
    Ok(DataType(*number))
}

pub(crate) fn dims(value: &DynTensor) -> Vec<usize> {
    value.shape().iter().map(|&size| usize::try_from(size).unwrap_or(0)).collect()
}

/// The bytes that can be read: none of a tensor that is empty, of strings, or on a device.
fn readable_len(value: &DynTensor) -> usize {
    value.size().filter(|_| value.memory_info().is_cpu_accessible()).unwrap_or(0)
}

#[allow(unsafe_code)]
pub(crate) fn bytes(value: &DynTensor) -> &[u8] {
    match readable_len(value) {
        0 => &[],
        // SAFETY: the tensor owns this many initialized bytes of CPU memory while it is borrowed.
        length => unsafe { std::slice::from_raw_parts(value.data_ptr().cast(), length) },
    }
}

#[allow(unsafe_code)]
pub(crate) fn bytes_mut(value: &mut DynTensor) -> &mut [u8] {
    match readable_len(value) {
        0 => &mut [],
        // SAFETY: as in `bytes`. A binding may share the tensor, but touches it only during a run.
        length => unsafe { std::slice::from_raw_parts_mut(value.data_ptr_mut().cast(), length) },
    }
}
