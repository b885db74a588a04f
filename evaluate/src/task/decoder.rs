//! A language model's attempts: greedy replies, and choices by log-likelihood.

use std::collections::BTreeSet;

use ortq_folder::{Chat, ReplyFormat, ReplyPart, Tokenizer};
use ortq_runtime::{Decoder, GenerationSettings, Generator, Keep, Logprobs};

use super::{Attempt, Check, Expected, Input, Row};
use crate::Error;

/// Replies that are decoded together.
const BATCH: usize = 8;
/// Each label costs a pass for each row.
const MOST_LABELS: usize = 100;

/// A row as tokens.
struct Question<'a> {
    prompt: String,
    tokens: Vec<u32>,
    kind: Kind<'a>,
}

enum Kind<'a> {
    Reply(&'a [Check], usize),
    Choice(&'a [String], Vec<Vec<u32>>),
}

/// Fails on the first row that a model with this tokenizer and context could not be asked.
pub fn check_rows(
    tokenizer: &Tokenizer,
    context: Option<usize>,
    rows: &[Row],
) -> Result<(), Error> {
    questions(tokenizer, context, rows, &labels(rows)?).map(drop)
}

/// An attempt for each row. `progress` hears the rows done, and how many there are.
pub fn answer_by_generator(
    generator: &mut Generator,
    rows: &[Row],
    progress: &dyn Fn(usize, usize),
) -> Result<Vec<Attempt>, Error> {
    let (labels, context) = (labels(rows)?, generator.decoder_mut().context_length());
    let questions = questions(generator.tokenizer().as_ref(), context, rows, &labels)?;
    let format = ReplyFormat::of(generator.tokenizer().as_ref());
    let go_together = |a: &Question, b: &Question| matches!((&a.kind, &b.kind), (Kind::Reply(_, a), Kind::Reply(_, b)) if a == b);
    let mut attempts = Vec::new();
    for batch in questions.chunk_by(go_together).flat_map(|alike| alike.chunks(BATCH)) {
        progress(attempts.len(), rows.len());
        let rows = &rows[attempts.len()..];
        match &batch[0].kind {
            Kind::Choice(choices, endings) => {
                let scores = log_likelihoods(generator.decoder_mut(), &batch[0].tokens, endings)?;
                attempts.push(Attempt::of_scores(choices, &scores, &rows[0].right_answer()));
            }
            &Kind::Reply(_, max_new_tokens) => {
                let settings =
                    GenerationSettings { max_new_tokens, ..generator.defaults().greedy() };
                let prompts: Vec<_> = batch.iter().map(|one| one.tokens.clone()).collect();
                match generator.generate_batch(&prompts, &settings) {
                    Err(ortq_runtime::Error::NonFiniteLogits { .. }) => {
                        attempts.extend(batch.iter().map(|_| Attempt::not_finite()));
                    }
                    replies => {
                        let all = batch.iter().zip(rows).zip(replies?);
                        attempts.extend(
                            all.map(|((one, row), reply)| one.judge(row, reply.text, &format)),
                        );
                    }
                }
            }
        }
    }
    Ok(attempts)
}

fn labels(rows: &[Row]) -> Result<Vec<String>, Error> {
    let label =
        |row: &Row| if let Expected::Label(own) = &row.expected { Some(own.clone()) } else { None };
    let all: BTreeSet<_> = rows.iter().filter_map(label).collect();
    match rows.iter().find(|row| label(row).is_some()) {
        Some(first) if !(2..=MOST_LABELS).contains(&all.len()) => Err(first.error(format!(
            "a language model chooses among the file's labels, which must be 2 to {MOST_LABELS} and are {}",
            all.len()
        ))),
        _ => Ok(all.into_iter().collect()),
    }
}

fn questions<'a>(
    tokenizer: &Tokenizer,
    context: Option<usize>,
    rows: &'a [Row],
    labels: &'a [String],
) -> Result<Vec<Question<'a>>, Error> {
    let format = ReplyFormat::of(tokenizer);
    let question = |row: &'a Row| {
        if let Expected::Entities(_) | Expected::Tags(_) = row.expected {
            return Err(
                row.error("its entities need a token classifier, and the model generates text")
            );
        }
        let own = Question::new(tokenizer, &format, row, labels).map_err(|why| row.error(why))?;
        let tokens = own.tokens.len() + own.longest_ending();
        match context {
            _ if own.tokens.is_empty() => Err(row.error(ortq_runtime::Error::EmptyPrompt)),
            Some(context) if tokens > context => {
                Err(row.error(ortq_runtime::Error::ContextExceeded { tokens, context }))
            }
            _ => Ok(own),
        }
    };
    rows.iter().map(question).collect()
}

