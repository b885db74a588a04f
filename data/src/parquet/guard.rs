//! The Parquet library allocates what a file declares, and asserts where a damaged one surprises
//! it. These checks refuse such a file first, where that is cheap.

use std::fs::File;
use std::io::{BufRead, BufReader};

use bytes::Bytes;
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::{ChunkReader, Length};

/// Writers aim at 1 MB.
const LARGEST_PAGE: u64 = 512 << 20;
/// In Thrift's compact form: the next field is a 32-bit integer.
const NEXT_INTEGER: u8 = 0x15;
const DICTIONARY_PAGE: u64 = 2;

/// A file whose declared sizes are checked as the library asks for each part.
pub(super) struct Checked(pub File);

impl Length for Checked {
    fn len(&self) -> u64 {
        self.0.len()
    }
}

impl ChunkReader for Checked {
    type T = BufReader<File>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        let mut reader = self.0.get_read(start)?;
        match excess(reader.fill_buf()?) {
            Some(problem) => Err(ParquetError::General(problem)),
            None => Ok(reader),
        }
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        if start.saturating_add(length as u64) > self.len() {
            return Err(ParquetError::EOF(format!("{length} bytes at {start} lie past its end")));
        }
        self.0.get_bytes(start, length)
    }
}

/// What is wrong with the page header at the start of `bytes`, if there is one.
fn excess(mut bytes: &[u8]) -> Option<String> {
    let (kind, size) = (integer(&mut bytes)?, integer(&mut bytes)?);
    if size > LARGEST_PAGE {
        return Some(format!(
            "a page declares {size} bytes, and the limit is {} MB",
            LARGEST_PAGE >> 20
        ));
    }
    // Past the compressed size and any checksum, into the header of the page's own kind.
    while integer(&mut bytes).is_some() {}
    let entries = integer(&mut bytes.get(1..)?)?;
    (kind == DICTIONARY_PAGE && entries > size)
        .then(|| format!("a dictionary declares {entries} entries in {size} bytes"))
}

/// The magnitude of a zigzag-coded field.
fn integer(bytes: &mut &[u8]) -> Option<u64> {
    let digits = bytes.strip_prefix(&[NEXT_INTEGER])?;
    let (digits, rest) = digits.split_at(digits.iter().position(|digit| digit & 0x80 == 0)? + 1);
    *bytes = rest;
    Some(
        digits
            .iter()
            .rev()
            .fold(0u64, |sum, digit| sum.saturating_mul(128) | u64::from(digit & 0x7F))
            / 2,
    )
}

#[cfg(test)]
mod tests {
    use super::excess;

    #[test]
    fn sizes_that_no_sound_page_has_are_refused() {
        // A dictionary page of 100 bytes, 50 when compressed, with 10 entries.
        assert_eq!(excess(b"\x15\x04\x15\xc8\x01\x15\x64\x4c\x15\x14"), None);
        let crowded = excess(b"\x15\x04\x15\xc8\x01\x15\x64\x4c\x15\xfe\xff\xff\xff\x0f").unwrap();
        assert!(crowded.contains("2147483647 entries in 100 bytes"), "{crowded}");
        assert!(excess(b"\x15\x00\x15\xfe\xff\xff\xff\x0f").unwrap().contains("2147483647 bytes"));
    }
}
