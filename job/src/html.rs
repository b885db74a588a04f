//! Offline pages, drawn from the same values as the JSON beside them.
//!
//! The templates escape every value, and a page forbids network access and any script but its own.

mod axes;
mod charts;

use anyhow::{Context, Result};
use minijinja::Environment;
use minijinja::value::Serde;
use ortq_evaluate::max_kl;
use serde::Serialize;
use serde_json::json;

use crate::summary::{BatchSummary, JobRecord};
use crate::{digest, units};

const TEMPLATES: [(&str, &str); 10] = [
    ("batch.html", include_str!("html/batch.html")),
    ("sort.js", include_str!("html/sort.js")),
    ("card.md", include_str!("html/card.md")),
    ("page.html", include_str!("html/page.html")),
    ("parts.html", include_str!("html/parts.html")),
    ("job.html", include_str!("html/job.html")),
    ("comparison.html", include_str!("html/comparison.html")),
    ("encoder.html", include_str!("html/encoder.html")),
    ("encoders.html", include_str!("html/encoders.html")),
    ("style.css", include_str!("html/style.css")),
];

/// `job_file` is the resolved job as YAML.
pub fn job(report: &crate::report::Report, job_file: &str) -> Result<String> {
    let mut values = serde_json::to_value(report)?;
    values["job_file"] = job_file.into();
    let layers = charts::layers(&report.quantization.sites);
    (values["layer_scale"], values["layers"]) =
        (json!(charts::layer_scale(&layers)), json!(layers));
    values["ranges"] = serde_json::to_value(charts::ranges(&report.quantization.sites))?;
    values["worst"] = serde_json::to_value(report.quantization.worst_sites(10))?;
    let task = report.gate.encoder.as_ref().map(|score| score.task);
    values["site_measure"] = task.map_or("KL", |task| task.divergence_name()).into();
    render("job.html", &values)
}

pub fn comparison(report: &impl Serialize) -> Result<String> {
    let values = serde_json::to_value(report)?;
    let is_of_encoders = values["candidates"][0]["encoder"].is_object();
    render(if is_of_encoders { "encoders.html" } else { "comparison.html" }, &values)
}

pub fn batch(summary: &BatchSummary) -> Result<String> {
    let mut values = serde_json::to_value(summary)?;
    let megabytes = |job: &JobRecord| Some(job.bytes? as f64 / 1e6);
    let describe_metric = |metric: &str| {
        let has_metric = |job: &JobRecord| job.bytes.is_some() && job.metric_name() == metric;
        let indices: Vec<_> =
            (0..summary.jobs.len()).filter(|&i| has_metric(&summary.jobs[i])).collect();
        let first = indices.first().map(|&index| &summary.jobs[index]);
        let is_encoder = first.is_some_and(|job| job.measure.is_some());
        let default_agreement = if is_encoder { "agreement" } else { "same top token" };
        json!({
            "name": metric,
            "agreement": first.and_then(|job| job.agreement_measure.as_deref()).unwrap_or(default_agreement),
            "speed": if is_encoder { "Texts/s" } else { "Decode tokens/s" },
            "by_size": charts::scatter(&summary.jobs, &indices, megabytes),
            "by_speed": charts::scatter(&summary.jobs, &indices, JobRecord::speed),
            "jobs": indices,
        })
    };
    values["metrics"] = summary.metric_names().into_iter().map(describe_metric).collect();
    let choices = summary.ship.iter().flat_map(|ship| {
        ship.job.iter().chain(ship.groups.iter().filter_map(|group| group.job.as_ref()))
    });
    values["chosen"] = choices.cloned().collect();
    values["states"] = summary.jobs.iter().map(|job| job.status.in_words()).collect();
    // No text on the page can hold the digest of itself.
    values["nonce"] = digest::of_value(&values).into();
    render("batch.html", &values)
}

pub fn is_own_page(page: &str) -> bool {
    page.contains(r#"<meta name="generator" content="ortq">"#)
}

pub fn render(page: &str, values: &serde_json::Value) -> Result<String> {
    let mut templates = Environment::new();
    for (name, source) in TEMPLATES {
        templates.add_template(name, source)?;
    }
    // JSON holds a figure that is not finite as null.
    templates.add_filter("kl", |nats: Option<f64>| units::kl(nats.unwrap_or(f64::INFINITY)));
    templates.add_filter("percent", units::percent);
    templates.add_filter("size", |bytes: Option<u64>| bytes.map_or("-".to_owned(), units::size));
    templates.add_filter("fixed", |number: Option<f64>, decimals: usize| {
        number.map_or("-".to_owned(), |number| format!("{number:.decimals$}"))
    });
    templates.add_filter("method", |key: &str| ortq_quantize::transform_name(key).to_owned());
    templates.add_filter("quoted", |text: &str| format!("{text:?}"));
    templates.add_filter("code_span", code_span);
    templates.add_filter("parted_from", parted_from);
    templates.add_filter("loss", |nats: Option<f64>| max_kl::loss(nats.unwrap_or(f64::INFINITY)));
    templates.add_filter("on_kl_scale", |nats: Option<f64>| {
        charts::kl_scale().place(nats.unwrap_or(f64::INFINITY))
    });
    templates.add_global("kl_ticks", minijinja::Value::from(Serde(charts::kl_scale().ticks)));
    templates.add_global("kl_grades", vec![max_kl::W8A8, max_kl::W4, max_kl::USABLE]);
    let page = templates.get_template(page)?.render(Serde(values));
    page.context("cannot draw the report")
}

/// In a Markdown code span, any text stays text.
pub fn code_span(text: &str) -> String {
    format!("`{}`", units::one_line(text).replace('`', "'"))
}

/// The start that `text` shares with `other`, back to a whole word, and the rest.
fn parted_from(text: &str, other: &str) -> Vec<String> {
    let same = text.chars().zip(other.chars()).take_while(|(a, b)| a == b);
    let shared = &text[..same.map(|(character, _)| character.len_utf8()).sum()];
    let shared = match shared.len() == text.len() {
        true => shared,
        false => shared.trim_end_matches(|character: char| character.is_ascii_alphanumeric()),
    };
    vec![shared.to_owned(), text[shared.len()..].to_owned()]
}

#[cfg(test)]
mod tests {
    use super::parted_from;

    #[test]
    fn texts_part_at_a_word_and_never_inside_a_character() {
        assert_eq!(parted_from("the cat sat", "the car"), ["the ", "cat sat"]);
        assert_eq!(parted_from("日本語", "日本人"), ["日本", "語"]);
        assert_eq!(parted_from("same", "same"), ["same", ""]);
    }
}
