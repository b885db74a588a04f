//! From the stream to the queries, keys and values that attention reads.

use ortq_graph::{Attribute, Tensor, ValueId};

use super::{Attention, Keys};
use crate::builder::Builder;
use crate::error::Result;
use crate::layer::Place;
use crate::linear::Group;
use crate::rotary::Turned;

impl Attention {
    /// The outputs of each linear layer that reads the stream.
    pub(super) fn projected_widths(&self) -> Vec<usize> {
        let [queries, keys, values] = self.heads.widths();
        let queries = if self.gated { 2 * queries } else { queries };
        match self.keys {
            Keys::Own => vec![queries, keys, values],
            Keys::AlsoValues => vec![queries, keys],
            Keys::SharedWith(_) => vec![queries],
        }
    }

    /// The queries, keys and values, as one packed value or three, and the output's gate.
    pub(super) fn project(
        &self,
        builder: &mut Builder,
        name: &str,
        place: &Place,
        x: ValueId,
    ) -> Result<(Vec<ValueId>, Option<ValueId>)> {
        let group = Group {
            layer: place.layer,
            modules: &self.names.qkv,
            widths: &self.projected_widths(),
            bias: self.qkv_bias,
        };
        let angles = self.rotary.map(|index| &place.angles[index]);
        match angles {
            None if self.head_norm.is_none() && builder.quantization.is_none() => {
                return Ok((vec![builder.project_packed(&group, x, None)?], None));
            }
            Some(angles) if angles.packed_columns.is_some() => {
                let packed = builder.project_packed(&group, x, angles.packed_columns.clone())?;
                let name = format!("{name}.rotary");
                return Ok((vec![angles.rotate(builder, &name, packed, 1, Turned::Keys)?], None));
            }
            _ => {}
        }

        let mut parts = builder.project_apart(&group, x)?;
        let gate = self.gated.then(|| self.take_gate(builder, name, &mut parts[0])).transpose()?;
        if self.keys == Keys::AlsoValues {
            parts.push(parts[1]);
        }
        let (heads, [query_norm, key_norm]) = (self.heads, self.names.head_norms);
        let roles = [
            ("q", query_norm, heads.queries, Turned::Queries),
            ("k", key_norm, heads.keys, Turned::Keys),
        ];
        for (part, (role, norm_name, count, turned)) in parts.iter_mut().zip(roles) {
            if let Some(norm) = self.head_norm {
                let name = format!("{name}.{norm_name}");
                *part = norm.normalize_heads(builder, &name, *part, [count, heads.size])?;
            }
            if let Some(angles) = angles {
                let name = format!("{name}.{role}_rotary");
                *part = angles.rotate(builder, &name, *part, count, turned)?;
            }
        }
        if let Some((norm, values)) = self.value_norm.zip(parts.get_mut(2)) {
            let name = format!("{name}.v_norm");
            *values = norm.normalize_heads(builder, &name, *values, [heads.keys, heads.size])?;
        }
        if let Keys::SharedWith(_) = self.keys {
            parts.extend([self.no_new_keys(builder, name, place); 2]);
        }
        Ok((parts, gate))
    }

    /// Each head of `queries` holds its query and then its gate. Leaves the first, and returns the second.
    fn take_gate(
        &self,
        builder: &mut Builder,
        name: &str,
        queries: &mut ValueId,
    ) -> Result<ValueId> {
        let (count, size) = (self.heads.queries, self.heads.size);
        let heads = builder.reshape_tokens(&format!("{name}/heads"), *queries, &[count, 2 * size]);
        let halves = builder.split(&format!("{name}/halves"), heads, &[size; 2])?;
        *queries = builder.reshape_tokens(&format!("{name}/queries"), halves[0], &[count * size]);
        Ok(builder.reshape_tokens(&format!("{name}/gates"), halves[1], &[count * size]))
    }

    /// `[batch, 0, width]`, with which fused attention reads its past as it is. Some checkpoints
    /// still store the projections that would have made more.
    fn no_new_keys(&self, builder: &mut Builder, name: &str, place: &Place) -> ValueId {
        for module in ["k_proj", "v_proj", "k_norm"] {
            for tensor in ["weight", "bias"] {
                builder.weights.ignore(&format!("{name}.{module}.{tensor}"));
            }
        }
        let name = format!("{name}/no_keys");
        let rest = Tensor::vector([0, self.heads.widths()[1] as i64]);
        let parts = [place.mask.batch, builder.graph.constant(&format!("{name}/rest"), rest)];
        let shape = builder.graph.op(
            "Concat",
            &format!("{name}/shape"),
            parts,
            [("axis", Attribute::Int(0))],
        );
        builder.graph.op("ConstantOfShape", &name, [shape], [])
    }
}
