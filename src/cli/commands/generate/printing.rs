//! Replies on stdout, and how they ended on stderr.

use std::io::{self, IsTerminal, Write};
use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

use crate::cli::terminal::Terminal;
use crate::{Generation, GenerationSettings, Reply};

/// A reply as `--json` gives it.
#[derive(Serialize)]
pub struct Printed {
    #[serde(flatten)]
    pub reply: Reply,
    /// Null unless tokens were drawn at random.
    seed: Option<u64>,
}

impl Printed {
    pub fn new(reply: Reply, settings: &GenerationSettings) -> Self {
        Self { reply, seed: settings.samples().then_some(settings.seed) }
    }

    /// Says on stderr how the reply ended.
    pub fn note(&self, terminal: &Terminal, pace: &str) {
        let Reply { token_ids, stop_reason, repetition, speculated, .. } = &self.reply;
        let seed = self.seed.map(|seed| format!(", seed {seed}")).unwrap_or_default();
        let guesses = speculated
            .map(|guesses| {
                format!(", {} of {} guesses accepted", guesses.accepted, guesses.guessed)
            })
            .unwrap_or_default();
        let plural = if token_ids.len() == 1 { "" } else { "s" };
        terminal.progress.note(&format!(
            "[{} token{plural}{pace}{guesses}{seed}; ended by {stop_reason}]",
            token_ids.len()
        ));
        if let Some(found) = repetition {
            terminal.progress.warn(&format!(
                "the reply loops from token {}, with a period of {}; try --repetition-penalty 1.1, or --stop-on-loop",
                found.start + 1,
                found.period
            ));
        }
    }
}

/// Writes the reply as it comes, unless the result is to be JSON.
pub fn stream(
    mut generation: Generation,
    settings: &GenerationSettings,
    terminal: &Terminal,
) -> Result<Printed> {
    let (mut first_token, mut line_open) = (None, false);
    let streamed = generation.try_for_each(|piece| {
        let text = piece?.text;
        first_token.get_or_insert_with(Instant::now);
        if !terminal.json && !text.is_empty() {
            line_open = true;
            write(&text)?;
        }
        anyhow::Ok(())
    });
    // Also before an error, which then starts a line of its own.
    if line_open || streamed.is_ok() && !terminal.json {
        write("\n")?;
    }
    streamed?;
    let printed = Printed::new(generation.finish()?, settings);
    let steps = printed.reply.token_ids.len().saturating_sub(1);
    let timed = first_token.filter(|_| steps > 0 && settings.num_beams == 1);
    let pace = timed
        .map(|start| format!(", {:.1} a second", steps as f64 / start.elapsed().as_secs_f64()));
    printed.note(terminal, &pace.unwrap_or_default());
    Ok(printed)
}

/// A pipe gets the text exactly. A terminal is shown control codes rather than obeying them.
pub fn write(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    let shown = if stdout.is_terminal() { &without_control_codes(text) } else { text };
    stdout.write_all(shown.as_bytes())?;
    stdout.flush()
}

fn without_control_codes(text: &str) -> String {
    let show = |c: char| {
        if c.is_control() && !"\n\t".contains(c) {
            c.escape_default().to_string()
        } else {
            c.into()
        }
    };
    text.chars().map(show).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_terminal_gets_line_breaks_and_tabs_but_no_escape_sequences() {
        assert_eq!(super::without_control_codes("é\n\t\u{1b}[2J\r"), "é\n\t\\u{1b}[2J\\r");
    }
}
