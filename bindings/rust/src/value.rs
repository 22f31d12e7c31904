//! What functions take and give.

use std::ffi::CString;

use crate::ffi::{self, Payload};
use crate::{Error, Module, NDArray, Result};

/// Bytes to pass to a function, such as the contents of a `.params` file.
#[derive(Clone, Copy, Debug)]
pub struct ByteArray<'a>(&'a [u8]);

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for ByteArray<'a> {
    fn from(bytes: &'a T) -> Self {
        Self(bytes.as_ref())
    }
}

impl<'a> ByteArray<'a> {
    /// The bytes.
    pub fn data(&self) -> &'a [u8] {
        self.0
    }
}

/// An argument, borrowed for one call.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Arg<'a> {
    /// Asks for the default of an optional input.
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Str(&'a str),
    Bytes(&'a [u8]),
    Array(&'a NDArray),
    Module(&'a Module),
}

/// A function's result.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Value {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Str(String),
    Array(NDArray),
    Module(Module),
}

fn wrong_type(found: impl std::fmt::Debug, expected: &str) -> Error {
    Error::new("TypeError", format!("the value is {found:?}, expected {expected}"))
}

macro_rules! numbers {
    ($variant:ident, $($type:ty),*) => {$(
        impl From<$type> for Arg<'_> {
            fn from(number: $type) -> Self {
                Self::$variant(number.into())
            }
        }

        impl From<&$type> for Arg<'_> {
            fn from(number: &$type) -> Self {
                Self::from(*number)
            }
        }

        impl From<$type> for Value {
            fn from(number: $type) -> Self {
                Self::$variant(number.into())
            }
        }
    )*};
}

numbers!(Bool, bool);
numbers!(Int, i8, i16, i32, i64, u8, u16, u32);
numbers!(Float, f32, f64);

macro_rules! borrowed {
    ($($type:ty => $variant:ident),*) => {$(
        impl<'a> From<&'a $type> for Arg<'a> {
            fn from(value: &'a $type) -> Self {
                Self::$variant(value)
            }
        }
    )*};
}

borrowed!(str => Str, String => Str, [u8] => Bytes, Vec<u8> => Bytes);
borrowed!(NDArray => Array, Module => Module);

impl<'a> From<&'a mut NDArray> for Arg<'a> {
    fn from(array: &'a mut NDArray) -> Self {
        Self::Array(array)
    }
}

impl<'a> From<&ByteArray<'a>> for Arg<'a> {
    fn from(bytes: &ByteArray<'a>) -> Self {
        Self::Bytes(bytes.0)
    }
}

impl From<()> for Value {
    fn from((): ()) -> Self {
        Self::None
    }
}

macro_rules! owned {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value)
            }
        }
    )*};
}

owned!(String => Str, NDArray => Array, Module => Module);

macro_rules! unwrapped {
    ($source:ty, $enum:ident: $($type:ty => $variant:ident),*) => {$(
        impl<'a> TryFrom<$source> for $type {
            type Error = Error;

            fn try_from(value: $source) -> Result<Self> {
                match value {
                    $enum::$variant(inner) => Ok(inner),
                    other => Err(wrong_type(other, stringify!($variant))),
                }
            }
        }
    )*};
}

unwrapped!(Value, Value: bool => Bool, i64 => Int, f64 => Float, String => Str);
unwrapped!(Value, Value: NDArray => Array, Module => Module);
unwrapped!(Arg<'a>, Arg: bool => Bool, i64 => Int, f64 => Float, &'a str => Str, &'a [u8] => Bytes);
unwrapped!(Arg<'a>, Arg: &'a NDArray => Array, &'a Module => Module);

/// Calls `body` with `arguments` in their C form.
pub(crate) fn with_c_values<T>(
    arguments: &[Arg<'_>],
    body: impl FnOnce(*const ffi::Value, i32) -> Result<T>,
) -> Result<T> {
    let count = i32::try_from(arguments.len()).unwrap_or(i32::MAX);
    let (mut strings, mut buffers) = (Vec::new(), Vec::new());
    for argument in arguments {
        match *argument {
            Arg::Str(text) => strings.push(CString::new(text)?),
            Arg::Bytes(bytes) => {
                buffers.push(ffi::Bytes { data: bytes.as_ptr(), size: bytes.len() })
            }
            Arg::Module(_) => {
                return Err(Error::new("TypeError", "compiled code cannot take a module"))
            }
            _ => {}
        }
    }
    let mut strings =
        strings.iter().map(|text| ffi::Value::pointer(ffi::TAG_STRING, text.as_ptr()));
    let mut buffers = buffers.iter().map(|bytes| ffi::Value::pointer(ffi::TAG_BYTES, bytes));
    let values = arguments
        .iter()
        .filter_map(|argument| match *argument {
            Arg::Str(_) => strings.next().map(Ok),
            Arg::Bytes(_) => buffers.next().map(Ok),
            Arg::Array(array) => Some(array.to_c()),
            other => Some(Ok(number_to_c(other))),
        })
        .collect::<Result<Vec<_>>>()?;
    body(values.as_ptr(), count)
}

/// Anything but a number becomes nothing.
pub(crate) fn number_to_c(argument: Arg<'_>) -> ffi::Value {
    match argument {
        Arg::Bool(truth) => ffi::Value::new(ffi::TAG_BOOL, Payload { integer: truth.into() }),
        Arg::Int(integer) => ffi::Value::new(ffi::TAG_INT, Payload { integer }),
        Arg::Float(real) => ffi::Value::new(ffi::TAG_FLOAT, Payload { real }),
        _ => ffi::Value::NONE,
    }
}

impl Value {
    /// This result, as an argument of another call.
    pub fn as_arg(&self) -> Arg<'_> {
        match self {
            Self::None => Arg::None,
            Self::Bool(truth) => truth.into(),
            Self::Int(integer) => integer.into(),
            Self::Float(real) => real.into(),
            Self::Str(text) => text.into(),
            Self::Array(array) => array.into(),
            Self::Module(module) => module.into(),
        }
    }

    /// A value that the library made. An array is only lent, and must not reach users by value.
    pub(crate) unsafe fn lent(value: &ffi::Value) -> Self {
        // SAFETY: the tag says which member is set.
        unsafe {
            match value.tag {
                ffi::TAG_BOOL => Self::Bool(value.payload.integer != 0),
                ffi::TAG_INT => Self::Int(value.payload.integer),
                ffi::TAG_FLOAT => Self::Float(value.payload.real),
                ffi::TAG_STRING => {
                    ffi::string(value.payload.pointer.cast()).map_or(Self::None, Self::Str)
                }
                ffi::TAG_TENSOR => Self::Array(NDArray::lent(value)),
                _ => Self::None,
            }
        }
    }
}
