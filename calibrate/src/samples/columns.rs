//! Makes sure that a `column` or `template` setting is never ignored without a word.

use ortq_data::{Origin, Selector};

use super::settings::CalibrationSettings;
use crate::data_error::{DataError, Result};
use crate::source::Source;

/// What a source's files turned out to hold.
#[derive(Clone, Copy, Default)]
pub(super) struct Contents {
    pub rows: bool,
    pub plain_text: bool,
}

/// A setting that meets only plain text is an error. One that also meets rows gives a warning for
/// each source in which it has nothing to choose.
pub(super) fn check(
    sources: &[(&Source, Contents)],
    settings: &CalibrationSettings,
) -> Result<Vec<String>> {
    let shares = |source: &Source| source.selector(Selector::Recognized) == Selector::Recognized;
    let is_shared_used = sources.iter().any(|(source, contents)| contents.rows && shares(source));
    let mut warnings = Vec::new();
    for (source, contents) in sources.iter().filter(|(_, contents)| contents.plain_text) {
        let setting = match (source.selector(settings.selector()), &source.origin) {
            // That is what the Hub calls the lines of a text file.
            (Selector::Column("text"), Origin::Hub(_)) => continue,
            (Selector::Column(name), _) => format!("the column {name:?}"),
            (Selector::Template(template), _) => format!("the template {template:?}"),
            _ => continue,
        };
        if !(contents.rows || (shares(source) && is_shared_used)) {
            let reason = format!(
                "plain text has no columns, so {setting} cannot apply: leave that out, or give a \
                 table's file the ending .csv, .tsv or .jsonl"
            );
            return Err(DataError::File { path: source.to_string().into(), reason });
        }
        warnings
            .push(format!("{source}: {setting} does not apply to plain text, which is read whole"));
    }
    Ok(warnings)
}
