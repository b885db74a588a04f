//! Figures and names as people read them.

pub fn size(bytes: u64) -> String {
    match bytes as f64 / 1e6 {
        megabytes @ ..10.0 => format!("{megabytes:.2} MB"),
        megabytes @ ..10_000.0 => format!("{megabytes:.0} MB"),
        megabytes => format!("{:.1} GB", megabytes / 1e3),
    }
}

pub fn kl(nats: f64) -> String {
    if nats.is_finite() { format!("{nats:.5}") } else { "not finite".into() }
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// Seconds as people read them: `42s`, `3m 05s`, `2h 10m`.
pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        whole @ ..60 => format!("{whole}s"),
        whole @ ..3600 => format!("{}m {:02}s", whole / 60, whole % 60),
        whole => format!("{}h {:02}m", whole / 3600, whole / 60 % 60),
    }
}

/// Escapes line breaks and terminal control codes, which names and model output may hold.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_codes_are_shown_and_other_text_is_kept() {
        assert_eq!(one_line("é \"a\"\n\u{1b}[2J"), "é \"a\"\\n\\u{1b}[2J");
    }
}
