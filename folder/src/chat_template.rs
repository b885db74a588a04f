//! A model's chat templates: where they are, which one a chat gets, and what it is given.

mod collections;
mod environment;
mod formatting;
mod messages;
mod python;
mod source;
mod strings;

use std::collections::BTreeMap;
use std::path::Path;

use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::Value;

use crate::chat::Chat;
use crate::error::{Error, Result, one_line};
use crate::files::{self, Object};

/// The folder of the templates other than the default.
const VARIANTS: &str = "additional_chat_templates";

pub(crate) struct ChatTemplate {
    /// A template that does not parse is an error when a chat needs it; plain text still works.
    by_name: BTreeMap<String, Result<Environment<'static>, String>>,
    named_tokens: Object,
    /// Of all of them together.
    pub source: String,
}

impl ChatTemplate {
    /// `config` is the tokenizer's.
    pub fn read(folder: &Path, config: &Value, named_tokens: Object) -> Result<Option<Self>> {
        let compile = |(name, text): (String, String)| {
            let compiled = environment::compile(&name, &text).map_err(one_line);
            (name, compiled)
        };
        let sources = sources(folder, config)?;
        let source = sources.iter().map(|(_, text)| text.as_str()).collect();
        let by_name: BTreeMap<_, _> = sources.into_iter().map(compile).collect();
        Ok((!by_name.is_empty()).then_some(Self { by_name, named_tokens, source }))
    }

    pub fn render(&self, chat: &Chat) -> Result<String> {
        let render = |messages| self.render_messages(chat, messages);
        render(messages::prepare(&chat.messages, render)?)
    }

    fn render_messages(&self, chat: &Chat, messages: Vec<Value>) -> Result<String> {
        let for_tools = chat.tools.is_some() && self.by_name.contains_key("tool_use");
        let name = if for_tools { "tool_use" } else { "default" };
        let environment = self.by_name.get(name).ok_or_else(|| {
            let names: Vec<_> = self.by_name.keys().map(String::as_str).collect();
            Error::ChatTemplate(format!("none is the default; there are {}", names.join(", ")))
        })?;
        let environment = environment.as_ref().map_err(|why| Error::ChatTemplate(why.clone()))?;
        let mut context = self.named_tokens.clone();
        context.insert("documents".into(), Value::Null);
        context.extend(chat.variables.clone());
        context.insert("messages".into(), messages.into());
        context.insert("tools".into(), chat.tools.clone().into());
        context.insert("add_generation_prompt".into(), chat.add_generation_prompt.into());
        environment
            .get_template(name)
            .and_then(|template| template.render(Serde(&context)))
            .map_err(|error| match error.kind() {
                minijinja::ErrorKind::OutOfFuel => {
                    format!("it runs past the limit of {} steps", environment::FUEL)
                }
                _ => one_line(error),
            })
            .map_err(Error::ChatTemplate)
    }

    /// A template that writes the same text without the tools has not used them.
    pub fn check_tools(&self, chat: &Chat) -> Result<()> {
        if chat.tools.as_ref().is_none_or(|tools| tools.as_array().is_some_and(Vec::is_empty)) {
            return Ok(());
        }
        if Some(self.render(chat)?) != self.render(&Chat { tools: None, ..chat.clone() }).ok() {
            return Ok(());
        }
        Err(Error::ChatTemplate(
            "it leaves out \"tools\", so the model would not know of them; describe them in the \
             system prompt instead"
                .into(),
        ))
    }

    /// What the template writes after the last words of an assistant's turn.
    pub fn text_after_reply(&self) -> Option<String> {
        const REPLY: &str = "the last words of a reply";
        let mut chat = Chat { add_generation_prompt: false, ..Chat::default() };
        chat.push("user", "Hello");
        chat.push("assistant", REPLY);
        Some(self.render(&chat).ok()?.rsplit_once(REPLY)?.1.to_owned())
    }
}

/// The name of the template that `file`, a path within a model's folder, holds beside the default.
pub(crate) fn variant_name(file: &str) -> Option<&str> {
    let name = file.strip_prefix(VARIANTS)?.strip_prefix('/')?.strip_suffix(".jinja")?;
    (!name.contains(['/', '\\'])).then_some(name)
}

/// The paths, within `folder`, of the templates beside the default.
pub(crate) fn variant_files(folder: &Path) -> Result<Vec<String>> {
    let names = files::optional(&folder.join(VARIANTS), |path| files::file_names(path))?;
    let paths = names.into_iter().flatten().map(|name| format!("{VARIANTS}/{name}"));
    Ok(paths.filter(|path| variant_name(path).is_some()).collect())
}

/// The model's templates by name. If any is in a file, the config's entry is not read.
fn sources(folder: &Path, config: &Value) -> Result<Vec<(String, String)>> {
    let default = files::optional(&folder.join("chat_template.jinja"), files::text)?;
    let mut sources = Vec::from_iter(default.map(|text| ("default".to_owned(), text)));
    for file in variant_files(folder)? {
        let text = files::text(&folder.join(&file))?;
        sources.extend(variant_name(&file).map(|name| (name.to_owned(), text)));
    }
    if !sources.is_empty() {
        return Ok(sources);
    }
    let entry = match &config["chat_template"] {
        Value::Null => {
            files::object_or_null(&folder.join("chat_template.json"))?["chat_template"].clone()
        }
        entry => entry.clone(),
    };
    let named =
        |name: Option<&str>, text: &Value| Some((name?.to_owned(), text.as_str()?.to_owned()));
    let sources = match &entry {
        Value::Null => Some(Vec::new()),
        Value::Array(list) => {
            list.iter().map(|entry| named(entry["name"].as_str(), &entry["template"])).collect()
        }
        Value::Object(map) => map.iter().map(|(name, text)| named(Some(name), text)).collect(),
        text => named(Some("default"), text).map(|only| vec![only]),
    };
    sources.ok_or_else(|| {
        Error::invalid(folder, "chat_template is neither text nor a list of named templates")
    })
}
