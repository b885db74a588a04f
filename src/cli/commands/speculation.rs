//! The flags that ask for speculative decoding.

use crate::Speculation;

#[derive(clap::Args)]
#[command(next_help_heading = "Speculative decoding")]
pub struct SpeculationArgs {
    /// Guess tokens from n-grams of the context, and check several in one pass
    #[arg(long)]
    speculate: bool,
    /// Also guess with this smaller model, which needs the same tokenizer; implies --speculate
    #[arg(long, value_name = "MODEL")]
    draft: Option<String>,
}

impl SpeculationArgs {
    pub fn request(&self) -> Option<Speculation> {
        self.draft.clone().map(Speculation::Draft).or(self.speculate.then_some(Speculation::Ngrams))
    }
}
