//! Which samples run together.

/// A pass's activations should stay in the processor's caches, and more rows than this gain nothing.
pub(super) const CPU_TOKENS: usize = 512;
const GPU_TOKENS: usize = 16_384;
/// A batch ends before a sample that would be padded by more than this share of the longest.
const MOST_PADDING: f64 = 0.25;

/// The most tokens in a pass, its padding included.
pub(super) fn token_budget(provider: crate::Provider) -> usize {
    if provider == crate::Provider::Cpu { CPU_TOKENS } else { GPU_TOKENS }
}

/// The indices of each batch, the longest samples first. One over `budget` runs alone.
pub(super) fn by_length(lengths: &[usize], budget: usize) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..lengths.len()).collect();
    order.sort_by_key(|index| std::cmp::Reverse(lengths[*index]));
    let mut batches: Vec<Vec<usize>> = Vec::new();
    for index in order {
        let has_room = |batch: &&mut Vec<usize>| {
            let width = lengths[batch[0]];
            let padding = (width - lengths[index]) as f64;
            (batch.len() + 1) * width <= budget && padding <= MOST_PADDING * width as f64
        };
        match batches.last_mut().filter(has_room) {
            Some(batch) => batch.push(index),
            None => batches.push(vec![index]),
        }
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::by_length;

    #[test]
    fn like_lengths_share_a_batch_within_the_budget() {
        let batches = by_length(&[10, 300, 9, 40, 38, 39, 3], 100);
        assert_eq!(batches, [vec![1], vec![3, 5], vec![4], vec![0, 2], vec![6]]);
        assert_eq!(by_length(&[5, 5], 0), [[0], [1]]);
    }
}
