//! Static activations in two terms.

use ortq_graph::QuantizedMatMul;
use ortq_testing::{Family, TinyModel};
use serde_json::json;

use super::bench::Bench;
use crate::Precision;

#[test]
fn two_terms_carry_an_outlier_that_one_cannot_and_stay_on_integer_kernels() {
    for family in [Family::Llama, Family::Gpt2] {
        let bench = Bench::tiny(TinyModel { family, spikes: true, ..TinyModel::default() });
        let [one, two] = [0.0, 0.5].map(|share| {
            bench.quantize(json!({"preset": "minmax", "target_kl": 0,
                "activations": {"two_term_share": share}}))
        });
        let sites = two.summary.sites.iter().filter(|site| site.two_terms);
        let (parameters, nodes) =
            sites.fold((0, 0), |sums, site| (sums.0 + site.parameters, sums.1 + site.nodes.len()));
        let all: usize = two.summary.sites.iter().map(|site| site.parameters).sum();
        assert!(parameters > 0 && 2 * parameters <= all);
        assert!(two.summary.sites.iter().all(|site| site.precision == Precision::Static));
        assert_eq!((two.summary.static_share, two.summary.excluded.len()), (1.0, 0));

        let matmuls = QuantizedMatMul::all(&two.model.graph);
        assert_eq!(matmuls.iter().filter_map(QuantizedMatMul::two_terms).count(), nodes);
        let fused = |model| bench.kernels(model).get("MatMulIntegerToFloat").copied();
        assert_eq!((fused(&one.model), fused(&two.model)), (Some(9), Some(9)));
        assert!(two.model.graph.weight_bytes() < one.model.graph.weight_bytes() + 200);
        let (with_one, with_two) = (bench.kl(&one.model), bench.kl(&two.model));
        let gain = if family == Family::Llama { 4.0 } else { 1.0 };
        assert!(gain * with_two < with_one, "{family:?}: {with_one} {with_two}");
    }
}
