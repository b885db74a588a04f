//! Matrix products. Shapes that do not agree are a fault of the caller, and panic.

use faer::linalg::matmul::triangular::BlockStructure::{Rectangular, TriangularLower};
use faer::linalg::matmul::{matmul, triangular};
use faer::{Accum, MatMut, MatRef, Par};
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

/// Below this many multiplications, waking other threads costs more than it saves.
const SMALLEST_PARALLEL: usize = 1 << 26;
const SHORTEST_STRIP: usize = 384;

#[allow(unsafe_code)]
pub(crate) fn view<T>(array: ArrayView2<'_, T>) -> MatRef<'_, T> {
    let ((rows, columns), strides) = (array.dim(), array.strides());
    // SAFETY: the pointer, shape and strides are those of a live view, whose lifetime is kept.
    unsafe { MatRef::from_raw_parts(array.as_ptr(), rows, columns, strides[0], strides[1]) }
}

#[allow(unsafe_code)]
pub(crate) fn view_mut<T>(mut array: ArrayViewMut2<'_, T>) -> MatMut<'_, T> {
    let ((rows, columns), down, across) = (array.dim(), array.strides()[0], array.strides()[1]);
    // SAFETY: as in `view`; the mutable view is consumed, so nothing else reaches its elements.
    unsafe { MatMut::from_raw_parts_mut(array.as_mut_ptr(), rows, columns, down, across) }
}

/// Work is cut into strips here, and faer runs each on one thread. Unlike its own threads, strips
/// nest in a caller's parallel loop, and give the same bits however many threads there are.
fn multiply(mut out: ArrayViewMut2<f32>, accum: Accum, a: ArrayView2<f32>, b: ArrayView2<f32>) {
    if a.len() * b.ncols() < SMALLEST_PARALLEL {
        matmul(view_mut(out), accum, view(a), view(b), 1.0, Par::Seq);
    } else if out.nrows() >= out.ncols() {
        let size = strip(out.nrows());
        let strips = (out.axis_chunks_iter_mut(Axis(0), size), a.axis_chunks_iter(Axis(0), size));
        strips
            .into_par_iter()
            .for_each(|(out, a)| matmul(view_mut(out), accum, view(a), view(b), 1.0, Par::Seq));
    } else {
        multiply(out.reversed_axes(), accum, b.t(), a.t());
    }
}

/// A strip of a side this long: few enough that the other operand is seldom read again.
fn strip(length: usize) -> usize {
    length.div_ceil((length / SHORTEST_STRIP).next_power_of_two().clamp(2, 16)).next_multiple_of(16)
}

/// The matrix product `a b`. Panics unless `a` has as many columns as `b` has rows.
pub fn product(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Array2<f32> {
    let mut out = Array2::zeros((a.nrows(), b.ncols()));
    multiply(out.view_mut(), Accum::Replace, a, b);
    out
}

/// Adds the matrix product `a b` to `sum`. Panics if the shapes do not agree.
pub fn add_product(sum: ArrayViewMut2<f32>, a: ArrayView2<f32>, b: ArrayView2<f32>) {
    multiply(sum, Accum::Add, a, b);
}

/// Adds the Gram matrix `rowsᵀ rows` to `sum`, in the lower triangle only, which halves the work.
/// Panics unless `sum` is square and as wide as `rows`.
pub fn add_gram(sum: ArrayViewMut2<f32>, rows: ArrayView2<f32>) {
    let size = rows.ncols();
    if size <= SHORTEST_STRIP {
        let (sum, rows) = (view_mut(sum), view(rows));
        let (lower, whole, columns) = (TriangularLower, Rectangular, rows.transpose());
        return triangular::matmul(
            sum,
            lower,
            Accum::Add,
            columns,
            whole,
            rows,
            whole,
            1.0,
            Par::Seq,
        );
    }
    let middle = (size / 2).next_multiple_of(16);
    let (left, right) = rows.split_at(Axis(1), middle);
    let (top, bottom) = sum.split_at(Axis(0), middle);
    let (between, corner) = bottom.split_at(Axis(1), middle);
    let top = top.slice_move(s![.., ..middle]);
    rayon::join(
        || add_product(between, right.t(), left),
        || rayon::join(|| add_gram(top, left), || add_gram(corner, right)),
    );
}

#[cfg(test)]
mod tests {
    use ndarray::{Array2, s};

    use super::*;

    #[test]
    fn products_that_are_cut_into_strips_match_the_plain_ones() {
        let rows = Array2::from_shape_fn((450, 801), |(i, j)| ((i * 7 + j * j) % 11) as f32 - 5.0);
        let (plain, mut gram) = (rows.t().dot(&rows), Array2::zeros((801, 801)));
        add_gram(gram.view_mut(), rows.view());
        assert!(
            plain.indexed_iter().all(|((i, j), x)| gram[(i, j)] == if j <= i { *x } else { 0.0 })
        );
        assert_eq!(product(rows.slice(s![.., ..300]).t(), rows.view()), plain.slice(s![..300, ..]));
    }

    #[test]
    fn products_of_strided_views_match_the_plain_ones() {
        let whole = Array2::from_shape_fn((9, 12), |(i, j)| ((i * 7 + j * 3) % 11) as f32 - 5.0);
        let (a, b) = (whole.slice(s![1..6, ..;2]), whole.slice(s![..4, 3..9]).reversed_axes());
        assert_eq!(product(a, b), a.dot(&b));

        let mut gram = Array2::ones((6, 6));
        add_gram(gram.view_mut(), a);
        for ((i, j), plain) in a.t().dot(&a).indexed_iter() {
            assert_eq!(gram[(i, j)], if j <= i { plain + 1.0 } else { 1.0 });
        }
    }
}
