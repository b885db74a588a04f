//! Run-length coding, for attention masks.
//!
//! A mask has an element for every pair of tokens, but only a few runs in each row. As runs, it
//! takes space in proportion to the tokens and not to their square, and comes back bit for bit.

/// A sliding window makes three.
const RUNS_A_ROW: usize = 4;
const COUNT_BYTES: usize = size_of::<usize>();

/// Each run as its count and its element of `width` bytes. `None` as soon as the bytes show more
/// runs than `rows` of a mask have, or than would save space.
pub(crate) fn encode(mut bytes: &[u8], width: usize, rows: usize) -> Option<Vec<u8>> {
    let most = rows.saturating_mul(RUNS_A_ROW * (COUNT_BYTES + width)).min(bytes.len() / 2);
    let mut runs = Vec::new();
    while let Some((element, rest)) = bytes.split_at_checked(width) {
        let count = 1 + common_length(bytes, rest) / width;
        runs.extend(count.to_ne_bytes());
        runs.extend(element);
        if runs.len() > most {
            return None;
        }
        bytes = &bytes[count * width..];
    }
    bytes.is_empty().then_some(runs)
}

pub(crate) fn decode(runs: &[u8], width: usize) -> Vec<u8> {
    let each = || {
        let split = runs.chunks(COUNT_BYTES + width).filter_map(<[u8]>::split_first_chunk);
        split.map(|(count, element)| (usize::from_ne_bytes(*count) * width, element))
    };
    let mut bytes = Vec::with_capacity(each().map(|(length, _)| length).sum());
    for (length, element) in each() {
        let start = bytes.len();
        bytes.extend(element);
        while bytes.len() < start + length {
            let done = bytes.len() - start;
            bytes.extend_from_within(start..start + done.min(length - done));
        }
    }
    bytes
}

/// How many leading bytes are equal. Slices compare much faster than single bytes.
fn common_length(a: &[u8], b: &[u8]) -> usize {
    const STEP: usize = 128;
    let steps =
        a.as_chunks::<STEP>().0.iter().zip(b.as_chunks::<STEP>().0).take_while(|(a, b)| a == b);
    let start = steps.count() * STEP;
    start + a[start..].iter().zip(&b[start..]).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sliding_window_mask_takes_a_few_runs_a_row_and_comes_back_exactly() {
        const TOKENS: usize = 300;
        let sees = |query: usize, key: usize| key <= query && query - key < 100;
        // Zero and minus zero are equal as numbers, and must not be as runs.
        for hidden in [f32::MIN, -0.0] {
            let element = |at| if sees(at / TOKENS, at % TOKENS) { 0.0 } else { hidden };
            let mask: Vec<u8> =
                (0..TOKENS * TOKENS).map(element).flat_map(f32::to_le_bytes).collect();
            let runs = encode(&mask, 4, TOKENS).unwrap();
            assert_eq!(runs.len(), (2 * TOKENS - 1) * (COUNT_BYTES + 4));
            assert!(decode(&runs, 4) == mask);
        }
    }

    #[test]
    fn varied_values_are_left_as_they_are() {
        let bytes: Vec<u8> = (0..4096u32).flat_map(u32::to_le_bytes).collect();
        assert_eq!(encode(&bytes, 4, 64), None);
    }
}
