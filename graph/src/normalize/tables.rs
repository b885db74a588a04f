//! Finds a tied embedding that the exporter stored twice, and keeps one copy.

use super::walk::nodes_of;
use crate::{Attribute, DataType, Graph, Product, Result, Tensor};

/// Table rows compared at a time, so that the transposed copy is read through the cache.
const TILE: usize = 64;

/// onnxruntime-genai's builder stores a tied table as the head, and looks rows up in its transpose.
fn store_tables_by_row(graph: &mut Graph) -> Result<()> {
    for (id, node) in nodes_of(graph, "Transpose") {
        let (Some(input), Some(output)) = (node.input(0), node.output(0)) else { continue };
        let is_table = graph
            .sole_consumer(output)
            .is_some_and(|reader| graph.node(reader).op_type == "Gather");
        let swaps = node.ints("perm").is_none_or(|order| order == [1, 0]);
        let stored =
            graph.constant_value(input).filter(|tensor| tensor.dtype() == DataType::F32).cloned();
        if let Some(stored) = stored.filter(|_| is_table && swaps)
            && let &[width, rows] = stored.dims()
        {
            let transpose = move || Ok(Tensor::from_array(stored.to_matrix()?.reversed_axes()));
            graph.remove_node(id);
            graph.set_initializer(
                output,
                Tensor::deferred(DataType::F32, [rows, width], transpose)?,
            );
        }
    }
    Ok(())
}

pub(super) fn share_tied(graph: &mut Graph) -> Result<()> {
    store_tables_by_row(graph)?;
    let products: Vec<_> = graph.nodes().filter_map(|(id, _)| Product::of(graph, id)).collect();
    for (_, lookup) in
        nodes_of(graph, "Gather").into_iter().filter(|(_, node)| node.int("axis").unwrap_or(0) == 0)
    {
        let Some(table) = lookup.input(0) else { continue };
        let fits = |product: &&Product| {
            graph
                .constant_value(table)
                .is_some_and(|t| t.dims() == [product.outputs, product.inputs])
        };
        let Some(head) = products.iter().rfind(fits).filter(|head| head.weight != table) else {
            continue;
        };
        let (Some(rows), Some(copy)) =
            (graph.constant_value(table), graph.constant_value(head.weight))
        else {
            continue;
        };
        if !is_copy(rows, copy, head)? || graph.value(head.weight).consumers().len() > 1 {
            continue;
        }
        let shared = if head.transposed {
            table
        } else {
            let name = format!("{}/transpose", graph.value(table).name());
            graph.op("Transpose", &name, [table], [("perm", Attribute::Ints(vec![1, 0]))])
        };
        graph.replace_uses(head.weight, shared)?;
    }
    Ok(())
}

fn is_copy(table: &Tensor, weight: &Tensor, head: &Product) -> Result<bool> {
    if table.dtype() != DataType::F32 || weight.dtype() != DataType::F32 {
        return Ok(false);
    }
    let (table, weight) = (table.bytes()?, weight.bytes()?);
    if head.transposed {
        return Ok(table == weight);
    }
    let (table, weight) = (table.as_chunks::<4>().0, weight.as_chunks::<4>().0);
    let (rows, width) = (head.outputs, head.inputs);
    Ok((0..rows).step_by(TILE).all(|first| {
        let tile = first..rows.min(first + TILE);
        (0..width).all(|column| {
            tile.clone().all(|row| table[row * width + column] == weight[column * rows + row])
        })
    }))
}
