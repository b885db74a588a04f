//! What a language model's graph takes and gives, read from the names of its inputs and outputs.

use crate::grouped_attention::{CACHES, PRESENTS};
use crate::{Graph, NodeId, TensorType, ValueId, names};

/// What a caller must feed to an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// The new tokens: [`names::INPUT_IDS`].
    Ids,
    /// Which tokens are padding: [`names::ATTENTION_MASK`].
    Mask,
    /// The new tokens' places in their sequences: [`names::POSITION_IDS`].
    Positions,
    /// The new tokens' places in the cache: [`names::CACHE_POSITION`].
    CachePositions,
    /// Whether the cache holds anything: [`names::USE_CACHE_BRANCH`].
    UseCacheBranch,
    /// How many rows of logits are wanted: [`names::NUM_LOGITS_TO_KEEP`].
    LogitsToKeep,
    /// Each row's last index in the cache: [`names::LAST_SLOTS`].
    LastSlots,
    /// An upper bound on the rows' lengths: [`names::TOTAL_LENGTH`].
    TotalLength,
    /// An element for each row of logits: [`names::KEPT_POSITIONS`].
    KeptPositions,
    /// Which text of a pair a token is in: [`names::TOKEN_TYPE_IDS`].
    TokenTypes,
    /// How many tokens are a prompt, which is not pooled: [`names::PROMPT_LENGTH`].
    PromptLength,
}

impl Role {
    /// The role of an input of this name, if it has one.
    pub fn of(name: &str) -> Option<Self> {
        Some(match name {
            names::INPUT_IDS => Self::Ids,
            names::ATTENTION_MASK => Self::Mask,
            names::POSITION_IDS => Self::Positions,
            names::CACHE_POSITION => Self::CachePositions,
            names::USE_CACHE_BRANCH => Self::UseCacheBranch,
            names::NUM_LOGITS_TO_KEEP | names::LOGITS_TO_KEEP => Self::LogitsToKeep,
            names::LAST_SLOTS => Self::LastSlots,
            names::TOTAL_LENGTH => Self::TotalLength,
            names::KEPT_POSITIONS => Self::KeptPositions,
            names::TOKEN_TYPE_IDS => Self::TokenTypes,
            names::PROMPT_LENGTH => Self::PromptLength,
            _ => return None,
        })
    }
}

/// One input or output of a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its value in the graph.
    pub value: ValueId,
    /// The name by which a session feeds or fetches it.
    pub name: String,
    /// Its element type and shape, if the graph declares them.
    pub declared: Option<TensorType>,
}

impl Port {
    /// The size of its last axis, if that is declared and fixed.
    pub fn channels(&self) -> Option<usize> {
        self.declared.as_ref()?.shape.as_ref()?.last()?.fixed()
    }
}

/// A tensor that one pass leaves for the next, such as one layer's keys.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StatePair {
    /// The input that takes it.
    pub past: Port,
    /// The output that continues it. Either every pair of a graph has one, or none has.
    pub present: Option<Port>,
}

impl StatePair {
    /// The GroupQueryAttention that appends to this cache, if no other node reads it before or after.
    pub fn appender(&self, graph: &Graph) -> Option<NodeId> {
        let is_unread = graph.value(self.present.as_ref()?.value).consumers().is_empty();
        self.shared_appender(graph).filter(|_| is_unread)
    }

    /// The same, but later GroupQueryAttention nodes may read the cache without adding to it.
    pub fn shared_appender(&self, graph: &Graph) -> Option<NodeId> {
        let (past, present) = (self.past.value, self.present.as_ref()?.value);
        let id = graph.sole_consumer(past)?;
        let node = graph.node(id);
        let is_cache = CACHES.into_iter().any(|(input, output)| {
            node.input(input) == Some(past) && node.output(output) == Some(present)
        });
        let mut readers = graph.value(present).consumers().iter().map(|id| graph.node(*id));
        let only_reads =
            readers.all(|node| node.is_grouped_attention() && node.output(PRESENTS[0]).is_none());
        (node.is_grouped_attention() && is_cache && only_reads).then_some(id)
    }
}

