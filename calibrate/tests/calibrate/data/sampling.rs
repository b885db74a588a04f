use std::collections::HashSet;

use ortq_calibrate::{
    CalibrationSettings, DataError, GateText, Source, draw, draw_unseen, scoring_windows,
};
use serde_json::json;

use super::{Desk, GATE, settings};

fn rows(numbers: impl Iterator<Item = usize>) -> String {
    numbers.map(|n| format!("{}\n", json!({"text": format!("{n} ").repeat(30)}))).collect()
}

/// Text in which no word occurs twice.
fn long_text(words: usize, separator: &str) -> String {
    (0..words).map(|n| format!("é{n:06}{}", if n % 9 == 8 { separator } else { " " })).collect()
}

fn words(texts: Vec<String>) -> HashSet<String> {
    let all = texts.iter().flat_map(|text| text.split_whitespace());
    all.filter(|word| word.chars().count() == 7).map(str::to_owned).collect()
}

#[test]
fn the_default_settings_raise_no_warning() {
    let drawn = Desk::new().draw(&CalibrationSettings::default()).unwrap();
    assert_eq!(drawn.warnings, [] as [String; 0]);
    assert_eq!(drawn.samples.iter().collect::<HashSet<_>>().len(), 32);
    assert_eq!(drawn.gate.len(), 1);
    assert_eq!(drawn.gate[0].windows.iter().map(Vec::len).sum::<usize>(), GATE.tokens);
    assert_eq!(drawn.long_window.len(), GATE.long_window);
}

#[test]
fn long_text_gives_full_samples_that_share_no_word_with_each_other_or_the_gate() {
    let desk = Desk::new();
    for separator in ["\n", " "] {
        let drawn = desk.draw(&settings(desk.file("a.raw", long_text(50_000, separator)))).unwrap();
        assert_eq!(drawn.samples.iter().map(Vec::len).collect::<Vec<_>>(), [512; 48]);
        let seen = words(desk.texts(&drawn.samples));
        assert!(seen.len() >= 48 * 56, "{}", seen.len());
        assert!(drawn.gate[0].source.ends_with("a.raw (held out)"));
        assert_eq!(drawn.gate[1].source, "builtin");
        assert!(seen.is_disjoint(&words(desk.texts(&drawn.gate[0].windows))));
    }
}

#[test]
fn the_choice_follows_the_seed_and_neither_order_nor_duplicates() {
    let desk = Desk::new();
    let forward = settings(desk.file("a.jsonl", rows(0..2000)));
    let backward = settings(desk.file("b.jsonl", rows((0..2000).rev().chain(0..500))));
    let samples = desk.draw(&forward).unwrap().samples;
    assert_eq!(samples, desk.draw(&backward).unwrap().samples);
    assert_ne!(samples, desk.draw(&CalibrationSettings { seed: 1, ..forward }).unwrap().samples);

    let number = |text: &String| text.split(' ').next().unwrap().parse::<usize>().unwrap();
    let late = desk.texts(&samples).iter().filter(|text| number(text) >= 1000).count();
    assert!((14..=34).contains(&late), "{late} of 48 come from the second half");
}

#[test]
fn too_few_rows_warn_and_the_rest_is_used() {
    let desk = Desk::new();
    let drawn = desk.draw(&settings(desk.file("a.jsonl", rows(0..16)))).unwrap();
    assert_eq!((drawn.samples.len(), drawn.gate[0].windows.len()), (14, 2));
    assert!(drawn.warnings[0].contains("only 14 distinct samples"), "{:?}", drawn.warnings);
}

#[test]
fn sources_share_the_samples_and_fill_in_for_each_other() {
    let desk = Desk::new();
    for (row_count, expected) in [(1000, 24), (5, 5)] {
        let mut both = settings(desk.file("a.jsonl", rows(7000..7000 + row_count)));
        both.data.push(Source::builtin());
        let texts = desk.read_with(&both);
        assert_eq!(texts.len(), 48);
        assert_eq!(texts.iter().filter(|text| text.len() == 149).count(), expected);
    }
}

