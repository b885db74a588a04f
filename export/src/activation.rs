//! The nonlinearities of feed-forward parts.

use ortq_graph::{Attribute, Graph, ValueId};

#[derive(Clone, Copy)]
pub(crate) enum Activation {
    Silu,
    Relu,
    Gelu,
    GeluTanh,
    Tanh,
}

impl Activation {
    pub fn apply(self, graph: &mut Graph, name: &str, x: ValueId) -> ValueId {
        match self {
            // ONNX Runtime fuses this pair into one kernel.
            Self::Silu => {
                let sigmoid = graph.op("Sigmoid", &format!("{name}/sigmoid"), [x], []);
                graph.op("Mul", name, [x, sigmoid], [])
            }
            Self::Tanh => graph.op("Tanh", name, [x], []),
            Self::Relu => graph.op("Relu", name, [x], []),
            Self::Gelu => graph.op("Gelu", name, [x], []),
            Self::GeluTanh => {
                graph.op("Gelu", name, [x], [("approximate", Attribute::string("tanh"))])
            }
        }
    }
}
