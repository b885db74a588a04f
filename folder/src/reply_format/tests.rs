use serde_json::json;

use super::*;

fn format(sign: &str) -> ReplyFormat {
    ReplyFormat {
        calls: CALL_FORMATS.iter().find(|(own, _)| *own == sign).map(|known| known.1),
        reasoning: Some(REASONING[0]),
        template: TemplateFeatures {
            offers_tools: true,
            writes_calls: true,
            has_single_call_limit: false,
            has_single_system_limit: false,
            has_verbatim_strings: false,
        },
    }
}

fn tools() -> Vec<Value> {
    let properties = json!({"city": {"type": "string"}, "days": {"type": "integer"}});
    vec![json!({"function": {"name": "weather", "parameters": {"properties": properties}}})]
}

/// Reasoning, content and calls, which must not depend on how the text is cut.
fn parse(format: ReplyFormat, prompt: &str, text: &str) -> (String, String, Value) {
    let characters: Vec<_> = text.chars().collect();
    let results = [1, 2, 3, 7, usize::MAX].map(|size| {
        let mut parser = format.parser(prompt, &tools());
        let pieces = characters.chunks(size).map(String::from_iter);
        let mut parts: Vec<_> = pieces.flat_map(|piece| parser.push(&piece, false)).collect();
        parts.extend(parser.push("", true));
        let (mut reasoning, mut content, mut calls) = (String::new(), String::new(), Vec::new());
        for part in parts {
            match part {
                ReplyPart::Reasoning(text) => reasoning += &text,
                ReplyPart::Content(text) => content += &text,
                ReplyPart::Call(call) => calls.push(json!([call.name, call.arguments])),
            }
        }
        (reasoning, content, Value::from(calls))
    });
    assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
    results[0].clone()
}

#[test]
fn every_format_gives_the_same_two_calls() {
    let one = r#"{"name": "weather", "arguments": {"city": "12", "days": 2}}"#;
    let two = r#"{"name": "weather", "arguments": "{\"city\": \"Köln's\", \"hot\": [true]}"}"#;
    let xml = |pairs: [(&str, &str); 2]| {
        let pairs = pairs.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
        format!("<tool_call>\n<function=weather>\n{}</function>\n</tool_call>\n", pairs.concat())
    };
    let replies = [
        ("<tool_call>", format!("<tool_call>\n{one}\n</tool_call>\n<tool_call>\n{two}\n</tool_call>")),
        ("<tool_call>", format!("<tool_call>[{one}, {two}]")),
        ("<|tool_call|>", format!("<|tool_call|>[{one}, {two}]")),
        ("[TOOL_CALLS]", format!("[TOOL_CALLS] [{one}, {two}]")),
        ("<|python_tag|>", format!("{}; {two}", one.replace("arguments", "parameters"))),
        ("<|python_tag|>", format!("<|python_tag|>{one}{two}")),
        (
            "[ARGS]",
            r#"[TOOL_CALLS]weather[ARGS]{"city": "12", "days": 2}[TOOL_CALLS]weather[CALL_ID]a1[ARGS]{"city": "Köln's", "hot": [true]}"#.to_owned(),
        ),
        (
            "<parameter=",
            xml([("city", "12"), ("days", "2")]) + &xml([("city", "Köln's"), ("hot", "[true]")]),
        ),
        (
            "<|tool_call_start|>",
            r#"<|tool_call_start|>[weather(city="12", days=2), weather(city='K\u00f6ln\'s', hot=[True],)]<|tool_call_end|>"#.to_owned(),
        ),
        (
            "<|tool_call>",
            r#"<|tool_call>call:weather{city:<|"|>12<|"|>,days:2}<tool_call|><|tool_call>call:weather{city:<|"|>Köln's<|"|>,hot:[true]}<tool_call|>"#.to_owned(),
        ),
    ];
    let calls = json!([
        ["weather", {"city": "12", "days": 2}],
        ["weather", {"city": "Köln's", "hot": [true]}],
    ]);
    for (sign, reply) in replies {
        let expected = ("Hm.".to_owned(), String::new(), calls.clone());
        assert_eq!(
            parse(format(sign), "", &format!("<think>\nHm.\n</think>\n\n{reply}")),
            expected
        );
        // Cut off anywhere, a reply still parses to something.
        for (end, _) in reply.char_indices() {
            parse(format(sign), "", &reply[..end]);
        }
    }
}

