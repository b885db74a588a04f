//! An encoder's outputs: its last hidden state, or logits for a text, for each token or for an answer.

use ortq_folder::{EncoderConfig, EncoderHead, PoolingModule};
use ortq_graph::{Attribute, DataType, Dim, Graph, Signature, Tensor, TensorType, ValueId, names};

use super::description::Encoder;
use crate::builder::{BATCH, Builder, NEW_TOKENS};
use crate::error::Result;

pub(super) fn build(
    builder: &mut Builder,
    model: &Encoder,
    config: &EncoderConfig,
    mut x: ValueId,
) -> Result<()> {
    let classifier = model.classifier;
    let Some(module) = classifier.output_module(config.head) else {
        return add_hidden_output(&mut builder.graph, x, model.hidden);
    };
    if config.head == EncoderHead::SequenceClassification {
        x = if classifier.reads_mean {
            builder.graph.pool(x, &PoolingModule::default().modes, true)?
        } else {
            let first = builder.graph.constant("first_token/place", Tensor::scalar(0i64));
            builder.graph.op("Gather", "first_token", [x, first], [("axis", Attribute::Int(1))])
        };
    }
    if classifier.has_hidden_layer(config.head) {
        x = hidden_layer(builder, model, x)?;
    }
    add_output_layer(builder, module, x, config, true)
}

/// A head's last linear layer, and the graph's outputs. `x` is pooled if the head is for whole texts.
pub(super) fn add_output_layer(
    builder: &mut Builder,
    module: &str,
    x: ValueId,
    config: &EncoderConfig,
    bias: bool,
) -> Result<()> {
    let is_for_answers = config.head == EncoderHead::QuestionAnswering;
    let width = if is_for_answers { 2 } else { config.labels.len() };
    let logits = builder.linear(module, x, [builder.hidden, width], bias)?;
    let graph = &mut builder.graph;
    match config.head {
        EncoderHead::QuestionAnswering => {
            for (index, name) in [(0i64, names::START_LOGITS), (1, names::END_LOGITS)] {
                let index = graph.constant(&format!("{name}/index"), Tensor::scalar(index));
                let column =
                    graph.op("Gather", name, [logits, index], [("axis", Attribute::Int(2))]);
                let shape = [Dim::named(BATCH), Dim::named(NEW_TOKENS)];
                graph.add_output(column, name, TensorType::new(DataType::F32, shape))?;
            }
            add_token_output(graph, logits, names::SPAN_LOGITS, width)
        }
        EncoderHead::TokenClassification => add_token_output(graph, logits, names::LOGITS, width),
        _ => add_logits_output(graph, logits, width),
    }
}

/// Gives another tool's question-answering graph the output by which it is compared.
pub(crate) fn add_span_logits(graph: &mut Graph) -> Result<()> {
    let Signature { answer_logits: Some(ports), span_logits: None, .. } = Signature::of(graph)
    else {
        return Ok(());
    };
    let axes = graph.constant("span_logits/axes", Tensor::vector([2i64]));
    let columns = ports
        .each_ref()
        .map(|port| graph.op("Unsqueeze", "span_logits/column", [port.value, axes], []));
    let joined = graph.op("Concat", names::SPAN_LOGITS, columns, [("axis", Attribute::Int(2))]);
    add_token_output(graph, joined, names::SPAN_LOGITS, 2)
}

fn hidden_layer(builder: &mut Builder, model: &Encoder, x: ValueId) -> Result<ValueId> {
    let head = model.classifier;
    let x = builder.linear(head.dense, x, [model.hidden; 2], head.bias)?;
    let x = head.activation.apply(&mut builder.graph, &format!("{}/activation", head.dense), x);
    head.norm.map_or(Ok(x), |norm| model.norm.normalize(builder, norm, x, model.hidden))
}

pub(super) fn add_hidden_output(graph: &mut Graph, hidden: ValueId, width: usize) -> Result<()> {
    add_token_output(graph, hidden, names::LAST_HIDDEN_STATE, width)
}

fn add_token_output(graph: &mut Graph, value: ValueId, name: &str, width: usize) -> Result<()> {
    let shape = [Dim::named(BATCH), Dim::named(NEW_TOKENS), Dim::Fixed(width)];
    Ok(graph.add_output(value, name, TensorType::new(DataType::F32, shape))?)
}

/// `[batch, width]`, as `logits`.
pub(super) fn add_logits_output(graph: &mut Graph, logits: ValueId, width: usize) -> Result<()> {
    let shape = [Dim::named(BATCH), Dim::Fixed(width)];
    Ok(graph.add_output(logits, names::LOGITS, TensorType::new(DataType::F32, shape))?)
}
