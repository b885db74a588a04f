//! Builds the nodes that turn the vectors of a text's tokens into one vector.

use crate::{
    Attribute, DataType, Dim, Error, Graph, Result, Role, Signature, Tensor, TensorType, ValueId,
    names,
};

/// What sentence-transformers divides by at least, in pooling and in normalizing.
const SMALLEST_COUNT: f32 = 1e-9;
const SMALLEST_LENGTH: f32 = 1e-12;

impl Graph {
    /// Pools `[batch, tokens, channels]` over the tokens that the graph's mask shows, with padding
    /// on either side. `modes` are sentence-transformers' names, and their results are joined.
    ///
    /// Unless `include_prompt`, the graph gains the optional input [`names::PROMPT_LENGTH`].
    pub fn pool(
        &mut self,
        hidden: ValueId,
        modes: &[String],
        include_prompt: bool,
    ) -> Result<ValueId> {
        let mask = self.find_pooling_input(Role::Mask, names::ATTENTION_MASK)?;
        let mut steps = Steps { graph: self };
        let visible = steps.float(mask);
        let places = steps.running_sum(visible, false);
        let mut counted = visible;
        if !include_prompt {
            let scalar = TensorType::new(DataType::I64, []);
            let length = steps.graph.add_input(names::PROMPT_LENGTH, scalar);
            steps.graph.set_initializer(length, Tensor::scalar(0i64));
            let length = steps.float(length);
            let is_after = steps.op("Greater", [places, length]);
            let is_after = steps.float(is_after);
            counted = steps.op("Mul", [visible, is_after]);
        }
        let parts = modes.iter().map(|mode| steps.pooled(mode, hidden, counted, places));
        Ok(match parts.collect::<Result<Vec<_>>>()?.as_slice() {
            [only] => *only,
            parts => {
                self.op("Concat", "pooling/join", parts.to_vec(), [("axis", Attribute::Int(-1))])
            }
        })
    }

    /// The vector of each text's last token whose id is not `padding_token`, or of its first if
    /// there is none. That is what a decoder's classification head reads in transformers.
    pub fn pool_last_token(
        &mut self,
        hidden: ValueId,
        padding_token: Option<u32>,
    ) -> Result<ValueId> {
        let mask = self.find_pooling_input(Role::Mask, names::ATTENTION_MASK)?;
        let ids = self.find_pooling_input(Role::Ids, names::INPUT_IDS)?;
        let mut steps = Steps { graph: self };
        let visible = steps.float(mask);
        let counts = steps.running_sum(visible, false);
        let positions = steps.op("Mul", [counts, visible]);
        let mut candidates = positions;
        if let Some(padding_token) = padding_token {
            let is_padding = steps.with("Equal", ids, Tensor::scalar(i64::from(padding_token)));
            let is_text = steps.op("Not", [is_padding]);
            let is_text = steps.float(is_text);
            candidates = steps.op("Mul", [positions, is_text]);
        }
        let last = steps.reduce("ReduceMax", candidates, true);
        let last = steps.with("Max", last, Tensor::scalar(1f32));
        let is_last = steps.op("Equal", [positions, last]);
        let weights = steps.float(is_last);
        Ok(steps.sum_weighted(hidden, weights))
    }

    fn find_pooling_input(&self, role: Role, name: &str) -> Result<ValueId> {
        let input = Signature::of(self).input(role).map(|port| port.value);
        input.ok_or_else(|| Error::Unsupported(format!("pooling needs `{name}`")))
    }

    /// Scales each row of a matrix to a length of 1.
    pub fn unit_length(&mut self, rows: ValueId) -> ValueId {
        let mut steps = Steps { graph: self };
        let length = steps.reduce("ReduceL2", rows, true);
        let length = steps.with("Max", length, Tensor::scalar(SMALLEST_LENGTH));
        steps.op("Div", [rows, length])
    }

