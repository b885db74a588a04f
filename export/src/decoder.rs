//! Builds the graph of an [`Architecture`], with the signature that optimum's exports have.

use ortq_folder::Quantization;
use ortq_graph::{Attribute, DataType, Dim, Graph, Tensor, TensorType, ValueId, names};

use crate::architecture::{Architecture, Outline, Placement};
use crate::builder::{ALL_TOKENS, BATCH, Builder, NEW_TOKENS, as_float};
use crate::error::Result;
use crate::layer::{Layer, Place};
use crate::names::HEAD;
use crate::norm::Stream;
use crate::weights::Weights;

/// The graph, and the names of the tensors that it rightly leaves out and the user should hear of.
pub(crate) fn build(
    architecture: &Architecture,
    weights: Weights,
    quantization: Option<Quantization>,
) -> Result<(Graph, Vec<String>)> {
    let model = &architecture.outline;
    let mut builder = Builder {
        graph: Graph::new("decoder"),
        weights,
        quantization,
        hidden: model.hidden,
        inputs_first: model.names.inputs_first,
    };
    let mut input = |name, tokens| {
        builder.graph.add_input(
            name,
            TensorType::new(DataType::I64, [Dim::named(BATCH), Dim::named(tokens)]),
        )
    };
    let ids = input(names::INPUT_IDS, NEW_TOKENS);
    let mask = input(names::ATTENTION_MASK, ALL_TOKENS);
    let positions = input(names::POSITION_IDS, NEW_TOKENS);

    let rotaries = architecture.rotaries.iter().enumerate();
    let angles: Vec<_> = rotaries
        .map(|(index, rotary)| rotary.angles(&mut builder, &format!("rotary.{index}"), positions))
        .collect();
    let mask = builder.mask(ids, mask);

    let table = token_table(&mut builder, model)?;
    let embedded = embed(&mut builder, model, table, ids, positions)?;
    let depth = architecture.layers.len();
    let per_layer = model.per_layer.map(|tables| {
        tables.start(&mut builder, model.names.body, model.norm, [ids, embedded], depth)
    });
    let per_layer = per_layer.transpose()?;
    let mut stream = Stream::new(embedded);
    for (index, layer) in architecture.layers.iter().enumerate() {
        let module = format!("{}.{index}", model.in_body(model.names.layers));
        let place = Place { layer: &module, index, mask: &mask, angles: &angles };
        add_layer(&mut builder, model, layer, &place, &mut stream)?;
        if let Some(inputs) = &per_layer {
            inputs.add_branch(&mut builder, &place, &mut stream)?;
        }
        if let Some(name) = model.layer_scale {
            scale_stream(&mut builder, &format!("{module}.{name}"), &mut stream)?;
        }
    }
    head(&mut builder, model, stream, table)?;

    let Builder { weights, mut graph, .. } = builder;
    let left_out = weights.unused(model.names.root)?;
    // Clients take the first output for the logits.
    let mut outputs = graph.outputs().to_vec();
    outputs.rotate_right(1);
    graph.set_outputs(outputs);
    graph.prune();
    Ok((graph, left_out))
}

fn token_table(builder: &mut Builder, model: &Outline) -> Result<ValueId> {
    let name = format!("{}.weight", model.in_body(model.names.tokens));
    let head = format!("{HEAD}.weight");
    // A tied checkpoint may keep its one table under either name, or under both.
    let stored_as = if model.tied && !builder.weights.has(&name) && builder.weights.has(&head) {
        &head
    } else {
        &name
    };
    let stored = builder.weights.floats(stored_as, &[model.vocabulary, model.table_width()])?;
    if model.tied {
        builder.weights.ignore(&head);
    }
    Ok(builder.graph.constant(&name, as_float(stored, 0.0)?))
}

fn embed(
    builder: &mut Builder,
    model: &Outline,
    table: ValueId,
    ids: ValueId,
    positions: ValueId,
) -> Result<ValueId> {
    let name = model.in_body(model.names.tokens);
    let mut x = builder.graph.op("Gather", &name, [table, ids], []);
    if let Some(scale) = model.embedding_scale {
        x = builder.with_constant("Mul", &format!("{name}/scale"), x, Tensor::scalar(scale));
    }
    if let Some(width) = model.narrow_embedding {
        x = builder.linear(&model.in_body("project_in"), x, [width, model.hidden], false)?;
    }
    let Some(learned) = &model.learned_positions else { return Ok(x) };
    let name = model.in_body(learned.name);
    let table = builder.parameter(
        &format!("{name}.weight"),
        &[learned.count + learned.offset, model.hidden],
        0.0,
    )?;
    let rows = match learned.offset {
        0 => positions,
        offset => builder.with_constant(
            "Add",
            &format!("{name}/offset"),
            positions,
            Tensor::scalar(offset as i64),
        ),
    };
    let found = builder.graph.op("Gather", &name, [table, rows], []);
    Ok(builder.graph.op("Add", &format!("{name}/add"), [x, found], []))
}

