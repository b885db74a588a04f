//! An encoder's graph, loaded: from samples of token ids to its outputs.

use ndarray::{Array2, s};
use ortq_folder::{EncoderConfig, SentenceModule};
use ortq_graph::{DataType, Graph, Model, Signature, Tensor, TensorType, names};

use super::attention::adapt_encoder;
use super::batches;
use crate::session::Adapted;
use crate::task::{Feeder, mask, result_of};
use crate::{EncoderTask, Error, ModelFiles, Provider, Result, Runtime, Session, SessionOptions};

pub(super) struct Network {
    pub task: EncoderTask,
    /// The channels of a result, if the graph declares them.
    pub width: Option<usize>,
    session: Session,
    feeder: Feeder,
    result: String,
    /// For a graph that gives only its tokens' vectors.
    pooling: Option<Session>,
    padding: u32,
    token_budget: usize,
}

impl Network {
    pub fn open(runtime: &Runtime, files: &ModelFiles, options: &SessionOptions) -> Result<Self> {
        let config = EncoderConfig::read(&files.folder)?;
        let adapted = adapt_encoder(Model::load(&files.graph)?, config.max_tokens, options)?;
        let signature = Signature::of(&adapted.graph);
        let task = EncoderTask::of(&adapted.graph, Some(&files.folder))?;
        let Some((task, result)) = task.zip(result_of(&signature)) else {
            return Err(Error::NotAnEncoder(match signature.logits {
                Some(_) => "it predicts tokens, which `ortq generate` is for".to_owned(),
                None => format!(
                    "it has no output `{}` or `{}`",
                    names::LAST_HIDDEN_STATE,
                    names::LOGITS
                ),
            }));
        };
        let feeder = Feeder::new(&adapted.graph)?;
        let pooling = signature.unpooled().map(|_| pooling(runtime, files, &config)).transpose()?;
        Ok(Self {
            task,
            width: result.channels(),
            token_budget: if feeder.pads { batches::token_budget(options.provider) } else { 0 },
            session: Session::of(runtime, adapted, &files.graph, options)?,
            feeder,
            result: result.name.clone(),
            pooling,
            padding: config.padding_token.unwrap_or(0),
        })
    }

    pub fn fallback(&self) -> Option<&str> {
        self.session.fallback()
    }

    /// A matrix for each sample, with one row or with one for each of its tokens.
    pub fn run(&mut self, samples: &[&[u32]], prompt_length: usize) -> Result<Vec<Array2<f32>>> {
        let lengths: Vec<_> = samples.iter().map(|sample| sample.len()).collect();
        let mut results = vec![Array2::zeros((0, 0)); samples.len()];
        for indices in batches::by_length(&lengths, self.token_budget) {
            let batch: Vec<_> = indices.iter().map(|index| samples[*index]).collect();
            let output = self.pass(&batch, prompt_length)?;
            let by_token = matches!(
                self.task,
                EncoderTask::TokenClassification | EncoderTask::QuestionAnswering
            );
            let (matrix, stride) = (output.to_matrix()?, if by_token { batch[0].len() } else { 1 });
            if matrix.nrows() != batch.len() * stride || matrix.is_empty() {
                let reason = format!("`{}` is {output:?} for {} texts", self.result, batch.len());
                return Err(Error::NotAnEncoder(reason));
            }
            for (row, index) in indices.into_iter().enumerate() {
                let rows = row * stride..row * stride + stride.min(lengths[index]);
                results[index] = matrix.slice(s![rows, ..]).to_owned();
            }
        }
        Ok(results)
    }

    fn pass(&mut self, batch: &[&[u32]], prompt_length: usize) -> Result<Tensor> {
        let feeds = self.feeder.feeds(batch, self.padding, prompt_length)?;
        let outputs = self.session.run(&feeds)?;
        if self.task == EncoderTask::QuestionAnswering {
            return stack_answer_logits(&outputs);
        }
        let output = find_output(&outputs, &self.result)?;
        let Some(pooling) = &mut self.pooling else { return Ok(output) };
        let (dims, shown) = mask(batch);
        let feeds = [
            (names::LAST_HIDDEN_STATE, Tensor::from_values(output.dims(), output.to_f32()?)?),
            (names::ATTENTION_MASK, Tensor::from_values(dims, shown)?),
            (names::PROMPT_LENGTH, Tensor::scalar(prompt_length as i64)),
        ];
        let outputs = pooling.run(&feeds.map(|(name, tensor)| (name.to_owned(), tensor)))?;
        find_output(&outputs, names::SENTENCE_EMBEDDING)
    }
}

fn find_output(outputs: &[(String, Tensor)], name: &str) -> Result<Tensor> {
    let output = outputs.iter().find(|(output_name, _)| output_name == name);
    output
        .map(|(_, tensor)| tensor.clone())
        .ok_or_else(|| Error::run(format!("it gave no `{name}`")))
}

/// A row for each token, with its start logit and its end logit.
fn stack_answer_logits(outputs: &[(String, Tensor)]) -> Result<Tensor> {
    let starts = find_output(outputs, names::START_LOGITS)?.to_f32()?;
    let ends = find_output(outputs, names::END_LOGITS)?.to_f32()?;
    let rows: Vec<_> = starts.into_iter().zip(ends).map(<[f32; 2]>::from).collect();
    Ok(Tensor::from_array(Array2::from(rows)))
}

/// A graph of its own, since the model's may be of any opset, and already quantized.
fn pooling(runtime: &Runtime, files: &ModelFiles, config: &EncoderConfig) -> Result<Session> {
    let mut graph = Graph::new("pooling");
    let hidden = graph.add_input(names::LAST_HIDDEN_STATE, TensorType::any_shape(DataType::F32));
    graph.add_input(names::ATTENTION_MASK, TensorType::any_shape(DataType::I64));
    let module = config.pooling.clone().unwrap_or_default();
    let mut pooled = graph.pool(hidden, &module.modes, module.include_prompt)?;
    for module in &config.after_pooling {
        let (directory, kind) = match module {
            SentenceModule::Dense(dense) => (&dense.folder, "dense layer"),
            SentenceModule::LayerNorm(norm) => (&norm.directory, "layer norm"),
            SentenceModule::Normalize => {
                pooled = graph.unit_length(pooled);
                continue;
            }
        };
        let reason = format!("the graph lacks this {kind}; `ortq export` writes one that has it");
        return Err(Error::file(directory, reason));
    }
    graph.add_embedding_output(pooled, None)?;
    let options =
        SessionOptions { threads: Some(1), provider: Provider::Cpu, ..Default::default() };
    Session::of(runtime, Adapted::in_memory(Model::new(graph)), &files.graph, &options)
}
