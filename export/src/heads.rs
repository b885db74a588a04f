//! The shape of attention.

#[derive(Clone, Copy)]
pub(crate) struct Heads {
    pub queries: usize,
    /// Those of the values too.
    pub keys: usize,
    pub size: usize,
}

impl Heads {
    /// The widths of the queries, the keys and the values.
    pub fn widths(self) -> [usize; 3] {
        [self.queries, self.keys, self.keys].map(|count| count * self.size)
    }

    /// The factor on attention scores in most architectures.
    pub fn usual_scale(self) -> f32 {
        (self.size as f32).sqrt().recip()
    }
}
