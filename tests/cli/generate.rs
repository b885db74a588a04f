//! `ortq generate`.

use std::fs::File;
use std::io::Read;
use std::process::{Child, Stdio};

use ortq_testing::TinyModel;
use serde_json::{Value, json};

use crate::sandbox::{Run, Sandbox};

fn sandbox_with(model: TinyModel) -> Sandbox {
    let sandbox = Sandbox::new();
    model.write_onnx(sandbox.path("model"));
    sandbox
}

/// Eight tokens, none of them twice, so that the prompt shows in the reply.
fn arguments<'a>(flags: &[&'a str]) -> Vec<&'a str> {
    [
        &["generate", "model", "--max-new-tokens", "8", "--ignore-eos", "--presence-penalty", "99"],
        flags,
    ]
    .concat()
}

fn generate(sandbox: &Sandbox, flags: &[&str]) -> Value {
    sandbox.run(&arguments(&[flags, &["--json"]].concat())).succeeds().json()
}

fn with_stdin(sandbox: &Sandbox, input: &str, flags: &[&str]) -> Run {
    sandbox.write("stdin", input);
    Run::of(sandbox.command(&arguments(flags)).stdin(File::open(sandbox.path("stdin")).unwrap()))
}

/// The tiny model's template, written out.
fn templated(turns: &[(&str, &str)]) -> String {
    let turns: String = turns
        .iter()
        .map(|(role, text)| format!("<|im_start|>{role}\n{text}<|im_end|>\n"))
        .collect();
    turns + "<|im_start|>assistant\n"
}

#[test]
fn text_json_stdin_and_no_cache_give_the_same_reply() {
    let sandbox = sandbox_with(TinyModel::default());
    let reply = generate(&sandbox, &["-p", "Hi"]);
    assert_eq!(
        (reply["token_ids"].as_array().unwrap().len(), &reply["stop_reason"]),
        (8, &json!("max_new_tokens"))
    );
    assert_eq!(generate(&sandbox, &["-p", "Hi", "--no-cache"]), reply);
    let streamed = with_stdin(&sandbox, "Hi\n", &[]).succeeds();
    assert_eq!(streamed.stdout, format!("{}\n", reply["text"].as_str().unwrap()));
    assert!(streamed.stderr.contains("ended by the limit on new tokens"), "{}", streamed.stderr);

    TinyModel::default().write(sandbox.path("checkpoint"));
    let mut flags = arguments(&["-p", "Hi", "--json"]);
    flags[1] = "checkpoint";
    assert_eq!(sandbox.run(&flags).succeeds().json(), reply);
}

#[test]
fn the_template_is_applied_to_prompts_system_prompts_and_messages() {
    let sandbox = sandbox_with(TinyModel::default());
    let raw = |turns: &[_]| generate(&sandbox, &["--raw", "-p", &templated(turns)]);
    assert_eq!(generate(&sandbox, &["-p", "Hi"]), raw(&[("user", "Hi")]));
    assert_eq!(generate(&sandbox, &["--raw", "-p", "Hi"])["prompt_tokens"], 2);
    let turns = [("system", "Old"), ("user", "One"), ("assistant", "Two")];
    sandbox.write(
        "chat.json",
        json!(turns.map(|(role, text)| json!({"role": role, "content": text}))).to_string(),
    );
    assert_eq!(
        generate(&sandbox, &["--messages", "chat.json", "--system", "Be brief", "-p", "- three"]),
        raw(&[("system", "Be brief"), turns[1], turns[2], ("user", "- three")])
    );
    sandbox.write("model/chat_template.jinja", "{{ 'abc' if loud is false else 'a' }}");
    assert_eq!(
        generate(&sandbox, &["-p", "Hi", "--template-var", "loud=false"])["prompt_tokens"],
        3
    );
}

