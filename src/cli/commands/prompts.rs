//! Prompts from flags, files and stdin, and their token ids.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use ortq_data::{Conversation, PromptParts, WholeRow};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::rows::{self, RowArgs};
use crate::{Chat, Error, Tokenizer};

/// Keys of an API request that would change the reply, and that flags set for all prompts at once.
const SETTING_COLUMNS: [&str; 8] = [
    "temperature",
    "top_p",
    "top_k",
    "max_tokens",
    "max_completion_tokens",
    "stop",
    "response_format",
    "tool_choice",
];

#[derive(clap::Args)]
#[command(next_help_heading = "Prompt (stdin if none is given)")]
pub struct PromptArgs {
    /// The text to reply to; repeatable
    #[arg(
        short,
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        conflicts_with = "prompts"
    )]
    prompt: Vec<String>,
    /// A prompt on each line, or rows with "prompt" or "messages" in JSON Lines, JSON, CSV or Parquet; - is stdin
    #[arg(long, value_name = "FILE", conflicts_with = "messages")]
    prompts: Option<PathBuf>,
    #[command(flatten)]
    rows: RowArgs,
    /// A conversation to continue, as JSON: a list of messages, or {"messages": [...], "tools": [...]}
    #[arg(long, value_name = "FILE")]
    messages: Option<PathBuf>,
    /// The system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// A variable for the chat template, such as enable_thinking=false; repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    template_var: Vec<(String, Value)>,
    /// Continue the text as it is, with no chat template
    #[arg(long, conflicts_with_all = ["messages", "system", "template_var"])]
    pub raw: bool,
}

/// Earlier messages, a new text from the user, or both.
#[derive(Clone, Default)]
pub struct Prompt {
    /// Where it came from, for errors.
    pub origin: String,
    history: Chat,
    text: Option<String>,
}

impl Prompt {
    /// The user's latest words.
    pub fn label(&self) -> &str {
        let last = || {
            let content = &self.history.messages.last()?["content"];
            content.as_str().or(content[0]["text"].as_str())
        };
        self.text.as_deref().or_else(last).unwrap_or(&self.origin)
    }
}

/// What a model reads.
#[derive(Serialize)]
pub struct Encoded {
    pub token_ids: Vec<u32>,
    pub text: String,
}

impl PromptArgs {
    /// Whether the result is a list of replies, even of one.
    pub fn is_list(&self) -> bool {
        self.prompts.is_some() || self.prompt.len() > 1
    }

    /// Never empty. If stdin holds the turns of a chat, the one prompt is the chat's opening.
    pub fn read(&self, stdin_holds_turns: bool) -> Result<Vec<Prompt>> {
        if let Some(path) = &self.prompts {
            return read_prompts(path, &self.rows);
        }
        ensure!(!self.rows.is_set(), Error::usage("--column and --input-format need --prompts"));
        let mut opening = Prompt { origin: "the prompt".into(), ..Prompt::default() };
        if let Some(path) = &self.messages {
            opening = read_conversation(path)?;
        } else if self.prompt.is_empty() && !stdin_holds_turns {
            opening.text = Some(read_stdin(self.raw)?);
        }
        if self.prompt.is_empty() {
            return Ok(vec![opening]);
        }
        let numbered = (1..).zip(&self.prompt).map(|(number, text)| Prompt {
            origin: if self.is_list() {
                format!("prompt {number}")
            } else {
                opening.origin.clone()
            },
            text: Some(text.clone()),
            history: opening.history.clone(),
        });
        Ok(numbered.collect())
    }

    /// With `checks_length`, a prompt far over the model's context fails before it is tokenized whole.
    pub fn encode(
        &self,
        prompt: &Prompt,
        tokenizer: &Tokenizer,
        checks_length: bool,
    ) -> Result<Encoded> {
        let needs_template = !prompt.history.messages.is_empty()
            || prompt.history.tools.is_some()
            || self.system.is_some()
            || !self.template_var.is_empty();
        ensure!(!(self.raw && needs_template), "--raw takes text, not messages");
        let is_chat = needs_template || tokenizer.has_chat_template() && !self.raw;
        let chat = is_chat.then(|| self.conversation(prompt));
        let text = match &chat {
            Some(chat) => tokenizer.render_chat(chat)?,
            None => prompt.label().to_owned(),
        };
        if checks_length {
            tokenizer.check_length(&text)?;
        }
        let token_ids = match &chat {
            Some(chat) => tokenizer.encode_chat(chat)?,
            None => tokenizer.encode(&text, true)?,
        };
        Ok(Encoded { token_ids, text })
    }