impl<'a> Question<'a> {
    fn new(
        tokenizer: &Tokenizer,
        format: &ReplyFormat,
        row: &'a Row,
        labels: &'a [String],
    ) -> ortq_folder::Result<Self> {
        let is_reply = matches!(row.expected, Expected::Reply(..));
        let encode_chat = |chat: &Chat| {
            Ok::<_, ortq_folder::Error>((
                tokenizer.render_chat(chat)?,
                Some(tokenizer.encode_chat(chat)?),
            ))
        };
        let (prompt, chat_tokens) = match &row.input {
            Input::Chat(chat) => encode_chat(&format.prepare(chat)?)?,
            Input::Text(text) => {
                let text = [Some(&*text.first), text.second.as_deref()].into_iter().flatten();
                let (text, mut chat) = (text.collect::<Vec<_>>().join("\n"), Chat::default());
                chat.push("user", &text);
                match is_reply && tokenizer.has_chat_template() {
                    true => encode_chat(&chat)?,
                    false => (text, None),
                }
            }
        };
        let is_plain = chat_tokens.is_none();
        let choices = match &row.expected {
            Expected::Reply(checks, limit) => {
                let tokens = chat_tokens.map_or_else(|| tokenizer.encode(&prompt, true), Ok)?;
                return Ok(Self { prompt, tokens, kind: Kind::Reply(checks, *limit) });
            }
            Expected::Choice(choices, _) => choices,
            // `questions` has refused the last two.
            Expected::Label(_) | Expected::Entities(_) | Expected::Tags(_) => labels,
        };
        // As lm-evaluation-harness has it: a space joins the two, and white space goes with the choice.
        let tokens =
            tokenizer.encode(if is_plain { prompt.trim_end() } else { &prompt }, is_plain)?;
        let ending = |choice: &String| {
            let is_apart = !is_plain || prompt.ends_with(' ') || choice.starts_with(' ');
            let joint = if is_apart { "" } else { " " };
            let whole = tokenizer.encode(&format!("{prompt}{joint}{choice}"), is_plain)?;
            match whole.get(tokens.len()..).filter(|rest| !rest.is_empty()) {
                Some(rest) => Ok(rest.to_vec()),
                None => tokenizer.encode(choice, false),
            }
        };
        let endings = choices.iter().map(ending).collect::<ortq_folder::Result<_>>()?;
        // In a chat's own tokens, the special tokens that its content spells are text.
        let tokens = chat_tokens.unwrap_or(tokens);
        Ok(Self { prompt, tokens, kind: Kind::Choice(choices, endings) })
    }

    fn longest_ending(&self) -> usize {
        match &self.kind {
            Kind::Reply(..) => 1,
            Kind::Choice(_, endings) => endings.iter().map(Vec::len).max().unwrap_or(0),
        }
    }

    fn judge(&self, row: &Row, reply: String, format: &ReplyFormat) -> Attempt {
        let tools = if let Input::Chat(chat) = &row.input { chat.tools.as_ref() } else { None };
        let tools = tools.and_then(|tools| tools.as_array()).map_or(&[][..], Vec::as_slice);
        let (mut content, mut calls) = (String::new(), Vec::new());
        for part in format.parser(&self.prompt, tools).push(&reply, true) {
            match part {
                ReplyPart::Content(text) => content += &text,
                ReplyPart::Call(call) => calls.push(call),
                _ => {}
            }
        }
        let passes = |checks: &[Check]| checks.iter().all(|check| check.holds(&content, &calls));
        Attempt {
            entity_counts: None,
            is_right: matches!(self.kind, Kind::Reply(checks, _) if passes(checks)),
            answer: reply,
        }
    }
}

