//! `ortq serve`, on a port of its own.

mod chats;
mod encoders;
mod isolation;
mod limits;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use ortq_testing::TinyModel;
use serde_json::{Value, json};

use crate::sandbox::Sandbox;

const CHAT: &str = "/v1/chat/completions";

struct Served {
    child: Child,
    address: String,
}

struct Answer {
    status: u16,
    headers: ureq::http::HeaderMap,
    text: String,
}

fn with_tiny() -> Sandbox {
    let sandbox = Sandbox::new();
    TinyModel { context: 100_000, ..TinyModel::default() }.write_onnx(sandbox.path("tiny"));
    sandbox
}

/// A short greedy chat, with `more` over it.
fn chat(more: Value) -> Value {
    let messages = json!([{"role": "user", "content": "Why?"}]);
    let mut body =
        json!({"model": "any", "messages": messages, "temperature": 0, "max_tokens": 24});
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

impl Served {
    fn start(sandbox: &Sandbox, args: &[&str]) -> Self {
        Self::of(sandbox.command(&[&["serve", "--port", "0"], args].concat()))
    }

    fn of(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let url = line.split_once("http://").map(|(_, url)| url.trim().trim_end_matches("/v1"));
        let served = Self { child, address: url.unwrap_or_default().to_owned() };
        assert!(served.address.starts_with("127.0.0.1:"), "{line}");
        served
    }

    fn call(&self, method: &str, route: &str, headers: &[(&str, &str)], body: &str) -> Answer {
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build();
        let url = format!("http://{}{route}", self.address);
        let mut request = ureq::http::Request::builder().method(method).uri(url);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let (parts, mut body) =
            agent.new_agent().run(request.body(body).unwrap()).unwrap().into_parts();
        let text = body.read_to_string().unwrap();
        Answer { status: parts.status.as_u16(), headers: parts.headers, text }
    }

    fn post(&self, route: &str, body: &Value) -> Answer {
        self.call("POST", route, &[], &body.to_string())
    }

    /// Sends a chat, and leaves its answer unread.
    fn open(&self, body: &Value) -> TcpStream {
        let (mut stream, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        let length = body.len();
        write!(
            stream,
            "POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{body}"
        )
        .unwrap();
        stream
    }

    #[track_caller]
    fn await_metric(&self, line: &str) {
        let is_there = |_| {
            std::thread::sleep(Duration::from_millis(10));
            self.call("GET", "/metrics", &[], "").text.lines().any(|own| own == line)
        };
        assert!((0..3000).any(is_there), "no {line}");
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Answer {
    #[track_caller]
    fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    #[track_caller]
    fn chunks(&self) -> Vec<Value> {
        assert_eq!(self.headers["content-type"], "text/event-stream", "{}", self.text);
        let events = self.text.strip_suffix("data: [DONE]\n\n").unwrap().lines();
        let data = events.filter_map(|line| line.strip_prefix("data: "));
        data.map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    #[track_caller]
    fn refuses(&self, status: u16, words: &str) {
        assert_eq!(self.status, status, "{words}: {}", self.text);
        let error = &serde_json::from_str::<Value>(&self.text).unwrap()["error"];
        assert!(error["message"].as_str().unwrap().contains(words), "{words:?} is not in {error}");
        assert!(error["type"].is_string());
    }
}
