//! Dense matrix routines on ndarray arrays.
//!
//! faer does the work. It is generic and slow to compile, so it is instantiated here once, behind
//! plain functions that the other crates call. Large products use rayon's current thread pool.

#![warn(missing_docs)]

mod factor;
mod orthogonal;
mod product;
mod released;

pub use factor::{ChangeOfBasis, Ldl, cholesky, diagonalize_jointly};
pub use orthogonal::{flat_orthogonal, keep_constant_direction, seeded_rotation};
pub use product::{add_gram, add_product, product};
pub use released::{Balance, balance};
