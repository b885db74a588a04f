//! Chats that were saved as the text of a list. `DataFrame.to_csv` wrote each cell here, from lists
//! or from the NumPy arrays that `read_parquet` gives.

use super::Desk;

const LIST: &str = r#""[{'role': 'user', 'content': 'It\'s ""5""\nnow\\ é\xa0\u200b\U000e0001'}, {'role': 'assistant', 'content': ""Don't"", 'tool_calls': None}]""#;
const ARRAY: &str = r#""[{'role': 'user', 'content': 'It\'s ""5""\nnow\\ é\xa0\u200b\U000e0001', 'tool_calls': None}
 {'role': 'assistant', 'content': ""Don't"", 'tool_calls': None}]""#;
const PARTS: &str = r#""[{'role': 'user', 'content': array([{'type': 'text', 'text': 'a'}, {'type': 'text', 'text': 'b'}],
       dtype=object), 'w': 1.5, 'k': True}                                                        ]""#;
const CHAT: &str = "[user]It's \"5\"\nnow\\ é\u{a0}\u{200b}\u{e0001}[assistant]Don't";

#[test]
fn a_chat_saved_by_pandas_is_a_chat_in_any_column() {
    let desk = Desk::new();
    for (cell, expected) in [(LIST, CHAT), (ARRAY, CHAT), (PARTS, "[user]a\nb")] {
        for column in ["messages", "text", "prompt"] {
            assert_eq!(
                desk.read("a.csv", format!(",{column}\n0,{cell}\n")),
                [expected],
                "{column}"
            );
        }
        assert_eq!(desk.warned("a.csv", format!("dialogue\n{cell}\n")).0, [expected]);
    }
}

#[test]
fn a_prompt_of_messages_keeps_its_completion() {
    let desk = Desk::new();
    let prompt = r#""[{'role': 'user', 'content': 'Q'}]""#;
    for (column, cell) in [
        ("completion", r#""[{'role': 'assistant', 'content': 'A'}]""#),
        ("completion", "A"),
        ("response", "A"),
    ] {
        let rows = desk.read("a.csv", format!("prompt,{column}\n{prompt},{cell}\n"));
        assert_eq!(rows, ["[user]Q[assistant]A"]);
    }
}

#[test]
fn a_chat_that_is_cut_off_is_an_error_and_other_lists_are_text() {
    let desk = Desk::new();
    let message = desk.error("a.csv", "text\n\"[{'role': 'user', 'content': 'Hel\"\n");
    assert!(message.contains("line 2: the text looks like a list of messages"), "{message}");
    for prose in ["['a' 'b']", "[{'x': 1}]", "[{'role': 'user'}] is a list", "[1] See below"] {
        assert_eq!(desk.read("a.csv", format!("text\n{prose}\n")), [prose]);
    }
}

#[test]
fn the_text_parts_of_a_message_are_lines() {
    let parts = r#"[{"type": "text", "text": "One"}, {"type": "image", "text": null}, "two"]"#;
    let row = format!(r#"{{"messages": [{{"role": "user", "content": {parts}}}]}}"#);
    assert_eq!(Desk::new().read("a.jsonl", row), ["[user]One\ntwo"]);
}

#[test]
fn roles_are_translated_or_refused() {
    let directory = Desk::new();
    let row = r#"{"messages": [{"role": "developer", "content": "S"}, {"role": "User", "content": "U"}]}"#;
    assert_eq!(directory.read("a.jsonl", row), ["[system]S[user]U"]);
    let message = directory.error("a.jsonl", row.replace("User", "usr"));
    assert!(message.contains("message 2 has the role \"usr\""), "{message}");
}

#[test]
fn prompt_keeps_its_system_context_and_completion() {
    let row = r#"{"system": "S", "question": "Q", "context": "C", "completion": "A"}"#;
    assert_eq!(Desk::new().read("a.jsonl", row), ["[system]S[user]Q\n\nC[assistant]A"]);
}
