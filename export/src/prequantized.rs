//! AWQ and GPTQ checkpoints: their integers, unchanged, in the layout that DequantizeLinear reads.
//!
//! Both pack several integers into each 32-bit word, lowest bits first. GPTQ packs weights along
//! the inputs and zero points along the outputs; AWQ packs both along the outputs, in its own order.

use ortq_folder::{Quantization, QuantizationMethod as Method};
use ortq_graph::{DataType, Tensor};

use crate::checkpoint::{Element, Stored};
use crate::deferred::deferred;
use crate::error::{Error, Result};
use crate::weights::Weights;

/// Where each of a word's eight outputs lies in it.
const AWQ_FIELDS: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// One quantized `[inputs, outputs]` matrix.
pub(crate) struct Packed {
    pub integers: Tensor,
    pub scales: Tensor,
    pub zero_points: Tensor,
    pub group_size: Option<usize>,
    /// With act-order, the input that each row now stands for: sorted, so that groups are contiguous.
    pub input_order: Option<Tensor>,
}

impl Packed {
    /// The module's packed matrix, or `None` if the checkpoint left it in float.
    pub fn read(
        settings: Quantization,
        weights: &mut Weights,
        module: &str,
        inputs: usize,
        outputs: usize,
        has_bias: bool,
    ) -> Result<Option<Self>> {
        let name = |part: &str| format!("{module}.{part}");
        let Some(shape) = weights.shape(&name("qweight")) else { return Ok(None) };
        // Tools let single modules differ from the settings, so the shapes decide.
        let bits = if settings.method != Method::Awq && shape.first() == Some(&inputs.div_ceil(4)) {
            8
        } else {
            4
        };
        let groups = weights
            .shape(&name("scales"))
            .and_then(<[usize]>::first)
            .map_or(1, |&groups| groups.clamp(1, inputs));
        let group_size = settings
            .group_size
            .filter(|size| inputs.div_ceil(*size) == groups)
            .unwrap_or(inputs.div_ceil(groups));
        let groups = inputs.div_ceil(group_size);

        let layout = Layout { method: settings.method, bits, outputs };
        let words = |count: usize| count.div_ceil(32 / bits);
        let shape = if settings.method == Method::Awq {
            [inputs, words(outputs)]
        } else {
            [words(inputs), outputs]
        };
        let integers = weights.words(&name("qweight"), &shape)?;
        let zero_points = weights.words(&name("qzeros"), &[groups, words(outputs)])?;
        let scales = weights.floats(&name("scales"), &[groups, outputs])?;
        let rows = sorted_rows(weights, &name("g_idx"), inputs, group_size)?;
        // AutoGPTQ gives every module a bias, of zeros where the model has none.
        if !has_bias
            && weights.has(&name("bias"))
            && weights
                .floats(&name("bias"), &[outputs])?
                .floats()?
                .iter()
                .any(|&value| value != 0.0)
        {
            return Err(Error::tensor(
                &name("bias"),
                "is not zero, but config.json gives that module no bias",
            ));
        }

        let by_group = if groups == 1 { vec![outputs] } else { vec![groups, outputs] };
        let input_order = (!rows.is_sorted())
            .then(|| Tensor::vector(rows.iter().map(|&row| row as i32).collect::<Vec<_>>()));
        Ok(Some(Self {
            integers: layout.tensor(vec![inputs, outputs], move || {
                Ok(layout.weights(&integers.words()?, &rows))
            })?,
            zero_points: layout.tensor(by_group.clone(), move || {
                Ok(layout.zero_points(&zero_points.words()?, groups))
            })?,
            scales: scale_tensor(scales, by_group)?,
            group_size: (groups > 1).then_some(group_size),
            input_order,
        }))
    }
}

/// The inputs in the order of their groups.
fn sorted_rows(
    weights: &mut Weights,
    name: &str,
    inputs: usize,
    group_size: usize,
) -> Result<Vec<usize>> {
    let mut rows: Vec<usize> = (0..inputs).collect();
    if weights.has(name) {
        let groups = weights.words(name, &[inputs])?.words()?;
        rows.sort_by_key(|&row| groups[row]);
        if rows.iter().enumerate().any(|(place, &row)| groups[row] as usize != place / group_size) {
            return Err(Error::tensor(
                name,
                format!("does not put {group_size} inputs in each group"),
            ));
        }
    }
    Ok(rows)
}

fn scale_tensor(stored: Stored, dims: Vec<usize>) -> Result<Tensor> {
    if stored.element == Element::F16 {
        deferred(DataType::F16, dims, move |dims| {
            Ok(Tensor::from_bytes(DataType::F16, dims, stored.bytes()?)?)
        })
    } else {
        deferred(DataType::F32, dims, move |dims| Ok(Tensor::from_values(dims, stored.floats()?)?))
    }
}

#[derive(Clone, Copy)]
struct Layout {
    method: Method,
    bits: usize,
    outputs: usize,
}

impl Layout {
    fn per_word(self) -> usize {
        32 / self.bits
    }

    fn field(self, word: u32, index: usize) -> u8 {
        (word >> (index * self.bits) & ((1 << self.bits) - 1)) as u8
    }

    /// One row of a matrix that is packed along the outputs.
    fn row(self, words: &[u32], row: usize) -> impl Iterator<Item = u8> {
        let words = &words[row * self.outputs.div_ceil(self.per_word())..];
        (0..self.outputs).map(move |output| {
            let index = output % self.per_word();
            self.field(
                words[output / self.per_word()],
                if self.method == Method::Awq { AWQ_FIELDS[index] } else { index },
            )
        })
    }

    fn weights(self, words: &[u32], rows: &[usize]) -> Vec<u8> {
        let mut values = Vec::with_capacity(rows.len() * self.outputs);
        for &row in rows {
            if self.method == Method::Awq {
                values.extend(self.row(words, row));
            } else {
                let line = &words[row / self.per_word() * self.outputs..][..self.outputs];
                values.extend(line.iter().map(|&word| self.field(word, row % self.per_word())));
            }
        }
        values
    }

    fn zero_points(self, words: &[u32], groups: usize) -> Vec<u8> {
        // The ones were subtracted from whole words, so a zero point of 0 borrowed from the next.
        let ones = if self.method == Method::Gptq { u32::MAX / ((1 << self.bits) - 1) } else { 0 };
        let words: Vec<u32> = words.iter().map(|word| word.wrapping_add(ones)).collect();
        (0..groups).flat_map(|group| self.row(&words, group)).collect()
    }

    fn tensor(
        self,
        dims: Vec<usize>,
        unpack: impl Fn() -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let dtype = if self.bits == 4 { DataType::U4 } else { DataType::U8 };
        deferred(dtype, dims, move |dims| {
            let mut bytes = unpack()?;
            if dtype == DataType::U4 {
                bytes = bytes
                    .chunks(2)
                    .map(|pair| pair[0] | pair.get(1).map_or(0, |high| high << 4))
                    .collect();
            }
            Ok(Tensor::from_bytes(dtype, dims, bytes)?)
        })
    }
}
