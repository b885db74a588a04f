//! Parsers of values that several commands take.

pub fn kl_limit(text: &str) -> Result<f64, &'static str> {
    let limit = text.parse().ok().filter(|limit: &f64| limit.is_finite() && *limit > 0.0);
    limit.ok_or("expected a number above 0")
}
