//! ONNX Runtime's VNNI and AMX kernels take signed weights only.

use ortq_graph::{Attribute, DataType, Graph, MatMulForm, NodeId, Origin, QuantizedMatMul, Tensor};

use crate::Result;

/// Rewrites every u8 x u8 MatMul as u8 x s8, and returns whether there was one.
pub(super) fn make_weights_signed(graph: &mut Graph) -> Result<bool> {
    let weights: Vec<_> = graph.nodes().filter_map(|(id, _)| unsigned_weight(graph, id)).collect();
    let found = !weights.is_empty();
    weights.into_iter().try_for_each(|weight| make_signed(graph, weight))?;
    Ok(found)
}

struct UnsignedWeight {
    dequantize: NodeId,
    /// As a tied table is, whose lookup goes on reading the unsigned integers.
    is_transposed: bool,
    integers: Tensor,
    zero_points: Tensor,
}

fn unsigned_weight(graph: &Graph, id: NodeId) -> Option<UnsignedWeight> {
    fn unsigned(origin: &Origin) -> Option<Tensor> {
        origin.constant().filter(|tensor| tensor.dtype() == DataType::U8).cloned()
    }
    let QuantizedMatMul { form, activation, weight, .. } = QuantizedMatMul::at(graph, id)?;
    let is_u8_by_u8 = form == MatMulForm::MatMul && activation?.dtype() == Some(DataType::U8);
    let zero_points = weight.zero_points.as_ref().filter(|zeros| zeros.steps.is_empty())?;
    (is_u8_by_u8 && weight.is_plain_qdq()).then_some(UnsignedWeight {
        dequantize: weight.dequantizer()?.0,
        is_transposed: weight.integers.matrix()?.transposed,
        integers: unsigned(&weight.integers)?,
        zero_points: unsigned(zero_points)?,
    })
}

/// Takes 128 from the integers and from their zero points, which leaves every weight as it was.
fn make_signed(graph: &mut Graph, weight: UnsignedWeight) -> Result<()> {
    let mut node = graph.node(weight.dequantize).clone();
    let name = format!("{}/signed", node.name);
    let mut integers = graph.constant(&name, lowered(weight.integers)?);
    if weight.is_transposed {
        let order = [("perm", Attribute::Ints(vec![1, 0]))];
        integers = graph.op("Transpose", &name, [integers], order);
    }
    node.inputs[0] = Some(integers);
    if weight.zero_points.bytes()?.iter().all(|&zero| zero == 128) {
        node.inputs.truncate(2);
    } else {
        node.inputs[2] =
            Some(graph.constant(&format!("{name}/zero_points"), lowered(weight.zero_points)?));
    }
    Ok(graph.replace_node(weight.dequantize, node)?)
}

fn lowered(unsigned: Tensor) -> Result<Tensor> {
    Ok(Tensor::deferred(DataType::I8, unsigned.dims().to_vec(), move || {
        let bytes: Vec<u8> = unsigned.bytes()?.iter().map(|byte| byte ^ 0x80).collect();
        Tensor::from_bytes(DataType::I8, unsigned.dims(), bytes)
    })?)
}

#[cfg(test)]
mod tests {
    use ortq_graph::{Dim, Granularity, Model, QuantizedWeight, TensorType};

    use super::*;
    use crate::{Runtime, Session, SessionOptions};

    #[test]
    fn signed_weights_give_the_integer_result_exactly() {
        let weights: Vec<u8> = (0..32 * 32).map(|index| (index * 89 % 256) as u8).collect();
        let x: Vec<f32> = (0..32).map(|index| (255 - index * 3) as f32).collect();
        for (zero, tied) in [(128u8, false), (128, true), (7, false)] {
            let mut graph = Graph::new("matmul");
            let rows = TensorType::new(DataType::F32, [Dim::named("tokens"), Dim::Fixed(32)]);
            let input = graph.add_input("x", rows.clone());
            let activation = graph.quantize_activation("a", input, 1.0, 0);
            let stored =
                graph.constant("w", Tensor::from_values([32, 32], weights.clone()).unwrap());
            let weight = QuantizedWeight {
                integers: if tied { graph.op("Transpose", "t", [stored], []) } else { stored },
                scales: graph.constant("scales", Tensor::vector([1f32; 32])),
                zero_points: Some(graph.constant("zeros", Tensor::vector([zero; 32]))),
                granularity: Granularity::Column,
            };
            let weight = graph.dequantize_weight("w", weight);
            let y = graph.op("MatMul", "matmul", [activation, weight], []);
            graph.add_output(y, "y", rows).unwrap();

            assert!(make_weights_signed(&mut graph).unwrap());
            graph.prune();
            let (mut signed, folder) = (Model::new(graph), tempfile::tempdir().unwrap());
            let path = folder.path().join("signed.onnx");
            signed.save(&path).unwrap();
            let matrices = signed.graph.values().filter_map(|(_, value)| value.initializer());
            let types: Vec<_> =
                matrices.filter(|one| one.dims().len() == 2).map(Tensor::dtype).collect();
            assert_eq!(types, [DataType::I8]);
            assert!(!make_weights_signed(&mut signed.graph).unwrap());

            let mut session =
                Session::open(&Runtime::load().unwrap(), &path, &SessionOptions::default())
                    .unwrap();
            let outputs = session
                .run(&[("x".into(), Tensor::from_values([1, 32], x.clone()).unwrap())])
                .unwrap();
            let at = |row: usize, column: usize| {
                weights[if tied { column * 32 + row } else { row * 32 + column }]
            };
            let sum = |column| {
                (0..32).map(|row| x[row] * (f32::from(at(row, column)) - f32::from(zero))).sum()
            };
            assert_eq!(outputs[0].1.to_f32().unwrap(), (0..32).map(sum).collect::<Vec<f32>>());
        }
    }
}
