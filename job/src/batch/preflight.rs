//! The checks of a job that need no weights from the Hub and run no model, for a dry run.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use ortq_calibrate::{Drawn, Origin, Statistics};
use ortq_export::Dimensions;
use ortq_folder::{Config, EncoderConfig};
use ortq_graph::{Graph, find_sites};
use ortq_runtime::EncoderTask;

use crate::context::Context;
use crate::model_kind::check_model_kind;
use crate::request::{Job, is_rereadable};
use crate::source::{self, Companions, PREQUANTIZED_ERROR};
use crate::{hub, pipeline};

/// What is known of a model before its job runs.
pub struct InspectedModel {
    /// `None` for a Hub repository of which only the ONNX graph can be used.
    pub dimensions: Option<Dimensions>,
    /// Holds the tokenizer.
    directory: PathBuf,
    /// `None` if only the weights could tell. `Some(None)` is a language model.
    task: Option<Option<EncoderTask>>,
    /// The float graph of a local model, with its weights unread.
    graph: Option<Graph>,
}

impl InspectedModel {
    /// Fails as the job would on this model.
    pub fn read(job: &Job, context: &Context) -> Result<Self> {
        let (model, base) = (job.model.as_str(), job.base.as_deref().or(context.base()));
        let is_adapter = Path::new(model).join(ortq_folder::ADAPTER_FILE).exists();
        if is_adapter || hub::model_id(model, Path::new("")).is_some() {
            let companions = Companions::find(model, base, &context.progress)?;
            if !companions.is_local {
                return Self::from_config(model, companions, context);
            }
        }
        let source = source::resolve(model, base, &context.progress)?;
        let graph = source.load_for_quantizing()?.graph;
        let dimensions = match source.onnx {
            Some(_) => measure_graph(&graph),
            None => ortq_export::dimensions(source.folders()[0])?,
        };
        let task = Some(EncoderTask::of(&graph, Some(&source.folder))?);
        source.check_head(task.flatten(), job.as_embedder)?;
        // An adapter's merged directory is removed with `source`.
        let directory = match is_adapter {
            true => Companions::find(model, base, &context.progress)?.tokenizer,
            false => source.folder,
        };
        Ok(Self { dimensions: Some(dimensions), directory, task, graph: Some(graph) })
    }

    fn from_config(model: &str, companions: Companions, context: &Context) -> Result<Self> {
        let Companions { config, tokenizer, .. } = companions;
        let has_graph = || {
            let id = hub::model_id(model, Path::new(""));
            id.map_or(Ok(false), |id| hub::has_graph(&id, &context.progress))
        };
        check_model_kind(&config, None)?;
        let dimensions = match ortq_export::check_config(&config) {
            Ok(()) if ortq_export::is_prequantized(&config) => bail!(PREQUANTIZED_ERROR),
            Ok(()) => Some(ortq_export::dimensions(&config)?),
            Err(_) if has_graph()? => None,
            Err(error) => return Err(error.into()),
        };
        let task = is_language_model(&config)?.then_some(None);
        Ok(Self { dimensions, directory: tokenizer, task, graph: None })
    }

    /// Fails as the job would on its exclusions.
    pub fn check_settings(&self, job: &Job) -> Result<()> {
        let check = |graph| ortq_quantize::check_exclusions(graph, &job.quantization);
        Ok(self.graph.iter().try_for_each(check)?)
    }

    /// Fails as the job would on its data and its task. `None` if the samples cannot be drawn yet.
    pub fn read_data(&self, job: &Job, context: &Context) -> Result<Option<Drawn>> {
        let task_file = job.gate.task.as_deref().filter(|file| is_rereadable(file));
        if let Some((file, task)) = task_file.zip(self.task) {
            crate::task::read(file, &self.directory, task)?;
        }
        let statistics = job.stats.as_deref().map(Statistics::load).transpose()?;
        let mut sources = job.calibration.data.iter().chain(&job.gate.data);
        if !job.has_rereadable_data()
            || sources.any(|source| matches!(source.origin, Origin::Hub(_)))
        {
            return Ok(None);
        }
        let model = (self.directory.as_path(), self.task.flatten());
        match pipeline::draw(model, job, statistics.as_ref(), &context.progress.cancel) {
            // An encoder may accept rows that a language model does not.
            Err(_) if self.task.is_none() => Ok(None),
            drawn => drawn.map(Some),
        }
    }
}

fn is_language_model(directory: &Path) -> Result<bool> {
    let config = Config::read(directory)?;
    let architectures: Vec<String> = config.fields().get("architectures")?.unwrap_or_default();
    let suffixes = ["ForCausalLM", "LMHeadModel", "ForConditionalGeneration"];
    let predicts_tokens = |name: &String| suffixes.iter().any(|suffix| name.ends_with(suffix));
    Ok(architectures.iter().any(predicts_tokens) && !EncoderConfig::is_pooled(directory)?)
}

/// The head is taken to be the largest linear layer.
fn measure_graph(graph: &Graph) -> Dimensions {
    let sites = find_sites(graph);
    let layers = || sites.iter().flat_map(|site| &site.products);
    let head = layers().max_by_key(|layer| layer.inputs.saturating_mul(layer.outputs));
    let (hidden, vocabulary) = head.map_or((0, 0), |head| (head.inputs, head.outputs));
    let widest = layers().map(|layer| layer.inputs).max().unwrap_or(0);
    let parameters = graph.weight_bytes() as f64 / size_of::<f32>() as f64;
    Dimensions { parameters, hidden, vocabulary, widest }
}