/// A graph's inputs and outputs by their roles. Reading it never fails: what a graph lacks is
/// absent, and each caller refuses what it cannot do without.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Signature {
    /// The inputs that have a role and a declared type, in the graph's order.
    pub inputs: Vec<(Role, Port)>,
    /// The state inputs that have a declared type, in the graph's order.
    pub states: Vec<StatePair>,
    /// The remaining inputs that have no default, which nothing here knows how to feed.
    pub unknown_inputs: Vec<Port>,
    /// The output [`names::LOGITS`].
    pub logits: Option<Port>,
    /// The output [`names::LAST_HIDDEN_STATE`] or [`names::TOKEN_EMBEDDINGS`].
    pub hidden_state: Option<Port>,
    /// The output [`names::SENTENCE_EMBEDDING`].
    pub embedding: Option<Port>,
    /// The outputs [`names::START_LOGITS`] and [`names::END_LOGITS`].
    pub answer_logits: Option<[Port; 2]>,
    /// The output [`names::SPAN_LOGITS`].
    pub span_logits: Option<Port>,
}

impl Signature {
    /// Sorts the graph's inputs and outputs by their names.
    pub fn of(graph: &Graph) -> Self {
        let port = |&id: &ValueId| {
            let value = graph.value(id);
            Port { value: id, name: value.name().to_owned(), declared: value.tensor_type() }
        };
        let outputs: Vec<_> = graph.outputs().iter().map(port).collect();
        let named = |name| outputs.iter().find(|output| output.name == name).cloned();
        let (logits, embedding) = (named(names::LOGITS), named(names::SENTENCE_EMBEDDING));
        let hidden_state = named(names::LAST_HIDDEN_STATE).or(named(names::TOKEN_EMBEDDINGS));
        let answer_logits =
            named(names::START_LOGITS).zip(named(names::END_LOGITS)).map(Into::into);
        let span_logits = named(names::SPAN_LOGITS);
        let (mut inputs, mut pasts, mut unknown_inputs) = (Vec::new(), Vec::new(), Vec::new());
        for input in graph.inputs().iter().map(port) {
            match (Role::of(&input.name), input.declared.is_some()) {
                (Some(role), true) => inputs.push((role, input)),
                _ if graph.value(input.value).initializer().is_some() => {}
                (None, true) if names::is_past(&input.name) => pasts.push(input),
                _ => unknown_inputs.push(input),
            }
        }
        let mut presents = presents(&pasts, outputs).into_iter();
        let states = pasts.into_iter().map(|past| StatePair { past, present: presents.next() });
        Self {
            inputs,
            states: states.collect(),
            unknown_inputs,
            logits,
            hidden_state,
            embedding,
            answer_logits,
            span_logits,
        }
    }

    /// The hidden state of an embedder that leaves pooling to its caller.
    pub fn unpooled(&self) -> Option<&Port> {
        let has_head = self.logits.is_some() || self.answer_logits.is_some();
        let is_bare = !has_head && self.embedding.is_none() && self.states.is_empty();
        self.hidden_state.as_ref().filter(|_| is_bare)
    }

    /// The input with this role, if the graph has one.
    pub fn input(&self, role: Role) -> Option<&Port> {
        self.inputs.iter().find(|(own, _)| *own == role).map(|(_, input)| input)
    }
}

/// The output for each past, matched by name, else by order; empty if neither matches them all.
fn presents(pasts: &[Port], mut outputs: Vec<Port>) -> Vec<Port> {
    outputs.retain(|output| names::is_present(&output.name));
    let named = |past: &Port| {
        let find = |name: &String| outputs.iter().find(|output| output.name == *name);
        names::presents_of(&past.name).iter().find_map(find).cloned()
    };
    let by_name: Option<Vec<_>> = pasts.iter().map(named).collect();
    by_name.unwrap_or_else(|| if outputs.len() == pasts.len() { outputs } else { Vec::new() })
}
