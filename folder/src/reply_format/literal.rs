//! Values as models write them in calls: JSON, Python's literals, or Gemma's with bare keys.
//!
//! Each is converted to compact JSON text, in which an integer of any length keeps its digits.

use serde_json::Value;

use super::GEMMA_QUOTE;

/// Deeper values are not read, so that no reply can exhaust the stack.
const MAX_DEPTH: usize = 64;
/// The search for the end of an unquoted key or tool name stops after this many bytes.
const MAX_NAME_BYTES: usize = 256;

/// An object's keys, each with the JSON text of its value.
pub(super) type Members = Vec<(String, String)>;

/// The text that is left to read.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a>(pub &'a str);

pub(super) fn format_object(members: &Members) -> String {
    let members = members.iter().map(|(key, json)| format!("{}:{json}", Value::from(key.as_str())));
    format!("{{{}}}", members.collect::<Vec<_>>().join(","))
}

/// The JSON text of `text`, if all of it is one literal.
pub(super) fn parse_literal(text: &str) -> Option<String> {
    let mut reader = Reader(text);
    reader.read_value(0).filter(|_| reader.is_done())
}

impl<'a> Reader<'a> {
    /// Consumes `mark`, if it comes next.
    pub fn take(&mut self, mark: &str) -> bool {
        self.0.trim_start().strip_prefix(mark).map(|rest| self.0 = rest).is_some()
    }

    pub fn is_done(&self) -> bool {
        self.0.trim().is_empty()
    }

