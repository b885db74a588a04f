//! Gemma 4's per-layer embeddings: each token brings a small vector for every layer, which a third
//! branch of that layer gates and adds to the stream.

use std::f32::consts::FRAC_1_SQRT_2;

use ortq_graph::{Tensor, ValueId};

use crate::activation::Activation;
use crate::builder::{Builder, as_float};
use crate::checkpoint::Stored;
use crate::error::Result;
use crate::layer::{Place, Size};
use crate::norm::{Norm, Stream};

/// In the model's body: the table, the projection of the token's usual embedding, and its norm.
pub(crate) const MODULES: [&str; 3] =
    ["embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"];

#[derive(Clone, Copy)]
pub(crate) struct PerLayerEmbeddings {
    pub vocabulary: usize,
    /// Of one layer's vector.
    pub width: usize,
    pub activation: Activation,
}

/// What the layers' branches read.
pub(crate) struct PerLayerInputs {
    embeddings: PerLayerEmbeddings,
    norm: Norm,
    ids: ValueId,
    /// All layers' tables, side by side.
    tables: Stored,
    /// For each layer, the part that comes from the token's usual embedding.
    projected: Vec<ValueId>,
}

impl PerLayerEmbeddings {
    pub fn size(self, hidden: usize, depth: usize) -> Size {
        let rows = self.vocabulary + 3 * hidden;
        Size { parameters: depth as f64 * self.width as f64 * rows as f64, widest: self.width }
    }

    pub fn start(
        self,
        builder: &mut Builder,
        body: &str,
        norm: Norm,
        [ids, embedded]: [ValueId; 2],
        depth: usize,
    ) -> Result<PerLayerInputs> {
        let [table, projection, norm_name] = MODULES.map(|module| format!("{body}.{module}"));
        let (hidden, all) = (builder.hidden, depth * self.width);
        let tables = builder.weights.floats(&format!("{table}.weight"), &[self.vocabulary, all])?;
        let x = builder.linear(&projection, embedded, [hidden, all], false)?;
        let shrink = Tensor::scalar((hidden as f32).sqrt().recip());
        let x = builder.with_constant("Mul", &format!("{projection}/scale"), x, shrink);
        let x = norm.normalize_heads(builder, &norm_name, x, [depth, self.width])?;
        let x = builder.with_constant(
            "Mul",
            &format!("{norm_name}/share"),
            x,
            Tensor::scalar(FRAC_1_SQRT_2),
        );
        let projected =
            builder.split(&format!("{projection}/split"), x, &vec![self.width; depth])?;
        Ok(PerLayerInputs { embeddings: self, norm, ids, tables, projected })
    }
}

impl PerLayerInputs {
    /// Each layer gets a table of its own: together they are half of the model, too much to hold at once.
    fn of_layer(&self, builder: &mut Builder, place: &Place) -> Result<ValueId> {
        let name = format!("{}.{}", place.layer, MODULES[0]);
        let table = as_float(self.tables.part(1, place.index, self.projected.len()), 0.0)?;
        let table = builder.graph.constant(&format!("{name}.weight"), table);
        let rows = builder.graph.op("Gather", &name, [table, self.ids], []);
        let scale = Tensor::scalar((self.embeddings.width as f32).sqrt() * FRAC_1_SQRT_2);
        let rows = builder.with_constant("Mul", &format!("{name}/scale"), rows, scale);
        Ok(builder.graph.op("Add", &format!("{name}/add"), [rows, self.projected[place.index]], []))
    }

    pub fn add_branch(
        &self,
        builder: &mut Builder,
        place: &Place,
        stream: &mut Stream,
    ) -> Result<()> {
        let PerLayerEmbeddings { width, activation, .. } = self.embeddings;
        let (hidden, name) = (builder.hidden, |module: &str| format!("{}.{module}", place.layer));
        let gate_name = name("per_layer_input_gate");
        let x = stream.settle(builder, &gate_name);
        let gate = builder.linear(&gate_name, x, [hidden, width], false)?;
        let gate = activation.apply(&mut builder.graph, &format!("{gate_name}/activation"), gate);
        let input = self.of_layer(builder, place)?;
        let y = builder.graph.op("Mul", &format!("{gate_name}/gate"), [gate, input], []);
        let y = builder.linear(&name("per_layer_projection"), y, [width, hidden], false)?;
        stream.pending =
            Some(self.norm.normalize(builder, &name("post_per_layer_input_norm"), y, hidden)?);
        Ok(())
    }
}
