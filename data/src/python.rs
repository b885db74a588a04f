//! Lists as Python and NumPy print them, which is how pandas saves one in a CSV cell.

use serde_json::Value;

/// `None` unless `text` is made of lists, arrays, dicts, strings, numbers and constants alone.
pub(crate) fn parse(text: &str) -> Option<Value> {
    serde_json::from_str(&as_json(text)?).ok()
}

/// Commas are dropped and put back, because NumPy leaves some out.
fn as_json(text: &str) -> Option<String> {
    let (mut json, mut rest) = (String::with_capacity(text.len()), text);
    let mut follows_a_value = false;
    loop {
        rest =
            rest.trim_start_matches(|letter: char| letter.is_whitespace() || ",)".contains(letter));
        let Some(first) = rest.chars().next() else { return Some(json) };
        let length =
            rest.find(|letter: char| letter.is_whitespace() || ",:)]}[{'\"".contains(letter));
        let (word, after) = rest.split_at(length.unwrap_or(rest.len()).max(first.len_utf8()));
        rest = after;
        let token = match word {
            "array(" => continue,
            _ if word.starts_with("dtype=") => continue,
            "'" | "\"" => Value::from(string(&mut rest, first)?).to_string(),
            "None" | "nan" => "null".to_owned(),
            "True" | "False" => word.to_lowercase(),
            "[" | "]" | "{" | "}" | ":" => word.to_owned(),
            number => number.trim_end_matches('.').parse::<serde_json::Number>().ok()?.to_string(),
        };
        if follows_a_value && !matches!(word, "]" | "}" | ":") {
            json.push(',');
        }
        follows_a_value = !matches!(word, "[" | "{" | ":");
        json += &token;
    }
}

/// Reads to the closing quote, and leaves `rest` after it.
fn string(rest: &mut &str, quote: char) -> Option<String> {
    let (mut text, mut letters) = (String::new(), rest.chars());
    loop {
        text.push(match letters.next()? {
            letter if letter == quote => break,
            '\\' => match letters.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'x' => code_point(&mut letters, 2)?,
                'u' => code_point(&mut letters, 4)?,
                'U' => code_point(&mut letters, 8)?,
                letter @ ('\\' | '\'' | '"') => letter,
                _ => return None,
            },
            letter => letter,
        });
    }
    *rest = letters.as_str();
    Some(text)
}

fn code_point(letters: &mut std::str::Chars, digits: usize) -> Option<char> {
    let digits: String = letters.take(digits).collect();
    char::from_u32(u32::from_str_radix(&digits, 16).ok()?)
}
