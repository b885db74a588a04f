use std::fs;

use ortq_folder::{ReplyFormat, ReplyPart};
use ortq_runtime::{Constraint, Drafter, GenerationSettings, Generator, StopReason};
use ortq_testing::TinyModel;
use serde_json::{Value, json};

use crate::support::{assert_fails, exported, ids, open, reply};

/// The model's weights are random, so only the constraint can give these a form.
fn finished_replies(generator: &mut Generator, constraint: &Constraint) -> Vec<String> {
    generator.set_constraint(Some(constraint)).unwrap();
    let replies = (0..12).map(|seed| {
        let settings = GenerationSettings {
            do_sample: true,
            temperature: 30.0,
            top_k: 0,
            seed,
            max_new_tokens: 900,
            ..Default::default()
        };
        reply(generator, &ids("Go"), &settings)
    });
    let finished = replies.filter(|reply| reply.stop_reason != StopReason::MaxNewTokens);
    let texts: Vec<_> = finished.map(|reply| reply.text).collect();
    assert!(texts.len() >= 6, "{texts:?}");
    texts
}

fn parameters() -> Value {
    json!({
        "type": "object",
        "properties": {
            "city": {"type": "string", "enum": ["Köln", "12"]},
            "days": {"type": "integer", "minimum": 3, "maximum": 40},
            "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
        },
        "required": ["city", "days"],
        "$defs": {"tag": {"type": "string", "maxLength": 3}},
    })
}

#[track_caller]
fn check_parameters(value: &Value) {
    assert!(value["city"] == "Köln" || value["city"] == "12", "{value}");
    assert!((3..=40).contains(&value["days"].as_i64().unwrap()), "{value}");
    let tags = value.get("tags").map_or(&[][..], |tags| tags.as_array().unwrap());
    assert!(tags.len() <= 2 && tags.iter().all(|tag| tag.as_str().unwrap().chars().count() <= 3));
    assert_eq!(value.as_object().unwrap().len(), 2 + usize::from(value.get("tags").is_some()));
}

#[test]
fn a_reply_is_valid_under_its_schema() {
    let mut generator = open(exported(TinyModel::default()));
    for text in finished_replies(&mut generator, &Constraint::json_schema(parameters())) {
        check_parameters(&serde_json::from_str(&text).unwrap());
    }
}

#[test]
fn a_reply_matches_its_regex_whole() {
    let mut generator = open(exported(TinyModel::default()));
    for pattern in [r"\d{3}/(é|no)", r"^\d{3}/(é|no)$"] {
        for text in finished_replies(&mut generator, &Constraint::regex(pattern)) {
            let (digits, word) = text.split_once('/').unwrap();
            assert!(digits.len() == 3 && digits.parse::<u32>().is_ok(), "{text}");
            assert!(word == "é" || word == "no", "{text}");
        }
    }
}

#[test]
fn a_required_call_reads_back_in_every_format() {
    let tools = [json!({"function": {"name": "weather", "parameters": parameters()}})];
    let signs = [
        "<parameter=",
        "<|tool_call>",
        "[ARGS]",
        "[TOOL_CALLS]",
        "<|tool_call_start|>",
        "<|tool_call|>",
        "<tool_call>",
        "<|python_tag|>",
    ];
    let (folder, mut syntaxes) = (exported(TinyModel::default()), Vec::new());
    for sign in signs {
        let template = format!("{sign}{{{{ tools | tojson }}}}{{{{ messages | tojson }}}}");
        fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        let mut generator = open(&folder);
        let format = ReplyFormat::of(generator.tokenizer().as_ref());
        let calls = format.calls.unwrap();
        assert!(!syntaxes.contains(&calls), "{sign}");
        syntaxes.push(calls);
        for text in finished_replies(&mut generator, &Constraint::tool_calls(calls, &tools, true)) {
            let parts = format.parser("", &tools).with_call_grammar().push(&text, true);
            assert!(!parts.is_empty());
            for part in parts {
                let ReplyPart::Call(call) = part else { panic!("{sign}: {text}") };
                assert_eq!(call.name, "weather");
                check_parameters(&call.arguments.into());
            }
        }
        generator
            .set_constraint(Some(&Constraint::text_or_tool_calls(calls, &tools, false)))
            .unwrap();
    }
}

