//! How a decoder graph can be run, worked out from its signature and its attention nodes.

use ortq_folder::Config;
use ortq_graph::grouped_attention::BIAS;
use ortq_graph::names::{INPUT_IDS, LOGITS};
use ortq_graph::{DataType, Dim, Graph, Port, Role, Signature, ValueId};

use super::state::Past;
use crate::session::TensorPool;
use crate::{Error, Result};

pub(super) struct Input {
    pub name: String,
    pub role: Role,
    pub dtype: DataType,
    pub rank: usize,
}

pub(super) struct Layout {
    pub inputs: Vec<Input>,
    pub pasts: Vec<Past>,
    /// The output that continues each past; empty if the graph gives no cache.
    pub presents: Vec<String>,
    pub vocab_size: Option<usize>,
    pub logits_type: DataType,
    /// The graph takes one token a pass, even the first.
    pub one_token: bool,
    /// The graph takes several sequences at once.
    pub batches: bool,
    /// Sequences of unequal length may be padded on the left.
    pub left_padding: bool,
    /// Attention takes each row's length, so every row starts at index 0 and none is padded.
    pub is_ragged: bool,
    /// Allocates the tensors of caches that are updated in place.
    pub pool: TensorPool,
    /// Every state that grows is updated in place, so one buffer can be both its past and present.
    pub in_place: bool,
    /// The graph declares its keys to be as long as its queries, which is false once there is a past.
    /// onnxruntime-genai's builder writes such graphs round MultiHeadAttention.
    pub misdeclared: bool,
}

impl Layout {
    pub fn read(graph: &Graph, config: &Config) -> Result<Self> {
        if let Some(class) = config.other_task() {
            return refuse(format!("its config.json says it is a {class}"));
        }
        let signature = Signature::of(graph);
        let (Some(ids), Some(logits)) = (signature.input(Role::Ids), &signature.logits) else {
            return Err(not_a_decoder(graph));
        };
        let vocab_size = match shape(graph, logits.value).as_deref() {
            Some([_, _, vocab]) => vocab.fixed(),
            Some(other) => {
                return refuse(format!(
                    "`{LOGITS}` has {} axes, not batch, sequence and vocabulary",
                    other.len()
                ));
            }
            None => None,
        };
        if let Some(Port { name, .. }) = signature.unknown_inputs.first() {
            return Err(unknown_input(name));
        }
        let inputs = signature.inputs.iter().map(|(role, port)| Input::read(*role, port));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let pasts = signature.states.iter().map(|pair| Past::read(graph, pair, config));
        let pasts = pasts.collect::<Result<Vec<_>>>()?;
        let presents = signature.states.iter().filter_map(|pair| pair.present.as_ref());
        let presents: Vec<_> = presents.map(|present| present.name.clone()).collect();

        let fixed =
            |axis| shape(graph, ids.value).and_then(|dims| dims.get(axis).and_then(Dim::fixed));
        if let Some(length) = fixed(1).filter(|&length| length != 1 || presents.is_empty()) {
            return refuse(format!(
                "`{INPUT_IDS}` is fixed at {length} tokens; export it with a dynamic sequence axis"
            ));
        }
        let has = |role| inputs.iter().any(|input: &Input| input.role == role);
        Ok(Self {
            one_token: fixed(1) == Some(1),
            batches: fixed(0).is_none(),
            left_padding: has(Role::Mask)
                && has(Role::Positions)
                && !has_lengths_only_attention(graph),
            is_ragged: has(Role::LastSlots),
            pool: TensorPool::default(),
            in_place: !presents.is_empty()
                && pasts.iter().all(|past| past.state.updates_in_place() || !past.grows()),
            misdeclared: !presents.is_empty() && declares_keys_like_queries(graph),
            inputs,
            pasts,
            presents,
            vocab_size,
            logits_type: logits.declared.as_ref().map_or(DataType::F32, |declared| declared.dtype),
        })
    }

