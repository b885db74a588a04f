//! Which static range a bad token left: the written graph is run block by block on that token's
//! text, and what enters each QuantizeLinear is held against its range.

use anyhow::Result;
use ortq_calibrate::{Hidden, Workspace, cut_blocks_observing};
use ortq_graph::{Graph, Model, QuantizedMatMul, StaticQuantizer};

use crate::report::Clipping;

/// Their activations are in memory together.
const SITES_A_BLOCK: usize = 8;
/// Rounding alone loses about this much of an activation.
const LEAST_LOST_SHARE: f32 = 0.02;
/// A loss at an earlier position reaches a token only through attention, so it counts for less.
const EARLIER_WEIGHT: f32 = 0.5;

struct Site {
    quantizer: StaticQuantizer,
    nodes: Vec<String>,
}

/// For each of `texts`, the clipping most to blame for its last token. `None` if the model has no
/// static site.
pub fn trace(
    model: &Model,
    texts: &[Vec<u32>],
    workspace: &Workspace,
) -> Result<Option<Vec<Option<Clipping>>>> {
    let sites = static_sites(&model.graph)?;
    if sites.is_empty() {
        return Ok(None);
    }
    let inputs: Vec<_> = sites.iter().map(|site| site.quantizer.input).collect();
    let inputs: Vec<_> = inputs.chunks(SITES_A_BLOCK).collect();
    let blocks = cut_blocks_observing(&model.graph, &inputs)?;
    let mut hidden = Hidden::start(&model.graph, texts, workspace)?;
    let mut blamed: Vec<Option<Clipping>> = vec![None; texts.len()];
    for (index, (block, group)) in blocks.iter().zip(sites.chunks(SITES_A_BLOCK)).enumerate() {
        (workspace.progress)("tracing the worst tokens", index, blocks.len());
        let observed = block.run(model, &mut hidden, inputs[index], workspace)?;
        for (site, activations) in group.iter().zip(observed) {
            for ((text, activation), blamed) in texts.iter().zip(activations).zip(&mut blamed) {
                let rows = activation.to_matrix()?;
                // An expert sees only some of the tokens, and does not say which.
                if rows.nrows() == text.len() {
                    let rows = rows.rows().into_iter().enumerate();
                    let clipped = rows.filter_map(|(at, row)| site.clipping(at, row.as_slice()?));
                    *blamed = most_to_blame(blamed.take().into_iter().chain(clipped), text.len());
                }
            }
        }
    }
    Ok(Some(blamed))
}

/// In the order they run.
fn static_sites(graph: &Graph) -> Result<Vec<Site>> {
    let mut sites: Vec<Site> = Vec::new();
    let order = graph.topological_order()?;
    for matmul in order.into_iter().filter_map(|id| QuantizedMatMul::at(graph, id)) {
        let single = || matmul.activation.as_ref()?.static_quantizer();
        let Some(quantizer) = matmul.two_terms().map(|terms| terms.quantizer).or_else(single)
        else {
            continue;
        };
        let node = matmul.node.name.clone();
        match sites.iter_mut().find(|site| site.quantizer == quantizer) {
            Some(site) => site.nodes.push(node),
            None => sites.push(Site { quantizer, nodes: vec![node] }),
        }
    }
    Ok(sites)
}

impl Site {
    /// Of one token's activation. `None` if it is no worse than rounding.
    fn clipping(&self, position: usize, row: &[f32]) -> Option<Clipping> {
        let StaticQuantizer { scale, zero_point, .. } = self.quantizer;
        let low = -f32::from(zero_point) * scale;
        let high = f32::from(u8::MAX - zero_point) * scale;
        let (mut lost, mut whole, mut times_range) = (0.0, 0.0, 0f32);
        for &value in row {
            let kept = value.max(low).min(high);
            whole += f64::from(value).powi(2);
            if kept != value {
                lost += f64::from(value - kept).powi(2);
                // A range may end at zero.
                times_range = times_range.max(value.abs() / kept.abs().max(scale));
            }
        }
        let lost_share = (lost / whole).sqrt() as f32;
        (lost_share > LEAST_LOST_SHARE && times_range.is_finite()).then(|| Clipping {
            nodes: self.nodes.clone(),
            position,
            times_range,
            lost_share,
        })
    }
}

fn most_to_blame(clipped: impl Iterator<Item = Clipping>, tokens: usize) -> Option<Clipping> {
    let blame = |one: &Clipping| {
        one.lost_share * if one.position + 1 == tokens { 1.0 } else { EARLIER_WEIGHT }
    };
    clipped.max_by(|a, b| blame(a).total_cmp(&blame(b)))
}

#[cfg(test)]
mod tests {
    use ortq_graph::{DataType, Granularity, QuantizedWeight, Tensor, TensorType};

    use super::*;

    /// Two MatMuls that read one activation, whose range is -10 to 15.5.
    fn site() -> Site {
        let mut graph = Graph::new("layer");
        let input = graph.add_input("x", TensorType::any_shape(DataType::F32));
        let input = graph.quantize_activation("x", input, 0.1, 100);
        let weight = QuantizedWeight {
            integers: graph.constant("w", Tensor::from_values([2, 2], vec![1i8; 4]).unwrap()),
            scales: graph.constant("scales", Tensor::vector([0.5f32, 0.25])),
            zero_points: None,
            granularity: Granularity::Column,
        };
        let weight = graph.dequantize_weight("w", weight);
        for name in ["gate", "up"] {
            graph.op("MatMul", name, [input, weight], []);
        }
        static_sites(&graph).unwrap().remove(0)
    }

    #[test]
    fn clipping_is_measured_against_the_end_that_was_passed() {
        let site = site();
        for harmless in [[15.0, -10.0], [15.6, 0.0], [0.0, 0.0], [f32::NAN, 1.0]] {
            assert_eq!(site.clipping(0, &harmless), None);
        }
        let clipped = site.clipping(7, &[-20.0, 15.0]).unwrap();
        assert_eq!(clipped.nodes, ["gate", "up"]);
        assert_eq!((clipped.position, clipped.times_range, clipped.lost_share), (7, 2.0, 0.4));
    }

    #[test]
    fn an_earlier_position_is_blamed_only_for_a_far_greater_loss() {
        let site = site();
        let blamed = |earlier| {
            let clipped = [site.clipping(0, &[earlier]), site.clipping(2, &[-15.0])];
            most_to_blame(clipped.into_iter().flatten(), 3).unwrap().position
        };
        assert_eq!([blamed(-20.0), blamed(-100.0)], [2, 0]);
    }
}
