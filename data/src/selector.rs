//! Which part of a row is its text.

/// Which part of a row is its text.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Selector<'a> {
    /// Told from the names of its columns, such as `text`, `messages` or `instruction`.
    Recognized,
    /// As `Recognized`, but a row with two texts, such as `query` and `passage`, or `sentence1` and
    /// `sentence2`, is a conversation: the first is the user's turn, and the second the reply.
    TextsOrPairs,
    /// The column of this name, in any case.
    Column(&'a str),
    /// Text with `{name}` or `{{ name }}` where a cell goes.
    Template(&'a str),
    /// All of it, for [`Visitor::visit_whole`](crate::Visitor::visit_whole). It has one of these columns.
    Whole(&'a [&'a str]),
}

#[derive(Debug, PartialEq)]
pub(crate) enum Part<'a> {
    Literal(&'a str),
    Cell(&'a str),
}

impl<'a> Selector<'a> {
    /// The selector for a user's `column` and `template` settings; `None` if neither is set.
    pub fn of(column: &'a Option<String>, template: &'a Option<String>) -> Option<Self> {
        template.as_deref().map(Self::Template).or(column.as_deref().map(Self::Column))
    }

    /// Checks those two settings. The error says what a template must be.
    pub fn check(column: &Option<String>, template: &Option<String>) -> Result<(), &'static str> {
        match template {
            Some(_) if column.is_some() => Err("left out where `column` is given"),
            Some(template) if Selector::Template(template).columns().is_empty() => {
                Err("text that names a column, as in \"Question: {question}\"")
            }
            _ => Ok(()),
        }
    }

    /// The columns that the user named.
    pub(crate) fn columns(self) -> Vec<&'a str> {
        let cell = |part| if let Part::Cell(name) = part { Some(name) } else { None };
        match self {
            Self::Recognized | Self::TextsOrPairs | Self::Whole(_) => Vec::new(),
            Self::Column(name) => vec![name],
            Self::Template(template) => parts(template).into_iter().filter_map(cell).collect(),
        }
    }
}

/// Braces round anything but a name stay as they are, so a template may hold JSON.
pub(crate) fn parts(template: &str) -> Vec<Part<'_>> {
    let (mut parts, mut literal_start) = (Vec::new(), 0);
    for (open, _) in template.match_indices('{') {
        if open < literal_start {
            continue;
        }
        let rest = &template[open..];
        if let Some((name, after)) = cell(rest, "{{", "}}").or_else(|| cell(rest, "{", "}")) {
            parts.extend([Part::Literal(&template[literal_start..open]), Part::Cell(name)]);
            literal_start = template.len() - after.len();
        }
    }
    parts.push(Part::Literal(&template[literal_start..]));
    parts
}

/// The name between `open` and `close` at the start of `text`, and what follows it.
fn cell<'a>(text: &'a str, open: &str, close: &str) -> Option<(&'a str, &'a str)> {
    let inside = text.strip_prefix(open)?;
    let ends_name = |letter: char| !letter.is_alphanumeric() && !" _-.".contains(letter);
    let (name, rest) = inside.split_at(inside.find(ends_name)?);
    Some((name.trim(), rest.strip_prefix(close)?)).filter(|(name, _)| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::Part::{Cell, Literal};
    use super::*;

    #[test]
    fn either_kind_of_braces_names_a_cell_and_others_are_text() {
        let expected = [Literal("{\"q\": "), Cell("a b"), Literal("} {}"), Cell("é"), Literal("{")];
        assert_eq!(parts("{\"q\": {a b}} {}{{ é }}{"), expected);
    }
}