fn add_layer(
    builder: &mut Builder,
    model: &Outline,
    layer: &Layer,
    place: &Place,
    stream: &mut Stream,
) -> Result<()> {
    let (module, names) = (place.layer, &model.names);
    let (after_mixer, after_feed_forward) = match model.placement {
        Placement::Around { after_mixer, after_feed_forward } => {
            (Some(after_mixer), Some(after_feed_forward))
        }
        Placement::Before | Placement::After => (None, None),
    };
    branch(builder, model, module, names.mixer_norm, after_mixer, stream, |builder, x, _| {
        layer.mixer.build(builder, place, x)
    })?;
    branch(
        builder,
        model,
        module,
        names.feed_forward_norm,
        after_feed_forward,
        stream,
        |builder, x, sum| {
            let output = layer.feed_forward.build(builder, module, x)?;
            let Some(beside) = &layer.beside else { return Ok(output) };
            let second = beside.build(builder, module, sum)?;
            Ok(builder.graph.op("Add", &format!("{module}/feed_forwards"), [output, second], []))
        },
    )
}

fn scale_stream(builder: &mut Builder, name: &str, stream: &mut Stream) -> Result<()> {
    let (sum, factor) = (stream.settle(builder, name), builder.parameter(name, &[1], 0.0)?);
    stream.sum = builder.graph.op("Mul", name, [sum, factor], []);
    Ok(())
}

/// One residual branch with its norms. `body` is given what it reads, and the stream before any norm.
fn branch(
    builder: &mut Builder,
    model: &Outline,
    layer: &str,
    norm: &str,
    output_norm: Option<&str>,
    stream: &mut Stream,
    body: impl FnOnce(&mut Builder, ValueId, ValueId) -> Result<ValueId>,
) -> Result<()> {
    let norm = format!("{layer}.{norm}");
    if let Placement::After = model.placement {
        stream.pending = Some(body(builder, stream.sum, stream.sum)?);
        stream.sum = model.norm.normalize_stream(builder, &norm, stream, false)?;
        return Ok(());
    }
    let x = model.norm.normalize_stream(builder, &norm, stream, true)?;
    let output = body(builder, x, stream.sum)?;
    stream.pending = Some(match output_norm {
        Some(name) => {
            model.norm.normalize(builder, &format!("{layer}.{name}"), output, model.hidden)?
        }
        None => output,
    });
    Ok(())
}

fn head(builder: &mut Builder, model: &Outline, mut stream: Stream, table: ValueId) -> Result<()> {
    let name = model.in_body(model.names.final_norm);
    let mut x = match model.final_norm {
        true => model.norm.normalize_stream(builder, &name, &mut stream, false)?,
        false => stream.settle(builder, &name),
    };
    let gain = builder.graph.find_value(&format!("{name}.weight"));
    if let Some((scale, gain)) = model.logit_scale.zip(gain) {
        builder.edit_parameter(gain, move |gain| gain * scale)?;
    }
    x = keep_last(builder, x);
    if let Some(width) = model.narrow_embedding {
        x = builder.linear(&model.in_body("project_out"), x, [model.hidden, width], false)?;
    }
    let mut logits = if model.tied {
        let order = ("perm", Attribute::Ints(vec![1, 0]));
        let weight = builder.graph.op("Transpose", &format!("{HEAD}/transpose"), [table], [order]);
        builder.graph.op("MatMul", HEAD, [x, weight], [])
    } else {
        builder.linear(HEAD, x, [model.table_width(), model.vocabulary], false)?
    };
    if let Some(cap) = model.logit_cap {
        logits = builder.with_constant("Div", "logit_cap/shrink", logits, Tensor::scalar(cap));
        logits = builder.graph.op("Tanh", "logit_cap/tanh", [logits], []);
        logits = builder.with_constant("Mul", "logit_cap", logits, Tensor::scalar(cap));
    }
    let shape = [Dim::named(BATCH), Dim::named(NEW_TOKENS), Dim::Fixed(model.vocabulary)];
    Ok(builder.graph.add_output(logits, names::LOGITS, TensorType::new(DataType::F32, shape))?)
}

/// The last `num_logits_to_keep` tokens. Its default of 0 keeps all, so clients may leave it out.
fn keep_last(builder: &mut Builder, x: ValueId) -> ValueId {
    let count =
        builder.graph.add_input(names::NUM_LOGITS_TO_KEEP, TensorType::new(DataType::I64, []));
    builder.graph.set_initializer(count, Tensor::scalar(0i64));
    let start = builder.with_constant("Mul", "keep_last/start", count, Tensor::vector([-1i64]));
    let end = builder.graph.constant("keep_last/end", Tensor::vector([i64::MAX]));
    let axis = builder.graph.constant("keep_last/axis", Tensor::vector([1i64]));
    builder.graph.op("Slice", "keep_last", [x, start, end, axis], [])
}
