//! A site is what has one precision: the linear layers that read one activation, the embedding
//! table, or both when the head is tied to the table.

use std::collections::HashMap;

use half::f16;
use ndarray::{Array1, Array2, ArrayView2};
use ortq_calibrate::Block;
use ortq_graph::{DataType, NodeId, Tensor};
use ortq_linalg::product;

use crate::encoders::after_pooling;
use crate::error::Result;
use crate::experts::is_router;
use crate::float_model::{EmbeddingTable, FloatModel, LayerId};
use crate::math::arrays::transposed;
use crate::math::gptq::Gptq;
use crate::math::grid::Format;
use crate::math::guided::round_guided;
use crate::math::range::Range;
use crate::math::rounding::{Rounded, round};
use crate::recipe::Recipe;
use crate::summary::{Excluded, Precision};
use crate::text::predicted_vocabulary;

/// Two terms have steps to spare, so their range is this many times what calibration chose.
const TWO_TERM_MARGIN: f32 = 8.0;

#[derive(Clone, Default)]
pub(crate) struct Site {
    pub layers: Vec<LayerId>,
    pub has_table: bool,
    /// Which of the model's other tables it is, if its table is not the token embeddings.
    pub other_table: Option<usize>,
    /// One for each precision that it may end up in, from the preset's upwards.
    pub candidates: Vec<Candidate>,
    /// How many axes its activation has.
    pub rank: usize,
    pub transforms: Vec<String>,
    pub outlier_ratio: Option<f32>,
    pub range_before: Array1<f32>,
    pub range_after: Array1<f32>,
}

/// A site, rounded at one precision.
#[derive(Clone)]
pub(crate) struct Candidate {
    pub precision: Precision,
    /// The activation's, where it is static.
    pub range: Option<Range>,
    /// Whether that activation is rounded in two terms.
    pub two_terms: bool,
    /// One for each layer, or the table's; none for float.
    pub weights: Vec<StoredWeights>,
}

/// Rounded weights as the file will hold them. A table's are all transposed: a row a token.
#[derive(Clone)]
pub(crate) struct StoredWeights {
    pub format: Format,
    pub integers: Tensor,
    pub scales: Tensor,
    pub zero_points: Option<Tensor>,
}

impl StoredWeights {
    /// Without zero points, signed integers need none stored. But u8 x s8 saturates on some
    /// processors, so an integer MatMul gets them only on request.
    pub(crate) fn new(
        mut rounded: Rounded,
        is_table: bool,
        signed_columns: bool,
        float_model: &FloatModel,
    ) -> Result<Self> {
        let format = rounded.format;
        let signed = !format.zero_points && (format.block.is_some() || signed_columns);
        if is_table {
            rounded.codes = transposed(rounded.codes.view());
            rounded.scales = transposed(rounded.scales.view());
        }
        let scales = match rounded.narrow {
            true => Tensor::from_array(rounded.scales.mapv(f16::from_f32)),
            false => Tensor::from_array(rounded.scales),
        };
        let zero_points =
            format.zero_points.then(|| packed(rounded.zeros.view(), format, false)).transpose()?;
        Ok(Self {
            format,
            integers: packed(rounded.codes.view(), format, signed)?.spill(float_model.scratch)?,
            scales: scales.spill(float_model.scratch)?,
            zero_points,
        })
    }

    /// Other weights for the same layer, which is no table, in the same format.
    pub(crate) fn rounded_again(
        &self,
        layer: LayerId,
        weights: ArrayView2<f32>,
        gptq: &Gptq,
        recipe: &Recipe,
        float_model: &FloatModel,
    ) -> Result<Self> {
        let importance = (self.format.bits == 4).then(|| Array1::ones(weights.nrows()));
        let importance = importance.as_ref().map(|rows| rows.view());
        let rounded = round_guided(weights, float_model.guide(layer)?.as_ref(), |part| {
            round(part, self.format, importance, Some(gptq))
        });
        Self::new(rounded, false, recipe.signed_weights, float_model)
    }

