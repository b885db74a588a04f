//! A decoder used as an encoder: another head than the language model's, no cache, and positions
//! that follow from the mask.

use std::path::Path;

use ortq_folder::{EncoderConfig, EncoderHead};
use ortq_graph::{DataType, Dim, Graph, Node, Role, Signature, Tensor, TensorType, ValueId};

use super::head::{add_hidden_output, add_logits_output, add_output_layer};
use super::sentence::add_pooling;
use crate::architecture::Outline;
use crate::builder::{BATCH, Builder, NEW_TOKENS};
use crate::checkpoint::{self, Tensors};
use crate::deferred::deferred_floats;
use crate::error::{Error, Result};
use crate::names::HEAD;
use crate::source::Source;
use crate::weights::Weights;
use crate::wrappers::{Located, unwrapped_name};

/// The names of a decoder's classification or question-answering layer. The first is the usual one.
const OUTPUT_MODULES: [&str; 3] = ["score", "classifier", "qa_outputs"];

/// The graph of the decoder in `folder` with the head of `config`, and the notes for the user.
pub(crate) fn build(folder: &Path, config: &EncoderConfig) -> Result<(Graph, Vec<String>)> {
    let mut head_tensors = Tensors::new();
    let source = Source::open_with(folder, |located, outline| {
        head_tensors = take_head_tensors(folder, config.head, located, outline)?;
        Ok(Vec::new())
    })?;
    let (width, vocabulary) = (source.outline().hidden, source.outline().vocabulary);
    let (mut graph, notes) = source.build()?;
    let hidden = remove_cache_and_head(&mut graph)?;
    let mut builder = Builder::new(graph, Weights::new(head_tensors), width);
    match config.head {
        EncoderHead::Embedding | EncoderHead::PooledScores => {
            add_hidden_output(&mut builder.graph, hidden, width)?;
            add_pooling(&mut builder.graph, config)?;
        }
        EncoderHead::LogitScore { true_token, false_token } => {
            let weights = subtract_token_rows(&mut builder, vocabulary, true_token, false_token)?;
            let last = builder.graph.pool_last_token(hidden, None)?;
            let score = builder.with_constant("MatMul", "logit_score", last, weights);
            add_logits_output(&mut builder.graph, score, 1)?;
        }
        head => {
            let is_stored = |module: &&str| builder.weights.has(&format!("{module}.weight"));
            let module = OUTPUT_MODULES.into_iter().find(is_stored).unwrap_or(OUTPUT_MODULES[0]);
            let x = match head {
                EncoderHead::SequenceClassification => {
                    builder.graph.pool_last_token(hidden, config.padding_token)?
                }
                _ => hidden,
            };
            let bias = builder.weights.has(&format!("{module}.bias"));
            add_output_layer(&mut builder, module, x, config, bias)?;
        }
    }
    builder.graph.prune();
    Ok((builder.graph, notes))
}

/// Returns the tensors that `head` reads, and adapts `outline` so that the decoder builds without
/// a language model's head.
fn take_head_tensors(
    folder: &Path,
    head: EncoderHead,
    located: &mut Located,
    outline: &mut Outline,
) -> Result<Tensors> {
    let refuse = |field: &str, problem: &str| {
        Err(Error::Config { field: field.to_owned(), problem: problem.to_owned() })
    };
    if outline.narrow_embedding.is_some() {
        return refuse(
            "word_embed_proj_dim",
            "is not the hidden size, which only text generation supports",
        );
    }
    let head_name = format!("{HEAD}.weight");
    if let EncoderHead::LogitScore { .. } = head {
        if outline.logit_cap.is_some() {
            return refuse("final_logit_softcapping", "is not supported with a LogitScore module");
        }
        let table_name = format!("{}.weight", outline.in_body(outline.names.tokens));
        let table = located.tensors.get(&table_name).filter(|_| outline.tied);
        let matrix = located.tensors.get(&head_name).or(table).cloned();
        return Ok(matrix.map(|matrix| (head_name, matrix)).into_iter().collect());
    }
    outline.tied |= !located.tensors.contains_key(&head_name);
    outline.logit_scale = None;
    if matches!(head, EncoderHead::Embedding | EncoderHead::PooledScores) {
        return Ok(Tensors::new());
    }
    let is_of_head = |name: &str| {
        name.split_once('.').is_some_and(|(module, _)| OUTPUT_MODULES.contains(&module))
    };
    located.outside.retain(|name| !is_of_head(name));
    let tensors = checkpoint::open(folder)?.into_iter();
    let tensors = tensors.map(|(name, tensor)| (unwrapped_name(&name), tensor));
    Ok(tensors.filter(|(name, _)| is_of_head(name)).collect())
}

