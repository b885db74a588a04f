//! Draws calibration samples, and the separate text on which the result is judged.

mod builtin;
mod columns;
mod drawn;
mod encoder;
mod pool;
mod rare;
mod scoring;
mod settings;
mod top_up;
mod windows;

use std::collections::HashSet;

pub use drawn::{Drawn, SourceWindows};
pub use encoder::{draw_texts, scoring_texts};
use ortq_data::Selector;
use ortq_runtime::{CancelToken, Tokenizer};
use pool::{Key, Passage, Pool};
pub use rare::{random_starts, rare_inputs};
pub use scoring::scoring_windows;
pub use settings::{CalibrationSettings, GateText};
use top_up::top_up;
use windows::Encoder;

use crate::data_error::{DataError, Result};
use crate::source::Source;

/// The most rows of one source that the gate reads.
const GATE_ROWS: usize = 128;

/// Draws the samples, from each source by its weight, and the gate's text.
pub fn draw(
    settings: &CalibrationSettings,
    gate: GateText,
    tokenizer: &Tokenizer,
) -> Result<Drawn> {
    draw_until(settings, gate, tokenizer, None, &CancelToken::new())
}

/// As [`draw`], or with `seen` as [`draw_unseen`]. Reading the data fails once `cancel` is set.
pub fn draw_until(
    settings: &CalibrationSettings,
    gate: GateText,
    tokenizer: &Tokenizer,
    seen: Option<&[Vec<u32>]>,
    cancel: &CancelToken,
) -> Result<Drawn> {
    let mut drawing = Drawing::new(settings, tokenizer, seen.unwrap_or_default(), cancel)?;
    if seen.is_some() {
        let pools = if gate.data.is_empty() { drawing.calibration_pools()? } else { Vec::new() };
        drawing.choose_gate(gate, &pools)?;
        return Ok(drawing.drawn);
    }
    let mut pools = drawing.calibration_pools()?;
    drawing.choose_gate(gate, &pools)?;
    let held_out: usize = pools.iter_mut().map(|pool| pool.remove(&drawing.held_out)).sum();
    let Drawing { encoder, mut drawn, .. } = drawing;
    drawn.samples = encoder.samples(&pools, settings.samples, settings.max_tokens)?;

    // Different rows can still begin alike for a whole window.
    for source in &mut drawn.gate {
        source.windows.retain(|window| !repeats(window, &drawn.samples));
    }
    drawn.gate.retain(|source| !source.windows.is_empty());
    if drawn.samples.is_empty() || drawn.gate.is_empty() {
        return Err(DataError::NothingUnseen);
    }
    drawn.warnings.extend(shortage(settings, &drawn.samples, held_out));
    drawn.warnings.extend(encoder.warning());
    let builtin = |pool| encoder.samples(&[pool], settings.samples, settings.max_tokens);
    drawn.warnings.extend(top_up(&mut drawn.samples, settings, builtin)?);
    Ok(drawn)
}

/// Draws only the gate's text, for a calibration that has already used the samples in `seen`.
pub fn draw_unseen(
    settings: &CalibrationSettings,
    gate: GateText,
    tokenizer: &Tokenizer,
    seen: &[Vec<u32>],
) -> Result<Drawn> {
    draw_until(settings, gate, tokenizer, Some(seen), &CancelToken::new())
}

struct Drawing<'a> {
    settings: &'a CalibrationSettings,
    encoder: Encoder<'a>,
    seen: &'a [Vec<u32>],
    cancel: &'a CancelToken,
    held_out: HashSet<Key>,
    drawn: Drawn,
}

impl<'a> Drawing<'a> {
    fn new(
        settings: &'a CalibrationSettings,
        tokenizer: &'a Tokenizer,
        seen: &'a [Vec<u32>],
        cancel: &'a CancelToken,
    ) -> Result<Self> {
        settings.validate()?;
        let encoder = Encoder::new(tokenizer)?;
        Ok(Self {
            settings,
            encoder,
            seen,
            cancel,
            held_out: HashSet::new(),
            drawn: Drawn::default(),
        })
    }

    /// A short `max_tokens` must not weaken the gate, nor a long one slow it.
    fn gate_window(&self) -> usize {
        self.settings.max_tokens.clamp(128, 512)
    }

    fn pool(&mut self, source: &Source, builtin: fn(u64) -> Vec<Passage>) -> Result<Pool> {
        let settings = self.settings;
        if source.is_builtin() {
            return Ok(Pool::new(source.clone(), builtin(settings.seed)));
        }
        let (pool, warnings) = Pool::read(&pool::Request {
            source,
            selector: source.selector(settings.selector()),
            seed: settings.seed,
            capacity: settings.samples.max(self.seen.len()).saturating_add(GATE_ROWS),
            window: settings.max_tokens.max(self.gate_window()),
            cancel: self.cancel,
        })?;
        self.drawn.warnings.extend(warnings);
        Ok(pool)
    }

