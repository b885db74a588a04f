//! One ONNX graph, loaded to run.

mod adapt;
mod cudart;
mod device_lock;
mod load;
mod named;
mod optimized;
mod options;
mod own_kernels;
mod placement;
mod pool;
mod saturation;
mod signed;
mod transfer;
pub(crate) mod values;
mod weight_copy;
mod weight_only;

pub(crate) use adapt::{Adapted, adapt_for_cuda};
pub(crate) use device_lock::lock_device;
pub(crate) use load::{Loaded, builder, capturing_builder, commit};
pub use named::Session;
pub use optimized::{OptimizedNode, optimized_nodes};
pub use options::SessionOptions;
pub(crate) use pool::{Allocation, TensorPool};
pub use saturation::processor_saturates;
pub(crate) use transfer::Transfer;