#[test]
fn speculation_gives_the_same_constrained_reply() {
    let mut generator = open(exported(TinyModel::default()));
    let constraint = Constraint::regex("(Go[abc]){20}");
    let plain = finished_replies(&mut generator, &constraint);
    generator.set_drafter(Drafter::ngrams()).unwrap();
    assert_eq!(finished_replies(&mut generator, &constraint), plain);
}

#[test]
fn what_cannot_be_enforced_is_refused() {
    let mut generator = open(exported(TinyModel::default()));
    let refused = [
        (Constraint::json_schema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (Constraint::json_schema(json!({"not": {}, "x-guidance": {"lenient": true}})), "not"),
        (Constraint::json_schema(json!({"$ref": "#/$defs/absent"})), "absent"),
        (Constraint::json_schema(json!({"type": "text"})), "text"),
        (Constraint::json_schema(json!([])), "must be an object"),
        (Constraint::regex("(a"), "unclosed"),
        (Constraint::regex(format!("{}(", "a".repeat(999))), "unclosed"),
        (Constraint::json_schema(json!({"$ref": "#"})), "no text could meet it"),
        (Constraint::regex("a)|(b"), "unopened"),
    ];
    for (constraint, words) in refused {
        assert_fails(generator.set_constraint(Some(&constraint)), words);
    }
    generator.set_constraint(Some(&Constraint::regex("a"))).unwrap();
    let beams = GenerationSettings { num_beams: 2, ..Default::default() };
    assert_fails(generator.generate(&ids("Go"), &beams), "one beam");
}

#[test]
fn xml_grammar_and_parser_agree_on_every_spelling_of_a_type() {
    let directory = exported(TinyModel::default());
    let template = "<parameter={{ tools | tojson }}{{ messages | tojson }}";
    fs::write(directory.path().join("chat_template.jinja"), template).unwrap();
    let mut generator = open(&directory);
    let format = ReplyFormat::of(generator.tokenizer().as_ref());
    let properties = json!({
        "optional": {"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]},
        "digits": {"type": "string", "pattern": "^[1-9]$"},
        "mixed": {"enum": ["1", 2]},
    });
    let parameters = json!({"properties": properties, "required": ["optional", "digits", "mixed"],
        "$defs": {"code": {"enum": ["12", "\"a\""]}}});
    let tools = [json!({"name": "f", "parameters": parameters})];
    let constraint = Constraint::tool_calls(format.calls.unwrap(), &tools, false);
    for text in finished_replies(&mut generator, &constraint) {
        let parts = format.parser("", &tools).with_call_grammar().push(&text, true);
        let [ReplyPart::Call(call)] = &parts[..] else { panic!("{text}") };
        assert!(
            [json!("12"), json!("\"a\""), Value::Null].contains(&call.arguments["optional"]),
            "{text}"
        );
        assert_eq!(call.arguments["digits"].as_str().map(str::len), Some(1), "{text}");
        assert!([json!("1"), json!(2)].contains(&call.arguments["mixed"]), "{text}");
    }
}

#[test]
fn vacuous_keywords_wide_bounds_and_disjoint_one_of_are_accepted() {
    let mut generator = open(exported(TinyModel::default()));
    let variant = |kind| json!({"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]});
    let schema = json!({
        "type": "object",
        "properties": {
            "id": {"type": "integer", "format": "int64", "minimum": i64::MIN, "maximum": i64::MAX},
            "level": {"oneOf": [{"const": 1, "title": "Low"}, {"const": 2, "title": "High"}]},
            "pet": {"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}]},
            "uniqueItems": {"type": "array", "uniqueItems": false, "maxItems": 0, "deprecated": true},
            "path": {"type": "string", "format": "file-path", "maxLength": 1},
        },
        "required": ["id", "level", "pet", "uniqueItems", "path"],
        "propertyNames": {"type": "string"},
        "dependentRequired": {},
        "$defs": {"cat": variant("cat"), "dog": variant("dog")},
    });
    for text in finished_replies(&mut generator, &Constraint::json_schema(schema)) {
        let value: Value = serde_json::from_str(&text).unwrap();
        assert!(value["id"].as_f64().is_some_and(|id| id.abs() < 2f64.powi(63)), "{text}");
        assert!(value["level"] == 1 || value["level"] == 2, "{text}");
        assert!(value["pet"]["kind"] == "cat" || value["pet"]["kind"] == "dog", "{text}");
    }
    let refused = [
        (json!({"propertyNames": {"maxLength": 2}}), "propertyNames"),
        (json!({"oneOf": [{"const": 1}, {"const": 1.0}]}), "oneOf"),
    ];
    for (schema, expected) in refused {
        assert_fails(generator.set_constraint(Some(&Constraint::json_schema(schema))), expected);
    }
}

#[test]
fn superlinear_constraints_are_refused_before_compilation() {
    let vocabulary = open(exported(TinyModel::default())).vocabulary();
    let build_map = |count: usize, value: Value| -> Value {
        (0..count).map(|index| (format!("a{index}"), value.clone())).collect()
    };
    let branches = json!({"anyOf": vec![json!({"type": "object"}); 200]});
    let large = json!({"properties": build_map(500, json!({"type": "null"}))});
    let schemas = [
        json!({"pattern": r"\w?".repeat(4000)}),
        json!({"properties": build_map(2000, json!({})), "minProperties": 1}),
        json!({"patternProperties": build_map(500, json!({}))}),
        json!({"allOf": [large, branches, branches]}),
        json!({"$ref": "#/%78", "x": {"allOf": [large, branches, branches]}}),
        json!({"allOf": [{"additionalProperties": large}, large]}),
    ];
    let patterns = [r"\w?".repeat(4000), r"(?i:[\s\S])".repeat(1000), r"\W".repeat(20_000)];
    let constraints =
        schemas.map(Constraint::json_schema).into_iter().chain(patterns.map(Constraint::regex));
    for constraint in constraints {
        assert_fails(vocabulary.compile(&constraint), "too complex");
    }
    let wide = json!({"properties": build_map(1000, json!({"type": ["string", "null"]}))});
    vocabulary.compile(&Constraint::json_schema(wide)).unwrap();

    let node = json!({"$anchor": "node", "properties": {"next": {"anyOf": [{"$ref": "#node"}, {"type": "null"}]}}});
    vocabulary
        .compile(&Constraint::json_schema(json!({"$ref": "#node", "$defs": {"node": node}})))
        .unwrap();

    let cancel = ortq_runtime::CancelToken::new();
    cancel.cancel();
    assert_fails(vocabulary.compile_cancellable(&Constraint::regex("a"), &cancel), "cancelled");
}

#[test]
fn a_long_reply_stays_valid_when_its_lexer_is_rebuilt() {
    let mut generator = open(exported(TinyModel::default()));
    // Each position of a Unicode class adds about a hundred states of a kilobyte.
    generator.set_constraint(Some(&Constraint::regex(r"\w{480}!"))).unwrap();
    let settings =
        GenerationSettings { do_sample: true, max_new_tokens: 2000, ..Default::default() };
    for reply in generator.generate_batch(&vec![ids("Go"); 4], &settings).unwrap() {
        assert_eq!((reply.text.chars().count(), reply.stop_reason), (481, StopReason::Complete));
        assert!(reply.text.ends_with('!'));
    }
}
