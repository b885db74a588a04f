//! Copies byte ranges between tensors, each of which may be in host or device memory.

use std::ops::Range;

use ort::value::DynTensor;

use super::cudart::{Cudart, Strided};
use super::values;
use crate::{Error, Result};

/// A sequence of copies. Those that involve a device complete only in [`Transfer::finish`].
#[derive(Default)]
#[must_use]
pub(crate) struct Transfer {
    /// Set once a device copy is enqueued.
    pending: Option<&'static Cudart>,
}

impl Transfer {
    /// Copies all of `source` to `target`, which has the same size.
    pub fn copy_tensor(&mut self, target: &mut DynTensor, source: &DynTensor) -> Result<()> {
        let span = 0..source.size().unwrap_or(0);
        self.copy_spans(target, source, [(span.clone(), span)])
    }

    /// Copies each pair of `(target, source)` byte ranges.
    pub fn copy_spans(
        &mut self,
        target: &mut DynTensor,
        source: &DynTensor,
        spans: impl IntoIterator<Item = (Range<usize>, Range<usize>)>,
    ) -> Result<()> {
        let spans = spans.into_iter().filter(|(_, from)| !from.is_empty());
        if !values::is_on_device(target) && !values::is_on_device(source) {
            let (target, source) = (values::bytes_mut(target), values::bytes(source));
            spans.for_each(|(to, from)| target[to].copy_from_slice(&source[from]));
            return Ok(());
        }
        let (to, from): (Vec<_>, Vec<_>) = spans.unzip();
        let Some(row_bytes) = from.first().map(Range::len) else { return Ok(()) };
        let (target, source) =
            (locate_rows(target, &to, row_bytes)?, locate_rows(source, &from, row_bytes)?);
        let cudart = self.pending.insert(Cudart::get()?);
        // SAFETY: `locate_rows` checked the bounds, and freeing device memory waits for pending copies.
        #[allow(unsafe_code)]
        unsafe {
            cudart.enqueue_copy(target, source, row_bytes, from.len())
        }
    }

    /// Sets the bytes of `target` in `span` to zero.
    pub fn fill_zeros(&mut self, target: &mut DynTensor, span: Range<usize>) -> Result<()> {
        if !values::is_on_device(target) {
            values::bytes_mut(target)[span].fill(0);
            return Ok(());
        }
        let Strided { address, .. } = locate_rows(target, std::slice::from_ref(&span), span.len())?;
        let cudart = self.pending.insert(Cudart::get()?);
        // SAFETY: as in `copy_spans`.
        #[allow(unsafe_code)]
        unsafe {
            cudart.enqueue_zeros(address, span.len())
        }
    }

    pub fn finish(self) -> Result<()> {
        self.pending.map_or(Ok(()), Cudart::synchronize)
    }
}

fn locate_rows(tensor: &DynTensor, spans: &[Range<usize>], row_bytes: usize) -> Result<Strided> {
    let byte_count = tensor.size().unwrap_or(0);
    let (offset, pitch) = find_stride(spans, row_bytes, byte_count).ok_or_else(|| {
        Error::run(format!("{spans:?} are not evenly spaced ranges of {byte_count} bytes"))
    })?;
    Ok(Strided { address: tensor.data_ptr().expose_provenance() + offset, pitch })
}

/// The offset and pitch of `spans`, if they are evenly spaced, `row_bytes` long, and within `byte_count`.
fn find_stride(
    spans: &[Range<usize>],
    row_bytes: usize,
    byte_count: usize,
) -> Option<(usize, usize)> {
    let offset = spans.first()?.start;
    let pitch = spans.get(1).map_or(Some(row_bytes), |second| second.start.checked_sub(offset))?;
    let is_expected = |(index, span): (usize, &Range<usize>)| {
        span.start == offset + index * pitch && span.len() == row_bytes && span.end <= byte_count
    };
    (pitch >= row_bytes && spans.iter().enumerate().all(is_expected)).then_some((offset, pitch))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_evenly_spaced_ranges_within_the_tensor_have_a_stride() {
        assert_eq!(find_stride(&[4..6, 14..16, 24..26], 2, 26), Some((4, 10)));
        assert_eq!(find_stride(&[4..6, 14..16, 24..26], 2, 25), None);
        assert_eq!(find_stride(&[4..6, 14..16, 25..27], 2, 99), None);
        assert_eq!(find_stride(&[4..6, 14..17], 2, 99), None);
        assert_eq!(find_stride(&[4..8, 6..10], 4, 99), None);
        assert_eq!(find_stride(&[14..16, 4..6], 2, 99), None);
    }
}
