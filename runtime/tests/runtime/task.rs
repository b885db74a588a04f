//! Finding a graph's task, and the measure of text generation.

use ndarray::{Array2, array};
use ortq_graph::Model;
use ortq_runtime::{Session, compare_logits, find_task, mean_kl};

use crate::support::{assert_fails, largest_difference, options, runtime};
use crate::table::{Form, Table};

#[test]
fn a_decoders_task_feeds_it_and_names_its_logits() {
    let (table, tokens) = (Table::recorded(), [3, 1, 4]);
    let folder = table.write(Form::Narrow);
    let path = folder.path().join("model.onnx");
    let graph = Model::load(&path).unwrap().graph;
    let task = find_task(&graph, Some(folder.path())).unwrap();
    let mut session = Session::open(&runtime(), &path, &options()).unwrap();
    let outputs = session.run(&task.feeds(&tokens).unwrap()).unwrap();
    let compared = graph.value(task.compared_output()).name();
    let (_, logits) = outputs.iter().find(|(name, _)| name == compared).unwrap();
    let expected: Vec<_> = (1..=3).flat_map(|length| table.logits(&tokens[..length])).collect();
    assert!(largest_difference(&logits.to_f32().unwrap(), &expected) < 1e-5);

    // Halves against a quarter and three quarters, then two equal rows.
    let (even, skewed) = (array![[0.0, 0.0], [1.0, 2.0]], array![[0.0, 3f32.ln()], [6.0, 7.0]]);
    let kl = 0.5 * (0.5f64 / 0.25).ln() + 0.5 * (0.5f64 / 0.75).ln();
    assert!((task.divergence(even.view(), skewed.view()) - kl / 2.0).abs() < 1e-6);
}

#[test]
fn a_graph_of_no_known_task_is_refused_with_its_outputs() {
    let mut graph = Table::recorded().graph(Form::NoCache, false);
    graph.rename(graph.outputs()[0], "boxes").unwrap();
    assert_fails(find_task(&graph, None), "it has no output `logits` (its outputs: boxes)");
}

#[test]
fn logits_that_cannot_be_compared_are_infinitely_far() {
    let (sound, broken) = (array![[0.0, 1.0]], array![[0.0, f32::NAN]]);
    let (wider, empty) = (array![[0.0, 1.0, 2.0]], Array2::zeros((0, 2)));
    for (reference, candidate) in
        [(&sound, &broken), (&broken, &sound), (&sound, &wider), (&empty, &empty)]
    {
        assert_eq!(mean_kl(reference.view(), candidate.view()), f64::INFINITY);
    }
    let compared = compare_logits(sound.row(0), broken.row(0)).unwrap();
    assert!(!compared.same_top);
    assert!((compared.log_totals[0] - (1.0 + 1f64.exp()).ln()).abs() < 1e-6);
    assert_eq!(compare_logits(sound.row(0), wider.row(0)), None);
}