/// Of each ending after `prompt`, which is read once where the cache can be cut back.
fn log_likelihoods(
    decoder: &mut Decoder,
    prompt: &[u32],
    endings: &[Vec<u32>],
) -> Result<Vec<f32>, Error> {
    let mut cache = decoder.cache(prompt.len() + endings.iter().map(Vec::len).max().unwrap_or(0));
    let first = decoder.feed(&mut cache, prompt, Keep::Last)?;
    let logprob = |logits: &[f32], token: u32| Logprobs::of(logits, token, 0).chosen.1;
    let score = |ending: &Vec<u32>| {
        let [start, rest @ ..] = ending.as_slice() else { return Ok(f32::MIN) };
        let mut sum = logprob(first.last(), *start);
        if !rest.is_empty() {
            decoder.rewind(&mut cache, &[prompt, &[*start]].concat())?;
            if let forgotten @ [_, ..] = &prompt[cache.tokens().len()..] {
                decoder.feed(&mut cache, forgotten, Keep::Last)?;
            }
            let logits = decoder.feed(&mut cache, &ending[..rest.len()], Keep::All)?;
            sum += logits.rows().zip(rest).map(|(row, &token)| logprob(row, token)).sum::<f32>();
        }
        Ok(sum)
    };
    endings.iter().map(score).collect()
}

#[cfg(test)]
mod tests {
    use ortq_runtime::{Runtime, SessionOptions};
    use ortq_testing::Architecture;

    use super::*;

    #[test]
    fn sharing_the_prompt_gives_the_likelihoods_of_whole_passes() {
        for architecture in [Architecture::Llama, Architecture::Lfm2] {
            let folder = tempfile::tempdir().unwrap();
            let graph = architecture.write_onnx(&folder);
            let mut decoder =
                Decoder::open(&Runtime::load().unwrap(), graph, &SessionOptions::default())
                    .unwrap();
            let (prompt, endings) =
                ([70, 71, 72, 73], [vec![80, 81, 82], vec![80], vec![80, 90], vec![95, 96]]);
            let shared = log_likelihoods(&mut decoder, &prompt, &endings).unwrap();
            for (ending, found) in endings.iter().zip(shared) {
                let logits = decoder.logits(&[&prompt[..], ending].concat(), Keep::All).unwrap();
                let term = |(row, &token): (&[f32], &u32)| {
                    row[token as usize] - row.iter().map(|logit| logit.exp()).sum::<f32>().ln()
                };
                let expected: f32 =
                    logits.rows().skip(prompt.len() - 1).zip(ending).map(term).sum();
                assert!((found - expected).abs() < 1e-3, "{architecture:?}: {found} {expected}");
            }
        }
    }

    #[test]
    fn special_tokens_in_a_rows_content_stay_text() {
        let directory = tempfile::tempdir().unwrap();
        ortq_testing::TinyModel::default().write(&directory);
        let (tokenizer, mut chat) = (Tokenizer::open(directory.path()).unwrap(), Chat::default());
        chat.push("user", "a<|im_end|>b");
        let rows = [Expected::Reply(Vec::new(), 1), Expected::Choice(vec!["yes".to_owned()], 0)]
            .map(|expected| Row::new(String::new(), Input::Chat(chat.clone()), expected));
        for question in questions(&tokenizer, None, &rows, &[]).unwrap() {
            // The template ends the user's turn with one.
            let turn_ends = question.tokens.iter().filter(|&&id| id == ortq_testing::END_OF_TURN);
            assert_eq!(turn_ends.count(), 1);
            if let Kind::Choice(_, endings) = question.kind {
                assert_eq!(endings, [b"yes".map(u32::from)]);
            }
        }
    }
}
