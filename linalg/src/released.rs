//! The names that version 0.1.0 had for what has since been renamed.

/// The former name of [`ChangeOfBasis`](crate::ChangeOfBasis).
pub use crate::factor::ChangeOfBasis as Balance;
/// The former name of [`diagonalize_jointly`](crate::diagonalize_jointly).
pub use crate::factor::diagonalize_jointly as balance;
