use std::thread;

use ortq_testing::TinyModel;
use serde_json::{Value, json};

use super::{CHAT, Served, chat, with_tiny};
use crate::jobs::{quantize_args, with_model};

fn content(answer: &Value, index: usize) -> &str {
    answer["choices"][index]["message"]["content"].as_str().unwrap()
}

fn joined(chunks: &[Value], key: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"][key].as_str()).collect()
}

#[test]
fn a_greedy_reply_is_that_of_generate_whole_or_streamed() {
    let sandbox = with_tiny();
    let args = ["generate", "tiny", "-p", "Why?", "--greedy", "--max-new-tokens", "24", "--json"];
    let own = sandbox.run(&args).succeeds().json();
    let served = Served::start(&sandbox, &["tiny"]);
    let whole = served.post(CHAT, &chat(json!({"store": false, "stop": null}))).json();
    assert_eq!(
        (content(&whole, 0), &whole["model"]),
        (own["text"].as_str().unwrap(), &json!("tiny"))
    );
    assert_eq!(whole["choices"][0]["finish_reason"], "length");
    assert_eq!(whole["usage"]["prompt_tokens"], own["prompt_tokens"]);

    let parts = json!([{"role": "user", "content": [{"type": "text", "text": "Why?"}]}]);
    let more =
        json!({"messages": parts, "stream": true, "stream_options": {"include_usage": true}});
    let chunks = served.post(CHAT, &chat(more)).chunks();
    assert_eq!(
        (joined(&chunks, "content"), joined(&chunks, "role")),
        (content(&whole, 0).into(), "assistant".into())
    );
    let [.., end, usage] = &chunks[..] else { panic!() };
    assert_eq!(end["choices"][0]["finish_reason"], "length");
    assert_eq!((&usage["choices"], &usage["usage"]["completion_tokens"]), (&json!([]), &json!(24)));
    let cached = &usage["usage"]["prompt_tokens_details"]["cached_tokens"];
    assert_eq!(cached.as_u64().unwrap() + 1, own["prompt_tokens"]);
}

