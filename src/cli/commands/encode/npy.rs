//! A NumPy `.npy` file of float32, written a row at a time.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};

/// The format's name and version 1.0.
const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
/// Room for any shape, so that the header can be written last. The data is then aligned.
const HEADER_BYTES: usize = 128;

pub struct Npy {
    file: BufWriter<File>,
    rows: usize,
    /// `None` for an array of one axis.
    columns: Option<usize>,
}

impl Npy {
    pub fn new(file: File) -> io::Result<Self> {
        let mut file = BufWriter::new(file);
        file.write_all(&[0; HEADER_BYTES])?;
        Ok(Self { file, rows: 0, columns: None })
    }

    pub fn push_row(&mut self, row: &[f32]) -> io::Result<()> {
        (self.rows, self.columns) = (self.rows + 1, Some(row.len()));
        self.write(row)
    }

    pub fn push_scalars(&mut self, values: &[f32]) -> io::Result<()> {
        self.rows += values.len();
        self.write(values)
    }

    fn write(&mut self, values: &[f32]) -> io::Result<()> {
        values.iter().try_for_each(|value| self.file.write_all(&value.to_le_bytes()))
    }

    pub fn finish(mut self) -> io::Result<()> {
        let columns = self.columns.map(|columns| columns.to_string()).unwrap_or_default();
        let header = format!(
            "{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {columns})}}",
            self.rows
        );
        let length = HEADER_BYTES - MAGIC.len() - size_of::<u16>();
        self.file.rewind()?;
        self.file.write_all(MAGIC)?;
        self.file.write_all(&(length as u16).to_le_bytes())?;
        writeln!(self.file, "{header:<width$}", width = length - 1)?;
        self.file.flush()
    }
}