#[test]
fn tokenize_shows_what_the_model_would_read_and_needs_no_weights() {
    let sandbox = Sandbox::new();
    TinyModel::default().write(sandbox.path("model"));
    std::fs::remove_file(sandbox.path("model/model.safetensors")).unwrap();
    let tokenize =
        |flags: &[&str]| sandbox.run(&[&["tokenize", "model"], flags].concat()).succeeds();
    let chat = tokenize(&["-p", "Hi", "--json"]).json();
    assert_eq!(chat["text"], templated(&[("user", "Hi")]));
    assert_eq!((&chat["token_ids"][0], &chat["token_ids"][1]), (&json!(257), &json!(b'u')));
    assert_eq!(
        tokenize(&["--raw", "-p", "A", "-p", "B", "--json"]).json(),
        json!([{"token_ids": [65], "text": "A"}, {"token_ids": [66], "text": "B"}])
    );
    sandbox.write(
        "model/chat_template.jinja",
        "{{ tools }} {{ documents }} {{ add_generation_prompt }}",
    );
    sandbox.write(
        "chat.json",
        r#"{"messages": [{"role": "user", "content": "Hi"}], "documents": [2]}"#,
    );
    let variables = ["--template-var=tools=[1]", "--template-var=add_generation_prompt=false"];
    let shown = tokenize(&[&variables[..], &["--messages", "chat.json", "--json"]].concat()).json();
    assert_eq!(shown["text"], "[1] [2] False");
    assert_eq!(tokenize(&["--raw", "-p", "A\n"]).stdout, "\"A\\n\"\n[65, 10]\n");
}

#[test]
fn messages_may_hold_text_parts_but_no_image_and_no_tools_that_would_be_lost() {
    let sandbox = sandbox_with(TinyModel::default());
    let says = |part: Value| json!([{"role": "user", "content": [part]}]);
    let text = says(json!({"type": "text", "text": "Hi"}));
    sandbox.write("text.json", text.to_string());
    assert_eq!(generate(&sandbox, &["--messages", "text.json"]), generate(&sandbox, &["-p", "Hi"]));
    sandbox.write("image.json", says(json!({"type": "image"})).to_string());
    sandbox.run(&arguments(&["--messages", "image.json"])).fails(1, &["message 1", "\"image\""]);
    sandbox.write("tools.json", json!({"messages": text, "tools": [{"name": "tide"}]}).to_string());
    sandbox.run(&arguments(&["--messages", "tools.json"])).fails(1, &["leaves out \"tools\""]);
    with_stdin(&sandbox, "Hi\n", &["--messages", "tools.json", "--chat"]).fails(1, &["tools"]);
}

#[test]
fn raw_text_is_continued_with_its_space_and_a_chat_is_answered_without() {
    let sandbox = sandbox_with(TinyModel::default());
    let mut tokenizer = sandbox.read_json("model/tokenizer.json");
    // Every token reads as a word after a space, and a text loses its first space, as in SentencePiece.
    tokenizer["decoder"] = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"Regex": "^.+"}, "content": " word"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    sandbox.write("model/tokenizer.json", tokenizer.to_string());
    sandbox.write("model/tokenizer_config.json", r#"{"chat_template": "Hi"}"#);
    assert_eq!(generate(&sandbox, &["--raw", "-p", "Hi"])["text"], " word".repeat(8));
    assert_eq!(generate(&sandbox, &["-p", "Hi"])["text"], " word".repeat(8).trim_start());
}

#[test]
fn a_file_of_prompts_gives_what_each_gives_alone() {
    let sandbox = sandbox_with(TinyModel::default());
    let alone = json!(["A", "A longer one", "Éa"].map(|text| generate(&sandbox, &["-p", text])));
    sandbox.write("a.txt", "\u{feff}A\r\n\r\nA longer one\r\nÉa");
    sandbox.write("a.jsonl", "\"A\"\n{\"prompt\": \"A longer one\"}\n{\"messages\": [{\"role\": \"user\", \"content\": \"Éa\"}]}\n");
    sandbox.write(
        "a.json",
        r#"["A", {"prompt": "A longer one"}, [{"role": "user", "content": "Éa"}]]"#,
    );
    let utf16: Vec<u8> = sandbox.read("a.txt").encode_utf16().flat_map(u16::to_le_bytes).collect();
    sandbox.write("utf16.txt", utf16);
    for name in ["a.txt", "a.json", "utf16.txt"] {
        assert_eq!(generate(&sandbox, &["--prompts", name]), alone, "{name}");
    }
    assert_eq!(generate(&sandbox, &["--prompts", "a.jsonl", "--batch-size", "2"]), alone);
}

