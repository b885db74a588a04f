//! What a model is for, which decides how it is fed and how two versions of it are compared.

mod contract;
mod encoder_feeds;
mod encoder_task;
mod encoding;
mod text_generation;

use std::path::Path;

use ortq_graph::Graph;

use crate::Result;
use crate::decoder::not_a_decoder;
pub use contract::Task;
pub use encoder_feeds::SECOND_TEXT;
pub(crate) use encoder_feeds::{Feeder, mask};
pub use encoder_task::EncoderTask;
pub(crate) use encoder_task::result_of;

/// Gives the task if the graph, with the model folder that it came from, is of its kind.
type Recognizer = for<'a> fn(&'a Graph, Option<&'a Path>) -> Option<Box<dyn Task + 'a>>;

/// Tried in order. Text generation takes any graph that gives logits, so it stays last.
const TASKS: &[Recognizer] = &[encoding::recognize, text_generation::recognize];

/// The task of `graph`, found from its inputs and outputs. It reads no weights, so it is cheap.
///
/// `folder` holds the model's config. That is needed only to tell [classifiers](EncoderTask::of)
/// apart, and by [`Task::feeds`] where the graph leaves the sizes of its state symbolic.
pub fn find_task<'a>(graph: &'a Graph, folder: Option<&'a Path>) -> Result<Box<dyn Task + 'a>> {
    TASKS.iter().find_map(|recognize| recognize(graph, folder)).ok_or_else(|| not_a_decoder(graph))
}
