//! An encoder's samples: whole texts and pairs, each with its special tokens and no padding.

use std::collections::HashSet;

use ortq_data::{Document, Selector};
use ortq_runtime::{CancelToken, EncoderTask, Framer, Purpose, Text};

use super::drawn::{Drawn, SourceWindows};
use super::pool::{Passage, Pool, Request};
use super::settings::{CalibrationSettings, GateText};
use super::top_up::{leading, top_up};
use super::{GATE_ROWS, builtin, columns, share_of, shortage};
use crate::data_error::{DataError, Result};
use crate::source::Source;

/// The most texts that one source gives a judge.
const MOST_TRIAL_TEXTS: usize = 4096;
/// A question with its context is several times as long as another task's text, and gives one answer.
const CONTEXT_LENGTH_FACTOR: usize = 4;

/// As [`draw_until`](crate::draw_until), for an embedder, a reranker or a classifier. The long
/// window is one text as long as the model's limit allows.
pub fn draw_texts(
    settings: &CalibrationSettings,
    gate: GateText,
    framer: &Framer,
    seen: Option<&[Vec<u32>]>,
    cancel: &CancelToken,
) -> Result<Drawn> {
    let mut reader = Reader::new(settings, framer, cancel)?;
    let mut pools = reader.pools(&settings.data, builtin::calibration)?;
    let mut judged = Vec::new();
    // Rows that calibration can do without, but at least an eighth.
    for pool in pools.iter_mut().filter(|pool| gate.data.is_empty() && !pool.source.is_builtin()) {
        let (rows, share) =
            (pool.passages.len(), share_of(settings.samples, &pool.source, &settings.data));
        let passages = pool.passages.drain(..rows.saturating_sub(share).max(rows / 8)).collect();
        let held_out = Pool { source: pool.source.clone(), passages, contents: pool.contents };
        judged.push((format!("{} (held out)", pool.source), held_out));
    }
    let held_out: usize = judged.iter().map(|(_, pool)| pool.passages.len()).sum();
    let data = if gate.data.is_empty() { &[Source::builtin()] } else { gate.data };
    for pool in reader.pools(data, |_| builtin::verification())? {
        let keys = pool.passages.iter().map(|passage| passage.key).collect();
        pools.iter_mut().for_each(|calibration| _ = calibration.remove(&keys));
        judged.push((pool.source.to_string(), pool));
    }
    judged.retain(|(_, pool)| !pool.passages.is_empty());

    let samples = match seen {
        Some(seen) => seen.to_vec(),
        None => reader.calibration(&pools, held_out)?,
    };
    let mut drawn = Drawn { samples, ..Drawn::default() };
    for (source, pool) in &judged {
        let mut windows = reader.trial(pool, gate.tokens / judged.len())?;
        windows.retain(|window| !drawn.samples.contains(window));
        drawn.gate.extend(
            (!windows.is_empty()).then(|| SourceWindows { source: source.clone(), windows }),
        );
    }
    if drawn.samples.is_empty() || drawn.gate.is_empty() {
        return Err(DataError::NothingUnseen);
    }
    if let Some((_, pool)) = judged.last().filter(|_| gate.long_window > 0) {
        let joined = texts(&pool.passages)
            .into_iter()
            .map(|text| text.first)
            .collect::<Vec<_>>()
            .join("\n\n");
        let longest = gate.long_window.max(settings.max_tokens.min(16));
        let long = framer.samples((&[Text::new(joined)], false), Purpose::Trial, 1, longest)?;
        drawn.long_window = long.concat();
    }
    Ok(Drawn { warnings: reader.warnings, ..drawn })
}

/// About `tokens` of texts from each source, on which to compare two encoders, and warnings.
/// `builtin` is the verification text.
pub fn scoring_texts(
    settings: &CalibrationSettings,
    framer: &Framer,
    tokens: usize,
) -> Result<(Vec<SourceWindows>, Vec<String>)> {
    let cancel = CancelToken::new();
    let mut reader = Reader::new(settings, framer, &cancel)?;
    let pools = reader.pools(&settings.data, |_| builtin::verification())?;
    let windows = |pool: &Pool| {
        Ok(SourceWindows { source: pool.source.to_string(), windows: reader.trial(pool, tokens)? })
    };
    let sources = pools.iter().map(windows).collect::<Result<_>>()?;
    Ok((sources, reader.warnings))
}