#[test]
fn a_chat_remembers_its_turns_and_keeps_their_cache() {
    let sandbox = sandbox_with(TinyModel::default());
    let turns =
        with_stdin(&sandbox, "One\nTwo\n/reset\nOne\n", &["--chat", "--json"]).succeeds().json();
    let history =
        [("user", "One"), ("assistant", turns[0]["text"].as_str().unwrap()), ("user", "Two")];
    sandbox.write("history.jsonl", json!(templated(&history)).to_string());
    let whole = &generate(&sandbox, &["--raw", "--prompts", "history.jsonl"])[0];
    assert_eq!(
        (&turns[1]["token_ids"], &turns[1]["prompt_tokens"]),
        (&whole["token_ids"], &whole["prompt_tokens"])
    );
    assert!(turns[1]["cached_tokens"].as_u64() >= turns[0]["prompt_tokens"].as_u64());
    assert_eq!(turns[2]["token_ids"], turns[0]["token_ids"]);
}

#[test]
fn flags_override_the_models_sampling_and_the_reported_seed_repeats_it() {
    let sandbox = sandbox_with(TinyModel::default());
    let greedy = generate(&sandbox, &["-p", "Hi"]);
    sandbox.write(
        "model/generation_config.json",
        r#"{"do_sample": true, "temperature": 50, "typical_p": 0.2}"#,
    );
    let run = sandbox.run(&arguments(&["-p", "Hi", "--json"])).succeeds();
    assert!(run.stderr.contains("warning: `typical_p`"), "{}", run.stderr);
    let drawn = run.json();
    assert_ne!(drawn["token_ids"], greedy["token_ids"]);
    assert_eq!(generate(&sandbox, &["-p", "Hi", "--seed", &drawn["seed"].to_string()]), drawn);
    assert_eq!(generate(&sandbox, &["-p", "Hi", "--greedy"]), greedy);
    assert_eq!(generate(&sandbox, &["-p", "Hi", "--temperature", "0"]), greedy);
    let stopped = generate(
        &sandbox,
        &["-p", "Hi", "--greedy", "--stop-token", &greedy["token_ids"][2].to_string()],
    );
    assert_eq!(
        (stopped["token_ids"].as_array().unwrap().len(), &stopped["stop_reason"]),
        (3, &json!("stop_token"))
    );
}

#[test]
fn the_profile_shows_one_pass_a_token_over_one_cache_buffer() {
    let sandbox = sandbox_with(TinyModel::default());
    sandbox.run(&arguments(&["-p", "Hi", "--profile", "times/run"])).fails(1, &["times"]);
    std::fs::create_dir(sandbox.path("times")).unwrap();
    generate(&sandbox, &["-p", "Hi", "--profile", "times/run"]);
    let events = sandbox.read_json(&format!("times/{}", sandbox.list("times")[0]));
    let attention = events
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["args"]["op_name"] == "GroupQueryAttention");
    let presents: Vec<_> = attention.map(|event| &event["args"]["output_type_shape"][1]).collect();
    assert_eq!(presents.len(), 8 * TinyModel::default().layers);
    assert!(
        presents.iter().all(|shape| shape.is_object() && *shape == presents[0]),
        "{presents:?}"
    );
}

#[test]
fn nan_logits_fail_the_run_and_name_the_step() {
    let sandbox = sandbox_with(TinyModel::default());
    let length = std::fs::metadata(sandbox.path("model/onnx/model.onnx_data")).unwrap().len();
    sandbox.write("model/onnx/model.onnx_data", vec![0xff; length as usize]);
    sandbox.run(&arguments(&["-p", "Hi"])).fails(1, &["NaN", "step 1", "ortq doctor"]);
}