    /// `--system` takes the place of a conversation's own system prompt.
    pub fn conversation(&self, prompt: &Prompt) -> Chat {
        let mut chat = prompt.history.clone();
        chat.variables.extend(self.template_var.iter().cloned());
        // These two are the chat's own fields, which would hide variables of the same names.
        chat.tools = chat.variables.remove("tools").or(chat.tools).filter(|tools| !tools.is_null());
        chat.add_generation_prompt &=
            chat.variables.remove("add_generation_prompt") != Some(false.into());
        if let Some(system) = &self.system {
            let own =
                chat.messages.iter().take_while(|message| message["role"] == "system").count();
            chat.messages.splice(..own, [json!({"role": "system", "content": system})]);
        }
        if let Some(text) = &prompt.text {
            chat.push("user", text);
        }
        chat
    }
}

fn variable(argument: &str) -> Result<(String, Value), &'static str> {
    let (name, value) = argument.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}

/// A final line break is the shell's, unless the text is to be continued exactly.
fn read_stdin(exact: bool) -> Result<String> {
    let no_prompt = || {
        Error::usage("no prompt: give -p TEXT, --prompts FILE, --messages FILE, or text on stdin")
    };
    ensure!(!io::stdin().is_terminal(), no_prompt());
    let text = decode(io::stdin()).context("cannot read the prompt from stdin")?;
    ensure!(!text.trim().is_empty(), no_prompt());
    Ok(if exact { &text } else { text.trim_end_matches(['\r', '\n']) }.to_owned())
}

/// UTF-8, or the UTF-16 that PowerShell writes.
fn decode(bytes: impl io::Read) -> io::Result<String> {
    io::read_to_string(
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes),
    )
}

pub fn read_text(path: &Path) -> Result<String> {
    let not_text = || format!("{} is not text; save it as UTF-8", path.display());
    let text = match File::open(path).and_then(decode) {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => bail!(not_text()),
        other => other.with_context(|| format!("cannot read {}", path.display()))?,
    };
    ensure!(!text.contains('\0'), not_text());
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn read_prompts(path: &Path, row_args: &RowArgs) -> Result<Vec<Prompt>> {
    let mut prompts = Vec::new();
    let parse = |row: WholeRow, origin| parse_prompt(row, row_args.column(), origin);
    let emit = |prompt| {
        prompts.push(prompt);
        true
    };
    let warnings = row_args.stream_rows(path, &PromptParts::MAIN_COLUMNS, false, parse, emit)?;
    rows::print_warnings(&warnings);
    ensure!(!prompts.is_empty(), "{} holds no prompt", rows::get_source_name(path));
    Ok(prompts)
}

fn read_conversation(path: &Path) -> Result<Prompt> {
    let origin = path.display().to_string();
    let value =
        serde_json::from_str(&read_text(path)?).with_context(|| format!("{origin}: not JSON"))?;
    let (prompt, warning) =
        ortq_data::parse_row(&value, |row| parse_prompt(row, None, origin.clone()))
            .map_err(|reason| anyhow!("{origin}: {reason}"))?;
    rows::print_warnings(warning.map(|warning| format!("{origin}: {warning}")).as_slice());
    Ok(prompt)
}

fn parse_prompt(row: WholeRow, column: Option<&str>, origin: String) -> Result<Prompt, String> {
    if let Some(column) = column {
        let text = Some(rows::read_selected_column(row, column)?);
        return Ok(Prompt { origin, text, ..Prompt::default() });
    }
    row.refuse_columns(&SETTING_COLUMNS, "cannot differ by row: remove it, and use the flag")?;
    let Conversation { messages, tools, .. } = row.read_conversation()?;
    let has_turns = messages.iter().any(|message| message["role"] != "system");
    let text = match row.read_prompt()? {
        Some(parts) => Some(parts.join_all()),
        None if has_turns || row.has_cell(&["messages"]) => None,
        None => {
            let missing = || row.describe_missing_column(&PromptParts::MAIN_COLUMNS);
            Some(row.read_text_or_blank(&PromptParts::MAIN_COLUMNS)?.ok_or_else(missing)?)
        }
    };
    let mut variables = match row.structure(&["chat_template_kwargs"]) {
        None => Map::new(),
        Some(Value::Object(variables)) => variables,
        Some(_) => return Err("`chat_template_kwargs` must be an object".to_owned()),
    };
    variables.extend(row.structure(&["documents"]).map(|all| ("documents".to_owned(), all)));
    Ok(Prompt { origin, text, history: Chat { messages, tools, variables, ..Chat::default() } })
}
