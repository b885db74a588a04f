//! Allocates groups of tensors on a provider's device, and reuses their memory.
//!
//! A CUDA graph records addresses, so a group at an earlier group's address needs no new capture.
//! The memory is not from a session's arena, whose free ranges a replayed graph overwrites.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, PoisonError};

use ort::AsPointer;
use ort::memory::Allocator;
use ort::value::DynTensor;
use ortq_graph::DataType;

use super::cudart::Cudart;
use super::values;
use crate::{Error, Provider, Result};

/// Past this many, the block that was released first is freed.
const MAX_FREE_BLOCKS: usize = 16;
/// Of each tensor's offset, in bytes; the alignment of `cudaMalloc`.
const ALIGNMENT: usize = 256;

type FreeList = Mutex<VecDeque<Block>>;

#[derive(Default)]
pub(crate) struct TensorPool {
    provider: Provider,
    free_blocks: Arc<FreeList>,
}

/// Owns the memory of a group of device tensors, which must not be read or written after it is dropped.
#[derive(Default)]
pub(crate) struct Allocation(Option<(Block, Arc<FreeList>)>);

struct Block {
    address: usize,
    byte_count: usize,
}

impl TensorPool {
    pub fn new(provider: Provider) -> Self {
        Self { provider, free_blocks: Arc::default() }
    }

    /// Returns a tensor of zeros for each element type and shape in `specs`.
    pub fn allocate(
        &self,
        specs: &[(DataType, Vec<usize>)],
    ) -> Result<(Vec<DynTensor>, Allocation)> {
        if self.provider == Provider::Cpu {
            let tensors = specs.iter().map(|(dtype, dims)| values::zeros(*dtype, dims));
            return Ok((tensors.collect::<Result<_>>()?, Allocation::default()));
        }
        let sizes = specs.iter().map(|(dtype, dims)| count_bytes(*dtype, dims));
        let block = self.acquire_block(sizes.map(|size| size.next_multiple_of(ALIGNMENT)).sum())?;
        let (cudart, mut address) = (Cudart::get()?, block.address);
        // SAFETY: the block is this long, and nothing else uses it.
        unsafe { cudart.enqueue_zeros(address, block.byte_count)? };
        cudart.synchronize()?;
        let mut tensors = Vec::new();
        for (dtype, dims) in specs {
            tensors.push(self.wrap_address(address, *dtype, dims)?);
            address += count_bytes(*dtype, dims).next_multiple_of(ALIGNMENT);
        }
        Ok((tensors, Allocation(Some((block, self.free_blocks.clone())))))
    }

    fn acquire_block(&self, byte_count: usize) -> Result<Block> {
        let mut free_blocks = self.free_blocks.lock().unwrap_or_else(PoisonError::into_inner);
        let index = free_blocks.iter().rposition(|block| block.byte_count == byte_count);
        if let Some(block) = index.and_then(|index| free_blocks.remove(index)) {
            return Ok(block);
        }
        let cudart = Cudart::get()?;
        let address = cudart.allocate(byte_count).or_else(|_| {
            free_blocks.clear();
            cudart.allocate(byte_count)
        })?;
        Ok(Block { address, byte_count })
    }

    /// `ort` wraps only borrowed memory of a static element type, and copies that when it is bound.
    fn wrap_address(&self, address: usize, dtype: DataType, dims: &[usize]) -> Result<DynTensor> {
        let (memory, element) = (values::memory_info(self.provider)?, values::element_type(dtype)?);
        let shape: Vec<_> = dims.iter().map(|&size| size as i64).collect();
        let mut value = ptr::null_mut();
        // SAFETY: every pointer is valid for the call, and the tensor's memory is within the block.
        // The value does not own that memory, so the allocator that `ort` asks for is never used.
        unsafe {
            let status = (ort::api().CreateTensorWithDataAsOrtValue)(
                memory.ptr(),
                ptr::with_exposed_provenance_mut(address),
                count_bytes(dtype, dims),
                shape.as_ptr(),
                shape.len(),
                element.into(),
                &mut value,
            );
            ort::Error::result_from_status(status).map_err(Error::run)?;
            let value =
                NonNull::new(value).ok_or_else(|| Error::run("it created a null tensor"))?;
            Ok(DynTensor::from_ptr(value, Some(&Allocator::default())))
        }
    }
}

fn count_bytes(dtype: DataType, dims: &[usize]) -> usize {
    (dims.iter().product::<usize>() * dtype.bits().unwrap_or(0)).div_ceil(8)
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Some((block, free_blocks)) = self.0.take() else { return };
        let mut free_blocks = free_blocks.lock().unwrap_or_else(PoisonError::into_inner);
        free_blocks.push_back(block);
        if free_blocks.len() > MAX_FREE_BLOCKS {
            free_blocks.pop_front();
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Ok(cudart) = Cudart::get() {
            // SAFETY: a block is the only owner of its address.
            unsafe { cudart.deallocate(self.address) };
        }
    }
}
