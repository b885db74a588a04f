//! Mixed precision: promotes to a higher precision the fewest sites that bring the estimated KL to
//! its target.

use ortq_evaluate::sensitivity::rank;

/// One site, with an entry for each of its candidates from the lowest precision up.
pub(crate) struct Item {
    pub parameters: usize,
    pub sensitivities: Vec<f64>,
    pub bytes: Vec<usize>,
    /// Whether its last candidate is float.
    pub ends_in_float: bool,
    /// What its gains are multiplied by when they are ranked.
    pub priority: f64,
}

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub target_kl: f64,
    /// How many parameters may leave their lowest precision.
    pub parameters: usize,
    pub extra_bytes: usize,
}

/// The chosen candidate of each item.
type Choice = Vec<usize>;

fn total_kl(items: &[Item], choice: &[usize]) -> f64 {
    items.iter().zip(choice).map(|(item, candidate)| item.sensitivities[*candidate]).sum()
}

fn is_affordable(items: &[Item], choice: &[usize], limits: Limits) -> bool {
    let promoted = || items.iter().zip(choice).filter(|(_, candidate)| **candidate > 0);
    let parameters: usize = promoted().map(|(item, _)| item.parameters).sum();
    let bytes: usize = promoted()
        .map(|(item, candidate)| item.bytes[*candidate].saturating_sub(item.bytes[0]))
        .sum();
    parameters <= limits.parameters && bytes <= limits.extra_bytes
}

/// Meets the target with as few promoted as it can find, or else comes closest.
pub(crate) fn select(items: &[Item], limits: Limits) -> Choice {
    let meets = |choice: &Choice| total_kl(items, choice) <= limits.target_kl;
    // The largest gains first need the fewest sites; the best gains a byte get furthest, unless
    // they leave no room for one as large as a table.
    let fewest = |_: &Item, gain: f64| gain;
    let furthest = |item: &Item, gain: f64| gain / item.bytes[0].max(1) as f64;
    let largest = items.iter().map(|item| item.bytes[0]).max();
    let largest_first = |item: &Item, gain: f64| match Some(item.bytes[0]) == largest {
        true => gain,
        false => furthest(item, gain),
    };
    let weight_only = [&fewest as &dyn Fn(&Item, f64) -> f64, &furthest, &largest_first]
        .map(|merit| promote(items, vec![0; items.len()], false, merit, limits));
    // Float is four times the size and slow, so it is used only where it reaches the target.
    let with_float =
        weight_only.clone().map(|choice| promote(items, choice, true, &furthest, limits));

    let promoted = |choice: &Choice| choice.iter().filter(|candidate| **candidate > 0).count();
    let met = [&weight_only, &with_float].into_iter().find_map(|choices| {
        let met = choices.iter().filter(|choice| meets(choice));
        met.map(|choice| trimmed(items, choice.clone(), limits.target_kl)).min_by_key(promoted)
    });
    let closest =
        weight_only.into_iter().min_by(|a, b| total_kl(items, a).total_cmp(&total_kl(items, b)));
    met.or(closest).unwrap_or_default()
}

/// Lowers what later steps have made needless, least useful first.
fn trimmed(items: &[Item], mut choice: Choice, target_kl: f64) -> Choice {
    let gain = |index: &usize| {
        items[*index].sensitivities[0] - items[*index].sensitivities[choice[*index]]
    };
    let mut order: Vec<usize> = (0..items.len()).collect();
    order.sort_by(|a, b| gain(a).total_cmp(&gain(b)));
    for index in order {
        let highest = std::mem::take(&mut choice[index]);
        while choice[index] < highest && total_kl(items, &choice) > target_kl {
            choice[index] += 1;
        }
    }
    choice
}

/// Promotes items one step each, best first: either the steps that end in float, or the others.
fn promote(
    items: &[Item],
    mut choice: Choice,
    to_float: bool,
    merit: &dyn Fn(&Item, f64) -> f64,
    limits: Limits,
) -> Choice {
    let step = |(index, item): (usize, &Item)| {
        let next = choice[index] + 1;
        let gain = item.sensitivities[choice[index]] - item.sensitivities.get(next)?;
        let is_float = item.ends_in_float && next + 1 == item.sensitivities.len();
        (gain > 0.0 && is_float == to_float).then(|| (index, merit(item, item.priority * gain)))
    };
    let steps = rank(items.iter().enumerate().filter_map(step), |(_, merit)| *merit);
    for (index, _) in steps {
        if total_kl(items, &choice) <= limits.target_kl {
            break;
        }
        choice[index] += 1;
        if !is_affordable(items, &choice, limits) {
            choice[index] -= 1;
        }
    }
    choice
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(
        sites: &[(usize, f64, f64)],
        target_kl: f64,
        parameters: usize,
        extra_bytes: usize,
    ) -> Choice {
        let item = |&(parameters, as_static, as_weights): &(usize, f64, f64)| Item {
            parameters,
            sensitivities: vec![as_static, as_weights, 0.0],
            bytes: vec![parameters, parameters + 1, 4 * parameters],
            ends_in_float: true,
            priority: 1.0,
        };
        select(
            &sites.iter().map(item).collect::<Vec<_>>(),
            Limits { target_kl, parameters, extra_bytes },
        )
    }

    const SITES: [(usize, f64, f64); 4] =
        [(100, 6.0, 1.0), (10, 3.0, 1.0), (10, 3.0, 1.0), (80, 5.0, 2.0)];

    #[test]
    fn nothing_is_promoted_once_the_target_is_met() {
        assert_eq!(chosen(&SITES, 17.0, 200, 999), [0, 0, 0, 0]);
    }

    #[test]
    fn one_large_site_is_preferred_to_several_small_ones() {
        assert_eq!(chosen(&SITES, 12.0, 200, 999), [1, 0, 0, 0]);
    }

    #[test]
    fn an_unreachable_target_gives_the_closest_within_the_share() {
        assert_eq!(chosen(&SITES, 1.0, 100, 999), [0, 1, 1, 1]);
        assert_eq!(chosen(&SITES, 1.0, 0, 999), [0, 0, 0, 0]);
    }

    #[test]
    fn small_sites_of_more_merit_leave_room_for_a_large_one() {
        let sites = [(1000, 50.0, 0.0), (100, 2.0, 0.0), (10, 1.0, 0.0), (90, 1.9, 0.0)];
        let crowded = [&sites[..], &[(10, 1.0, 0.0); 10]].concat();
        assert_eq!(chosen(&crowded, 0.0, 1100, 99), [&[1, 0, 1, 0][..], &[1; 9], &[0]].concat());
    }

    #[test]
    fn a_site_that_needs_float_does_not_drag_others_along() {
        assert_eq!(
            chosen(&[(10, 0.2, 0.1), (10, 9.0, 5.0), (10, 0.3, 0.1)], 1.0, 99, 999),
            [0, 2, 0]
        );
    }

    #[test]
    fn float_comes_last_and_within_the_size() {
        assert_eq!(chosen(&SITES, 3.0, 200, 70), [1, 2, 2, 1]);
        assert_eq!(chosen(&SITES, 3.0, 200, 40), [1, 1, 1, 1]);
    }
}