    /// What these static weights lack of the layer's, rounded in turn.
    pub(crate) fn remainder(&self, layer: LayerId, float_model: &FloatModel) -> Result<Self> {
        let codes = unpacked_bytes(&self.integers, self.format)?;
        let steps = codes.mapv(f32::from) - f32::from(self.format.middle_code());
        let remainder = float_model.weights(layer)? - steps * self.scales.to_matrix()?;
        let is_signed = self.integers.dtype() == DataType::I8;
        Self::new(round(remainder.view(), self.format, None, None), false, is_signed, float_model)
    }

    fn bytes(&self) -> usize {
        self.integers.byte_len()
            + self.scales.byte_len()
            + self.zero_points.as_ref().map_or(0, Tensor::byte_len)
    }
}

/// Flipping these bits turns an offset code into two's complement, and back.
fn sign_flip(format: Format, signed: bool) -> u8 {
    if signed { format.middle_code() } else { 0 }
}

/// The codes of an 8-bit matrix that is [`packed`].
fn unpacked_bytes(integers: &Tensor, format: Format) -> Result<Array2<u8>> {
    let (bytes, flip) = (integers.bytes()?, sign_flip(format, integers.dtype() == DataType::I8));
    let (rows, columns) = (integers.dims()[0], integers.dims()[1]);
    Ok(Array2::from_shape_fn((rows, columns), |(row, column)| bytes[row * columns + column] ^ flip))
}

fn packed(codes: ArrayView2<u8>, format: Format, signed: bool) -> Result<Tensor> {
    let flip = sign_flip(format, signed);
    let codes = codes.as_standard_layout();
    let mut bytes: Vec<u8> =
        codes.as_slice().unwrap_or_default().iter().map(|code| code ^ flip).collect();
    if format.bits == 4 {
        bytes = bytes
            .chunks(2)
            .map(|pair| pair[0] | pair.get(1).map_or(0, |second| second << 4))
            .collect();
    }
    let dtype = match (format.bits, signed) {
        (4, true) => DataType::I4,
        (4, false) => DataType::U4,
        (_, true) => DataType::I8,
        (_, false) => DataType::U8,
    };
    Ok(Tensor::from_bytes(dtype, codes.shape(), bytes)?)
}

impl Site {
    pub(crate) fn table<'a>(&self, float_model: &'a FloatModel) -> Option<&'a EmbeddingTable> {
        match self.other_table {
            Some(index) => float_model.other_tables.get(index),
            None => float_model.table.as_ref().filter(|_| self.has_table),
        }
    }

    /// Its MatMuls, then the lookup.
    pub(crate) fn nodes(&self, float_model: &FloatModel) -> Vec<NodeId> {
        let lookup = self.table(float_model).map(|table| table.lookup);
        self.layers.iter().map(|layer| float_model.layers[*layer].node).chain(lookup).collect()
    }

    pub(crate) fn node_names(&self, float_model: &FloatModel) -> Vec<String> {
        self.nodes(float_model)
            .into_iter()
            .map(|id| float_model.graph().node(id).name.clone())
            .collect()
    }

    /// For an expert's site, the Split that deals it its rows.
    pub(crate) fn dealer(&self, float_model: &FloatModel) -> Option<NodeId> {
        float_model.layers[*self.layers.first()?].dealer
    }

    /// Puts its static candidate in two terms next in line. A head's result is too large to compute
    /// twice, and an expert may get no rows to split.
    pub(crate) fn offer_two_terms(&mut self, float_model: &FloatModel) {
        let is_head = predicted_vocabulary(float_model).is_some()
            && self.layers.contains(&(float_model.layers.len() - 1));
        let suits = !is_head && !self.has_table && self.dealer(float_model).is_none();
        if let Some(first @ Candidate { range: Some(range), .. }) = self.candidates.first()
            && suits
        {
            let high = (TWO_TERM_MARGIN * range.high.max(-range.low)).min(f32::MAX);
            let range = Some(Range { low: -high, high });
            self.candidates.insert(1, Candidate { range, two_terms: true, ..first.clone() });
        }
    }

    /// The relative variance that rounding its activation once gives a partial attention sink's size.
    pub(crate) fn sink_variance(&self, float_model: &FloatModel) -> Result<f64> {
        let Some(range) = self.candidates.first().and_then(|first| first.range) else {
            return Ok(0.0);
        };
        let mut energy = 0.0;
        for &layer in &self.layers {
            if let Some(guide) = float_model.guide(layer)? {
                energy += product(guide.view(), float_model.weights(layer)?.t()).pow2().sum();
            }
        }
        // A rounding error is spread evenly over one step.
        Ok(f64::from(energy) * f64::from(range.grid().0).powi(2) / 12.0)
    }

    /// Whether its activation is read in this block.
    pub(crate) fn is_fitted_in(&self, block: &Block, float_model: &FloatModel) -> bool {
        self.nodes(float_model).first().is_some_and(|node| block.nodes.contains(node))
    }

    /// Of its linear layers.
    pub(crate) fn parameters(&self, float_model: &FloatModel) -> usize {
        self.layers
            .iter()
            .map(|layer| float_model.layers[*layer].inputs * float_model.layers[*layer].outputs)
            .sum()
    }

    pub(crate) fn bytes(&self, candidate: &Candidate, float_model: &FloatModel) -> usize {
        match candidate.precision {
            Precision::Float => self.parameters(float_model) * size_of::<f32>(),
            _ => candidate.weights.iter().map(StoredWeights::bytes).sum(),
        }
    }
}