struct Reader<'a> {
    settings: &'a CalibrationSettings,
    framer: &'a Framer,
    cancel: &'a CancelToken,
    warnings: Vec<String>,
}

impl<'a> Reader<'a> {
    fn new(
        settings: &'a CalibrationSettings,
        framer: &'a Framer,
        cancel: &'a CancelToken,
    ) -> Result<Self> {
        settings.validate()?;
        Ok(Self { settings, framer, cancel, warnings: Vec::new() })
    }

    fn pools(&mut self, sources: &[Source], builtin: fn(u64) -> Vec<Passage>) -> Result<Vec<Pool>> {
        let (settings, mut pools) = (self.settings, Vec::new());
        for source in sources {
            if source.is_builtin() {
                pools.push(Pool::new(source.clone(), builtin(settings.seed)));
                continue;
            }
            let shared = Selector::of(&settings.column, &settings.template);
            let (pool, warnings) = Pool::read(&Request {
                source,
                selector: source.selector(shared.unwrap_or(Selector::TextsOrPairs)),
                seed: settings.seed,
                capacity: settings.samples.saturating_add(GATE_ROWS),
                window: settings.max_tokens.max(128),
                cancel: self.cancel,
            })?;
            self.warnings.extend(warnings);
            pools.push(pool);
        }
        // The gate's plain text need not suit a setting that is meant for calibration's tables.
        if sources == settings.data {
            let contents: Vec<_> = pools.iter().map(|pool| (&pool.source, pool.contents)).collect();
            self.warnings.extend(columns::check(&contents, settings)?);
        }
        Ok(pools)
    }

    /// A table's rows are what the model will meet, so they stay whole.
    fn samples(
        &self,
        pool: &Pool,
        purpose: Purpose,
        count: usize,
        max_tokens: usize,
    ) -> Result<Vec<Vec<u32>>> {
        let source = (&*texts(&pool.passages), !pool.contents.rows);
        let mut samples = self.framer.samples(source, purpose, count, max_tokens)?;
        let mut distinct = HashSet::new();
        samples.retain(|sample| !sample.is_empty() && distinct.insert(sample.clone()));
        Ok(samples)
    }

    fn calibration(&mut self, pools: &[Pool], held_out: usize) -> Result<Vec<Vec<u32>>> {
        let CalibrationSettings { samples: wanted, max_tokens, ref data, .. } = *self.settings;
        let mut samples = Vec::new();
        for (index, pool) in pools.iter().enumerate() {
            // What one source lacks, the later ones make up.
            let share = share_of(wanted - samples.len(), &pool.source, &data[index..]);
            samples.extend(self.samples(pool, Purpose::Calibration, share, max_tokens)?);
        }
        self.warnings.extend(shortage(self.settings, &samples, held_out));

        let builtin = |pool| self.samples(&pool, Purpose::Calibration, wanted, max_tokens);
        let warning = top_up(&mut samples, self.settings, builtin)?;
        self.warnings.extend(warning);
        Ok(samples)
    }

    fn trial(&self, pool: &Pool, tokens: usize) -> Result<Vec<Vec<u32>>> {
        let is_for_answers = self.framer.task() == EncoderTask::QuestionAnswering;
        let tokens = tokens.saturating_mul(if is_for_answers { CONTEXT_LENGTH_FACTOR } else { 1 });
        let count = (tokens / 4).clamp(1, MOST_TRIAL_TEXTS);
        let max_tokens = self.settings.max_tokens.max(128);
        Ok(leading(self.samples(pool, Purpose::Trial, count, max_tokens)?, tokens))
    }
}

/// A chat's first request and last reply are a pair, as are the two texts of a row.
fn texts(passages: &[Passage]) -> Vec<Text> {
    let text = |passage: &Passage| match &passage.document {
        Document::Text(text) => Text::new(text),
        Document::Conversation(chat) => {
            let said = |role: &'static str| {
                let turns = chat.messages.iter().filter(move |turn| turn["role"] == role);
                turns.filter_map(|turn| turn["content"].as_str()).filter(|text| !text.is_empty())
            };
            match (said("user").next(), said("assistant").next_back()) {
                (Some(request), Some(reply)) => Text::pair(request, reply),
                (request, reply) => Text::new(request.or(reply).unwrap_or_default()),
            }
        }
    };
    passages.iter().map(text).collect()
}
