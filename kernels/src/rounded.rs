//! A MatMul's whole input, as its kernel takes it.

use std::sync::OnceLock;

use ndarray::Axis;

use crate::activations::{Group, Rows};
use crate::kernel::SupportedKernel;
use crate::team::Team;

/// Groups have as many rows as the kernel takes, and the last ones smaller powers of two.
#[derive(Default)]
pub(crate) struct Rounded {
    /// Of [two terms](crate::two_terms), the second, or both as one.
    pub groups: Vec<Group>,
    /// Where there are two, and they could not be joined.
    pub first_terms: Vec<Group>,
    /// Where there are two, what each row's joined integers sum to.
    pub row_sums: Vec<f64>,
}

impl Rounded {
    pub fn new(kernel: SupportedKernel, team: &mut Team, rows: Rows) -> Self {
        let Rows { layout, centre, weight_bound, values: mut rest, .. } = rows;
        let sources = std::iter::from_fn(|| {
            let count = 1 << rest.nrows().min(kernel.group_rows()).checked_ilog2()?;
            let group;
            (group, rest) = rest.split_at(Axis(0), count);
            Some(group)
        });
        let places: Vec<_> = sources.map(|values| (values, OnceLock::new())).collect();
        team.run(places.len(), &|index| {
            let (values, place) = &places[index];
            let term = |gain| {
                kernel.round(Rows { layout, centre, gain, weight_bound, values: values.view() })
            };
            let (first, second) = (term(None), layout.gain.map(|gain| term(Some(gain))));
            let joined = second.as_ref().and_then(|second| kernel.join(layout, [&first, second]));
            place.get_or_init(|| (first, second, joined));
        });
        let (firsts, seconds, joined): (Vec<_>, Vec<_>, Vec<_>) =
            places.into_iter().filter_map(|(_, place)| place.into_inner()).collect();
        let Some(gain) = layout.gain else { return Self { groups: firsts, ..Self::default() } };

        let seconds: Vec<_> = seconds.into_iter().flatten().collect();
        let [first_sums, second_sums] = [&firsts, &seconds].map(|groups| {
            groups.iter().flat_map(|group| &group.factors).map(|row| f64::from(row.sum))
        });
        let row_sums = first_sums.zip(second_sums).map(|(a, b)| a * f64::from(gain) + b).collect();
        match joined.into_iter().collect() {
            Some(groups) => Self { groups, first_terms: Vec::new(), row_sums },
            None => Self { groups: seconds, first_terms: firsts, row_sums },
        }
    }
}