#[test]
fn what_is_no_call_stays_content() {
    let texts = [" a < b <tool \n", "So <tool_call>{\"name\": 1}</tool_call> it is", "<thi", ""];
    for text in texts {
        assert_eq!(parse(format("<tool_call>"), "", text), (String::new(), text.into(), json!([])));
    }
    let answer = r#"{"name": "Ann", "parameters": {}}"#;
    assert_eq!(parse(format("<|python_tag|>"), "", answer).1, answer);
    let deep = format!("<|tool_call_start|>[f(a={})]", "[".repeat(300));
    assert_eq!(parse(format("<|tool_call_start|>"), "", &deep).1, deep);
}

#[test]
fn a_closing_marker_inside_a_string_does_not_end_the_call() {
    let text = r#"Wait. <tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>"#;
    let expected = (String::new(), "Wait.".into(), json!([["f", {"a": "</tool_call>"}]]));
    assert_eq!(parse(format("<tool_call>"), "", text), expected);
}

#[test]
fn reasoning_may_be_opened_by_the_prompt() {
    let parsed = parse(format("<tool_call>"), "assistant\n<think>\n", "One.\n</think>\n\nTwo.");
    assert_eq!((parsed.0.as_str(), parsed.1.as_str()), ("One.", "Two."));
}

#[test]
fn a_template_without_tools_gets_them_in_its_messages() {
    let call = json!({"function": {"name": "weather", "arguments": "{\"days\": 2}"}});
    let messages = vec![
        json!({"role": "user", "content": "Rain?"}),
        json!({"role": "assistant", "content": null, "tool_calls": [call]}),
        json!({"role": "tool", "content": "wet"}),
        json!({"role": "tool", "content": [{"type": "text", "text": "cold"}]}),
    ];
    let chat = Chat { messages, tools: Some(tools().into()), ..Chat::default() };
    let own = format("<tool_call>");
    let kept = own.prepare(&chat).unwrap();
    assert_eq!(kept.messages[1]["tool_calls"][0]["function"]["arguments"], json!({"days": 2}));

    let template = TemplateFeatures { offers_tools: false, writes_calls: false, ..own.template };
    let bare = ReplyFormat { template, ..own };
    let Chat { messages, tools, .. } = bare.prepare(&chat).unwrap();
    let text = |index: usize| messages[index]["content"].as_str().unwrap();
    assert!(tools.is_none() && text(0).starts_with("Rain?") && text(0).contains("\"weather\""));
    assert_eq!(parse(own, "", text(1)).2, json!([["weather", {"days": 2}]]));
    assert!(messages.len() == 3 && text(2).contains("wet") && text(2).contains("cold"));
}

fn parse_arguments(mut parser: ReplyParser, text: &str) -> String {
    match &parser.push(text, true)[..] {
        [ReplyPart::Call(call)] => call.arguments_json.clone(),
        other => panic!("expected one call in {text:?}, found {other:?}"),
    }
}

