//! Rotary positions. Cosines and sines are computed for the tokens of each run, so the file holds
//! no table and sets no limit on length.
//!
//! GroupQueryAttention could apply them itself, but in a prompt it reads only the first of
//! `position_ids`, which is wrong for a padded batch.

use std::iter::repeat;

use ortq_graph::{DataType, MICROSOFT_DOMAIN, Node, Tensor, ValueId};

use crate::builder::{Builder, cast_to, integer};
use crate::error::Result;
use crate::frequencies::Frequencies;
use crate::heads::Heads;

/// How queries and keys reach RotaryEmbedding.
#[derive(Clone, Copy, PartialEq)]
enum Layout {
    /// Split apart, one node each.
    Apart,
    /// Still packed, as one wide head whose tail, the values, is left alone. That needs each
    /// rotated pair side by side, and saves two nodes a layer, which a small model's speed shows.
    Packed,
}

/// RotaryEmbedding's CUDA kernel takes no wider head.
const WIDEST_PACKED: usize = 1024;

/// One rotary position encoding, which any number of attention layers with these heads may share.
pub(crate) struct Rotary {
    pub frequencies: Frequencies,
    pub heads: Heads,
    /// Whether queries and keys come straight from their projection, so that they can stay packed.
    pub may_pack: bool,
    pub query_growth: Option<QueryGrowth>,
}

/// Multiplies a query by `1 + rate * ln(1 + floor(position / period))`.
#[derive(Clone, Copy)]
pub(crate) struct QueryGrowth {
    pub rate: f32,
    pub period: usize,
}

/// What is being turned. Packed queries and keys count as keys.
#[derive(Clone, Copy)]
pub(crate) enum Turned {
    Queries,
    Keys,
}

impl QueryGrowth {
    /// The factor for each of a column of positions.
    fn factors(self, builder: &mut Builder, name: &str, positions: ValueId) -> ValueId {
        let step = |step: &str| format!("{name}/{step}");
        let (period, one) = (Tensor::scalar(self.period as f32), || Tensor::scalar(1f32));
        let x = builder.with_constant("Div", &step("periods"), positions, period);
        let x = builder.graph.op("Floor", &step("whole"), [x], []);
        let x = builder.with_constant("Add", &step("begun"), x, one());
        let x = builder.graph.op("Log", &step("log"), [x], []);
        let x = builder.with_constant("Mul", &step("rate"), x, Tensor::scalar(self.rate));
        builder.with_constant("Add", name, x, one())
    }
}

/// The tables of a [`Rotary`] for the tokens of one run.
pub(crate) struct Angles {
    /// For each token, its row in the tables.
    rows: ValueId,
    /// Cosines and sines, as is the next.
    for_keys: [ValueId; 2],
    for_queries: [ValueId; 2],
    /// How many channels of each head, as the operator sees heads, are rotated.
    width: usize,
    /// Set for the packed layout: the column that each output of the projection must move to.
    pub packed_columns: Option<Vec<usize>>,
}

impl Rotary {
    pub fn angles(&self, builder: &mut Builder, name: &str, positions: ValueId) -> Angles {
        let (heads, own) = (self.heads, &self.frequencies);
        let is_narrow = heads.widths().iter().sum::<usize>() <= WIDEST_PACKED;
        let packs = is_narrow
            && self.may_pack
            && self.query_growth.is_none()
            && builder.quantization.is_none();
        let layout = if packs { Layout::Packed } else { Layout::Apart };
        // One value for each column of the tables, from one for each rotated pair of a head.
        let spread = |by_pair: &[f32], unrotated: f32| match layout {
            Layout::Apart => Tensor::vector(by_pair),
            Layout::Packed => {
                let head: Vec<f32> =
                    by_pair.iter().copied().chain(repeat(unrotated)).take(heads.size / 2).collect();
                Tensor::vector(head.repeat(heads.queries + heads.keys))
            }
        };
        let step = |step: &str| format!("{name}/{step}");

        let usual = spread(&own.usual, 0.0);
        let width = 2 * usual.element_count();
        let mut frequencies = builder.graph.constant(&step("frequencies"), usual);
        if let Some(long) = &own.long {
            let furthest = builder.graph.op("ReduceMax", &step("furthest"), [positions], []);
            let is_long = builder.with_constant(
                "GreaterOrEqual",
                &step("is_long"),
                furthest,
                Tensor::scalar(long.from as i64),
            );
            let stretched =
                builder.graph.constant(&step("long_frequencies"), spread(&long.frequencies, 0.0));
            frequencies =
                builder.graph.op("Where", &step("choose"), [is_long, stretched, frequencies], []);
        }
        let column = builder.with_constant(
            "Reshape",
            &step("column"),
            positions,
            Tensor::vector([-1i64, 1]),
        );
        let column =
            builder.graph.op("Cast", &step("positions"), [column], [cast_to(DataType::F32)]);
        let angles = builder.graph.op("Mul", &step("angles"), [column, frequencies], []);
        let for_keys = ["Cos", "Sin"].map(|function| {
            let name = step(&function.to_lowercase());
            let table = builder.graph.op(function, &name, [angles], []);
            if own.magnitude == 1.0 {
                return table;
            }
            let magnitudes = spread(&vec![own.magnitude; own.usual.len()], 1.0);
            builder.with_constant("Mul", &format!("{name}_scaled"), table, magnitudes)
        });
        // Turning is linear, so a factor on whole heads costs no node in any layer.
        let for_queries = self.query_growth.map_or(for_keys, |growth| {
            let factors = growth.factors(builder, &step("query_growth"), column);
            for_keys.map(|table| builder.graph.op("Mul", &step("grown"), [table, factors], []))
        });

        let count = builder.graph.op("Size", &step("count"), [positions], []);
        let first = builder.graph.constant(&step("first"), Tensor::scalar(0i64));
        let stride = builder.graph.constant(&step("stride"), Tensor::scalar(1i64));
        let flat = builder.graph.op("Range", &step("flat_rows"), [first, count, stride], []);
        let shape = builder.graph.op("Shape", &step("shape"), [positions], []);
        Angles {
            rows: builder.graph.op("Reshape", &step("rows"), [flat, shape], []),
            for_keys,
            for_queries,
            width,
            packed_columns: (layout == Layout::Packed).then(|| self.paired_columns()),
        }
    }

    fn paired_columns(&self) -> Vec<usize> {
        let heads = self.heads;
        let [queries, keys, values] = heads.widths();
        let pairs = self.frequencies.usual.len();
        let place = |column: usize| match column % heads.size {
            channel if column < queries + keys && channel < 2 * pairs => {
                column - channel + channel % pairs * 2 + channel / pairs
            }
            _ => column,
        };
        (0..queries + keys + values).map(place).collect()
    }
}

impl Angles {
    /// Rotates `x`, which holds `heads` heads, or counts as one in the packed layout.
    pub fn rotate(
        &self,
        builder: &mut Builder,
        name: &str,
        x: ValueId,
        heads: usize,
        turned: Turned,
    ) -> Result<ValueId> {
        let [cosines, sines] = match turned {
            Turned::Queries => self.for_queries,
            Turned::Keys => self.for_keys,
        };
        let node = Node::new("RotaryEmbedding", name)
            .in_domain(MICROSOFT_DOMAIN)
            .with_inputs([x, self.rows, cosines, sines])
            .with_attribute("num_heads", integer(heads))
            .with_attribute("rotary_embedding_dim", integer(self.width))
            .with_attribute("interleaved", integer(usize::from(self.packed_columns.is_some())));
        builder.add(node)
    }
}
