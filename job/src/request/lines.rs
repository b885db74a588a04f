//! Finding a key's line in a job file, for an error that points at it.

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

use super::keys::{KeyPath, Step};
use crate::stack::on_large_stack;
use crate::yaml::options;

/// The line of the key at `path`, or of the last key on the way to it.
pub fn line_of(text: &str, path: &KeyPath) -> Option<u64> {
    let last_key = path.0.iter().rposition(|step| matches!(step, Step::Key(_)))?;
    on_large_stack(|| {
        let line = Cell::new(None);
        let search = Search { steps: &path.0[..=last_key], line: &line };
        // The search leaves the rest of the document unread, which the parser counts as an error.
        let _ =
            serde_saphyr::with_deserializer_from_str_with_options(text, options(), |document| {
                search.deserialize(document)
            });
        line.get()
    })
    .ok()?
}

struct Search<'a> {
    steps: &'a [Step],
    line: &'a Cell<Option<u64>>,
}

impl<'de> DeserializeSeed<'de> for Search<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, node: D) -> Result<(), D::Error> {
        node.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Search<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a list or a map")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let [Step::Index(index), steps @ ..] = self.steps else { return Ok(()) };
        for _ in 0..*index {
            items.next_element::<IgnoredAny>()?;
        }
        items.next_element_seed(Self { steps, ..self }).map(drop)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let [Step::Key(wanted), steps @ ..] = self.steps else { return Ok(()) };
        while let Some(key) = entries.next_key::<Spanned<String>>()? {
            if key.value == *wanted {
                self.line.set(steps.is_empty().then(|| key.defined.line()));
                return entries.next_value_seed(Self { steps, ..self });
            }
            entries.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}