#[test]
fn concurrent_clients_of_a_quantized_model_get_what_each_gets_alone() {
    let sandbox = with_model(TinyModel::default());
    sandbox.run(&quantize_args(&["tiny", "-o", "out"])).succeeds();
    let served = Served::start(&sandbox, &["out", "--slots", "4"]);
    let ask = |client: usize| {
        let messages = json!([{"role": "user", "content": "Why? ".repeat(1 + client * 7)}]);
        let more = json!({"messages": messages, "temperature": 1, "seed": client, "ignore_eos": true,
            "max_tokens": 200 + 31 * client, "logprobs": true});
        served.post(CHAT, &chat(more)).json()["choices"].take()
    };
    let together: Vec<_> = thread::scope(|scope| {
        let clients: Vec<_> = (0..10).map(|client| scope.spawn(move || ask(client))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });
    assert!(together == (0..10).map(ask).collect::<Vec<_>>());
}

#[test]
fn sampling_parameters_are_honoured() {
    let served = Served::start(&with_tiny(), &["tiny"]);
    let ask = |more| served.post(CHAT, &chat(more)).json();
    let two = ask(json!({"temperature": 5, "seed": -7, "n": 2}));
    assert_ne!(content(&two, 0), content(&two, 1));
    assert_eq!(content(&two, 0), content(&ask(json!({"temperature": 5, "seed": -7})), 0));

    let bias = json!({"120": 100, "121": 50});
    assert_eq!(content(&ask(json!({"logit_bias": bias, "max_completion_tokens": 3})), 0), "xxx");
    let penalized = ask(json!({"logit_bias": bias, "frequency_penalty": 100, "max_tokens": 2}));
    assert_eq!(content(&penalized, 0), "xy");
    let stopped =
        ask(json!({"regex": "abcdef", "stop": "cd", "logprobs": true, "top_logprobs": 3}));
    let choice = &stopped["choices"][0];
    assert_eq!((content(&stopped, 0), &choice["finish_reason"]), ("ab", &json!("stop")));
    let first = &choice["logprobs"]["content"][0];
    assert_eq!((&first["token"], &first["bytes"]), (&json!("a"), &json!([97])));
    assert_eq!(first["top_logprobs"].as_array().unwrap().len(), 3);
}

#[test]
fn completions_continue_and_score_texts() {
    let sandbox = with_tiny();
    let args = ["generate", "tiny", "-p", "é b", "--raw", "--greedy", "--max-new-tokens", "16"];
    let own = sandbox.run(&args).succeeds().stdout;
    let served = Served::start(&sandbox, &["tiny"]);
    let ask = |body| served.post("/v1/completions", &body).json()["choices"].take();
    let both = ask(json!({"prompt": ["é b", "é b".as_bytes()], "temperature": 0}));
    assert_eq!([&both[0]["text"], &both[1]["text"]], [own.strip_suffix('\n').unwrap(); 2]);

    let scored = ask(json!({"prompt": "é b", "echo": true, "logprobs": 1, "max_tokens": 0}));
    let logprobs = &scored[0]["logprobs"];
    assert_eq!(scored[0]["text"], "é b");
    assert_eq!(logprobs["tokens"], json!(["bytes:\\xc3", "bytes:\\xa9", " ", "b"]));
    assert_eq!(logprobs["text_offset"], json!([0, 1, 1, 2]));
    assert!(logprobs["token_logprobs"][0].is_null());
    assert_eq!(logprobs["token_logprobs"][3], logprobs["top_logprobs"][3]["b"]);
}

#[test]
fn a_schema_holds_the_same_in_generate_and_over_http() {
    let sandbox = with_tiny();
    let schema =
        json!({"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"});
    sandbox.write("schema.json", format!("\u{feff}{schema}"));
    let generate = |more: &[&str]| {
        sandbox.run(&[&["generate", "tiny", "-p", "Why?", "--greedy"], more].concat())
    };
    let own = generate(&["--json-schema", "schema.json"]).succeeds();
    assert!(own.json()["ok"].is_boolean());
    generate(&["--json-schema", "{oops"]).fails(2, &["--json-schema is not JSON"]);
    generate(&["--regex", "(a"]).fails(2, &["unclosed"]);

    let format = json!({"type": "json_schema", "json_schema": {"name": "a", "schema": schema}});
    let answer =
        Served::start(&sandbox, &["tiny"]).post(CHAT, &chat(json!({"response_format": format})));
    assert_eq!(content(&answer.json(), 0), own.stdout.trim_end());
}

#[test]
fn a_required_call_comes_whole_or_streamed_and_its_result_goes_back() {
    let served = Served::start(&with_tiny(), &["tiny"]);
    let tool = |name| {
        let parameters = json!({"properties": {"unit": {"const": "°C"}}, "required": ["unit"]});
        json!({"type": "function", "function": {"name": name, "parameters": parameters}})
    };
    let choice = json!({"type": "function", "function": {"name": "weather"}});
    let mut body = chat(
        json!({"tools": [tool("time"), tool("weather")], "tool_choice": choice, "max_tokens": 200}),
    );
    let first = served.post(CHAT, &body).json();
    let (choice, message) = (&first["choices"][0], &first["choices"][0]["message"]);
    let function = json!({"name": "weather", "arguments": r#"{"unit":"°C"}"#});
    assert_eq!(
        (&choice["finish_reason"], &message["content"]),
        (&json!("tool_calls"), &Value::Null)
    );
    assert_eq!(message["tool_calls"][0]["function"], function);

    body["stream"] = true.into();
    let chunks = served.post(CHAT, &body).chunks();
    let calls = chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"].get("tool_calls"));
    let calls: Vec<_> = calls.map(|calls| (&calls[0]["index"], &calls[0]["function"])).collect();
    assert_eq!((calls, joined(&chunks, "content")), (vec![(&json!(0), &function)], String::new()));

    let result =
        json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "9"});
    body["messages"].as_array_mut().unwrap().extend([message.clone(), result]);
    (body["stream"], body["tool_choice"], body["max_tokens"]) =
        (false.into(), "auto".into(), 1.into());
    let usage = |answer: &Value, key: &str| answer["usage"][key].as_u64().unwrap();
    assert!(
        usage(&served.post(CHAT, &body).json(), "prompt_tokens") > usage(&first, "total_tokens")
    );
}

#[test]
fn reasoning_has_a_field_of_its_own() {
    let sandbox = with_tiny();
    let template =
        "{{ messages[0].content }}<think>{% if enable_thinking is false %}</think>{% endif %}";
    sandbox.write("tiny/chat_template.jinja", template);
    let served = Served::start(&sandbox, &["tiny"]);
    let body = json!({"regex": "yes", "logit_bias": {"120": 100}, "max_tokens": 3});
    let message = |body: &Value| {
        served.post(CHAT, &chat(body.clone())).json()["choices"][0]["message"].take()
    };
    assert_eq!(
        message(&body),
        json!({"role": "assistant", "content": "", "reasoning_content": "xxx"})
    );
    let direct = json!({"regex": "yes", "reasoning_effort": "none"});
    assert_eq!(message(&direct), json!({"role": "assistant", "content": "yes"}));
}

#[test]
fn stop_strings_skip_reasoning() {
    let sandbox = with_tiny();
    sandbox.write("tiny/chat_template.jinja", "{# </think> #}{{ messages[0].content }}<think>");
    let served = Served::start(&sandbox, &["tiny"]);
    let body = chat(json!({"logit_bias": {"120": 100}, "stop": "xx", "max_tokens": 5}));
    let choice = served.post(CHAT, &body).json()["choices"][0].take();
    assert_eq!(choice["message"]["reasoning_content"], "xxxxx");
    assert_eq!(choice["finish_reason"], "length");
    served
        .post(CHAT, &chat(json!({"reasoning_effort": "none"})))
        .refuses(400, "`reasoning_effort`");
}

#[test]
fn only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_enforced() {
    for sign in ["<tool_call>", "<parameter="] {
        let sandbox = with_tiny();
        sandbox.write("tiny/chat_template.jinja", format!("{sign}{{{{ tools | tojson }}}}"));
        let served = Served::start(&sandbox, &["tiny"]);
        let build_body = |parameters: &Value, is_strict: bool, choice: &str| {
            let function = json!({"name": "f", "parameters": parameters, "strict": is_strict});
            let tools = json!([{"type": "function", "function": function}]);
            chat(
                json!({"tools": tools, "parallel_tool_calls": false, "tool_choice": choice, "max_tokens": 120}),
            )
        };
        let property = json!({"properties": {"a": {"type": "boolean", "not": {"const": 1}}}, "required": ["a"]});
        for parameters in [&property, &json!({"not": {"required": ["a"]}})] {
            served.post(CHAT, &build_body(parameters, true, "auto")).refuses(400, "not");
            served.post(CHAT, &build_body(parameters, false, "auto")).json();
        }
        let answer = served.post(CHAT, &build_body(&property, false, "required")).json();
        let arguments =
            answer["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"].as_str();
        assert!(matches!(arguments, Some(r#"{"a":true}"# | r#"{"a":false}"#)), "{answer}");
    }
}