#[test]
fn a_loop_is_warned_of() {
    let sandbox = sandbox_with(TinyModel::default());
    let flags = [
        "generate",
        "model",
        "-p",
        "Hi",
        "--ignore-eos",
        "--presence-penalty",
        "-99",
        "--stop-on-loop",
        "--json",
    ];
    let run = sandbox.run(&flags).succeeds();
    assert!(run.stderr.contains("warning: the reply loops"), "{}", run.stderr);
    assert_eq!(run.json()["stop_reason"], "loop");
}

#[test]
fn bad_input_gets_one_line_naming_the_cause() {
    let sandbox =
        sandbox_with(TinyModel { context: 16, chat_template: false, ..TinyModel::default() });
    sandbox.write("long.txt", "short\n\nmore than sixteen bytes\n");
    sandbox.write("huge.txt", "tide ".repeat(2_000_000));
    sandbox.write("empty.txt", " \n");
    sandbox.write("bad.jsonl", "\"fine\"\n{\"messages\": [{\"role\": \"user\"}]}\n");
    sandbox.write("cut.so", [&b"\x7fELF\x02\x01"[..], &[1; 90]].concat());
    sandbox.write("text.so", "not a library ".repeat(9));
    let cases: [(&[&str], i32, &[&str]); 12] = [
        (&[], 2, &["no prompt"]),
        (&["-p", "a", "--top-p", "2"], 2, &["top_p", "from 0 to 1"]),
        (&["-p", "a", "--temperature", "NaN"], 2, &["temperature"]),
        (&["-p", ""], 1, &["no tokens"]),
        (&["-p", "a", "--system", "b"], 1, &["no chat template"]),
        (&["--prompts", "long.txt"], 1, &["long.txt, line 3", "context of 16"]),
        (&["--prompts", "huge.txt"], 1, &["bytes has more tokens than", "context of 16"]),
        (&["--prompts", "empty.txt"], 1, &["empty.txt holds no prompt"]),
        (&["--prompts", "bad.jsonl"], 1, &["bad.jsonl, line 2", "content"]),
        (&["-p", "a", "--ort-library", "absent.so"], 1, &["cannot load absent.so"]),
        (&["-p", "a", "--ort-library", "cut.so"], 1, &["cut.so", "cut off"]),
        (&["-p", "a", "--ort-library", "text.so"], 1, &["cannot load text.so"]),
    ];
    for (flags, code, words) in cases {
        sandbox.run(&arguments(flags)).fails(code, words);
    }
}

/// A reply that would take hours, once its first byte has come.
fn endless(sandbox: &Sandbox) -> Child {
    let flags = [
        "generate",
        "model",
        "-p",
        "Hi",
        "--ignore-eos",
        "--temperature",
        "9",
        "--max-new-tokens",
        "900000",
    ];
    let mut child =
        sandbox.command(&flags).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    child
}

#[test]
fn a_closed_pipe_ends_the_run_cleanly() {
    let sandbox = sandbox_with(TinyModel { context: 1 << 20, ..TinyModel::default() });
    let mut child = endless(&sandbox);
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(0));
    assert!(!String::from_utf8_lossy(&output.stderr).contains("error"));
}

#[cfg(unix)]
#[test]
fn ctrl_c_ends_the_reply_and_says_so() {
    use std::os::unix::process::ExitStatusExt;

    let sandbox = sandbox_with(TinyModel { context: 1 << 20, ..TinyModel::default() });
    let child = endless(&sandbox);
    let signal = std::process::Command::new("sh")
        .args(["-c", &format!("kill -INT {}", child.id())])
        .status();
    assert!(signal.unwrap().success());
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.signal(), Some(2));
    assert!(output.stdout.ends_with(b"\n"));
    assert!(String::from_utf8_lossy(&output.stderr).contains("ended by an interruption"));
}
