//! The order in which sites are reported, and considered for higher precision.

/// Orders sites from the most sensitive to the least.
///
/// Equal sites keep their order. Figures compare as in [`f64::total_cmp`], so one that is infinite
/// comes before all finite ones, and the result is the same on every run.
///
/// ```
/// let sites = [("query", 0.1), ("down", 0.4), ("up", 0.1)];
/// let ranked = ortq_evaluate::sensitivity::rank(sites, |(_, kl)| *kl);
/// assert_eq!(ranked, [("down", 0.4), ("query", 0.1), ("up", 0.1)]);
/// ```
pub fn rank<T>(sites: impl IntoIterator<Item = T>, sensitivity: impl Fn(&T) -> f64) -> Vec<T> {
    let mut sites: Vec<T> = sites.into_iter().collect();
    sites.sort_by(|a, b| sensitivity(b).total_cmp(&sensitivity(a)));
    sites
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_broken_site_ranks_first_and_ties_keep_their_order() {
        let figures = [0.5, f64::INFINITY, 0.0, 0.5, f64::NAN.abs(), 2.0];
        assert_eq!(super::rank(0..6, |site| figures[*site]), [4, 1, 5, 0, 3, 2]);
    }
}