/// Groups what the user has not excluded into sites, in the order they run, and lists the rest.
pub(crate) fn gather(
    float_model: &mut FloatModel,
    reasons: &HashMap<NodeId, String>,
) -> Result<(Vec<Site>, Vec<Excluded>)> {
    let mut reasons = reasons.clone();
    let mut sites = Vec::new();
    if let Some(table) = &float_model.table {
        let users = [Some(table.lookup), table.head.map(|head| float_model.layers[head].node)];
        if let Some(reason) = users.iter().flatten().find_map(|user| reasons.get(user)).cloned() {
            for user in users.into_iter().flatten() {
                reasons
                    .entry(user)
                    .or_insert_with(|| format!("shares its table with a node {reason}"));
            }
        } else if table.head.is_none() {
            sites.push(Site { has_table: true, ..Site::default() });
        }
    }

    for (index, table) in float_model.other_tables.iter().enumerate() {
        if !reasons.contains_key(&table.lookup) {
            sites.push(Site { has_table: true, other_table: Some(index), ..Site::default() });
        }
    }
    let pooled = after_pooling(float_model.graph());
    for layer in &float_model.layers {
        if pooled.contains(&layer.node) {
            reasons
                .entry(layer.node)
                .or_insert_with(|| "after pooling, so it runs once a text".to_owned());
        }
        if is_router(float_model.graph(), layer.node) {
            reasons
                .entry(layer.node)
                .or_insert_with(|| "a router, which chooses experts".to_owned());
        }
    }

    let mut positions = HashMap::new();
    for layer in 0..float_model.layers.len() {
        if reasons.contains_key(&float_model.layers[layer].node) {
            float_model.layers[layer].is_final = true;
            continue;
        }
        let position = *positions
            .entry((float_model.activation(layer)?, float_model.layers[layer].inputs))
            .or_insert(sites.len());
        sites.resize_with(sites.len().max(position + 1), Site::default);
        sites[position].layers.push(layer);
        sites[position].has_table |= float_model.table_of(layer).is_some();
    }

    let quantizable = float_model
        .table
        .iter()
        .chain(&float_model.other_tables)
        .map(|table| table.lookup)
        .chain(float_model.layers.iter().map(|layer| layer.node));
    let excluded = quantizable.filter_map(|id| {
        let node = float_model.graph().node(id).name.clone();
        Some(Excluded {
            node,
            reason: reasons.remove(&id)?,
            precision: Precision::Float,
            error: None,
        })
    });
    Ok((sites, excluded.collect()))
}
