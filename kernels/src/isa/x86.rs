//! What makes a [`Dot`](super::simd::Dot) of x86-64 a [`Kernel`](crate::kernel::Kernel).

/// One list of `features` is both detected and compiled for, so the two cannot differ. It must
/// cover the type's `Dot` and `Registers`. `rows` is 4 or 8, as the registers allow.
macro_rules! kernel {
    ($kernel:ty, $name:literal, features: [$($feature:tt),+], rows: $rows:literal) => {
        const _: () = {
            use $crate::activations::{Group, Rows};
            use $crate::isa::{loops, simd};
            use $crate::layout::{Layout, TILE};
            use $crate::packing::Tiles;

            impl $crate::kernel::Kernel for $kernel {
                fn name(&self) -> &'static str {
                    $name
                }

                fn is_supported(&self) -> bool {
                    $(is_x86_feature_detected!($feature))&&+
                }

                fn group_rows(&self) -> usize {
                    $rows
                }

                fn floats(&self) -> &'static dyn $crate::floats::Floats {
                    <<Self as simd::Dot>::Registers as simd::Registers>::FLOATS
                }

                fn pack(&self, layout: &Layout, codes: &[[u8; TILE]], packed: &mut [u8]) {
                    simd::pack::<Self>(layout, codes, packed);
                }

                $(#[target_feature(enable = $feature)])+
                unsafe fn weight_bound(&self, layout: &Layout, codes: &[[u8; TILE]]) -> i32 {
                    simd::weight_bound::<Self>(layout, codes)
                }

                $(#[target_feature(enable = $feature)])+
                unsafe fn join(&self, layout: &Layout, terms: [&Group; 2]) -> Option<Group> {
                    simd::join::<Self>(layout, terms)
                }

                $(#[target_feature(enable = $feature)])+
                unsafe fn round(&self, rows: Rows) -> Group {
                    // SAFETY: the caller has checked `is_supported`.
                    unsafe { simd::round::<Self>(rows) }
                }

                $(#[target_feature(enable = $feature)])+
                unsafe fn multiply(
                    &self,
                    tiles: Tiles,
                    groups: &[Group],
                    output: ndarray::ArrayViewMut2<f32>,
                ) {
                    // SAFETY: the caller has checked `is_supported`.
                    unsafe { loops::multiply::<Self, $rows>(tiles, groups, output) }
                }
            }
        };
    };
}

pub(super) use kernel;
