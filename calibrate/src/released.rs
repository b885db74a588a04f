//! Names that this crate has released, and that now live elsewhere.

pub use ortq_data::{Dataset, Origin};