#[test]
fn xml_argument_has_the_type_that_its_schema_allows() {
    let optional = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    let long_integer = "123456789012345678901234567890";
    let cases = [
        (optional.clone(), "40213", r#""40213""#),
        (optional.clone(), "None", "null"),
        (optional.clone(), "NULL", r#""NULL""#),
        (optional, "true", r#""true""#),
        (json!({"type": ["string", "null"]}), "1.50", r#""1.50""#),
        (json!({"$ref": "#/$defs/code"}), "40213", r#""40213""#),
        (json!({"allOf": [{"$ref": "#/$defs/code"}]}), "[1]", r#""[1]""#),
        (json!({"enum": ["1", 2]}), "1", r#""1""#),
        (json!({"enum": ["1", 2]}), "2", "2"),
        (json!({"oneOf": [{"const": "1"}, {"const": "2"}]}), "2", r#""2""#),
        (json!({"type": "string"}), r#""quoted""#, r#""\"quoted\"""#),
        (json!({"type": "string", "maxLength": 9}), r#""quoted""#, r#""\"quoted\"""#),
        (json!({"type": "string"}), "null", r#""null""#),
        (json!({"type": ["string", "integer"]}), "1.5", r#""1.5""#),
        (json!({"type": "integer"}), long_integer, long_integer),
        (json!({"type": "boolean"}), "True", "true"),
        (json!({"type": "array"}), "['a', None]", r#"["a",null]"#),
        (json!({"$ref": "#/$defs/cycle"}), "7", "7"),
    ];
    for (schema, text, expected) in cases {
        let definitions = json!({"code": {"type": "string"}, "cycle": {"$ref": "#/$defs/cycle"}});
        let parameters = json!({"properties": {"a": schema}, "$defs": definitions});
        let parser =
            format("<parameter=").parser("", &[json!({"name": "f", "parameters": parameters})]);
        let reply = format!(
            "<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
        );
        assert_eq!(parse_arguments(parser, &reply), format!(r#"{{"a":{expected}}}"#), "{schema}");
    }
}

#[test]
fn json_call_keeps_long_integers_and_surrogate_pairs() {
    let reply = r#"<tool_call>{"name": "f", "arguments": {"a": 123456789012345678901234567890, "b": "\ud83d\ude00"}}"#;
    let arguments = parse_arguments(format("<tool_call>").parser("", &tools()), reply);
    assert_eq!(arguments, r#"{"a":123456789012345678901234567890,"b":"😀"}"#);
}

#[test]
fn gemma_keys_may_contain_any_character() {
    let reply = r#"<|tool_call>call:fs/read{first name:<|"|>a<|"|>,map:{text/html:1,xml:lang:true,12:30:[]}}<tool_call|>"#;
    let arguments =
        json!({"first name": "a", "map": {"text/html": 1, "xml:lang": true, "12:30": []}});
    assert_eq!(parse(format("<|tool_call>"), "", reply).2, json!([["fs/read", arguments]]));
}

#[test]
fn python_strings_are_read_as_the_template_writes_them() {
    let mut python = format("<|tool_call_start|>");
    let wrap = |calls: &str| format!("<|tool_call_start|>[{calls}]<|tool_call_end|>");
    let escaped = wrap(r#"f(a="\d+\.\n", b='C:\\x\x41')"#);
    assert_eq!(parse(python, "", &escaped).2, json!([["f", {"a": "\\d+\\.\n", "b": r"C:\xA"}]]));

    python.template.has_verbatim_strings = true;
    for text in [r"C:\new\table\", r#"say "hi", then ("go")"#, "it's\n", r#"f("a")]"#, ""] {
        let reply = wrap(&format!(r#"f(a="{text}", b c='{text}'), g(d=['\n'], e="{text}")"#));
        let expected = json!([["f", {"a": text, "b c": text}], ["g", {"d": ["\n"], "e": text}]]);
        assert_eq!(parse(python, "", &reply).2, expected);
    }
}

#[test]
fn stop_strings_apply_to_content_only() {
    let call = r#"<tool_call>{"name": "weather", "arguments": {"city": "END"}}</tool_call>"#;
    let reply = format!("<think>END</think>EN{call}D yes END no{call}");
    let mut parser =
        format("<tool_call>").parser("", &tools()).with_stop_strings(vec!["END".into()]);
    let (mut reasoning, mut content, mut call_count) = (String::new(), String::new(), 0);
    for part in reply.chars().flat_map(|character| parser.push(&character.to_string(), false)) {
        match part {
            ReplyPart::Reasoning(text) => reasoning += &text,
            ReplyPart::Content(text) => content += &text,
            ReplyPart::Call(_) => call_count += 1,
        }
    }
    assert_eq!((reasoning.as_str(), content.as_str(), call_count), ("END", "END yes ", 1));
    assert!(parser.is_stopped());
}
