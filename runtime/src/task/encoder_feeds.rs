//! The tensors that an encoder takes for a batch of samples.

use ortq_graph::{DataType, Graph, Port, Role, Signature, Tensor, names};

use crate::session::values::typed;
use crate::{Error, Result};

/// In an encoder's sample, this bit is set on the ids of a pair's second text, where the model's
/// `token_type_ids` tell the two texts apart.
pub const SECOND_TEXT: u32 = 1 << 31;

pub(crate) struct Feeder {
    inputs: Vec<(Role, Port)>,
    /// Whether the graph takes several texts of unequal length at once.
    pub pads: bool,
}

impl Feeder {
    pub fn new(graph: &Graph) -> Result<Self> {
        let signature = Signature::of(graph);
        let refuse = |reason: String| Err(Error::NotAnEncoder(reason));
        let is_fed = |role: &Role| {
            use Role::*;
            matches!(role, Ids | Mask | TokenTypes | Positions | PromptLength)
        };
        let others = signature.inputs.iter().filter(|(role, _)| !is_fed(role));
        if let Some(port) = others.map(|(_, port)| port).chain(&signature.unknown_inputs).next() {
            return refuse(format!("it needs the unknown input `{}`", port.name));
        }
        let Some(ids) = signature.input(Role::Ids) else {
            return refuse(format!("it has no input `{}`", names::INPUT_IDS));
        };
        let fixed = |axis: usize| ids.declared.as_ref()?.shape.as_ref()?.get(axis)?.fixed();
        if fixed(1).is_some() || fixed(0).is_some_and(|rows| rows != 1) {
            return refuse(format!(
                "`{}` has a fixed shape; export it with dynamic axes",
                ids.name
            ));
        }
        let pads = fixed(0).is_none() && signature.input(Role::Mask).is_some();
        Ok(Self { inputs: signature.inputs, pads })
    }

    /// Shorter samples are padded on the right. `prompt_length` tokens of each are not pooled.
    pub fn feeds(
        &self,
        samples: &[&[u32]],
        padding: u32,
        prompt_length: usize,
    ) -> Result<Vec<(String, Tensor)>> {
        if samples.iter().any(|sample| sample.is_empty()) {
            return Err(Error::EmptyPrompt);
        }
        let feed = |(role, port): &(Role, Port)| {
            let (dims, values) = match role {
                Role::PromptLength => (Vec::new(), vec![prompt_length as i64]),
                Role::Ids => {
                    table(samples, |_, token| token.map_or(padding, |id| id & !SECOND_TEXT))
                }
                Role::TokenTypes => table(samples, |_, token| (token >= Some(SECOND_TEXT)).into()),
                Role::Positions => table(samples, |column, _| column as u32),
                _ => mask(samples),
            };
            let dtype = port.declared.as_ref().map_or(DataType::I64, |declared| declared.dtype);
            Ok((port.name.clone(), typed(dtype, dims, values)?))
        };
        self.inputs.iter().map(feed).collect()
    }
}

/// The shape and the elements of `attention_mask`.
pub(crate) fn mask(samples: &[&[u32]]) -> (Vec<usize>, Vec<i64>) {
    table(samples, |_, token| token.is_some().into())
}

/// A row for each sample. `cell` is given the column, and the token unless that is padding.
fn table(samples: &[&[u32]], cell: impl Fn(usize, Option<u32>) -> u32) -> (Vec<usize>, Vec<i64>) {
    let (width, cell) = (samples.iter().map(|sample| sample.len()).max().unwrap_or(0), &cell);
    let rows = samples.iter().flat_map(|sample| {
        (0..width).map(move |column| i64::from(cell(column, sample.get(column).copied())))
    });
    (vec![samples.len(), width], rows.collect())
}
