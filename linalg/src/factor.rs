//! Factorizations of symmetric matrices.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::triangular_solve::{
    solve_unit_lower_triangular_in_place, solve_unit_upper_triangular_in_place,
    solve_upper_triangular_in_place,
};
use faer::{Mat, MatMut, Par, Side};
use ndarray::{Array1, Array2, ArrayView2, Axis};

use crate::product::{view, view_mut};

/// The Cholesky factor `U` of a matrix `UᵀU`, computed in place from its upper triangle into its
/// upper triangle. The lower one is left as scratch. `None` if the matrix is not positive definite,
/// or is not stored row by row.
pub fn cholesky(mut matrix: Array2<f32>) -> Option<Array2<f32>> {
    let (size, par) = (matrix.nrows(), Par::rayon(0));
    // Read as columns, the rows' upper triangle is the lower one that faer works on.
    let columns = MatMut::from_column_major_slice_mut(matrix.as_slice_mut()?, size, size);
    let mut scratch =
        MemBuffer::new(cholesky_in_place_scratch::<f32>(size, par, Default::default()));
    cholesky_in_place(
        columns,
        Default::default(),
        par,
        MemStack::new(&mut scratch),
        Default::default(),
    )
    .ok()?;
    Some(matrix)
}

/// A positive definite matrix as `Uᵀ D U`, where `D` is diagonal and `U` has ones on its diagonal.
#[non_exhaustive]
pub struct Ldl {
    /// `U` above the diagonal. The rest is scratch.
    pub upper: Array2<f32>,
    /// The diagonal of `D`.
    pub pivots: Array1<f32>,
}

impl Ldl {
    /// Takes what [`cholesky`] takes.
    pub fn new(matrix: Array2<f32>) -> Option<Self> {
        let mut upper = cholesky(matrix)?;
        let roots = upper.diag().to_owned();
        upper /= &roots.view().insert_axis(Axis(1));
        Some(Self { upper, pivots: roots.pow2() })
    }

    /// `matrix⁻¹ right`. Panics if the shapes do not agree.
    pub fn solve(&self, mut right: Array2<f32>) -> Array2<f32> {
        let (upper, par) = (view(self.upper.view()), Par::rayon(0));
        solve_unit_lower_triangular_in_place(upper.transpose(), view_mut(right.view_mut()), par);
        right /= &self.pivots.view().insert_axis(Axis(1));
        solve_unit_upper_triangular_in_place(upper, view_mut(right.view_mut()), par);
        right
    }
}

/// A change of basis and its inverse: `x W = (x forward) (inverse W)`.
pub struct ChangeOfBasis {
    /// Multiplies the activations `x`, a row a token, from the right.
    pub forward: Array2<f32>,
    /// Multiplies the weights `W`, a row an input, from the left.
    pub inverse: Array2<f32>,
}

/// The basis in which activations with second moments `activations` and weights with Gram matrix
/// `weights` have the same, diagonal, second moments. No other basis makes the product of their
/// energies smaller, and rounding noise grows with that product.
///
/// Both matrices are symmetric and of one size, and only their lower triangles are read. `None` if
/// either is not positive definite.
pub fn diagonalize_jointly(
    activations: ArrayView2<f32>,
    weights: ArrayView2<f32>,
) -> Option<ChangeOfBasis> {
    let size = activations.nrows();
    let wide =
        |m: ArrayView2<f32>| Mat::from_fn(size, size, |i, j| f64::from(m[(i.max(j), i.min(j))]));
    let factor = wide(activations).llt(Side::Lower).ok()?;
    let lower = factor.L();
    let eigen = (lower.transpose() * wide(weights) * lower).self_adjoint_eigen(Side::Lower).ok()?;
    let stretch: Vec<f64> =
        eigen.S().column_vector().iter().map(|value| value.powf(0.25)).collect();

    let mut forward = eigen.U().to_owned();
    solve_upper_triangular_in_place(lower.transpose(), forward.as_mut(), Par::rayon(0));
    let inverse = lower * eigen.U();
    let forward =
        Array2::from_shape_fn((size, size), |(i, j)| (forward[(i, j)] * stretch[j]) as f32);
    let inverse =
        Array2::from_shape_fn((size, size), |(i, j)| (inverse[(j, i)] / stretch[i]) as f32);
    forward
        .iter()
        .chain(&inverse)
        .all(|x| x.is_finite())
        .then_some(ChangeOfBasis { forward, inverse })
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;

    #[test]
    fn solving_matches_a_worked_example() {
        let upper = array![[4.0, 2.0, -2.0], [0.0, 10.0, 5.0], [0.0, 0.0, 21.0]];
        let solved = Ldl::new(upper).unwrap().solve(array![[2.0], [37.0], [71.0]]);
        assert!((solved - array![[1.0], [2.0], [3.0]]).iter().all(|error| error.abs() < 1e-5));
    }

    #[test]
    fn cholesky_matches_a_worked_example() {
        let factor =
            cholesky(array![[4.0, 2.0, -2.0], [0.0, 10.0, 5.0], [0.0, 0.0, 21.0]]).unwrap();
        let expected = array![[2.0, 1.0, -1.0], [0.0, 3.0, 2.0], [0.0, 0.0, 4.0]];
        for ((i, j), value) in expected.indexed_iter().filter(|((i, j), _)| j >= i) {
            assert!((factor[(i, j)] - value).abs() < 1e-6);
        }
        assert!(cholesky(array![[1.0, 2.0], [2.0, 1.0]]).is_none());
    }

    #[test]
    fn moments_in_the_new_basis_are_equal_and_diagonal() {
        let activations = array![[9.0, 2.0, 0.0], [2.0, 1.0, 0.1], [0.0, 0.1, 0.5]];
        let weights = array![[0.2, 0.1, 0.0], [0.1, 4.0, 1.0], [0.0, 1.0, 2.0]];
        let ChangeOfBasis { forward, inverse } =
            diagonalize_jointly(activations.view(), weights.view()).unwrap();
        let left = forward.t().dot(&activations).dot(&forward);
        let right = inverse.dot(&weights).dot(&inverse.t());
        let near = |a: &Array2<f32>, b: &Array2<f32>| (a - b).iter().all(|x| x.abs() < 1e-4);
        assert!(near(&forward.dot(&inverse), &Array2::eye(3)));
        assert!(near(&left, &right));
        assert!(near(&left, &Array2::from_diag(&left.diag())));
    }
}
