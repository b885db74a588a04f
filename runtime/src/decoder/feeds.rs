//! The tensors that one pass takes, apart from its cache.

use std::path::Path;

use ortq_folder::Config;
use ortq_graph::{Graph, Role, Tensor};

use super::layout::{Input, Layout, unknown_input};
use crate::session::values::typed;
use crate::{Error, Result};

/// New tokens for each sequence of a batch.
pub(super) struct Pass<'a> {
    /// Row after row, equally many for each.
    pub tokens: &'a [u32],
    /// How many tokens each row has in the cache. Shorter rows are padded on the left, unless the
    /// layout is ragged.
    pub past_lengths: &'a [usize],
    /// The columns that the rows take, padding included.
    pub past_width: usize,
    /// How many of the last positions need logits.
    pub keep: usize,
}

impl Pass<'_> {
    pub fn width(&self) -> usize {
        self.tokens.len() / self.past_lengths.len()
    }

    /// Whether it adds one token to each row of a cache that is not empty.
    pub fn is_step(&self) -> bool {
        self.width() == 1 && self.past_width > 0
    }

    pub fn feed(&self, input: &Input) -> Result<Tensor> {
        let (rows, width, past) = (self.past_lengths.len(), self.width(), self.past_width);
        let lengths = self.past_lengths.iter().copied();
        let (dims, values): (Vec<usize>, Vec<i64>) = match input.role {
            Role::Ids => {
                (vec![rows, width], self.tokens.iter().map(|&token| token.into()).collect())
            }
            Role::Mask => {
                let row = |length| {
                    (0..past + width).map(move |column| i64::from(column + length >= past))
                };
                (vec![rows, past + width], lengths.flat_map(row).collect())
            }
            Role::Positions => {
                let positions: Vec<_> =
                    lengths.flat_map(|length| length as i64..(length + width) as i64).collect();
                match input.rank {
                    // Multimodal RoPE's time, height and width, which are equal in a text.
                    3 => (vec![3, rows, width], positions.repeat(3)),
                    _ => (vec![rows, width], positions),
                }
            }
            Role::CachePositions => (vec![width], (past as i64..(past + width) as i64).collect()),
            Role::UseCacheBranch => (vec![1; input.rank], vec![i64::from(past > 0)]),
            Role::LogitsToKeep => (vec![1; input.rank], vec![self.keep as i64]),
            Role::LastSlots => {
                (vec![rows], lengths.map(|length| (length + width - 1) as i64).collect())
            }
            Role::TotalLength => (Vec::new(), vec![(past + width) as i64]),
            Role::KeptPositions => (vec![self.keep], vec![0; self.keep]),
            _ => return Err(unknown_input(&input.name)),
        };
        typed(input.dtype, dims, values)
    }
}

/// The named tensors for one uncached pass of a decoder over `tokens`, giving every position's logits.
///
/// The config in `folder` is needed only where the graph leaves its cache's sizes symbolic.
pub fn prompt_feeds(
    graph: &Graph,
    tokens: &[u32],
    folder: Option<&Path>,
) -> Result<Vec<(String, Tensor)>> {
    batch_feeds(graph, &[tokens.to_vec()], folder)
}

/// As [`prompt_feeds`], for a batch of prompts that are equally long.
pub fn batch_feeds(
    graph: &Graph,
    prompts: &[Vec<u32>],
    folder: Option<&Path>,
) -> Result<Vec<(String, Tensor)>> {
    let config = folder.map(Config::read).transpose()?.unwrap_or_default();
    let layout = Layout::read(graph, &config)?;
    let (tokens, rows) = (&prompts.concat(), prompts.len().max(1));
    if prompts.iter().any(|prompt| prompt.len() * rows != tokens.len()) {
        return Err(Error::Setting { name: "the prompts of a batch", requirement: "equally long" });
    }
    layout.check_tokens(tokens)?;
    let pass =
        Pass { tokens, past_lengths: &vec![0; rows], past_width: 0, keep: tokens.len() / rows };
    let inputs = layout.inputs.iter().map(|input| Ok((input.name.clone(), pass.feed(input)?)));
    let pasts = layout.pasts.iter().map(|past| {
        let dims = past.state.dims(rows, 0);
        let zeros = vec![0; past.bytes(dims.iter().product())];
        Ok((past.name.clone(), Tensor::from_bytes(past.dtype, dims, zeros)?))
    });
    inputs.chain(pasts).collect()
}
