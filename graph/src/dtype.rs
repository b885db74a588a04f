//! Element types.

use std::fmt;

use half::{bf16, f16};

/// An ONNX element type. Types added by later specifications pass through by their number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DataType(pub i32);

impl DataType {
    /// IEEE single precision.
    pub const F32: Self = Self(1);
    /// An unsigned 8-bit integer.
    pub const U8: Self = Self(2);
    /// A signed 8-bit integer.
    pub const I8: Self = Self(3);
    /// A signed 32-bit integer.
    pub const I32: Self = Self(6);
    /// A signed 64-bit integer, as shapes and token ids are.
    pub const I64: Self = Self(7);
    /// A truth value, stored as one byte.
    pub const BOOL: Self = Self(9);
    /// IEEE half precision.
    pub const F16: Self = Self(10);
    /// IEEE double precision.
    pub const F64: Self = Self(11);
    /// bfloat16: the range of float32 with 8 bits of precision.
    pub const BF16: Self = Self(16);
    /// An unsigned 4-bit integer, stored two to a byte.
    pub const U4: Self = Self(21);
    /// A signed 4-bit integer, stored two to a byte.
    pub const I4: Self = Self(22);

    /// The width of one element; `None` for strings and unknown types.
    pub fn bits(self) -> Option<usize> {
        match self.0 {
            25 | 26 => Some(2),
            21..=23 => Some(4),
            2 | 3 | 9 | 17..=20 | 24 => Some(8),
            4 | 5 | 10 | 16 => Some(16),
            1 | 6 | 12 => Some(32),
            7 | 11 | 13 | 14 => Some(64),
            15 => Some(128),
            _ => None,
        }
    }

    /// Whether it is a float of 16 bits or more.
    pub fn is_float(self) -> bool {
        [Self::F32, Self::F16, Self::BF16, Self::F64].contains(&self)
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::F32 => "float32",
            Self::U8 => "uint8",
            Self::I8 => "int8",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::BOOL => "bool",
            Self::F16 => "float16",
            Self::F64 => "float64",
            Self::BF16 => "bfloat16",
            Self::U4 => "uint4",
            Self::I4 => "int4",
            Self(number) => return write!(f, "ONNX type {number}"),
        })
    }
}

impl fmt::Debug for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A Rust type that is laid out like an ONNX element type.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// The ONNX type that has this layout.
    const DTYPE: DataType;
}

macro_rules! elements {
    ($($rust:ty => $onnx:ident),*) => {
        $(impl Element for $rust { const DTYPE: DataType = DataType::$onnx; })*
    };
}

elements!(f32 => F32, f64 => F64, f16 => F16, bf16 => BF16, u8 => U8, i8 => I8, i32 => I32, i64 => I64);
