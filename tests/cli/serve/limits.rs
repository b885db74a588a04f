use serde_json::{Value, json};

use super::{CHAT, Served, chat, with_tiny};

fn endless(more: Value) -> Value {
    let mut body = chat(more);
    (body["ignore_eos"], body["max_tokens"]) = (true.into(), Value::Null);
    body
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let args = ["tiny", "--context", "100", "--max-body-kb", "8", "--max-schema-kb", "1"];
    let served = Served::start(&with_tiny(), &args);
    let user = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let schema = |schema| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let refused = [
        (json!({"mirostat": 2}), "`mirostat` is not supported"),
        (json!({"modalities": ["audio"]}), "`modalities`"),
        (json!({"reasoning_effort": "high"}), "`reasoning_effort`"),
        (json!({"temperature": "hot"}), "`temperature` is malformed"),
        (json!({"top_p": 2}), "top_p must be from 0 to 1"),
        (json!({"n": 0}), "`n` must be from 1"),
        (json!({"n": 100}), "the queue holds 72"),
        (json!({"logit_bias": {"99999": 1}, "stream": true}), "token id 99999"),
        (json!({"messages": []}), "`messages` is empty"),
        (json!({"messages": [{"role": "king", "content": ""}]}), "`messages[0]` needs a `role`"),
        (user(json!([{"type": "image_url"}])), "only text is supported"),
        (user("a".repeat(200).into()), "maximum context length is 100"),
        (user("a".repeat(5000).into()), "bytes, and the maximum context length"),
        (json!({"tool_choice": "required"}), "there are no `tools`"),
        (json!({"tools": [{"type": "web_search"}]}), "`tools` must each be"),
        (schema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (schema(json!({"const": "a".repeat(2000)})), "may take 1024 bytes"),
    ];
    for (more, words) in refused {
        served.post(CHAT, &chat(more)).refuses(400, words);
    }
    served.post(CHAT, &chat(user("a".repeat(9000).into()))).refuses(413, "8192 bytes");
    for body in ["", "{\"a\":", "[]", &"[".repeat(100)] {
        served.call("POST", CHAT, &[], body).refuses(400, "no JSON object");
    }
    served.call("POST", CHAT, &[], &"[".repeat(5000)).refuses(413, "JSON values");
    served.call("GET", CHAT, &[], "").refuses(405, "GET");
    served.call("POST", "/chat/completions", &[], "").refuses(404, "ends in /v1");
    assert_eq!(served.post(CHAT, &endless(json!({}))).json()["usage"]["total_tokens"], 100);
    served.await_metric(r#"ortq_requests_total{route="/v1/chat/completions",status="413"} 2"#);
}

#[test]
fn the_key_guards_every_route_but_health() {
    let sandbox = with_tiny();
    sandbox.run(&["serve", "tiny", "--port", "0", "--api-key", ""]).fails(2, &["API key"]);
    let mut command = sandbox.command(&["serve", "tiny", "--port", "0"]);
    command.env("ORTQ_API_KEY", "sesame\n");
    let served = Served::of(command);
    let routes =
        [CHAT, "/v1/completions", "/v1/embeddings", "/v1/rerank", "/v1/models", "/metrics", "/a"];
    for (route, method) in routes.into_iter().flat_map(|route| [(route, "GET"), (route, "POST")]) {
        served.call(method, route, &[], "").refuses(401, "API key");
        served
            .call(method, route, &[("Authorization", "Bearer sesam")], "")
            .refuses(401, "API key");
    }
    assert_eq!(served.call("GET", "/health", &[], "").json()["status"], "ok");
    served.call("GET", "/v1/models", &[("Authorization", "Bearer sesame")], "").json();
}

#[test]
fn only_the_pages_named_may_call() {
    let (sandbox, page) = (with_tiny(), ("Origin", "https://app.example"));
    let body = chat(json!({})).to_string();
    Served::start(&sandbox, &["tiny"])
        .call("POST", CHAT, &[page], &body)
        .refuses(403, "--allow-origin");
    let served = Served::start(
        &sandbox,
        &["tiny", "--allow-origin", "https://App.example/", "--api-key", "k"],
    );
    let asked =
        served.call("OPTIONS", CHAT, &[page, ("Access-Control-Request-Method", "POST")], "");
    let called = served.call("POST", CHAT, &[page, ("Authorization", "Bearer k")], &body);
    for answer in [asked, called] {
        assert!(answer.status == 200 && answer.headers["access-control-allow-origin"] == page.1);
    }
    served
        .call("POST", CHAT, &[("Origin", "https://other.example")], &body)
        .refuses(403, "other.example");
}

#[test]
fn a_full_queue_says_so_and_a_client_that_leaves_frees_its_place() {
    let served = Served::start(
        &with_tiny(),
        &["tiny", "--slots", "1", "--queue", "1", "--context", "100000"],
    );
    let clients = [true, false].map(|stream| served.open(&endless(json!({"stream": stream}))));
    served.await_metric("ortq_replies_waiting 1");
    let refused = served.post(CHAT, &chat(json!({})));
    refused.refuses(503, "the queue is full");
    assert!(refused.headers.contains_key("retry-after"));
    drop(clients);
    served.await_metric("ortq_replies_abandoned_total 2");
    served.post(CHAT, &chat(json!({"n": 2}))).json();
}

#[cfg(unix)]
#[test]
fn sigterm_lets_running_replies_finish_and_no_prompt_is_logged() {
    use std::io::read_to_string;

    use nix::sys::signal::{Signal, kill};

    let mut served = Served::start(&with_tiny(), &["tiny", "--context", "4000"]);
    let (client, _idle) = (served.open(&endless(json!({}))), served.open(&json!({})));
    served.await_metric("ortq_replies_running 1");
    kill(nix::unistd::Pid::from_raw(served.child.id() as i32), Signal::SIGTERM).unwrap();
    assert!(read_to_string(client).unwrap().contains(r#""total_tokens":4000"#));
    assert!(served.child.wait().unwrap().success());
    let stdout = read_to_string(served.child.stdout.take().unwrap()).unwrap();
    assert_eq!(stdout + &read_to_string(served.child.stderr.take().unwrap()).unwrap(), "");
}

#[test]
fn a_response_over_its_limit_is_refused_unless_streamed() {
    let served =
        Served::start(&with_tiny(), &["tiny", "--max-response-mb", "1", "--context", "1500"]);
    let logprobs = json!({"logprobs": true, "top_logprobs": 20, "logit_bias": {"120": 100}});
    let ask = |more: Value| {
        let mut body = chat(logprobs.clone());
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        served.post(CHAT, &body)
    };
    ask(json!({"n": 72, "max_tokens": 1300})).refuses(400, "limit of 1048576 bytes");
    let echo = json!({"prompt": "a".repeat(1000), "echo": true, "logprobs": 20, "n": 72});
    served.post("/v1/completions", &echo).refuses(400, "limit of 1048576 bytes");
    served.await_metric("ortq_generated_tokens_total 0");
    // Without `max_tokens` the size is known only as the reply grows.
    ask(json!({"max_tokens": null})).refuses(400, "limit of 1048576 bytes");
    assert!(ask(json!({"max_tokens": null, "stream": true})).chunks().len() > 1400);
}

#[test]
fn json_values_count_towards_the_body_limit_inside_arguments_too() {
    let served = Served::start(&with_tiny(), &["tiny", "--max-body-kb", "16"]);
    let values = json!({"a": vec![0; 2000]});
    served
        .post(CHAT, &chat(json!({"chat_template_kwargs": values})))
        .refuses(413, "1024 JSON values");
    let call = json!({"function": {"name": "f", "arguments": values.to_string()}});
    let messages = json!([{"role": "assistant", "tool_calls": [call]}]);
    served.post(CHAT, &chat(json!({"messages": messages}))).refuses(413, "1024 JSON values");
    let messages = json!([{"role": "user", "content": "\\\",".repeat(1500)}]);
    served.post(CHAT, &chat(json!({"messages": messages, "max_tokens": 1}))).json();
}

#[test]
fn a_tool_enters_the_grammar_once_and_a_costly_regex_is_refused() {
    let served = Served::start(&with_tiny(), &["tiny"]);
    let parameters = json!({"properties": {"a": {"const": "b".repeat(4000)}}});
    let tool = json!({"type": "function", "function": {"name": "f", "strict": true, "parameters": parameters}});
    // A copy for each mention would be over the limit on a grammar's complexity.
    let mentions = vec![json!({"type": "function", "function": {"name": "f"}}); 5_000];
    let choice =
        json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": mentions}});
    let answer =
        served.post(CHAT, &chat(json!({"tools": [tool], "tool_choice": choice, "max_tokens": 5})));
    assert_eq!(answer.json()["choices"][0]["message"]["content"], "<tool");
    served.post(CHAT, &chat(json!({"regex": r"\w?".repeat(4000)}))).refuses(400, "too complex");
}

#[test]
fn a_prompt_far_over_the_context_is_refused_before_it_is_tokenized_whole() {
    let served = Served::start(&with_tiny(), &["tiny"]);
    // It would fit if all its tokens were the longest. Only a whole tokenization reports tokens.
    let body = json!({"prompt": "é".repeat(40_000)});
    served.post("/v1/completions", &body).refuses(400, "has 80000 bytes");
}
