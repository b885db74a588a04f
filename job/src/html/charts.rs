//! The numbers behind the charts.

use std::collections::BTreeMap;

use ortq_quantize::SiteSummary;
use serde::Serialize;

use super::axes::Axis;
use crate::summary::JobRecord;

/// A range chart's points across, and its height, in the units of its `viewBox`.
const POINTS: usize = 300;
const HEIGHT: f32 = 100.0;
/// Channels this many times below the largest lie on a chart's floor.
const DEPTH: f32 = 1e4;

/// The sites of one block together.
#[derive(Default, Serialize)]
pub struct Layer<'a> {
    block: usize,
    harm: f64,
    remaining_harm: f64,
    nodes: Vec<&'a str>,
}

pub fn layers(sites: &[SiteSummary]) -> Vec<Layer<'_>> {
    let mut layers = BTreeMap::new();
    for site in sites {
        let layer =
            layers.entry(site.block).or_insert(Layer { block: site.block, ..Layer::default() });
        // A bar cannot be infinite; the table of the worst sites says which are.
        layer.harm += Some(site.harm).filter(|harm| harm.is_finite()).unwrap_or(0.0);
        layer.remaining_harm += Some(site.remaining_harm).filter(|h| h.is_finite()).unwrap_or(0.0);
        layer.nodes.extend(site.nodes.iter().map(String::as_str));
    }
    layers.into_values().collect()
}

/// That of the bars of `layers`, with each bar's height.
pub fn layer_scale(layers: &[Layer]) -> (Axis, Vec<[f64; 2]>) {
    let harms = || layers.iter().map(|layer| [layer.harm, layer.remaining_harm]);
    let axis = Axis::linear(harms().flatten());
    let heights = harms().map(|pair| pair.map(|harm| axis.place(harm))).collect();
    (axis, heights)
}

/// The KL of a batch's jobs against another of their figures.
#[derive(Serialize)]
pub struct Scatter {
    across: Axis,
    up: Axis,
    /// A job's index, and its place across and up.
    points: Vec<(usize, f64, f64)>,
}

/// Of the jobs at `indices`, which share a metric.
pub fn scatter(
    jobs: &[JobRecord],
    indices: &[usize],
    figure: fn(&JobRecord) -> Option<f64>,
) -> Scatter {
    let known =
        indices.iter().filter_map(|&index| Some((index, figure(&jobs[index])?, jobs[index].kl?)));
    let across = Axis::linear(known.clone().map(|point| point.1));
    let up = Axis::logarithmic(known.clone().map(|point| point.2));
    let points = known.map(|(index, x, y)| (index, across.place(x), up.place(y))).collect();
    Scatter { across, up, points }
}

/// The scale on which every language model's KL is shown.
pub fn kl_scale() -> Axis {
    Axis::logarithmic([1e-4, 5.0].into_iter())
}

/// One site's channels before and after its transforms, on one logarithmic scale.
#[derive(Serialize)]
pub struct RangeChart<'a> {
    nodes: &'a [String],
    transforms: &'a [String],
    before: Curve,
    after: Curve,
    /// The ends of the scale.
    top: f32,
    floor: f32,
}

#[derive(Serialize)]
struct Curve {
    /// For an SVG polyline.
    points: String,
    channels: usize,
    largest: f32,
    median: f32,
}

/// For the sites whose ranges were kept, the most sensitive first.
pub fn ranges(sites: &[SiteSummary]) -> Vec<RangeChart<'_>> {
    let kept = sites.iter().filter(|site| !site.range_before.is_empty());
    let kept = ortq_evaluate::sensitivity::rank(kept, |site| site.harm);
    let charts = kept.into_iter().map(|site| {
        let all = || site.range_before.iter().chain(&site.range_after).copied();
        let top = all().fold(f32::MIN_POSITIVE, f32::max);
        let floor = all().fold(top / 10.0, f32::min).max(top / DEPTH);
        RangeChart {
            nodes: &site.nodes,
            transforms: &site.transforms,
            before: curve(&site.range_before, floor, top),
            after: curve(&site.range_after, floor, top),
            top,
            floor,
        }
    });
    charts.collect()
}

/// Each point is the largest of its channels, so that no outlier is lost.
fn curve(ranges: &[f32], floor: f32, top: f32) -> Curve {
    let largest = |ranges: &[f32]| ranges.iter().copied().fold(0.0, f32::max);
    let groups = ranges.chunks(ranges.len().div_ceil(POINTS).max(1));
    let step = POINTS as f32 / groups.len().saturating_sub(1).max(1) as f32;
    let points = groups.enumerate().map(|(index, group)| {
        let depth = (top / largest(group).max(floor)).ln() / (top / floor).ln();
        format!("{:.1},{:.1} ", index as f32 * step, depth * HEIGHT)
    });
    let mut sorted = ranges.to_vec();
    sorted.sort_by(f32::total_cmp);
    let median = sorted.get(sorted.len() / 2).copied().unwrap_or(0.0);
    Curve { points: points.collect(), channels: ranges.len(), largest: largest(ranges), median }
}

#[cfg(test)]
mod tests {
    #[test]
    fn one_outlier_channel_among_thousands_reaches_the_top() {
        let mut ranges = vec![1.0; 3000];
        ranges[1234] = 1000.0;
        let points = super::curve(&ranges, 1.0, 1000.0).points;
        assert_eq!((points.matches(",0.0 ").count(), points.matches(",100.0 ").count()), (1, 299));
    }
}
