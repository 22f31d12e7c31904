//! Element types and devices, laid out as in DLPack.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
const BOOL: u8 = 6;

/// The type of an array's elements. Take it from [`Element::DTYPE`], or parse `"float16"`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl DataType {
    const fn new(code: u8, bytes: usize) -> Self {
        Self { code, bits: 8 * bytes as u8, lanes: 1 }
    }

    /// The size of one element.
    pub const fn bytes(self) -> usize {
        self.bits as usize / 8
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.code {
            BOOL => return out.write_str("bool"),
            INT => "int",
            UINT => "uint",
            BFLOAT => "bfloat",
            _ => "float",
        };
        write!(out, "{kind}{}", self.bits)
    }
}

impl fmt::Debug for DataType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl FromStr for DataType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = [1, 2, 4, 8];
        let kinds: [(u8, &[usize]); 5] =
            [(INT, &all), (UINT, &all), (FLOAT, &all[1..]), (BFLOAT, &[2]), (BOOL, &[1])];
        kinds
            .iter()
            .flat_map(|&(code, sizes)| sizes.iter().map(move |&bytes| Self::new(code, bytes)))
            .find(|dtype| dtype.to_string() == name)
            .ok_or_else(|| Error::new("ValueError", format!("'{name}' is not a dtype")))
    }
}

pub trait Encoded: Copy {
    fn decode(bytes: &[u8]) -> Self;
    fn encode(self, bytes: &mut [u8]);
}

/// A Rust type that arrays can hold. Other crates cannot add to these.
pub trait Element: Encoded {
    /// The same type, as a value.
    const DTYPE: DataType;
}

macro_rules! elements {
    ($code:expr, $($type:ty),*) => {$(
        impl Element for $type {
            const DTYPE: DataType = DataType::new($code, size_of::<Self>());
        }

        impl Encoded for $type {
            fn decode(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().expect("the bytes of one element"))
            }

            fn encode(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }
        }
    )*};
}

elements!(INT, i8, i16, i32, i64);
elements!(UINT, u8, u16, u32, u64);
elements!(FLOAT, f32, f64);

impl Element for bool {
    const DTYPE: DataType = DataType::new(BOOL, 1);
}

impl Encoded for bool {
    fn decode(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }

    fn encode(self, bytes: &mut [u8]) {
        bytes[0] = self.into();
    }
}
