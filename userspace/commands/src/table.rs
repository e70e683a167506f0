//! Aligned columns, in bounded memory.

use std::io::{self, Write};

use fairlead_api::printable;

/// Rows are held back this many at a time. Columns only ever widen from one batch to the next.
const BATCH: usize = 1000;
const GAP: usize = 3;

pub struct Table<'a> {
    out: &'a mut dyn Write,
    widths: Vec<usize>,
    held: Vec<Vec<String>>,
}

impl<'a> Table<'a> {
    /// With no headings there is no header line.
    pub fn new(out: &'a mut dyn Write, headings: &[&str]) -> Self {
        let mut table = Self {
            out,
            widths: Vec::new(),
            held: Vec::new(),
        };
        if !headings.is_empty() {
            table.hold(headings);
        }
        table
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) -> io::Result<()> {
        self.hold(cells);
        if self.held.len() >= BATCH {
            self.print()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.print()
    }

    fn hold(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        // An empty cell would shift the fields that `awk` sees.
        let shown = |text: &str| {
            if text.is_empty() {
                "-".into()
            } else {
                printable(text)
            }
        };
        let row: Vec<String> = cells.into_iter().map(|cell| shown(cell.as_ref())).collect();
        self.widths.resize(self.widths.len().max(row.len()), 0);
        for (width, cell) in self.widths.iter_mut().zip(&row) {
            *width = cell.chars().count().max(*width);
        }
        self.held.push(row);
    }

    fn print(&mut self) -> io::Result<()> {
        for row in self.held.drain(..) {
            let Some((last, others)) = row.split_last() else {
                continue;
            };
            for (cell, width) in others.iter().zip(&self.widths) {
                write!(
                    self.out,
                    "{cell}{}",
                    " ".repeat(width + GAP - cell.chars().count())
                )?;
            }
            writeln!(self.out, "{last}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_are_aligned_and_harmless() {
        let mut text = Vec::new();
        let mut table = Table::new(&mut text, &["A", "B"]);
        table.row(["é\x1b\n", ""]).unwrap();
        table.finish().unwrap();
        assert_eq!(
            String::from_utf8(text).unwrap(),
            "A           B\né\\u{1b}\\n   -\n"
        );
    }

    #[test]
    fn a_long_table_is_printed_before_its_end() {
        let mut text = Vec::new();
        let mut table = Table::new(&mut text, &[]);
        (0..=BATCH).for_each(|_| table.row(["x"]).unwrap());
        assert_eq!(table.held.len(), 1);
        assert_eq!(text.len(), 2 * BATCH);
    }
}
