//! Speculative decoding, as a command asks for it.

use ortq_runtime::{Drafter, Error, Generator, SessionOptions};

use crate::context::Context;
use crate::error::Result;
use crate::runnable::Runnable;

/// Where the guesses of speculative decoding come from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// From n-grams of the prompt and the reply so far.
    Ngrams,
    /// From those, and from this smaller model: a folder, an `.onnx` file or a Hub id.
    Draft(String),
}

impl Speculation {
    /// Gives `generator` its [`Drafter`], and says whether it took it. A model that cannot
    /// speculate is no error: the context's observer is warned, and it decodes as usual.
    pub fn start(
        &self,
        generator: &mut Generator,
        options: &SessionOptions,
        context: &Context,
    ) -> Result<bool> {
        let drafter = match self {
            Self::Ngrams => Drafter::ngrams(),
            Self::Draft(model) => {
                let files = Runnable::find(model, context)?;
                let options = SessionOptions { profile: None, ..options.clone() };
                Drafter::open(&context.runtime(options.provider)?, &files.onnx, &options)?
            }
        };
        match generator.set_drafter(drafter) {
            Err(declined @ Error::CannotSpeculate(_)) => {
                context.progress.warn(&format!("{declined}; decoding a token a pass"));
                Ok(false)
            }
            other => Ok(other.map(|()| true)?),
        }
    }
}
