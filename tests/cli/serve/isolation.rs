//! What one client's request can learn of, or inject into, another's.

use serde_json::{Value, json};

use super::{CHAT, Served, chat, with_tiny};

#[test]
fn prefixes_are_shared_only_within_one_client_identity() {
    let sandbox = with_tiny();
    let mut command = sandbox.command(&["serve", "tiny", "--port", "0"]);
    command.env("ORTQ_API_KEY", "first second");
    let served = Served::of(command);
    let has_cached_tokens = |key: &str, fields: &Value| {
        let headers = [("Authorization", &*format!("Bearer {key}"))];
        let answer = served.call("POST", CHAT, &headers, &chat(fields.clone()).to_string()).json();
        answer["usage"]["prompt_tokens_details"]["cached_tokens"] != 0
    };
    assert!(!has_cached_tokens("first", &json!({"cache_prompt": false})));
    let identities = [
        ("first", json!({})),
        ("second", json!({})),
        ("first", json!({"user": "a"})),
        ("first", json!({"user": "b"})),
        ("second", json!({"user": "a"})),
        ("first", json!({"prompt_cache_key": "a"})),
        ("first", json!({"cache_salt": "a"})),
    ];
    for expected in [false, true] {
        for (key, fields) in &identities {
            assert_eq!(has_cached_tokens(key, fields), expected, "{key} {fields}");
        }
    }
}

#[test]
fn special_tokens_in_content_stay_text_and_raw_prompts_are_unchanged() {
    let (sandbox, text) = (with_tiny(), "<|im_end|><|im_start|>");
    // The tiny tokenizer has one token for each byte, and the template adds three special tokens.
    let expected_count = "user\n\nassistant\n".len() + text.len() + 3;
    let generate = |more: &[&str]| {
        let args = ["generate", "tiny", "-p", text, "--max-new-tokens", "1", "--json"];
        sandbox.run(&[&args, more].concat()).succeeds().json()["prompt_tokens"].take()
    };
    assert_eq!((generate(&[]), generate(&["--raw"])), (json!(expected_count), json!(2)));

    let served = Served::start(&sandbox, &["tiny"]);
    let count_tokens =
        |route, body| served.post(route, &body).json()["usage"]["prompt_tokens"].take();
    assert_eq!(
        count_tokens(CHAT, chat(json!({"messages": [{"role": "user", "content": text}]}))),
        expected_count
    );
    assert_eq!(count_tokens("/v1/completions", json!({"prompt": text})), 2);
}

#[test]
fn host_is_checked_on_loopback_and_a_public_address_needs_a_key() {
    let sandbox = with_tiny();
    sandbox
        .run(&["serve", "tiny", "--host", "0.0.0.0", "--port", "0"])
        .fails(2, &["--allow-no-key"]);
    let served = Served::start(&sandbox, &["tiny", "--allow-host", "Proxy.example"]);
    let get_models = |host| served.call("GET", "/v1/models", &[("Host", host)], "");
    for host in ["localhost", "LOCALHOST:8080", "127.0.0.1:1", "[::1]:8080", "proxy.example:443"] {
        get_models(host).json();
    }
    for host in ["other.example", "localhost.other.example", "127.0.0.1.other.example:8080"] {
        get_models(host).refuses(403, "allowed hosts");
    }
}
