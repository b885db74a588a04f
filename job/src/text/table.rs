//! Plain text tables.

use crate::units::one_line;

/// Aligns `rows` in columns under `header`, which may be empty. Cells are escaped to one line.
pub fn render(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let header =
        (!header.is_empty()).then(|| header.iter().map(|&title| title.to_owned()).collect());
    let escape = |row: Vec<String>| row.iter().map(|cell| one_line(cell)).collect::<Vec<_>>();
    let rows: Vec<_> = header.into_iter().chain(rows).map(escape).collect();
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
    };
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let pad = |(cell, width): (&String, &usize)| {
            cell.clone() + &" ".repeat(width - cell.chars().count() + 2)
        };
        row.iter().zip(&widths).map(pad).collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn columns_align_and_a_cell_cannot_break_its_row() {
        let rows = [vec!["é\nb".into(), "1".into()], vec!["c".into()]];
        assert_eq!(super::render(&["a", "n"], rows), "a     n\né\\nb  1\nc\n");
    }
}