/// The language model head's row for `true_token` minus that for `false_token`, as one column.
fn subtract_token_rows(
    builder: &mut Builder,
    vocabulary: usize,
    true_token: usize,
    false_token: Option<usize>,
) -> Result<Tensor> {
    if let Some(token) = false_token.into_iter().chain([true_token]).find(|id| *id >= vocabulary) {
        let problem = format!("is {vocabulary}, but the LogitScore module names token {token}");
        return Err(Error::Config { field: "vocab_size".to_owned(), problem });
    }
    let matrix =
        builder.weights.floats(&format!("{HEAD}.weight"), &[vocabulary, builder.hidden])?;
    deferred_floats(vec![builder.hidden, 1], move || {
        let mut column = matrix.unstacked(true_token).floats()?;
        if let Some(token) = false_token {
            let subtracted = matrix.unstacked(token).floats()?;
            column.iter_mut().zip(subtracted).for_each(|(weight, other)| *weight -= other);
        }
        Ok(column)
    })
}

/// Gives an exported decoder an encoder's inputs and no outputs. Returns its last hidden state.
fn remove_cache_and_head(graph: &mut Graph) -> Result<ValueId> {
    let unsuitable = || {
        Error::Config {
        field: "model_type".to_owned(),
        problem: "has layers with a state other than attention's, and is exported only for text generation"
            .to_owned(),
    }
    };
    let signature = Signature::of(graph);
    let input = |role| signature.input(role).map(|port| port.value).ok_or_else(unsuitable);
    let (ids, mask, positions) = (input(Role::Ids)?, input(Role::Mask)?, input(Role::Positions)?);
    // The choice of the last tokens is the first thing that the head does.
    let chooses = |node: &&Node| node.op_type == "Slice";
    let start =
        graph.sole_consumer(input(Role::LogitsToKeep)?).and_then(|id| graph.node(id).output(0));
    let choice = start.and_then(|start| graph.sole_consumer(start)).map(|id| graph.node(id));
    let hidden = choice.filter(chooses).and_then(|node| node.input(0)).ok_or_else(unsuitable)?;

    for state in &signature.states {
        let past = state.past.value;
        let id = graph.sole_consumer(past).ok_or_else(unsuitable)?;
        let mut attention = graph.node(id).clone();
        if !attention.is_grouped_attention() {
            return Err(unsuitable());
        }
        attention
            .inputs
            .iter_mut()
            .filter(|input| **input == Some(past))
            .for_each(|input| *input = None);
        graph.replace_node(id, attention)?;
        state.present.iter().for_each(|present| graph.set_type(present.value, None));
    }
    let (axis, one) = (Tensor::scalar(1i64), Tensor::scalar(1i64));
    let (axis, one) =
        (graph.constant("positions/axis", axis), graph.constant("positions/one", one));
    let counts = graph.op("CumSum", "positions/counts", [mask, axis], []);
    let counted = graph.op("Sub", "positions", [counts, one], []);
    graph.replace_uses(positions, counted)?;

    let tokens = TensorType::new(DataType::I64, [Dim::named(BATCH), Dim::named(NEW_TOKENS)]);
    graph.set_type(mask, Some(tokens));
    graph.set_inputs(vec![ids, mask]);
    graph.set_outputs(Vec::new());
    if let Some(logits) = signature.logits {
        graph.rename(logits.value, "next_token_logits")?;
    }
    Ok(hidden)
}
