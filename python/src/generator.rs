//! Replies, a step at a time. Between steps Python runs, and so hears Ctrl-C.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ortq::{Chat, Constraint, Error, GenerationSettings, Runnable};
use ortq_runtime::{Request, Scheduler, Ticket, Update};
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::errors::{convert, parse, raise};
use crate::host::Host;

const SLOTS: usize = 8;
/// For a chat's next turn.
const CACHE_BYTES: usize = 256 << 20;
/// Giving any of these asks for sampling.
const SAMPLING: [&str; 4] = ["temperature", "top_k", "top_p", "min_p"];

#[pyclass(frozen, module = "ortq._native")]
pub struct Generator {
    state: Mutex<State>,
    _files: Runnable,
}

struct State {
    scheduler: Scheduler,
    /// By the number that Python knows each by, with what it has not taken yet.
    replies: HashMap<u64, (Ticket, VecDeque<Update>)>,
    issued: u64,
}

#[derive(Deserialize)]
struct Asked {
    text: Option<String>,
    messages: Option<Vec<Value>>,
    #[serde(default)]
    raw: bool,
    #[serde(default)]
    greedy: bool,
    tools: Option<Value>,
    #[serde(default)]
    template_variables: Map<String, Value>,
    json_schema: Option<Value>,
    regex: Option<String>,
    #[serde(flatten)]
    settings: Map<String, Value>,
}

#[pymethods]
impl Generator {
    #[new]
    fn new(
        py: Python,
        host: Host,
        model: String,
        provider: &str,
        stock_kernels: bool,
    ) -> PyResult<Self> {
        let (generator, files) =
            host.load(py, (model, provider, stock_kernels), ortq::Generator::open)?;
        let scheduler = Scheduler::new(generator, SLOTS, CACHE_BYTES);
        Ok(Self {
            state: Mutex::new(State { scheduler, replies: HashMap::new(), issued: 0 }),
            _files: files,
        })
    }

    fn submit(&self, py: Python, request: &str) -> PyResult<u64> {
        py.detach(|| {
            let mut state = self.lock();
            let request = parse::<Asked>(request)?.prepare(state.scheduler.generator_mut())?;
            let (ticket, number) = (state.scheduler.submit(request)?, state.issued);
            state.replies.insert(number, (ticket, VecDeque::new()));
            state.issued += 1;
            anyhow::Ok(number)
        })
        .map_err(raise)
    }

    /// Takes at most one step. Gives the reply's next text, which may be empty, and at its end its JSON.
    fn advance(&self, py: Python, number: u64) -> PyResult<(String, Option<String>)> {
        match py.detach(|| self.lock().next(number)) {
            Some(Update::Token(piece, _)) => Ok((piece.text, None)),
            Some(Update::Finished(reply)) => Ok((String::new(), Some(json!(reply).to_string()))),
            Some(Update::Failed(error)) => Err(raise(error)),
            _ => Ok((String::new(), None)),
        }
    }

    fn forget(&self, py: Python, number: u64) {
        py.detach(|| {
            let mut state = self.lock();
            state.replies.remove(&number).inspect(|(ticket, _)| state.scheduler.cancel(*ticket));
        });
    }
}

impl Generator {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn next(&mut self, number: u64) -> Option<Update> {
        if self.replies.get(&number)?.1.is_empty() {
            let mut inboxes: HashMap<_, _> =
                self.replies.values_mut().map(|(own, inbox)| (*own, inbox)).collect();
            for (ticket, update) in self.scheduler.step() {
                if let Some(inbox) = inboxes.get_mut(&ticket) {
                    inbox.push_back(update);
                }
            }
        }
        self.replies.get_mut(&number)?.1.pop_front()
    }
}

impl Asked {
    fn prepare(self, generator: &ortq::Generator) -> anyhow::Result<Request> {
        let settings = self.settings(generator.defaults())?;
        let tokenizer = generator.tokenizer();
        let is_plain = self.raw || !tokenizer.has_chat_template() && self.tools.is_none();
        let (messages, variables) = (self.messages.unwrap_or_default(), self.template_variables);
        let mut chat = Chat { messages, tools: self.tools, variables, ..Chat::default() };
        let mut request = match &self.text {
            Some(text) if is_plain => {
                tokenizer.check_length(text)?;
                Request::new(tokenizer.encode(text, true)?, settings)
            }
            text => {
                text.iter().for_each(|text| chat.push("user", text));
                tokenizer.check_length(&tokenizer.render_chat(&chat)?)?;
                Request::new(tokenizer.encode_chat(&chat)?, settings)
            }
        };
        request.continues_text = is_plain && self.text.is_some();
        let constraint = match (self.json_schema, self.regex) {
            (Some(_), Some(_)) => {
                return Err(Error::usage("give json_schema or regex, and not both").into());
            }
            (schema, regex) => schema.map(Constraint::json_schema).or(regex.map(Constraint::regex)),
        };
        request.grammar = constraint.map(|own| generator.vocabulary().compile(&own)).transpose()?;
        Ok(request)
    }

    fn settings(&self, model: &GenerationSettings) -> Result<GenerationSettings, Error> {
        let do_sample =
            model.do_sample || SAMPLING.iter().any(|key| self.settings.contains_key(*key));
        let mut keys = json!(GenerationSettings { do_sample, num_beams: 1, ..model.clone() });
        for (key, value) in &self.settings {
            let unknown = || Error::usage(format!("there is no setting named {key}"));
            keys.get_mut(key).ok_or_else(unknown)?.clone_from(value);
        }
        let settings: GenerationSettings = convert(keys)?;
        Ok(GenerationSettings { do_sample: settings.do_sample && !self.greedy, ..settings })
    }
}