    /// Reads the text before `delimiter`, and consumes both.
    pub fn read_until(&mut self, delimiter: &str) -> Option<&'a str> {
        let (text, rest) = self.0.split_once(delimiter)?;
        self.0 = rest;
        Some(text)
    }

    /// Reads a tool's name, which has no whitespace, and consumes the `delimiter` after it.
    pub fn read_name(&mut self, delimiter: &str) -> Option<&'a str> {
        let name = self.read_until(delimiter)?.trim();
        ((1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_whitespace))
            .then_some(name)
    }

    /// Reads comma-separated items, up to and including `end`.
    pub fn read_list<T>(
        &mut self,
        end: &str,
        mut read_item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.take(end) {
            items.push(read_item(self)?);
            if !self.take(",") {
                return self.take(end).then_some(items);
            }
        }
        Some(items)
    }

    /// Reads an object with its braces.
    pub fn read_object(&mut self, depth: usize) -> Option<Members> {
        self.take("{").then_some(())?;
        self.read_members(depth)
    }

    /// Reads an object after its opening brace.
    pub fn read_members(&mut self, depth: usize) -> Option<Members> {
        self.read_list("}", |reader| Some((reader.read_key(":")?, reader.read_value(depth + 1)?)))
    }

    /// Reads Python keyword arguments after the opening parenthesis.
    pub fn read_keyword_arguments(&mut self, has_verbatim_strings: bool) -> Option<Members> {
        self.read_list(")", |reader| {
            let key = reader.read_key("=")?;
            let string = has_verbatim_strings.then(|| reader.read_verbatim_string()).flatten();
            Some((key, string.or_else(|| reader.read_value(1))?))
        })
    }

    /// Templates write keys unquoted, so one ends at the first `separator` that a value follows.
    fn read_key(&mut self, separator: &str) -> Option<String> {
        if let Some(key) = self.read_string() {
            return self.take(separator).then_some(key);
        }
        let text = self.0.trim_start();
        let mut candidates =
            text[..text.floor_char_boundary(MAX_NAME_BYTES)].match_indices(separator);
        let (end, _) =
            candidates.find(|(end, _)| Self(&text[end + separator.len()..]).is_at_value())?;
        self.0 = &text[end + separator.len()..];
        Some(text[..end].trim_end().to_owned())
    }

    fn is_at_value(mut self) -> bool {
        ["{", "[", "\"", "'", GEMMA_QUOTE].into_iter().any(|start| self.take(start))
            || self.read_scalar().is_some() && self.0.trim_start().starts_with([',', '}', ')'])
    }

    fn read_value(&mut self, depth: usize) -> Option<String> {
        if depth > MAX_DEPTH {
            return None;
        }
        if self.take("{") {
            return Some(format_object(&self.read_members(depth)?));
        }
        if self.take("[") {
            let items = self.read_list("]", |reader| reader.read_value(depth + 1))?;
            return Some(format!("[{}]", items.join(",")));
        }
        self.read_string().map(|text| Value::from(text).to_string()).or_else(|| self.read_scalar())
    }

    /// Reads a number, a boolean or null.
    fn read_scalar(&mut self) -> Option<String> {
        let text = self.0.trim_start();
        let length = text.find(|c: char| !c.is_ascii_alphanumeric() && !"-+.".contains(c));
        let (word, rest) = text.split_at(length.unwrap_or(text.len()));
        let json = if word == "None" { "null".to_owned() } else { word.to_ascii_lowercase() };
        serde_json::from_str::<Value>(&json).ok()?;
        self.0 = rest;
        Some(json)
    }

    fn read_string(&mut self) -> Option<String> {
        if self.take(GEMMA_QUOTE) {
            return self.read_until(GEMMA_QUOTE).map(str::to_owned);
        }
        let mut characters = self.0.trim_start().chars();
        let quote = characters.next().filter(|c| matches!(c, '"' | '\''))?;
        let (mut units, mut buffer) = (Vec::new(), [0; 2]);
        loop {
            match characters.next()? {
                c if c == quote => break,
                '\\' => match decode_escape(characters.as_str()) {
                    Some((decoded, rest)) => {
                        units.extend(decoded);
                        characters = rest.chars();
                    }
                    // As in Python, an unknown escape keeps its backslash.
                    None => units.push(b'\\'.into()),
                },
                c => units.extend_from_slice(c.encode_utf16(&mut buffer)),
            }
        }
        self.0 = characters.as_str();
        Some(String::from_utf16_lossy(&units))
    }

    /// Reads a string without escapes. It ends at the first quote that the next argument, the next
    /// call or the end of the list follows.
    fn read_verbatim_string(&mut self) -> Option<String> {
        let text = self.0.trim_start();
        let quote = text.chars().next().filter(|c| matches!(c, '"' | '\''))?;
        let is_terminator = |mut rest: Self| match rest.take(")") {
            true if rest.take("]") => rest.is_done(),
            true => rest.take(",") && rest.read_name("(").is_some(),
            false => rest.take(",") && rest.read_key("=").is_some_and(|key| !key.contains(quote)),
        };
        let body = &text[1..];
        let mut quotes = body.match_indices(quote);
        let (end, _) = quotes.find(|(end, _)| is_terminator(Self(&body[end + 1..])))?;
        self.0 = &body[end + 1..];
        Some(Value::from(&body[..end]).to_string())
    }
}

/// Decodes the JSON or Python escape after a backslash to UTF-16, in which JSON's surrogate pairs
/// join. Also returns the text after it.
fn decode_escape(text: &str) -> Option<(Vec<u16>, &str)> {
    let (kind, rest) = text.split_at_checked(1)?;
    let digit_count = match kind {
        "x" => 2,
        "u" => 4,
        "U" => 8,
        _ => {
            let index = r#"\"'/bfnrt"#.find(kind)?;
            return Some((vec![b"\\\"'/\x08\x0c\n\r\t"[index].into()], rest));
        }
    };
    let (digits, rest) = rest.split_at_checked(digit_count)?;
    let code = u32::from_str_radix(digits, 16).ok()?;
    let units = match u16::try_from(code) {
        Ok(unit) => vec![unit],
        Err(_) => char::from_u32(code)?.encode_utf16(&mut [0; 2]).to_vec(),
    };
    Some((units, rest))
}
