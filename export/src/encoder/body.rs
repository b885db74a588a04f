//! An encoder from its inputs to its last hidden state.

use ortq_graph::{Attribute, DataType, Dim, Tensor, TensorType, ValueId, names};

use super::attention::Sight;
use super::description::{Encoder, Positions};
use crate::builder::{BATCH, Builder, NEW_TOKENS, cast_to};
use crate::error::Result;
use crate::layer::FeedForward;
use crate::norm::Stream;

const POSITION_TABLE: &str = "embeddings.position_embeddings";
const TYPE_TABLE: &str = "embeddings.token_type_embeddings";

pub(super) fn build(builder: &mut Builder, model: &Encoder) -> Result<ValueId> {
    let ids = token_input(builder, names::INPUT_IDS);
    let mask = token_input(builder, names::ATTENTION_MASK);
    let places = places(builder, ids);
    let sight = Sight::new(builder, model, mask, places)?;
    let mut stream = Stream::new(embed(builder, model, ids, places)?);
    let norms_first = model.final_norm.is_some();
    for (index, reach) in model.layers.iter().enumerate() {
        let layer = format!("{}.{index}", model.names.layers);
        let [attention_norm, mlp_norm] = [model.names.attention_norm, model.names.mlp_norm]
            .map(|norm| format!("{layer}.{norm}"));
        // The embeddings' norm stands for the first layer's.
        let mut x = stream.sum;
        if norms_first && index > 0 {
            x = model.norm.normalize_stream(builder, &attention_norm, &mut stream, true)?;
        }
        stream.pending = Some(sight.attend(builder, model, &layer, *reach, x)?);
        if norms_first {
            x = model.norm.normalize_stream(builder, &mlp_norm, &mut stream, true)?;
            stream.pending = Some(model.mlp.build(builder, &layer, x)?);
        } else {
            stream.sum =
                model.norm.normalize_stream(builder, &attention_norm, &mut stream, false)?;
            stream.pending = Some(model.mlp.build(builder, &layer, stream.sum)?);
            stream.sum = model.norm.normalize_stream(builder, &mlp_norm, &mut stream, false)?;
        }
    }
    match model.final_norm {
        Some(name) => model.norm.normalize_stream(builder, name, &mut stream, false),
        None => Ok(stream.sum),
    }
}

fn token_input(builder: &mut Builder, name: &str) -> ValueId {
    let shape = [Dim::named(BATCH), Dim::named(NEW_TOKENS)];
    builder.graph.add_input(name, TensorType::new(DataType::I64, shape))
}

/// The numbers of the batch's columns, from 0.
fn places(builder: &mut Builder, ids: ValueId) -> ValueId {
    let length = builder.graph.op("Shape", "places/length", [ids], [("start", Attribute::Int(1))]);
    let length = builder.graph.op("Squeeze", "places/count", [length], []);
    let first = builder.graph.constant("places/first", Tensor::scalar(0i64));
    let stride = builder.graph.constant("places/stride", Tensor::scalar(1i64));
    builder.graph.op("Range", "places", [first, length, stride], [])
}

fn embed(builder: &mut Builder, model: &Encoder, ids: ValueId, places: ValueId) -> Result<ValueId> {
    let mut x = look_up(builder, model.names.tokens, model.vocabulary, ids)?;
    let mut add = |builder: &mut Builder, table: &str, rows, indices| -> Result<()> {
        let found = look_up(builder, table, rows, indices)?;
        x = builder.graph.op("Add", &format!("{table}/add"), [x, found], []);
        Ok(())
    };
    if let Some(types) = model.token_types {
        let indices = match types.is_input {
            true => token_input(builder, names::TOKEN_TYPE_IDS),
            false => builder.graph.constant("token_type", Tensor::scalar(0i64)),
        };
        add(builder, TYPE_TABLE, types.rows, indices)?;
    }
    match model.positions {
        Positions::Learned { rows } => add(builder, POSITION_TABLE, rows, places)?,
        Positions::AfterPadding { rows, padding } => {
            let indices = positions_after(builder, ids, padding as i64);
            add(builder, POSITION_TABLE, rows, indices)?;
        }
        Positions::Rotary(_) => {}
    }
    model.norm.normalize(builder, model.names.embedding_norm, x, model.hidden)
}

fn look_up(builder: &mut Builder, module: &str, rows: usize, indices: ValueId) -> Result<ValueId> {
    let table = builder.parameter(&format!("{module}.weight"), &[rows, builder.hidden], 0.0)?;
    Ok(builder.graph.op("Gather", module, [table, indices], []))
}

/// As in transformers, padding is told by its id, and has that id for its position.
fn positions_after(builder: &mut Builder, ids: ValueId, padding: i64) -> ValueId {
    let is_padding =
        builder.with_constant("Equal", "positions/is_padding", ids, Tensor::scalar(padding));
    let is_text = builder.graph.op("Not", "positions/is_text", [is_padding], []);
    let ones = builder.graph.op("Cast", "positions/ones", [is_text], [cast_to(DataType::I64)]);
    let counts = builder.with_constant("CumSum", "positions/counts", ones, Tensor::scalar(1i64));
    let counts = builder.graph.op("Mul", "positions/of_text", [counts, ones], []);
    builder.with_constant("Add", "positions", counts, Tensor::scalar(padding))
}
