//! Chat templates render as in transformers, or fail where they fail there.

use std::fs;
use std::path::{Path, PathBuf};

use ortq_folder::{Chat, Tokenizer};
use serde_json::{Value, json};

use crate::text_support::{assert_fails, byte_folder, fixture, records};

/// A tiny tokenizer, with this config.
fn tokenizer_with(config: Value) -> Tokenizer {
    Tokenizer::open(byte_folder(config)).unwrap()
}

fn render(template: &str, messages: Value) -> ortq_folder::Result<String> {
    let chat = Chat { messages: messages.as_array().unwrap().clone(), ..Chat::default() };
    tokenizer_with(json!({"chat_template": template})).render_chat(&chat)
}

fn check_renderings(templates: &Path, expected: &Path) {
    let conversations: Value =
        serde_json::from_slice(&fs::read(fixture("conversations.json")).unwrap()).unwrap();
    let (records, mut wrong) = (records(expected), Vec::new());
    assert!(!records.is_empty());
    for records in records.chunk_by(|a, b| a["template"] == b["template"]) {
        let name = records[0]["template"].as_str().unwrap();
        let source = fs::read_to_string(templates.join(name)).unwrap();
        let tokenizer = tokenizer_with(match name.ends_with(".json") {
            true => serde_json::from_str(&source).unwrap(),
            false => json!({"chat_template": source, "bos_token": "<s>", "eos_token": "</s>"}),
        });
        for record in records {
            let given = &conversations[record["conversation"].as_str().unwrap()];
            let chat = Chat {
                messages: given["messages"].as_array().unwrap().clone(),
                tools: given.get("tools").cloned(),
                add_generation_prompt: given["add_generation_prompt"] != false,
                variables: given["variables"].as_object().cloned().unwrap_or_default(),
            };
            let dated = |text: String, form: &str| {
                text.replace(
                    &jiff::ZonedDateTime::now().strftime(form).to_string(),
                    &format!("<today {form}>"),
                )
            };
            let ours = tokenizer
                .render_chat(&chat)
                .map(|text| ["%d %B %Y", "%d %b %Y"].into_iter().fold(text, dated));
            if ours.as_deref().ok() != record["text"].as_str() {
                wrong.push(format!(
                    "{name}, {}:\n  {ours:?}\n  {}",
                    record["conversation"], record["text"]
                ));
            }
        }
    }
    assert!(wrong.is_empty(), "{} of {} differ:\n{}", wrong.len(), records.len(), wrong.join("\n"));
}

#[test]
fn turns_tools_and_reasoning_render_as_in_transformers() {
    check_renderings(&fixture("templates"), &fixture("chats.jsonl"));
}

#[test]
#[ignore = "needs ORTQ_TEMPLATES, a folder of templates, and ORTQ_RENDERINGS, their chats.jsonl"]
fn other_templates_render_as_in_transformers() {
    let path = |name| PathBuf::from(std::env::var_os(name).expect(name));
    check_renderings(&path("ORTQ_TEMPLATES"), &path("ORTQ_RENDERINGS"));
}

#[test]
fn a_template_that_cannot_render_is_an_error_and_plain_text_still_works() {
    let cases = [
        (json!("{% if %}"), "syntax error"),
        (json!("{{ raise_exception('No users here') }}"), "No users here"),
        (
            json!("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}"),
            "limit of 20000000 steps",
        ),
        (json!([{"name": "rag", "template": "x"}]), "default"),
    ];
    for (template, cause) in cases {
        let tokenizer = tokenizer_with(json!({"chat_template": template}));
        assert_fails(tokenizer.encode_prompt("a"), cause);
        assert_eq!(tokenizer.encode("a", true).unwrap(), [0]);
    }
    assert_fails(
        tokenizer_with(json!({"chat_template": null})).render_chat(&Chat::default()),
        "no chat template",
    );
}

#[test]
fn pythons_methods_and_operators_work_as_in_jinja() {
    let records = records(&fixture("expressions.jsonl"));
    assert!(!records.is_empty());
    let differs = |record: &Value| {
        let template = record["template"].as_str().unwrap();
        let ours = render(template, json!([{"role": "user", "content": " é, b  c,\td "}]));
        (ours.as_deref().ok() != record["text"].as_str())
            .then(|| format!("{template}:\n  {ours:?}\n  {}", record["text"]))
    };
    let wrong: Vec<_> = records.iter().filter_map(differs).collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn with_tools(tools: Value) -> Chat {
    Chat { tools: Some(tools), ..Chat::default() }
}

#[test]
fn the_template_is_chosen_as_transformers_chooses_it() {
    let both = |tokenizer: Tokenizer| {
        [Chat::default(), with_tools(json!([]))]
            .map(|chat| tokenizer.render_chat(&chat).unwrap_or_else(|_| "fails".into()))
    };
    let list = json!([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]);
    assert_eq!(both(tokenizer_with(json!({"chat_template": list}))), ["plain", "tools"]);
    let map = json!({"default": "plain", "tool_use": "{% if %}"});
    assert_eq!(both(tokenizer_with(json!({"chat_template": map}))), ["plain", "fails"]);

    // Any file hides the whole of the config's entry.
    let folder = byte_folder(json!({"chat_template": list}));
    let write = |name, text| fs::write(folder.path().join(name), text).unwrap();
    fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
    write("additional_chat_templates/tool_use.jinja", "variant");
    assert_eq!(both(Tokenizer::open(&folder).unwrap()), ["fails", "variant"]);
    write("chat_template.jinja", "\u{feff}{% if true %}\r\nfrom the file{% endif %}\r\n");
    assert_eq!(both(Tokenizer::open(&folder).unwrap()), ["from the file", "variant"]);
}

#[test]
fn tools_that_the_template_leaves_out_are_an_error() {
    let check = |template: Value, tools: Value| {
        tokenizer_with(json!({"chat_template": template})).check_tools(&with_tools(tools))
    };
    let tide = || json!([{"name": "tide"}]);
    assert_fails(check(json!("{{ messages }}"), tide()), "leaves out \"tools\"");
    assert_fails(check(json!("{% if false %}{{ tools }}{% endif %}"), tide()), "leaves out");
    check(json!("{{ messages }}"), json!([])).unwrap();
    check(json!("{{ tools[0].name }}"), tide()).unwrap();
    check(json!({"default": "plain", "tool_use": "{{ tools | tojson }}"}), tide()).unwrap();
}

#[test]
fn text_parts_reach_any_template_and_other_parts_are_refused_by_kind() {
    let says = |content: Value| json!([{"role": "user", "content": content}]);
    let parts =
        says(json!([{"type": "text", "text": "One"}, {"type": "input_text", "text": "Two"}]));
    let cases = [
        ("{{ '>' + messages[0].content }}", ">One\nTwo"),
        ("{{ messages[0].content }}", "One\nTwo"),
        ("{{ messages[0].content if messages[0].content is string }}", "One\nTwo"),
        ("{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}", "[One][Two]"),
    ];
    for (template, text) in cases {
        assert_eq!(render(template, parts.clone()).unwrap(), text, "{template}");
    }
    let template = "{{ messages[0].content }}";
    assert_fails(render(template, says(json!([{"type": "image_url"}]))), "type \"image_url\"");
    assert_fails(render(template, says(json!(["a", {"audio": "a.wav"}]))), "type \"audio\"");
    let result = json!([{"role": "tool", "content": [{"type": "port"}]}]);
    assert_eq!(render(template, result).unwrap(), "[{'type': 'port'}]");
}
