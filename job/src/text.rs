//! Results as plain text: the `Display` of each. Users' own text is escaped to stay on its line.

mod bench;
mod diagnosis;
mod table;

#[cfg(feature = "full")]
mod batch;
#[cfg(feature = "full")]
mod comparison;
#[cfg(feature = "full")]
mod encoder;
#[cfg(feature = "full")]
mod outcome;
#[cfg(feature = "full")]
mod task;
#[cfg(feature = "full")]
mod written;
