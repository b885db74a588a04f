//! A mock HTTP server on the loopback interface.
//!
//! ```
//! use ortq_testing::http::{Response, Server};
//!
//! let server = Server::start(|request| match request.path.as_str() {
//!     "/file" => Response::ok("contents").with_header("ETag", "\"1\""),
//!     _ => Response::status(404),
//! });
//! assert!(server.url.starts_with("http://127.0.0.1:") && server.requests().is_empty());
//! ```

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

/// A server that answers each request with a function, and remembers them all.
#[derive(Clone)]
pub struct Server {
    /// Its origin, such as `http://127.0.0.1:4711`.
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

/// The head of a request.
#[derive(Clone, Debug)]
pub struct Request {
    /// Such as `GET`.
    pub method: String,
    /// With the query, and still percent-encoded.
    pub path: String,
    headers: Vec<(String, String)>,
}

/// An answer. A `HEAD` request gets all of it but the body.
pub struct Response {
    status: u16,
    headers: String,
    body: Vec<u8>,
    fault: Option<Fault>,
}

/// How sending a body goes wrong.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The connection closes after half of it.
    Cut,
    /// None of it comes, until the client gives up.
    Stall,
}

impl Server {
    /// Listens on a free port until the process ends.
    pub fn start(answer: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server = Self { url, requests: Arc::default() };
        let (requests, answer) = (server.requests.clone(), Arc::new(answer));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (requests, answer) = (requests.clone(), answer.clone());
                thread::spawn(move || {
                    let request = Request::read(&stream)?;
                    requests.lock().unwrap().push(request.clone());
                    answer(&request).send(&request, stream).ok()
                });
            }
        });
        server
    }

    /// The requests since the last call, in the order they came.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

impl Request {
    /// The value of a header, whatever the case of its name.
    pub fn header(&self, name: &str) -> Option<&str> {
        let found = self.headers.iter().find(|(found, _)| found.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }

    fn read(stream: &TcpStream) -> Option<Self> {
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        let mut lines = lines.take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let (method, path) = first.strip_suffix(" HTTP/1.1")?.split_once(' ')?;
        let header = |line: String| line.split_once(": ").map(|(a, b)| (a.into(), b.into()));
        let headers = lines.filter_map(header).collect();
        Some(Self { method: method.into(), path: path.into(), headers })
    }
}

impl Response {
    /// Status 200, with this body.
    pub fn ok(body: impl Into<Vec<u8>>) -> Self {
        Self::status(200).with_body(body)
    }

    /// This status, with no body.
    pub fn status(status: u16) -> Self {
        Self { status, headers: String::new(), body: Vec::new(), fault: None }
    }

    /// Replaces the body.
    pub fn with_body(self, body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..self }
    }

    /// Adds a header. `Content-Length` is added by the server.
    pub fn with_header(self, name: &str, value: impl std::fmt::Display) -> Self {
        Self { headers: format!("{}{name}: {value}\r\n", self.headers), ..self }
    }

    /// Makes sending the body go wrong.
    pub fn with_fault(self, fault: Fault) -> Self {
        Self { fault: Some(fault), ..self }
    }

    fn send(self, request: &Request, mut stream: TcpStream) -> io::Result<()> {
        let Self { status, headers, body, fault } = self;
        let length = body.len();
        let head = format!(
            "HTTP/1.1 {status} Mock\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n"
        );
        stream.write_all(head.as_bytes())?;
        match fault {
            _ if request.method == "HEAD" => Ok(()),
            Some(Fault::Cut) => stream.write_all(&body[..length / 2]),
            Some(Fault::Stall) => stream.read(&mut [0]).map(drop),
            None => stream.write_all(&body),
        }
    }
}