    fn calibration_pools(&mut self) -> Result<Vec<Pool>> {
        let sources = &self.settings.data;
        let pools = sources.iter().map(|source| self.pool(source, builtin::calibration));
        let pools = pools.collect::<Result<Vec<_>>>()?;
        let contents: Vec<_> = pools.iter().map(|pool| (&pool.source, pool.contents)).collect();
        self.drawn.warnings.extend(columns::check(&contents, self.settings)?);
        Ok(pools)
    }

    fn choose_gate(&mut self, gate: GateText, calibration: &[Pool]) -> Result<()> {
        let data = if gate.data.is_empty() { &[Source::builtin()] } else { gate.data };
        let own_rows = |pool: &&Pool| gate.data.is_empty() && !pool.source.is_builtin();
        let spare: Vec<_> = calibration.iter().filter(own_rows).collect();
        let budget = if spare.is_empty() { gate.tokens } else { gate.tokens / 2 };

        for pool in &spare {
            let share = share_of(self.settings.samples, &pool.source, &self.settings.data);
            // Rows that calibration can do without, but at least an eighth.
            let rows = pool.passages.len();
            let rows = pool.passages.iter().take(rows.saturating_sub(share).max(rows / 8));
            self.hold_out(format!("{} (held out)", pool.source), rows, budget / spare.len())?;
        }
        let mut long_text = Vec::new();
        for source in data {
            let pool = self.pool(source, |_| builtin::verification())?;
            // The gate's plain text need not suit a setting that is meant for calibration's tables.
            if source.selector(Selector::Recognized) != Selector::Recognized {
                self.drawn
                    .warnings
                    .extend(columns::check(&[(source, pool.contents)], self.settings)?);
            }
            self.hold_out(
                source.to_string(),
                pool.passages.iter(),
                share_of(budget, source, data),
            )?;
            let unseen =
                |passage: &Passage| source.is_builtin() || self.held_out.contains(&passage.key);
            long_text.extend(pool.passages.into_iter().filter(unseen));
        }
        self.drawn.long_window = self.encoder.joined(&long_text, gate.long_window)?;
        if self.drawn.gate.is_empty() { Err(DataError::NothingUnseen) } else { Ok(()) }
    }

    /// Gives the gate about `budget` tokens of these passages, which calibration then leaves alone.
    fn hold_out<'p>(
        &mut self,
        source: String,
        passages: impl ExactSizeIterator<Item = &'p Passage>,
        budget: usize,
    ) -> Result<()> {
        let length = self.gate_window();
        let windows_a_passage = budget.div_ceil(length).div_ceil(passages.len().max(1)).max(1);
        let mut windows: Vec<Vec<u32>> = Vec::new();
        let mut remaining = budget.max(2);
        for passage in passages {
            if remaining < 2 || windows.len() >= GATE_ROWS.max(budget / length) {
                break;
            }
            let candidates = self.encoder.windows(passage, length)?;
            if candidates.iter().any(|window| repeats(window, self.seen)) {
                continue;
            }
            self.held_out.insert(passage.key);
            for mut window in candidates.into_iter().take(windows_a_passage) {
                window.truncate(remaining);
                if window.len() >= 2 && !windows.contains(&window) {
                    remaining -= window.len();
                    windows.push(window);
                }
            }
        }
        if !windows.is_empty() {
            self.drawn.gate.push(SourceWindows { source, windows });
        }
        Ok(())
    }
}

/// The part of `total` that a source's weight gives it, rounded down.
fn share_of(total: usize, source: &Source, all: &[Source]) -> usize {
    (total as f64 * source.weight / all.iter().map(|source| source.weight).sum::<f64>()) as usize
}

/// Whether the window is the start of a sample, or a sample the start of it. A few tokens in
/// common, such as a chat template's opening, do not count unless they are all there is.
fn repeats(window: &[u32], samples: &[Vec<u32>]) -> bool {
    const TELLING_TOKENS: usize = 48;
    samples.iter().any(|sample| {
        let common = window.len().min(sample.len());
        window[..common] == sample[..common]
            && (common >= TELLING_TOKENS || window.len() == sample.len())
    })
}

fn shortage(
    settings: &CalibrationSettings,
    samples: &[Vec<u32>],
    held_out: usize,
) -> Option<String> {
    let (found, wanted) = (samples.len(), settings.samples);
    let tokens: usize = samples.iter().map(Vec::len).sum();
    if found < wanted {
        let held_out = match held_out {
            0 => String::new(),
            rows => format!(", after {rows} held out for the gate"),
        };
        Some(format!(
            "the calibration data gives only {found} distinct samples ({tokens} tokens) of the \
             {wanted} asked for{held_out}"
        ))
    } else {
        None
    }
}
