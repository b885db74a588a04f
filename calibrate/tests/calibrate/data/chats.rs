use super::Desk;

const TEMPLATE: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}\
                        {% if add_generation_prompt %}[assistant]{% endif %}";

#[test]
fn a_chat_goes_through_the_template_and_an_unanswered_one_opens_the_reply() {
    let desk = Desk::with_template(Some(TEMPLATE));
    let row = r#"{"system": "Be brief", "instruction": "Add", "input": "2 2", "output": "4"}"#;
    assert_eq!(desk.read("a.jsonl", row), ["[system]Be brief[user]Add\n\n2 2[assistant]4"]);
    assert_eq!(desk.read("a.csv", "instruction,input\nSing,"), ["[user]Sing[assistant]"]);
}

#[test]
fn a_chat_is_adapted_to_a_strict_template_or_to_none() {
    let row = r#"{"system": "S", "instruction": "U", "output": "A"}"#;
    let strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}";
    let desk = Desk::with_template(Some(&format!("{strict}{TEMPLATE}")));
    assert_eq!(desk.read("a.jsonl", row), ["[user]S\n\nU[assistant]A"]);
    assert_eq!(Desk::new().read("a.jsonl", row), ["System: S\n\nUser: U\n\nAssistant: A"]);
}

#[test]
fn openai_tool_arguments_are_encoded_once() {
    let template = "{{ tools | tojson }}{% for m in messages %}{% for call in m.tool_calls or [] %}\
                    <tool_call>{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}";
    let row = r#"{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": null,
        "tool_calls": [{"function": {"name": "f", "arguments": "{\"city\": \"Oslo\"}"}}]}]}"#;
    let texts = Desk::with_template(Some(template)).read("a.json", row);
    assert_eq!(texts, [r#"null<tool_call>{"city": "Oslo"}"#]);
}

#[test]
fn tools_that_the_template_omits_are_written_into_the_messages() {
    let row = r#"{"messages": [{"role": "user", "content": "Q"}], "tools": [{"name": "tide"}]}"#;
    let texts = Desk::with_template(Some(TEMPLATE)).read("a.jsonl", row);
    assert!(texts[0].starts_with("[user]Q") && texts[0].contains("\"tide\""), "{texts:?}");
}
