//! The quantized MatMuls that ortq's kernels take. Any form that is not certain stays with ONNX Runtime.

use ndarray::{Array2, ArrayView2, CowArray, Ix2, ShapeBuilder};
use ortq_graph::{
    DataType, Granularity, Graph, MatMulForm, Node, NodeId, Origin, QuantizedMatMul,
    StaticQuantizer, Tensor, ValueId,
};
use ortq_kernels::{Format, Header, Layout, MatMuls, Weights};

use crate::{Error, Result};

/// A MatMul with the nodes around it that a kernel does too.
pub(super) struct Found {
    pub node: NodeId,
    /// The Add of its bias or of its two terms, or else the MatMul itself.
    pub last_node: NodeId,
    /// As it is before its channel shift and its QuantizeLinear, if it has those.
    pub activation: ValueId,
    pub is_static_and_signed: bool,
    pub layout: Layout,
    integers: Matrix,
    scales: Matrix,
    /// `None` if they are all zero.
    zero_points: Option<Matrix>,
    centre: Option<Vec<f32>>,
    bias: Option<Vec<f32>>,
}

impl Found {
    pub fn at(graph: &Graph, id: NodeId) -> Option<Self> {
        let matmul = QuantizedMatMul::at(graph, id)
            .filter(|matmul| matmul.form == MatMulForm::MatMul && matmul.weight.is_plain_qdq())?;
        let weight = &matmul.weight;
        let integers = Matrix::of(&weight.integers).filter(|m| m.tensor.dims().len() == 2)?;
        let scales = weight.scales.as_ref().filter(|scales| scales.dtype() == Some(DataType::F32));
        let scales = Matrix::of(scales?)?;
        let zero_points = match weight.zero_points.as_ref().filter(|zeros| !zeros.is_zero_fill()) {
            Some(zeros) => Some(Matrix::of(zeros)?),
            None => None,
        };

        let (dtype, (inputs, outputs)) = (weight.dtype()?, integers.shape);
        let is_byte = [DataType::U8, DataType::I8].contains(&dtype);
        let is_nibble = [DataType::U4, DataType::I4].contains(&dtype);
        let (activation, format) = match (&matmul.activation, weight.granularity()?) {
            (Some(activation), Granularity::Column) if is_byte => {
                let StaticQuantizer { input, scale, zero_point, .. } =
                    activation.static_quantizer()?;
                (input, Format::Static { scale, zero_point })
            }
            (None, Granularity::Block(size)) if is_byte => (matmul.input, Format::Blocks8(size)),
            (None, Granularity::Block(size)) if is_nibble => (matmul.input, Format::Blocks4(size)),
            _ => return None,
        };
        let header = Header {
            half_scales: scales.tensor.dtype() == DataType::F16,
            zero_points: zero_points.is_some() || integers.zero_code() == 0,
        };
        let layout = Layout::new(format, header, inputs, outputs)?;
        let (activation, layout, last_node, output) = match matmul.two_terms() {
            Some(terms) => {
                (terms.quantizer.input, layout.in_two_terms(terms.gain)?, terms.sum, terms.output)
            }
            None => (activation, layout, id, matmul.output),
        };
        let fits = |matrix: &Matrix| matrix.shape == (layout.blocks(), outputs);
        let is_consistent = fits(&scales)
            && zero_points
                .as_ref()
                .is_none_or(|zeros| fits(zeros) && zeros.tensor.dtype() == dtype);

        let shifted = graph.producer(activation).and_then(|n| with_vector(graph, n, "Sub", inputs));
        let (activation, centre) =
            shifted.map_or((activation, None), |(x, centre)| (x, Some(centre)));
        let biasing = graph
            .sole_consumer(output)
            .and_then(|id| Some((id, with_vector(graph, graph.node(id), "Add", outputs)?.1)));
        let (last_node, bias) = biasing.map_or((last_node, None), |(id, bias)| (id, Some(bias)));
        is_consistent.then_some(Self {
            node: id,
            last_node,
            activation,
            is_static_and_signed: matmul.activation.is_some() && dtype == DataType::I8,
            layout,
            integers,
            scales,
            zero_points,
            centre,
            bias,
        })
    }

    pub fn inputs(&self) -> usize {
        self.integers.shape.0
    }

    pub fn parameters(&self) -> usize {
        self.integers.tensor.element_count()
    }

    pub fn store(&self, matmuls: &mut MatMuls, index: usize) -> Result<()> {
        let (integers, scales) = (self.integers.tensor.bytes()?, self.scales.tensor.to_f32()?);
        let zero_points = match &self.zero_points {
            Some(zeros) => zeros.codes(&zeros.tensor.bytes()?)?.into_owned(),
            None => Array2::from_elem(self.scales.shape, self.integers.zero_code()),
        };
        let codes = self.integers.codes(&integers)?;
        let scales = self.scales.view(&scales)?;
        let weights = Weights {
            codes: codes.view(),
            scales,
            zero_points: zero_points.view(),
            centre: self.centre.clone(),
            bias: self.bias.clone(),
        };
        matmuls.store(index, &weights).map_err(Error::run)
    }
}

/// The two inputs of an `op_type` node whose second is a constant vector of this length.
fn with_vector(
    graph: &Graph,
    node: &Node,
    op_type: &str,
    length: usize,
) -> Option<(ValueId, Vec<f32>)> {
    let node = Some(node).filter(|node| node.op_type == op_type && node.domain.is_empty())?;
    let vector = graph.constant_value(node.input(1)?).filter(|vector| vector.dims() == [length])?;
    Some((node.input(0)?, vector.to_vec().ok()?))
}

/// An [`ortq_graph::StoredMatrix`] that outlives edits to its graph.
struct Matrix {
    tensor: Tensor,
    is_transposed: bool,
    /// As the MatMul sees it.
    shape: (usize, usize),
}

impl Matrix {
    fn of(origin: &Origin) -> Option<Self> {
        let stored = origin.matrix()?;
        let tensor = stored.tensor.clone();
        Some(Self { tensor, is_transposed: stored.transposed, shape: stored.shape() })
    }

    fn view<'a, T>(&self, elements: &'a [T]) -> Result<ArrayView2<'a, T>> {
        ArrayView2::from_shape(self.shape.set_f(self.is_transposed), elements).map_err(Error::run)
    }

    /// Flipping this bit makes a signed integer an unsigned code.
    fn zero_code(&self) -> u8 {
        match self.tensor.dtype() {
            DataType::I8 => 0x80,
            DataType::I4 => 0x08,
            _ => 0,
        }
    }

    /// Its integers as unsigned codes, one in each byte.
    fn codes<'a>(&self, bytes: &'a [u8]) -> Result<CowArray<'a, u8, Ix2>> {
        let flip = self.zero_code();
        let mut codes: Vec<u8> = match self.tensor.dtype() {
            DataType::U8 => return Ok(self.view(bytes)?.into()),
            DataType::I8 => bytes.iter().map(|byte| byte ^ flip).collect(),
            _ => bytes.iter().flat_map(|byte| [(byte & 15) ^ flip, (byte >> 4) ^ flip]).collect(),
        };
        codes.truncate(self.tensor.element_count());
        let shape = self.shape.set_f(self.is_transposed);
        Ok(Array2::from_shape_vec(shape, codes).map_err(Error::run)?.into())
    }
}
