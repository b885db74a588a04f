//! Moves rotary position encoding into GroupQueryAttention, which saves up to three launches a layer.
//!
//! An export computes cosines and sines from `position_ids`, since a padded row's positions are not
//! its cache indices. In a ragged graph they are, so attention can read a constant table.

use ortq_graph::grouped_attention::{KEYS, PASTS, QUERIES, ROTARY_TABLES, VALUES};
use ortq_graph::{Attribute, DataType, Graph, Node, NodeId, Role, Signature, Tensor, ValueId};

use crate::Result;

/// GroupQueryAttention rotates only a multiple of this many channels, in heads of such a size.
const CHANNEL_MULTIPLE: usize = 16;
/// Of one table: 128k positions for a head of 128 channels. A larger one would slow loading.
const MAX_TABLE_ELEMENTS: usize = 1 << 23;

/// `magnitudes * function(position * frequencies)` for the cosine and the sine of one head's channel pairs.
#[derive(Clone, PartialEq)]
struct Tables {
    frequencies: Vec<f32>,
    magnitudes: Vec<f32>,
    dtype: DataType,
}

/// A RotaryEmbedding whose tables are a function of the position alone.
struct Rotation {
    input: ValueId,
    tables: Tables,
    is_interleaved: bool,
    head_count: usize,
}

/// Leaves the attention nodes that do not match. Positions must be under `context_length`.
pub(super) fn fuse_rotary(graph: &mut Graph, context_length: usize) -> Result<()> {
    let Some(positions) = Signature::of(graph).input(Role::Positions).map(|port| port.value) else {
        return Ok(());
    };
    let attention = graph.nodes().filter(|(_, node)| node.is_grouped_attention());
    let mut constants: Vec<(Tables, [ValueId; 2])> = Vec::new();
    for id in attention.map(|(id, _)| id).collect::<Vec<_>>() {
        let Some((mut node, tables)) = match_attention(graph, id, positions) else { continue };
        if context_length.saturating_mul(tables.frequencies.len()) > MAX_TABLE_ELEMENTS {
            continue;
        }
        let values = match constants.iter().find(|(existing, _)| *existing == tables) {
            Some((_, values)) => *values,
            None => {
                let values = tables.add_constants(graph, context_length)?;
                constants.push((tables, values));
                values
            }
        };
        node.inputs.resize(node.inputs.len().max(ROTARY_TABLES[1] + 1), None);
        (node.inputs[ROTARY_TABLES[0]], node.inputs[ROTARY_TABLES[1]]) =
            (Some(values[0]), Some(values[1]));
        graph.replace_node(id, node)?;
    }
    graph.prune();
    Ok(())
}

/// The attention node with inputs from before their rotation, and the tables that it then needs.
fn match_attention(graph: &Graph, id: NodeId, positions: ValueId) -> Option<(Node, Tables)> {
    let mut node = graph.node(id).clone();
    let read_count = |name| usize::try_from(node.int(name)?).ok();
    let (query_heads, key_heads) = (read_count("num_heads")?, read_count("kv_num_heads")?);
    let head_size = graph.value(node.input(PASTS[0])?).tensor_type()?.shape?.get(3)?.fixed()?;
    let Rotation { input, mut tables, is_interleaved, head_count } =
        match_rotation(graph, node.input(QUERIES)?, positions)?;
    match node.input(KEYS) {
        // One wide head that covers the queries and keys.
        None if is_interleaved && head_count == 1 => {
            tables = tables.take_repeated_head(head_size / 2, query_heads + key_heads)?;
        }
        None => return None,
        Some(keys) => {
            let keys = match_rotation(graph, keys, positions)?;
            let expected = (&tables, is_interleaved, [query_heads, key_heads]);
            if (&keys.tables, keys.is_interleaved, [head_count, keys.head_count]) != expected {
                return None;
            }
            node.inputs[KEYS] = Some(keys.input);
        }
    }
    node.inputs[QUERIES] = Some(input);
    if let Some(packed) = find_packed_source(graph, &node) {
        node.inputs[QUERIES..=VALUES].copy_from_slice(&[Some(packed), None, None]);
    }
    let is_supported = node.int("do_rotary").unwrap_or(0) == 0
        && [head_size, 2 * tables.frequencies.len()]
            .iter()
            .all(|size| size.is_multiple_of(CHANNEL_MULTIPLE));
    let node = node
        .with_attribute("do_rotary", Attribute::Int(1))
        .with_attribute("rotary_interleaved", Attribute::Int(is_interleaved.into()));
    is_supported.then_some((node, tables))
}