#[test]
fn calibration_leaves_the_gates_rows_alone_even_in_the_same_file() {
    let desk = Desk::new();
    let own = settings(desk.file("a.jsonl", rows(100..200)));
    let gate = GateText { data: &own.data, tokens: 1190, ..GATE };
    let drawn = draw(&own, gate, &desk.tokenizer).unwrap();
    assert_eq!((drawn.gate.len(), drawn.gate[0].windows.len(), drawn.samples.len()), (1, 10, 48));
    assert!(drawn.gate[0].windows.iter().all(|window| !drawn.samples.contains(window)));

    let one_row = settings(desk.file("b.jsonl", rows(0..1)));
    let refused = draw(&one_row, GateText { data: &one_row.data, ..GATE }, &desk.tokenizer);
    assert!(matches!(refused, Err(DataError::NothingUnseen)));
}

#[test]
fn the_gate_avoids_samples_of_an_earlier_calibration() {
    let desk = Desk::new();
    let own = settings(desk.file("a.jsonl", rows(100..200)));
    let seen = desk.draw(&CalibrationSettings { seed: 9, ..own.clone() }).unwrap().samples;
    let gate = GateText { data: &own.data, ..GATE };
    let drawn = draw_unseen(&own, gate, &desk.tokenizer, &seen).unwrap();
    assert!(drawn.gate[0].windows.len() > 30);
    assert!(drawn.gate[0].windows.iter().all(|window| !seen.contains(window)));
}

#[test]
fn plain_text_is_scored_from_its_start_in_order() {
    let desk = Desk::new();
    let text = long_text(80_000, "\n");
    let wanted = CalibrationSettings { samples: 1200, ..settings(desk.file("a.txt", &text)) };
    let (sources, warnings) = scoring_windows(&wanted, &desk.tokenizer).unwrap();
    let tokens = desk.tokenizer.encode(&text, true).unwrap();
    assert!(sources[0].windows.iter().eq(tokens.chunks(512).take(1200)));
    assert!(warnings.is_empty());
}

#[test]
fn settings_take_one_source_or_a_list_and_refuse_nonsense() {
    let parse = serde_json::from_value::<CalibrationSettings>;
    let one = json!({"data": "a.txt", "samples": 48, "top_up": false});
    assert_eq!(parse(one).unwrap(), settings("a.txt"));
    assert_eq!(parse(json!({"data": ["builtin"]})).unwrap(), CalibrationSettings::default());
    assert!(parse(json!({"sample": 3})).is_err());
    for nonsense in [json!({"data": []}), json!({"samples": 0}), json!({"max_tokens": 1})] {
        assert!(parse(nonsense).unwrap().validate().is_err());
    }
}

#[test]
fn thin_data_is_topped_up_with_built_in_text_unless_that_is_off() {
    let desk = Desk::new();
    let rows: String =
        (0..200).map(|row| format!("{{\"text\": \"Name planet {row}.\"}}\n")).collect();
    let alone = settings(desk.file("rows.jsonl", rows));
    let thin = desk.draw(&alone).unwrap();
    assert!(thin.samples.concat().len() < 1100 && thin.warnings[0].contains("may clip"));

    let filled = desk.draw(&CalibrationSettings { top_up: true, ..alone }).unwrap();
    assert_eq!(filled.samples[..48], thin.samples);
    assert!((8192..8192 + 512).contains(&filled.samples.concat().len()));
    assert!(filled.warnings[0].contains("built-in text were added"));
    assert_eq!(filled.gate, thin.gate);
}

#[test]
fn every_row_gives_a_window_before_any_gives_its_next() {
    let desk = Desk::new();
    let row = |text: &str| format!("{}\n", json!({"text": text}));
    let file = desk.file("a.jsonl", ["a1a1a2a2a3a3a4a4a5a5", "b1b1", "c1c1c2c2"].map(row).concat());
    let drawn = desk.draw(&CalibrationSettings { max_tokens: 4, ..settings(file) }).unwrap();
    let places: Vec<_> =
        desk.texts(&drawn.samples).iter().map(|text| text[1..2].to_owned()).collect();
    assert_eq!(places, ["1", "1", "1", "2", "2", "3", "4", "5"]);
}
