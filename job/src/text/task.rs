//! A task's result for the terminal, in a job's result and in a comparison.

use ortq_evaluate::task::{Flip, TaskScore};

use crate::units::one_line;

const FLIPS_SHOWN: usize = 3;

pub fn render(model: &str, score: &TaskScore) -> String {
    let TaskScore { rows, lost, gained, conclusion, .. } = score;
    let mut lines = vec![
        format!("Task, {model}: of {rows} rows, {lost} lost and {gained} gained"),
        format!("  {conclusion}"),
    ];
    for Flip { place, lost, prompt, float, quantized, .. } in score.flipped.iter().take(FLIPS_SHOWN)
    {
        lines.extend([
            format!("  {}, {place}: {prompt:.100}", if *lost { "lost" } else { "gained" }),
            format!("    float: {float:.100}"),
            format!("    {model}: {quantized:.100}"),
        ]);
    }
    lines.iter().map(|line| one_line(line) + "\n").collect()
}