    /// Gives out `[batch, channels]` as [`names::SENTENCE_EMBEDDING`].
    pub fn add_embedding_output(&mut self, pooled: ValueId, width: Option<usize>) -> Result<()> {
        let shape = [Dim::named("batch_size"), width.map_or(Dim::Unknown, Dim::Fixed)];
        self.add_output(pooled, names::SENTENCE_EMBEDDING, TensorType::new(DataType::F32, shape))
    }
}

/// Adds nodes that are named for what they do.
struct Steps<'a> {
    graph: &'a mut Graph,
}

impl Steps<'_> {
    /// `counted` is 1 or 0 for each token, and `places` numbers the tokens of a text from 1.
    fn pooled(
        &mut self,
        mode: &str,
        hidden: ValueId,
        counted: ValueId,
        places: ValueId,
    ) -> Result<ValueId> {
        let weights = match mode {
            "cls" | "lasttoken" => {
                let order = self.running_sum(counted, mode == "lasttoken");
                let is_first = self.with("Equal", order, Tensor::scalar(1f32));
                let is_first = self.float(is_first);
                self.op("Mul", [is_first, counted])
            }
            "mean" => self.shares(counted, false),
            "mean_sqrt_len_tokens" => self.shares(counted, true),
            "weightedmean" => {
                let weights = self.op("Mul", [counted, places]);
                self.shares(weights, false)
            }
            "max" => {
                let column = self.with("Unsqueeze", counted, Tensor::vector([-1i64]));
                let is_counted = self.with("Greater", column, Tensor::scalar(0f32));
                let lowest = self.graph.constant("pooling/lowest", Tensor::scalar(f32::MIN));
                let shown = self.op("Where", [is_counted, hidden, lowest]);
                return Ok(self.reduce("ReduceMax", shown, false));
            }
            other => return Err(Error::Unsupported(format!("there is no pooling mode {other:?}"))),
        };
        Ok(self.sum_weighted(hidden, weights))
    }

    fn sum_weighted(&mut self, hidden: ValueId, weights: ValueId) -> ValueId {
        let column = self.with("Unsqueeze", weights, Tensor::vector([-1i64]));
        let weighted = self.op("Mul", [hidden, column]);
        self.reduce("ReduceSum", weighted, false)
    }

    /// Each row over its sum, or over the root of that.
    fn shares(&mut self, weights: ValueId, by_root: bool) -> ValueId {
        let total = self.reduce("ReduceSum", weights, true);
        let total = self.with("Max", total, Tensor::scalar(SMALLEST_COUNT));
        let total = if by_root { self.op("Sqrt", [total]) } else { total };
        self.op("Div", [weights, total])
    }

    fn op<const N: usize>(&mut self, op_type: &str, inputs: [ValueId; N]) -> ValueId {
        self.graph.op(op_type, &format!("pooling/{op_type}"), inputs, [])
    }

    fn with(&mut self, op_type: &str, x: ValueId, constant: Tensor) -> ValueId {
        let constant = self.graph.constant("pooling/constant", constant);
        self.op(op_type, [x, constant])
    }

    fn float(&mut self, x: ValueId) -> ValueId {
        let to = ("to", Attribute::Int(DataType::F32.0.into()));
        self.graph.op("Cast", "pooling/Cast", [x], [to])
    }

    fn running_sum(&mut self, x: ValueId, from_the_end: bool) -> ValueId {
        let axis = self.graph.constant("pooling/axis", Tensor::scalar(1i64));
        let direction = ("reverse", Attribute::Int(from_the_end.into()));
        self.graph.op("CumSum", "pooling/CumSum", [x, axis], [direction])
    }

    /// Over the second axis.
    fn reduce(&mut self, op_type: &str, x: ValueId, keeps_axis: bool) -> ValueId {
        let axes = self.graph.constant("pooling/axes", Tensor::vector([1i64]));
        let keep = ("keepdims", Attribute::Int(keeps_axis.into()));
        self.graph.op(op_type, &format!("pooling/{op_type}"), [x, axes], [keep])
    }
}
