//! The nodes that the user wants left in float.

use std::collections::{BTreeSet, HashMap};

use globset::{Glob, GlobMatcher};
use ortq_graph::{Graph, Node, NodeId};

use crate::error::{Error, Result};
use crate::settings::Settings;

pub(crate) fn glob(pattern: &str) -> Result<GlobMatcher> {
    Glob::new(pattern).map(|glob| glob.compile_matcher()).map_err(|error| Error::Setting {
        key: "exclude",
        problem: format!("has a bad pattern, `{pattern}`: {}", error.kind()),
    })
}

/// Fails as quantizing would if an exclusion in `settings` matches no node of `graph`.
pub fn check_exclusions(graph: &Graph, settings: &Settings) -> Result<()> {
    excluded_nodes(graph, settings).map(drop)
}

/// Each node that an exclusion names, with that exclusion as the reason.
pub(crate) fn excluded_nodes(
    graph: &Graph,
    settings: &Settings,
) -> Result<HashMap<NodeId, String>> {
    let mut excluded = HashMap::new();
    let mut exclude = |pattern: &str,
                       what,
                       field: fn(&Node) -> &str,
                       matches: &dyn Fn(&str) -> bool| {
        let matched: Vec<_> = graph.nodes().filter(|(_, node)| matches(field(node))).collect();
        if matched.is_empty() {
            let nearest = nearest(graph, pattern, field);
            return Err(Error::UnmatchedExclusion { pattern: pattern.to_owned(), what, nearest });
        }
        for (id, _) in matched {
            excluded.entry(id).or_insert_with(|| format!("excluded by the job: {pattern}"));
        }
        Ok(())
    };
    for pattern in &settings.exclude {
        // A name with brackets in it must be usable as it is printed.
        let matcher = glob(pattern)?;
        exclude(pattern, "node", |node| &node.name, &|name| {
            name == pattern || matcher.is_match(name)
        })?;
    }
    for op_type in &settings.exclude_ops {
        exclude(op_type, "operator type", |node| &node.op_type, &|found| found == op_type)?;
    }
    Ok(excluded)
}

/// Suggests among the nodes that can be quantized, by their best-matching stretch of text.
fn nearest(graph: &Graph, pattern: &str, field: fn(&Node) -> &str) -> Vec<String> {
    let wanted = pattern.replace(['*', '?'], "").to_lowercase();
    let distance = |name: &str| {
        let letters: Vec<char> = name.to_lowercase().chars().collect();
        let stretches = letters.windows(wanted.chars().count().clamp(1, letters.len().max(1)));
        stretches.map(|stretch| strsim::levenshtein(&String::from_iter(stretch), &wanted)).min()
    };
    let has_weights = |node: &Node| {
        node.reads().any(|read| graph.constant_value(read).is_some_and(|t| t.dims().len() == 2))
    };
    let candidates = graph
        .nodes()
        .filter(|(id, node)| has_weights(node) || ortq_graph::Product::of(graph, *id).is_some());
    let names: BTreeSet<&str> = candidates.map(|(_, node)| field(node)).collect();
    let mut names: Vec<&str> = names.into_iter().collect();
    names.sort_by_cached_key(|name| distance(name).unwrap_or(usize::MAX));
    names.iter().take(3).map(|name| format!("`{name}`")).collect()
}
