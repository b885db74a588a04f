//! Sixteen floats at once, for the loops that the compiler does not vectorize by itself.
//!
//! Code that uses them is inlined into an entry point, and so takes on its instruction set. A
//! closure would not, so that code has plain loops.

pub(crate) const LANES: usize = 16;

pub(super) trait Lanes: Copy {
    /// Whether there are registers for 16 sums and their operands, and not just for 4.
    const ARE_PLENTY: bool;

    fn load(values: &[f32; LANES]) -> Self;

    fn widen(values: &[i8; LANES]) -> Self;

    fn splat(value: f32) -> Self;

    fn to_array(self) -> [f32; LANES];

    /// Each lane trades places with the one that is `distance` away: 1, 2, 4 or 8.
    fn swapped(self, distance: usize) -> Self;

    fn add(self, other: Self) -> Self;

    /// Each lane of `self` where that is greater, and else that of `other`.
    fn max(self, other: Self) -> Self;

    /// `self * factor + addend`, rounded once.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// The sum of each one's lanes, by adding its upper half to its lower until one is left.
    fn sums(four: [Self; 4]) -> [f32; 4];

    #[inline(always)]
    fn sum(self) -> f32 {
        Self::sums([self; 4])[0]
    }
}

/// What a matrix or a cache is stored as.
pub(super) trait Element: Copy + Into<f32> {
    fn load<L: Lanes>(values: &[Self; LANES]) -> L;
}

impl Element for f32 {
    #[inline(always)]
    fn load<L: Lanes>(values: &[Self; LANES]) -> L {
        L::load(values)
    }
}

impl Element for i8 {
    #[inline(always)]
    fn load<L: Lanes>(values: &[Self; LANES]) -> L {
        L::widen(values)
    }
}

impl Lanes for [f32; LANES] {
    const ARE_PLENTY: bool = false;

    #[inline(always)]
    fn load(values: &Self) -> Self {
        *values
    }

    #[inline(always)]
    fn widen(values: &[i8; LANES]) -> Self {
        std::array::from_fn(|lane| values[lane].into())
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        [value; LANES]
    }

    #[inline(always)]
    fn to_array(self) -> Self {
        self
    }

    #[inline(always)]
    fn swapped(self, distance: usize) -> Self {
        std::array::from_fn(|lane| self[lane ^ distance])
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane] + other[lane])
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        std::array::from_fn(|lane| if self[lane] > other[lane] { self[lane] } else { other[lane] })
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        std::array::from_fn(|lane| self[lane].mul_add(factor[lane], addend[lane]))
    }

    #[inline(always)]
    fn sums(four: [Self; 4]) -> [f32; 4] {
        let mut sums = [0.0; 4];
        for (sum, all) in sums.iter_mut().zip(four) {
            let [a, b, c, d]: [f32; 4] = std::array::from_fn(|lane| {
                all[lane] + all[lane + 8] + (all[lane + 4] + all[lane + 12])
            });
            *sum = a + c + (b + d);
        }
        sums
    }
}
