//! Linear layers: `MatMul(x, [inputs, outputs])`, then an Add if there is a bias.

use ortq_graph::{Attribute, Granularity, QuantizedWeight, ValueId};

use crate::builder::Builder;
use crate::checkpoint::Stored;
use crate::deferred::deferred_floats;
use crate::error::Result;
use crate::names::HEAD;
use crate::prequantized::Packed;

/// Rows converted at a time while transposing, so that reads and writes both stay in cache.
const TILE: usize = 32;

/// The checkpoint's names for linear layers that read the same activation.
#[derive(Clone, Copy)]
pub(crate) struct Modules {
    /// The name of them all as one matrix.
    pub packed: &'static str,
    /// Empty if the checkpoint stores them packed.
    pub parts: &'static [&'static str],
}

/// The linear layers of one decoder layer that read the residual stream together.
pub(crate) struct Group<'a> {
    pub layer: &'a str,
    pub modules: &'a Modules,
    pub widths: &'a [usize],
    pub bias: bool,
}

impl Group<'_> {
    fn name(&self) -> String {
        format!("{}.{}", self.layer, self.modules.packed)
    }

    /// Each stored module, with its number of outputs.
    fn stored(&self) -> Vec<(String, usize)> {
        match self.modules.parts {
            [] => vec![(self.name(), self.widths.iter().sum())],
            parts => parts
                .iter()
                .map(|part| format!("{}.{part}", self.layer))
                .zip(self.widths.iter().copied())
                .collect(),
        }
    }
}

impl Builder {
    pub fn linear(
        &mut self,
        module: &str,
        x: ValueId,
        [inputs, outputs]: [usize; 2],
        bias: bool,
    ) -> Result<ValueId> {
        let parts = [(module.to_owned(), outputs)];
        let packed = self.quantization.map(|settings| {
            Packed::read(settings, &mut self.weights, module, inputs, outputs, bias)
        });
        let projected = match packed.transpose()?.flatten() {
            Some(packed) => self.quantized_matmul(module, x, packed),
            None => self.float_matmul(module, x, inputs, &parts, None)?,
        };
        if bias { self.add_bias(module, projected, &parts, None) } else { Ok(projected) }
    }

    /// One MatMul for the whole group. `columns` gives each output another place.
    pub fn project_packed(
        &mut self,
        group: &Group,
        x: ValueId,
        columns: Option<Vec<usize>>,
    ) -> Result<ValueId> {
        let (name, parts) = (group.name(), group.stored());
        let projected = self.float_matmul(&name, x, self.hidden, &parts, columns.clone())?;
        if group.bias { self.add_bias(&name, projected, &parts, columns) } else { Ok(projected) }
    }

    /// One value for each of the group's widths.
    pub fn project_apart(&mut self, group: &Group, x: ValueId) -> Result<Vec<ValueId>> {
        let projected = self.project(group, x)?;
        match (projected.as_slice(), group.widths.len()) {
            (&[packed], 2..) => {
                self.split(&format!("{}/split", group.name()), packed, group.widths)
            }
            _ => Ok(projected),
        }
    }

    /// One value that holds all of the group's widths.
    pub fn project_joined(&mut self, group: &Group, x: ValueId) -> Result<ValueId> {
        Ok(match self.project(group, x)?.as_slice() {
            &[packed] => packed,
            parts => {
                let (name, axis) = (format!("{}/join", group.name()), ("axis", Attribute::Int(-1)));
                self.graph.op("Concat", &name, parts.iter().copied(), [axis])
            }
        })
    }

    /// Quantized modules stay separate MatMuls: each may have its own order of rows.
    fn project(&mut self, group: &Group, x: ValueId) -> Result<Vec<ValueId>> {
        if self.quantization.is_none() {
            return Ok(vec![self.project_packed(group, x, None)?]);
        }
        let each = |(module, outputs): (String, usize)| {
            self.linear(&module, x, [self.hidden, outputs], group.bias)
        };
        group.stored().into_iter().map(each).collect()
    }

    fn float_matmul(
        &mut self,
        name: &str,
        x: ValueId,
        inputs: usize,
        parts: &[(String, usize)],
        columns: Option<Vec<usize>>,
    ) -> Result<ValueId> {
        let inputs_first = self.inputs_first && name != HEAD;
        let mut stored = Vec::new();
        for (module, outputs) in parts {
            let shape = if inputs_first { [inputs, *outputs] } else { [*outputs, inputs] };
            stored.push(self.weights.floats(&format!("{module}.weight"), &shape)?);
        }
        let outputs = parts.iter().map(|(_, outputs)| outputs).sum();
        let columns = columns.unwrap_or_else(|| (0..outputs).collect());
        let weight = deferred_floats(vec![inputs, outputs], move || match stored.as_slice() {
            [only] if inputs_first => only.floats(),
            stored => transposed(stored, inputs, &columns),
        })?;
        let weight = self.graph.constant(&format!("{name}.weight"), weight);
        Ok(self.graph.op("MatMul", name, [x, weight], []))
    }

    fn quantized_matmul(&mut self, name: &str, mut x: ValueId, packed: Packed) -> ValueId {
        if let Some(order) = packed.input_order {
            let order = self.graph.constant(&format!("{name}.input_order"), order);
            x = self.graph.op(
                "Gather",
                &format!("{name}/reorder"),
                [x, order],
                [("axis", Attribute::Int(-1))],
            );
        }
        let weight = QuantizedWeight {
            integers: self.graph.constant(&format!("{name}.qweight"), packed.integers),
            scales: self.graph.scales(&format!("{name}.scales"), packed.scales),
            zero_points: Some(self.graph.constant(&format!("{name}.qzeros"), packed.zero_points)),
            granularity: packed.group_size.map_or(Granularity::Column, Granularity::Block),
        };
        let weight = self.graph.dequantize_weight(name, weight);
        self.graph.op("MatMul", name, [x, weight], [])
    }

    fn add_bias(
        &mut self,
        name: &str,
        projected: ValueId,
        parts: &[(String, usize)],
        columns: Option<Vec<usize>>,
    ) -> Result<ValueId> {
        let each = |(module, outputs): &(String, usize)| {
            self.weights.floats(&format!("{module}.bias"), &[*outputs])
        };
        let stored: Vec<Stored> = parts.iter().map(each).collect::<Result<_>>()?;
        let outputs = parts.iter().map(|(_, outputs)| outputs).sum();
        let columns = columns.unwrap_or_else(|| (0..outputs).collect());
        let bias = deferred_floats(vec![outputs], move || transposed(&stored, 1, &columns))?;
        let bias = self.graph.constant(&format!("{name}.bias"), bias);
        Ok(self.graph.op("Add", &format!("{name}/bias"), [projected, bias], []))
    }
}

/// Stacks matrices whose rows are `inputs` long, and makes row `r` column `columns[r]` of the result.
fn transposed(parts: &[Stored], inputs: usize, columns: &[usize]) -> Result<Vec<f32>> {
    let mut result = vec![0.0; inputs * columns.len()];
    let mut remaining = columns;
    for part in parts {
        let bytes = part.bytes()?;
        let row_bytes = bytes.len() / part.shape[0];
        for tile in bytes.chunks(TILE * row_bytes) {
            let rows = part.element.to_floats(tile);
            let (places, rest) = remaining.split_at(rows.len() / inputs);
            remaining = rest;
            for (input, line) in result.chunks_exact_mut(columns.len()).enumerate() {
                for (row, &place) in places.iter().enumerate() {
                    line[place] = rows[row * inputs + input];
                }
            }
        }
    }
    Ok(result)
}
