//! All of a model's packed weights, and the sharing of a MatMul's work among threads.

use std::io;
use std::ops::Range;

use memmap2::MmapMut;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis};

use crate::activations::Rows;
use crate::floats::row::RowWork;
use crate::kernel::SupportedKernel;
use crate::layout::{Layout, TILE, Weights};
use crate::packing::{self, Columns, Tiles};
use crate::rounded::Rounded;
use crate::team::{Parallel, Team};
use crate::two_terms::{Scaling, Sums};

/// The bytes of weights in a task: enough to be worth taking, and few enough for threads to finish
/// together.
const TASK_BYTES: usize = 48 << 10;

/// The weights of a model's quantized MatMuls, packed for one kernel in one piece of memory.
pub struct MatMuls {
    kernel: SupportedKernel,
    packed: MmapMut,
    matmuls: Vec<MatMul>,
}

struct MatMul {
    layout: Layout,
    place: Range<usize>,
    centre: Option<Vec<f32>>,
    columns: Vec<Columns>,
    /// Only for two terms.
    scaling: Option<Scaling>,
    weight_bound: i32,
}

impl MatMuls {
    /// Makes room for MatMuls that are then known by their index in `layouts`. Each gives zeros
    /// until its weights are [stored](Self::store).
    pub fn with_kernel(kernel: SupportedKernel, layouts: &[Layout]) -> io::Result<Self> {
        let packed = MmapMut::map_anon(layouts.iter().map(Layout::bytes).sum())?;
        // On small pages each token walks the page table for every 4 KB. A refusal costs only that.
        #[cfg(target_os = "linux")]
        packed.advise(memmap2::Advice::HugePage).ok();
        let mut end = 0;
        let matmul = |&layout: &Layout| {
            end += layout.bytes();
            let columns = vec![Columns::default(); layout.outputs.div_ceil(TILE)];
            let scaling = Scaling::new(&layout, None);
            let place = end - layout.bytes()..end;
            MatMul { layout, place, centre: None, columns, scaling, weight_bound: 0 }
        };
        Ok(Self { kernel, packed, matmuls: layouts.iter().map(matmul).collect() })
    }

    /// That of the MatMul at `index`, if there is one.
    pub fn layout(&self, index: usize) -> Option<&Layout> {
        self.matmuls.get(index).map(|matmul| &matmul.layout)
    }

    /// Packs a copy of the weights of the MatMul at `index`. Their shapes must be its layout's.
    pub fn store(&mut self, index: usize, weights: &Weights) -> io::Result<()> {
        let matmul = self.matmuls.get_mut(index);
        let matmul = matmul.filter(|matmul| matmul.layout.describes(weights)).ok_or_else(misfit)?;
        let (layout, packed) = (&matmul.layout, &mut self.packed[matmul.place.clone()]);
        matmul.columns = packing::pack(layout, weights, packed, |codes, packed| {
            self.kernel.pack(layout, codes, packed);
            matmul.weight_bound = matmul.weight_bound.max(self.kernel.weight_bound(layout, codes));
        });
        matmul.scaling = Scaling::new(layout, Some(weights));
        matmul.centre.clone_from(&weights.centre);
        Ok(())
    }

    /// Multiplies each row of `input` by the weights at `index`, into the same row of `output`.
    /// A row's result does not depend on the other rows, the threads or the kernel.
    pub fn multiply(
        &self,
        index: usize,
        input: &[f32],
        output: &mut [f32],
        pool: &dyn Parallel,
    ) -> io::Result<()> {
        let layout = self.layout(index).ok_or_else(misfit)?;
        let rows = input.len() / layout.inputs;
        if input.len() != rows * layout.inputs || output.len() != rows * layout.outputs {
            return Err(misfit());
        }
        let input = ArrayView2::from_shape((rows, layout.inputs), input).map_err(|_| misfit())?;
        let output =
            ArrayViewMut2::from_shape((rows, layout.outputs), output).map_err(|_| misfit())?;
        Team::gather(pool, &self.packed, |team| self.multiply_on(team, index, input, output))
    }

    pub(crate) fn kernel(&self) -> SupportedKernel {
        self.kernel
    }

    pub(crate) fn packed(&self) -> &[u8] {
        &self.packed
    }

    /// Where the weights at `index` lie among [all](Self::packed).
    pub(crate) fn place(&self, index: usize) -> Option<Range<usize>> {
        Some(self.matmuls.get(index)?.place.clone())
    }

    /// Each row of `input` and `output` must lie in one piece.
    pub(crate) fn multiply_on(
        &self,
        team: &mut Team,
        index: usize,
        input: ArrayView2<f32>,
        output: ArrayViewMut2<f32>,
    ) -> io::Result<()> {
        let matmul = self.matmuls.get(index).ok_or_else(misfit)?;
        let (layout, packed) = (&matmul.layout, &self.packed[matmul.place.clone()]);
        if input.ncols() != layout.inputs || output.dim() != (input.nrows(), layout.outputs) {
            return Err(misfit());
        }
        let (centre, weight_bound) = (matmul.centre.as_deref(), matmul.weight_bound);
        let rows = Rows { layout, centre, gain: None, weight_bound, values: input.view() };
        let Rounded { groups, first_terms, row_sums } = Rounded::new(self.kernel, team, rows);
        let bytes = layout.tile_bytes();
        let caching = team.caching();
        // Kernels take a prompt over two tiles at a time.
        let share = TASK_BYTES.div_ceil(bytes).next_multiple_of(groups.len().clamp(1, 2));
        team.share(output, Axis(1), share * TILE, &|task, mut output| {
            let (first, count) = (task * share, output.ncols().div_ceil(TILE));
            let packed = &packed[first * bytes..][..count * bytes];
            let columns = &matmul.columns[first..][..count];
            let tiles = Tiles { layout, packed, columns, caching };
            self.kernel.multiply(tiles, &groups, output.view_mut());
            let Some(scaling) = &matmul.scaling else { return };
            let mut sums = (!first_terms.is_empty()).then(|| Array2::zeros(output.dim()));
            if let Some(sums) = &mut sums {
                self.kernel.multiply(tiles, &first_terms, sums.view_mut());
            }
            let sums = Sums {
                scaling,
                first_column: first * TILE,
                row_sums: &row_sums,
                first: sums.as_ref().map(|sums| sums.view()),
                second: output.view_mut(),
            };
            self.kernel.compute(RowWork::Scale(sums), &mut []);
        });
        Ok(())
    }
}

fn misfit() -> io::Error {
    io::Error::other("the sizes do not fit the MatMul")
}
