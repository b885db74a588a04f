//! The ids by which nodes and values refer to each other.

/// A node of one graph. Ids survive edits, and hold for clones and extracts of that graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub(crate) usize);

/// A value of one graph; as lasting as a [`NodeId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueId(pub(crate) usize);
