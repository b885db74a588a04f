//! Writes the quantizer's results as a list of tensors, and reads them back bit for bit.

use ndarray::{Array1, Array2};
use ortq_graph::Tensor;
use ortq_linalg::ChangeOfBasis;

use crate::math::grid::Format;
use crate::math::hadamard::OnlineHadamard;
use crate::math::head_bases::HeadBases;
use crate::math::range::Range;
use crate::math::site_transform::{Mixing, SiteTransform};
use crate::notes::Notes;
use crate::site::{Candidate, Site, StoredWeights};
use crate::summary::{Declined, Precision};

type Tensors<'a> = &'a mut dyn Iterator<Item = Tensor>;

pub(crate) trait Record: Sized {
    fn write(&self, tensors: &mut Vec<Tensor>);
    fn read(tensors: Tensors) -> Option<Self>;
}

macro_rules! one_tensor {
    ($($type:ty: $write:expr, $read:expr;)*) => {$(
        impl Record for $type {
            fn write(&self, tensors: &mut Vec<Tensor>) {
                let write: fn(&Self) -> Tensor = $write;
                tensors.push(write(self));
            }

            fn read(tensors: Tensors) -> Option<Self> {
                let read: fn(Tensor) -> Option<Self> = $read;
                read(tensors.next()?)
            }
        }
    )*};
}

fn integer<T: TryFrom<i64>>(tensor: Tensor) -> Option<T> {
    tensor.to_i64().ok()?.pop()?.try_into().ok()
}

const PRECISIONS: [Precision; 4] =
    [Precision::Static, Precision::Weights4, Precision::Weights8, Precision::Float];

one_tensor! {
    Tensor: Tensor::clone, Some;
    usize: |x| Tensor::scalar(*x as i64), integer;
    u32: |x| Tensor::scalar(i64::from(*x)), integer;
    bool: |x| Tensor::scalar(i64::from(*x)), |t| Some(integer::<i64>(t)? != 0);
    f32: |x| Tensor::scalar(*x), |t| t.to_f32().ok()?.pop();
    String: |x| Tensor::vector(x.as_bytes()), |t| String::from_utf8(t.to_vec().ok()?).ok();
    Array1<f32>: |x| Tensor::from_array(x.clone()), |t| Some(t.to_f32().ok()?.into());
    Array2<f32>: |x| Tensor::from_array(x.clone()), |t| t.to_matrix().ok();
    Precision:
        |x| Tensor::scalar(PRECISIONS.iter().take_while(|other| *other != x).count() as i64),
        |t| PRECISIONS.get(integer::<usize>(t)?).copied();
}

impl<T: Record> Record for Vec<T> {
    fn write(&self, tensors: &mut Vec<Tensor>) {
        self.len().write(tensors);
        self.iter().for_each(|item| item.write(tensors));
    }

    fn read(tensors: Tensors) -> Option<Self> {
        (0..usize::read(tensors)?).map(|_| T::read(tensors)).collect()
    }
}

impl<T: Record> Record for Option<T> {
    fn write(&self, tensors: &mut Vec<Tensor>) {
        self.is_some().write(tensors);
        self.iter().for_each(|item| item.write(tensors));
    }

    fn read(tensors: Tensors) -> Option<Self> {
        if bool::read(tensors)? { T::read(tensors).map(Some) } else { Some(None) }
    }
}

impl<A: Record, B: Record> Record for (A, B) {
    fn write(&self, tensors: &mut Vec<Tensor>) {
        self.0.write(tensors);
        self.1.write(tensors);
    }

    fn read(tensors: Tensors) -> Option<Self> {
        Some((A::read(tensors)?, B::read(tensors)?))
    }
}

impl Record for Mixing {
    fn write(&self, tensors: &mut Vec<Tensor>) {
        matches!(self, Self::OnlineHadamard(_)).write(tensors);
        match self {
            Self::OnlineHadamard(hadamard) => hadamard.write(tensors),
            Self::EmbeddingBasis(basis) => basis.write(tensors),
        }
    }

    fn read(tensors: Tensors) -> Option<Self> {
        match bool::read(tensors)? {
            true => Record::read(tensors).map(Self::OnlineHadamard),
            false => Record::read(tensors).map(Self::EmbeddingBasis),
        }
    }
}

macro_rules! field_by_field {
    ($($type:ident { $($field:ident),* })*) => {$(
        impl Record for $type {
            fn write(&self, tensors: &mut Vec<Tensor>) {
                $(self.$field.write(tensors);)*
            }

            fn read(tensors: Tensors) -> Option<Self> {
                Some(Self { $($field: Record::read(tensors)?),* })
            }
        }
    )*};
}

field_by_field! {
    Candidate { precision, range, two_terms, weights }
    ChangeOfBasis { forward, inverse }
    Declined { transform, reason }
    Format { bits, block, zero_points }
    HeadBases { bases, repeats }
    Notes { transforms, declined, troubles }
    OnlineHadamard { block, within, across, across_weights }
    Range { low, high }
    Site { layers, has_table, other_table, candidates, rank, transforms, outlier_ratio, range_before, range_after }
    SiteTransform { centre, outliers, heads, factors, mixing }
    StoredWeights { format, integers, scales, zero_points }
}