/// The value that a Split divides into exactly the queries, keys and values of `attention`.
fn find_packed_source(graph: &Graph, attention: &Node) -> Option<ValueId> {
    let split = graph.producer_of_type(attention.input(QUERIES)?, "Split")?;
    let is_whole =
        split.int("axis") == Some(-1) && split.outputs == attention.inputs[QUERIES..=VALUES];
    split.input(0).filter(|_| is_whole)
}

fn match_rotation(graph: &Graph, rotated: ValueId, positions: ValueId) -> Option<Rotation> {
    let node = graph.producer_of_type(rotated, "RotaryEmbedding")?;
    let [Some(input), Some(rows), Some(cosines), Some(sines)] = node.inputs[..] else {
        return None;
    };
    // Token `i` of a run reads row `i` of the tables.
    let range =
        graph.producer_of_type(graph.producer_of_type(rows, "Reshape")?.input(0)?, "Range")?;
    let [start, step] = [0, 2].map(|slot| graph.constant_ints(range.input(slot)?));
    let tables = match_table(graph, cosines, "Cos", positions)?;
    let is_expected = !node.domain.is_empty()
        && (start?, step?) == (vec![0], vec![1])
        && node.int("rotary_embedding_dim") == i64::try_from(2 * tables.frequencies.len()).ok()
        && match_table(graph, sines, "Sin", positions)? == tables;
    let head_count = usize::try_from(node.int("num_heads")?).ok()?;
    let is_interleaved = node.int("interleaved") == Some(1);
    is_expected.then_some(Rotation { input, tables, is_interleaved, head_count })
}

fn match_table(
    graph: &Graph,
    mut table: ValueId,
    function: &str,
    positions: ValueId,
) -> Option<Tables> {
    let read_factors = |product: &Node| {
        let factors = graph.constant_value(product.input(1)?)?;
        factors.to_f32().ok().filter(|_| factors.dims().len() == 1)
    };
    let (mut dtype, mut magnitudes) = (DataType::F32, None);
    if let Some(cast) = graph.producer_of_type(table, "Cast") {
        (dtype, table) = (cast.cast_type()?, cast.input(0)?);
    }
    if let Some(scaled) = graph.producer_of_type(table, "Mul") {
        (magnitudes, table) = (Some(read_factors(scaled)?), scaled.input(0)?);
    }
    let angles =
        graph.producer_of_type(graph.producer_of_type(table, function)?.input(0)?, "Mul")?;
    let column = graph.producer_of_type(angles.input(0)?, "Cast")?.input(0)?;
    let frequencies = read_factors(angles)?;
    let magnitudes = magnitudes.unwrap_or_else(|| vec![1.0; frequencies.len()]);
    (graph.producer_of_type(column, "Reshape")?.input(0)? == positions
        && magnitudes.len() == frequencies.len())
    .then_some(Tables { frequencies, magnitudes, dtype })
}

impl Tables {
    /// The tables of one head of `pair_count` pairs, if these are `head_count` copies of them.
    fn take_repeated_head(self, pair_count: usize, head_count: usize) -> Option<Self> {
        let take_head = |all: Vec<f32>| {
            let head = all.get(..pair_count)?;
            (head.repeat(head_count) == all).then(|| head.to_vec())
        };
        let (frequencies, magnitudes) = (take_head(self.frequencies)?, take_head(self.magnitudes)?);
        Some(Self { frequencies, magnitudes, ..self })
    }

    fn add_constants(&self, graph: &mut Graph, row_count: usize) -> Result<[ValueId; 2]> {
        let mut add_table = |name: &str, function: fn(f32) -> f32| -> Result<ValueId> {
            let elements = (0..row_count).flat_map(|position| {
                let pairs = self.frequencies.iter().zip(&self.magnitudes);
                pairs.map(move |(frequency, magnitude)| {
                    magnitude * function(position as f32 * frequency)
                })
            });
            let table =
                Tensor::from_values([row_count, self.frequencies.len()], elements.collect())?;
            let table = graph.constant(name, table);
            let to = [("to", Attribute::Int(self.dtype.0.into()))];
            Ok(graph.op("Cast", &format!("{name}/cast"), [table], to))
        };
        Ok([add_table("ortq/cosines", f32::cos)?, add_table("ortq/sines", f32::sin)?])
    }
}