    pub fn has(&self, role: Role) -> bool {
        self.inputs.iter().any(|input| input.role == role)
    }

    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let token = *tokens.iter().max().ok_or(Error::EmptyPrompt)?;
        match self.vocab_size {
            Some(vocab_size) if token as usize >= vocab_size => {
                Err(Error::UnknownToken { token, vocab_size })
            }
            _ => Ok(()),
        }
    }
}

impl Input {
    fn read(role: Role, port: &Port) -> Result<Self> {
        let name = &port.name;
        let declared = port.declared.as_ref().ok_or_else(|| unknown_input(name))?;
        let ranks: &[usize] = match role {
            Role::Ids | Role::Mask => &[2],
            Role::Positions => &[2, 3],
            Role::CachePositions | Role::LastSlots | Role::KeptPositions => &[1],
            Role::TotalLength => &[0],
            Role::UseCacheBranch => &[1, 0],
            Role::LogitsToKeep => &[0, 1],
            _ => return Err(unknown_input(name)),
        };
        let (dtype, rank) = (declared.dtype, declared.shape.as_ref().map_or(ranks[0], Vec::len));
        let is_flag = matches!(role, Role::Mask | Role::UseCacheBranch)
            && [DataType::BOOL, DataType::F32].contains(&dtype);
        if !ranks.contains(&rank) || !(is_flag || [DataType::I32, DataType::I64].contains(&dtype)) {
            return refuse(format!(
                "`{name}` is {dtype} with {rank} axes, not integers with {}",
                ranks[0]
            ));
        }
        Ok(Self { name: name.clone(), role, dtype, rank })
    }
}

/// Without its bias input, GroupQueryAttention knows each row's length but not where padding lies.
fn has_lengths_only_attention(graph: &Graph) -> bool {
    graph.nodes().any(|(_, node)| {
        node.is_grouped_attention() && node.input(BIAS).is_none()
            || node.subgraphs().any(has_lengths_only_attention)
    })
}

fn declares_keys_like_queries(graph: &Graph) -> bool {
    let attention =
        graph.nodes().map(|(_, node)| node).filter(|node| node.op_type == "MultiHeadAttention");
    // One that takes the past itself does get only the new keys.
    attention.filter(|node| node.input(6).is_none()).any(|node| {
        let length = |index| shape(graph, node.input(index)?)?.get(1).cloned();
        matches!(length(0), Some(Dim::Named(_))) && length(0) == length(1)
    })
}

fn shape(graph: &Graph, id: ValueId) -> Option<Vec<Dim>> {
    graph.value(id).tensor_type()?.shape
}

/// The refusal of a graph that lacks token ids or logits, with what it has in their place.
pub(crate) fn not_a_decoder(graph: &Graph) -> Error {
    if Signature::of(graph).embedding.is_some() {
        return Error::NotADecoder("it is an embedder, which `ortq embed` runs".to_owned());
    }
    if Signature::of(graph).answer_logits.is_some() {
        return Error::NotADecoder("it answers questions, which `ortq answer` runs".to_owned());
    }
    let (kind, name, found) = match Signature::of(graph).input(Role::Ids) {
        None => ("input", INPUT_IDS, graph.inputs()),
        Some(_) => ("output", LOGITS, graph.outputs()),
    };
    let names: Vec<_> = found.iter().take(4).map(|&id| graph.value(id).name()).collect();
    let more = if found.len() > names.len() { ", ..." } else { "" };
    Error::NotADecoder(format!(
        "it has no {kind} `{name}` (its {kind}s: {}{more})",
        names.join(", ")
    ))
}

pub(super) fn unknown_input(name: &str) -> Error {
    Error::NotADecoder(format!("it needs the unknown input `{name}`"))
}

fn refuse<T>(reason: String) -> Result<T> {
    Err(Error::NotADecoder(reason))
}
