//! An encoder's figures for the terminal, in a job's result and in a comparison.

use ortq_evaluate::{Change, EncoderScore, EncoderSpeed};
use ortq_runtime::EncoderTask;

use super::table;
use crate::units::{kl, one_line, percent, size};

const CHANGES_SHOWN: usize = 3;

/// One model's column. The float model has no score.
pub struct Column<'a> {
    pub name: &'a str,
    pub bytes: u64,
    pub score: Option<&'a EncoderScore>,
    /// The error on each source of text, in the same order for every model.
    pub sources: Vec<(&'a str, f64)>,
    pub speed: Option<EncoderSpeed>,
}

/// The figures side by side, and under them what each model decides differently.
pub fn render(columns: &[Column]) -> String {
    let Some((last, named)) = columns.iter().find_map(|one| Some((one, one.score?))) else {
        return String::new();
    };
    let mut rows = Vec::new();
    let mut row = |label: &str, cell: &dyn Fn(&Column) -> Option<String>| {
        let cells: Vec<_> = columns.iter().map(cell).collect();
        if cells.iter().any(Option::is_some) {
            rows.push(
                [label.to_owned()]
                    .into_iter()
                    .chain(cells.into_iter().map(Option::unwrap_or_default))
                    .collect(),
            );
        }
    };
    row("", &|one| Some(one.name.to_owned()));
    row("size", &|one| Some(size(one.bytes)));
    row(&format!("{}, on {} texts", named.measure, named.texts), &|one| Some(kl(one.score?.error)));
    for (index, (source, _)) in last.sources.iter().enumerate().filter(|_| last.sources.len() > 1) {
        row(&format!("  {source}"), &|one| Some(kl(one.sources.get(index)?.1)));
    }
    row("  the worst text", &|one| Some(kl(one.score?.worst_error)));
    row("  on ortq's kernels", &|one| one.score?.own_kernels_error.map(kl));
    row("  alone against in a batch", &|one| Some(kl(one.score?.batch_error)));
    row(&named.agreement_measure, &|one| Some(percent(one.score?.agreement)));
    if let Some(read) = columns.iter().find_map(|one| Some(one.speed?.workload)) {
        let (batch, query) = (read.text_tokens, read.query_tokens);
        row(&format!("texts/s, of {batch} tokens"), &|one| {
            Some(format!("{:.1}", one.speed?.texts_per_second))
        });
        row(&format!("one query of {query}, ms"), &|one| {
            Some(format!("{:.2}", 1e3 * one.speed?.query_seconds))
        });
    }
    let changes = columns.iter().filter_map(|one| changes(one.name, one.score?));
    [table::render(&[], rows)].into_iter().chain(changes).collect::<Vec<_>>().join("\n")
}

fn changes(model: &str, score: &EncoderScore) -> Option<String> {
    let title = match score.task {
        EncoderTask::Embedding => "Texts with another nearest neighbour",
        EncoderTask::Reranking => "Queries whose passages changed places, and the one put first",
        EncoderTask::QuestionAnswering => "Questions with another answer",
        _ => "Labels that flipped",
    };
    let lines = |Change { text, float, quantized, .. }: &Change| {
        [format!("  {text}"), format!("    float: {float}"), format!("    {model}: {quantized}")]
    };
    let lines = [title.to_owned()]
        .into_iter()
        .chain(score.changes.iter().take(CHANGES_SHOWN).flat_map(lines));
    (!score.changes.is_empty()).then(|| lines.map(|line| one_line(&line) + "\n").collect())
}
