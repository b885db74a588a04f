//! A template's text, with the two things rewritten that Jinja has and minijinja lacks: `%` on text,
//! and transformers' `{% generation %}` block.

/// The function that takes the place of the `%` operator.
pub(super) const PERCENT: &str = "python_percent";

/// The words that bind less tightly than `%`, and so end its operands.
const LOOSE_WORDS: [&str; 7] = ["and", "or", "not", "in", "if", "else", "recursive"];

/// Line numbers stay as they were. Text that is not valid Jinja is left for the parser to refuse.
pub(super) fn adapt(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let (mut adapted, mut rest, mut is_raw) = (String::new(), source.as_str(), false);
    while let Some(start) = rest.find('{') {
        let (text, tag) = rest.split_at(start);
        adapted += text;
        let body = tag.get(2..).unwrap_or_default().trim_start_matches(['-', '+']).trim_start();
        let statement = tag.starts_with("{%").then(|| &body[..word_length(body)]);
        let (rewritten, after) = match statement {
            _ if is_raw && statement != Some("endraw") => ("{".to_owned(), &tag[1..]),
            _ if tag.starts_with("{#") => {
                let (comment, after) = tag.split_at(tag.find("#}").unwrap_or(tag.len()));
                (comment.to_owned(), after)
            }
            Some(_) => rewrite_tag(tag, "%}"),
            None if tag.starts_with("{{") => rewrite_tag(tag, "}}"),
            None => ("{".to_owned(), &tag[1..]),
        };
        // The block only marks the assistant's text for training. Another takes its place, so that
        // the whitespace round it is trimmed alike.
        adapted += &match statement {
            Some("generation" | "endgeneration") => rewritten.replacen("generation", "with", 1),
            _ => rewritten,
        };
        is_raw = statement == Some("raw") || is_raw && statement != Some("endraw");
        rest = after;
    }
    adapted + rest
}

/// A run of operands joined by `*`, `/`, `//` and `%`, which bind alike and from the left.
#[derive(Default)]
struct Term {
    /// Where it starts in the rewritten tag.
    start: Option<usize>,
    /// Whether a call to [`PERCENT`] still awaits its closing bracket.
    is_open: bool,
}

/// The tag that `source` starts with, with each `a % b` as a call, and the text after it.
fn rewrite_tag<'a>(source: &'a str, closer: &str) -> (String, &'a str) {
    let opener = 2 + usize::from(source[2..].starts_with(['-', '+']));
    let (mut tag, mut rest) = (source[..opener].to_owned(), &source[opener..]);
    let (mut term, mut outer) = (Term::default(), Vec::new());
    let (mut previous, mut after_operand) = ("", false);
    while !rest.is_empty() {
        let ends =
            outer.is_empty() && rest.strip_prefix(['-', '+']).unwrap_or(rest).starts_with(closer);
        let token = &rest[..token_length(rest)];
        let is_space = token.starts_with(char::is_whitespace);
        let is_loose = match token {
            _ if ends => true,
            _ if is_space || matches!(previous, "." | "|" | "is") => false,
            // A statement's first word.
            _ if previous.is_empty() && closer == "%}" => true,
            "+" | "-" => after_operand,
            "*" | "**" => !after_operand,
            ")" | "]" | "}" | "," | ":" | "~" | "=" | "!" | "<" | ">" => true,
            word => LOOSE_WORDS.contains(&word),
        };
        if (is_loose || matches!(token, "*" | "/" | "%")) && std::mem::take(&mut term.is_open) {
            tag.push(')');
        }
        if ends {
            break;
        }
        rest = &rest[token.len()..];
        if is_loose {
            term.start = None;
        } else if !is_space {
            term.start.get_or_insert(tag.len());
        }
        match (token, term.start) {
            ("%", Some(start)) => {
                tag.insert_str(start, &format!(" {PERCENT}("));
                term.is_open = true;
            }
            ("(" | "[" | "{", _) => outer.push(std::mem::take(&mut term)),
            (")" | "]" | "}", _) => term = outer.pop().unwrap_or_default(),
            _ => {}
        }
        tag += if token == "%" { "," } else { token };
        if !is_space {
            let is_value = word_length(token) > 0 || token.starts_with(['"', '\'']);
            after_operand = is_value && !is_loose || matches!(token, ")" | "]" | "}");
            previous = token;
        }
    }
    (tag, rest)
}

/// A string, a word or number, `**`, or else one character.
fn token_length(text: &str) -> usize {
    let mut characters = text.char_indices();
    match characters.next() {
        Some((_, quote @ ('"' | '\''))) => {
            while let Some((index, c)) = characters.next() {
                if c == quote {
                    return index + 1;
                } else if c == '\\' {
                    characters.next();
                }
            }
            text.len()
        }
        _ if text.starts_with("**") => 2,
        first => word_length(text).max(first.map_or(0, |(_, c)| c.len_utf8())),
    }
}

fn word_length(text: &str) -> usize {
    text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len())
}
