//! The files in which a repository describes itself.

pub const CARD: &str = "README.md";

/// The YAML between the two `---` lines that open a card.
pub fn front_matter(card: &str) -> &str {
    let rest = card.trim_start_matches('\u{feff}').trim_start().strip_prefix("---");
    rest.and_then(|rest| Some(rest.split_once("\n---")?.0)).unwrap_or_default()
}

/// Whether a file of this name holds terms that must go with the weights.
pub fn is_licence(name: &str) -> bool {
    let name = name.to_uppercase();
    ["LICENSE", "LICENCE", "NOTICE", "USE_POLICY"].iter().any(|start| name.starts_with(start))
        && !name.contains('/')
}
