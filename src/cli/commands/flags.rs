//! A job from command-line flags, by way of the keys that a job file would hold.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::{Error, Job};

/// The model, and the text to calibrate it on.
#[derive(clap::Args)]
pub struct DataFlags {
    /// A Hub id, a folder (safetensors or ONNX) or an .onnx file
    model: String,
    /// Calibration text: a file, a folder, a glob, a Hub data set as ID[:CONFIG[:SPLIT]], or `builtin`. Repeat to mix sources [default: builtin]
    #[arg(long, value_name = "SRC")]
    data: Vec<String>,
    /// The column of the data that holds the text [default: recognised from the rows]
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    /// Builds each row's text from its columns, as in "Q: {question} A: {answer}"
    #[arg(long, value_name = "TEXT", conflicts_with = "column")]
    template: Option<String>,
    /// How many samples to calibrate on [default: 32]
    #[arg(long, value_name = "N")]
    samples: Option<usize>,
    /// The most tokens in a sample [default: 512]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Seeds the choice of samples
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Where the model runs: cpu or cuda [default: cpu]
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
}

#[derive(clap::Args)]
pub struct JobFlags {
    #[command(flatten)]
    data: DataFlags,
    /// Calibrate from a file that `ortq calibrate` wrote
    #[arg(long, value_name = "FILE", conflicts_with_all = ["data", "samples"])]
    stats: Option<PathBuf>,
    /// Quantize an encoder whose head cannot be kept, such as a masked language model, as an embedder
    #[arg(long)]
    as_embedder: bool,
    /// w8a8, minmax, w8 or w4 [default: w8a8]
    #[arg(long, value_name = "P")]
    preset: Option<String>,
    /// portable, arm64, x86-vnni or cuda [default: portable]
    #[arg(long, value_name = "T")]
    target: Option<String>,
    /// Leave the nodes whose names match in float. Repeatable
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Leave the nodes of this operator type in float, such as Gather. Repeatable
    #[arg(long, value_name = "TYPE")]
    exclude_op: Vec<String>,
    /// Exit with 3 if the KL from the float model, or an encoder's error, is over this [default: the preset's]
    #[arg(long, visible_alias = "max-error", value_name = "X", value_parser = finite)]
    max_kl: Option<f64>,
    #[command(flatten)]
    task: TaskFlags,
    /// Set any key of a job file, such as gate.tokens=1024. Repeatable; wins over other flags
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

#[derive(clap::Args)]
pub struct TaskFlags {
    /// Score float and quantized on your own rows with their answers: JSON Lines, JSON, CSV or Parquet
    #[arg(long, value_name = "FILE")]
    pub task: Option<PathBuf>,
    /// Exit with 3 unless the rows rule out a drop in task score over this share of them [default: a drop over 0.03 fails, unless chance could explain it]
    #[arg(long, value_name = "X", value_parser = finite)]
    pub max_task_drop: Option<f64>,
}

impl DataFlags {
    pub fn job(&self) -> Result<Job, Error> {
        Job::from_keys(&self.keys(), &[])
    }

    fn keys(&self) -> Value {
        let data = (!self.data.is_empty()).then_some(&self.data);
        json!({
            "model": self.model,
            "provider": self.provider,
            "calibration": {
                "data": data,
                "column": self.column,
                "template": self.template,
                "samples": self.samples,
                "max_tokens": self.max_tokens,
                "seed": self.seed,
            },
        })
    }
}

impl JobFlags {
    pub fn job(&self) -> Result<Job, Error> {
        let mut keys = self.data.keys();
        if self.as_embedder {
            keys["as_embedder"] = json!(true);
        }
        keys["preset"] = json!(self.preset);
        keys["target"] = json!(self.target);
        keys["exclude"] = json!(self.exclude);
        keys["exclude_ops"] = json!(self.exclude_op);
        let task = self.task.task.as_ref().map(|file| file.to_string_lossy());
        keys["gate"] =
            json!({"max_kl": self.max_kl, "task": task, "max_task_drop": self.task.max_task_drop});
        let mut job = Job::from_keys(&keys, &self.set)?;
        job.stats = job.stats.or_else(|| self.stats.clone());
        Ok(job)
    }
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("expected a finite number")
}
