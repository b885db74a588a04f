//! sentence-transformers' modules, as the nodes from the last hidden state to `sentence_embedding`
//! or to a cross-encoder's `logits`.

use std::path::Path;

use ortq_folder::{DenseModule, EncoderConfig, EncoderHead, SentenceModule};
use ortq_graph::{Graph, Signature, ValueId};

use super::head::add_logits_output;
use crate::activation::Activation;
use crate::builder::Builder;
use crate::checkpoint;
use crate::error::{Error, Result};
use crate::norm::Norm;
use crate::weights::Weights;

/// PyTorch's default.
const LAYER_NORM: Norm = Norm::Layer { epsilon: 1e-5, affine: true };

/// Does nothing to a graph that gives no hidden state, or that pools it already. Returns what the
/// user should be told.
pub(crate) fn add_pooling(graph: &mut Graph, config: &EncoderConfig) -> Result<Option<String>> {
    let Some(hidden) = Signature::of(graph).unpooled().cloned() else { return Ok(None) };
    let pooling = config.pooling.clone().unwrap_or_default();
    let mut x = graph.pool(hidden.value, &pooling.modes, pooling.include_prompt)?;
    let mut width = hidden.channels().map(|channels| channels * pooling.modes.len());
    for module in &config.after_pooling {
        let mut check_width = |directory: &Path, [inputs, outputs]: [usize; 2]| match width
            .replace(outputs)
            .filter(|width| *width != inputs)
        {
            Some(width) => {
                let reason = format!("it takes {inputs} channels, and is given {width}");
                Err(Error::damaged(directory, reason))
            }
            None => Ok(()),
        };
        x = match module {
            SentenceModule::Normalize => graph.unit_length(x),
            SentenceModule::Dense(dense) => {
                check_width(&dense.folder, [dense.inputs, dense.outputs])?;
                add_module(graph, &dense.folder, |builder, name| {
                    add_dense(builder, name, dense, x)
                })?
            }
            SentenceModule::LayerNorm(norm) => {
                check_width(&norm.directory, [norm.channels; 2])?;
                add_module(graph, &norm.directory, |builder, name| {
                    LAYER_NORM.normalize(builder, &format!("{name}.norm"), x, norm.channels)
                })?
            }
        };
    }
    match (config.head, width) {
        (EncoderHead::PooledScores, Some(width)) => {
            graph.set_outputs(Vec::new());
            add_logits_output(graph, x, width)?;
        }
        _ => graph.add_embedding_output(x, width)?,
    }
    let note = "no modules.json says how this model's tokens are pooled, so `sentence_embedding` is their mean, as in sentence-transformers";
    Ok(config.pooling.is_none().then(|| note.to_owned()))
}

/// Runs `build` with the weights in a module's `directory`, prefixed with that directory's name.
fn add_module(
    graph: &mut Graph,
    directory: &Path,
    build: impl FnOnce(&mut Builder, &str) -> Result<ValueId>,
) -> Result<ValueId> {
    let module = directory.file_name().unwrap_or_default().to_string_lossy();
    let tensors = checkpoint::open(directory)?.into_iter();
    let weights =
        Weights::new(tensors.map(|(name, tensor)| (format!("{module}.{name}"), tensor)).collect());
    let mut builder = Builder::new(std::mem::take(graph), weights, 0);
    let output = build(&mut builder, &module)?;
    builder.weights.unused("")?;
    *graph = builder.graph;
    Ok(output)
}

fn add_dense(
    builder: &mut Builder,
    module: &str,
    dense: &DenseModule,
    x: ValueId,
) -> Result<ValueId> {
    let activation = match dense.activation.as_str() {
        "Identity" => None,
        "Tanh" => Some(Activation::Tanh),
        "ReLU" => Some(Activation::Relu),
        "GELU" => Some(Activation::Gelu),
        "SiLU" => Some(Activation::Silu),
        other => {
            let problem = format!("of {module} is {other:?}, which is not supported");
            return Err(Error::Config { field: "activation_function".to_owned(), problem });
        }
    };
    let (name, shape) = (format!("{module}.linear"), [dense.inputs, dense.outputs]);
    let mut y = builder.linear(&name, x, shape, dense.bias)?;
    if let Some(activation) = activation {
        y = activation.apply(&mut builder.graph, &format!("{name}/activation"), y);
    }
    if !dense.residual {
        return Ok(y);
    }
    let name = format!("{module}.residual");
    let residual =
        if dense.inputs == dense.outputs { x } else { builder.linear(&name, x, shape, false)? };
    Ok(builder.graph.op("Add", &format!("{name}/add"), [y, residual], []))
}
