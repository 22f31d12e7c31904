//! The one error type.

use std::ffi::CStr;
use std::fmt;

use crate::ffi;

/// The result of whatever can fail here.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure, of this crate, of compiled code, or of a closure that it called.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: String,
    message: String,
}

impl Error {
    /// An error for a global function to return.
    pub fn new(kind: impl Into<String>, message: impl Into<String>) -> Self {
        Self { kind: kind.into(), message: message.into() }
    }

    /// The name of a Python exception, such as `ValueError`, or `Panic`.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// What went wrong, and what was expected.
    pub fn message(&self) -> &str {
        &self.message
    }

    pub(crate) fn unknown_name(what: &str, name: &str, known: &[String]) -> Self {
        let known = known.join(", ");
        Self::new("KeyError", format!("there is no {what} '{name}'; the {what}s are {known}"))
    }

    pub(crate) fn from_c(error: &ffi::Error) -> Self {
        let text = |bytes| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy();
        Self::new(text(&error.kind), text(&error.message))
    }

    pub(crate) fn write_to(&self, error: &mut ffi::Error) {
        let fields = [(&self.kind, &mut error.kind[..]), (&self.message, &mut error.message[..])];
        for (text, field) in fields {
            let length = text.len().min(field.len() - 1);
            field[..length].copy_from_slice(&text.as_bytes()[..length]);
            field[length] = 0;
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new("OSError", error.to_string())
    }
}

impl From<std::ffi::NulError> for Error {
    fn from(_: std::ffi::NulError) -> Self {
        Self::new("ValueError", "a string for compiled code cannot hold a zero byte")
    }
}
