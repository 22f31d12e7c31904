//! The structures of tensorsmith.h.

use std::ffi::{c_char, c_void, CStr};

use crate::{DataType, Device};

pub const ABI_VERSION: u32 = 1;

pub const TAG_NONE: i32 = 0;
pub const TAG_INT: i32 = 1;
pub const TAG_BOOL: i32 = 2;
pub const TAG_FLOAT: i32 = 3;
pub const TAG_TENSOR: i32 = 7;
pub const TAG_STRING: i32 = 8;
pub const TAG_BYTES: i32 = 9;
pub const READ_ONLY: u32 = 1;

pub type Handle = *mut c_void;

#[repr(C)]
pub struct Tensor {
    pub data: *mut u8,
    pub device: Device,
    pub ndim: i32,
    pub dtype: DataType,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

impl Tensor {
    /// It points to `shape`.
    pub fn dense(data: *mut u8, device: Device, dtype: DataType, shape: &[i64]) -> Self {
        let (ndim, strides) = (shape.len().try_into().unwrap_or(i32::MAX), std::ptr::null());
        Self { data, device, ndim, dtype, shape: shape.as_ptr(), strides, byte_offset: 0 }
    }
}

#[repr(C)]
pub struct Bytes {
    pub data: *const u8,
    pub size: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub union Payload {
    pub integer: i64,
    pub real: f64,
    pub pointer: *const c_void,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Value {
    pub tag: i32,
    pub flags: u32,
    pub payload: Payload,
}

impl Value {
    pub const NONE: Self = Self::new(TAG_NONE, Payload { integer: 0 });

    pub const fn new(tag: i32, payload: Payload) -> Self {
        Self { tag, flags: 0, payload }
    }

    pub fn pointer<T>(tag: i32, pointer: *const T) -> Self {
        Self::new(tag, Payload { pointer: pointer.cast() })
    }
}

#[repr(C)]
pub struct Error {
    pub kind: [u8; 56],
    pub cause: u64,
    pub message: [u8; 1024],
}

#[repr(C)]
pub struct Parameter {
    pub name: *const c_char,
    pub dtype: DataType,
    pub ndim: i32,
    pub shape: *const i64,
    pub shape_text: *const c_char,
    pub is_output: bool,
    pub is_optional: bool,
}

#[repr(C)]
pub struct Allocator {
    pub allocate: unsafe extern "C" fn(Handle, i32, DataType, i32, *const i64) -> *mut u8,
    pub user: Handle,
}

pub type Host =
    unsafe extern "C" fn(Handle, *const c_char, *const Value, i32, *mut Value, *mut Error) -> i32;

#[repr(C)]
pub struct Options {
    pub size: u32,
    pub threads: i32,
    pub host: Host,
    pub host_user: Handle,
}

#[repr(C)]
pub struct Library {
    pub abi_version: u32,
    pub size: u32,
    pub describe: unsafe extern "C" fn() -> *const c_char,
    pub last_error: unsafe extern "C" fn() -> *const Error,
    pub function_name: unsafe extern "C" fn(i32) -> *const c_char,
    pub parameter: unsafe extern "C" fn(i32, i32) -> *const Parameter,
    pub find: unsafe extern "C" fn(*const c_char) -> i32,
    pub create: unsafe extern "C" fn(*const Options, *mut Handle) -> i32,
    pub destroy: unsafe extern "C" fn(Handle),
    pub threads: unsafe extern "C" fn(Handle) -> i32,
    pub call: unsafe extern "C" fn(Handle, i32, *const Value, i32, *const Allocator) -> i32,
    pub output_shapes: unsafe extern "C" fn(Handle, i32, *const Value, i32, *mut i64) -> i32,
    pub time: unsafe extern "C" fn(Handle, i32, *const Value, i32, i64, *mut f64) -> i32,
    pub load_params: unsafe extern "C" fn(Handle, *const u8, usize) -> i32,
    pub create_executor: unsafe extern "C" fn(Handle, *const u8, usize, Device, *mut Handle) -> i32,
    pub destroy_executor: unsafe extern "C" fn(Handle),
    pub executor_method: unsafe extern "C" fn(i32) -> *const c_char,
    pub executor_parameter: unsafe extern "C" fn(Handle, i32) -> *const Parameter,
    pub executor_call:
        unsafe extern "C" fn(Handle, *const c_char, *const Value, i32, *mut Value) -> i32,
}

/// The table with what older libraries lack.
#[repr(C)]
pub struct RecentLibrary {
    pub library: Library,
    pub extension: unsafe extern "C" fn(*const c_char) -> *const c_void,
    pub devices: *const Devices,
}

#[repr(C)]
pub struct DeviceCode {
    pub format: *const c_char,
    pub architecture: i32,
    pub data: *const u8,
    pub size: usize,
}

#[repr(C)]
pub struct CallOptions {
    pub size: u32,
    pub device: i32,
    pub stream: Handle,
    pub allocator: *const Allocator,
    pub allocates_on_device: bool,
}

#[repr(C)]
pub struct Devices {
    pub size: u32,
    pub device_type: i32,
    pub count: unsafe extern "C" fn() -> i32,
    pub info: unsafe extern "C" fn(i32, *mut c_void) -> i32,
    pub allocate: unsafe extern "C" fn(i32, usize, *mut *mut u8) -> i32,
    pub release: unsafe extern "C" fn(i32, *mut u8),
    pub copy: unsafe extern "C" fn(*const Tensor, *const Tensor, Handle) -> i32,
    pub synchronize: unsafe extern "C" fn(i32, Handle) -> i32,
    pub call: unsafe extern "C" fn(Handle, i32, *const Value, i32, *const CallOptions) -> i32,
    pub code: unsafe extern "C" fn(i32) -> *const DeviceCode,
    pub load_code: unsafe extern "C" fn(Handle, *const DeviceCode) -> i32,
}

/// A copy of a C string, or `None` for null.
pub unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: the caller passes null or a string that ends with a zero.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// `count` items, where C may pass null for none.
pub unsafe fn slice<'a, T>(first: *const T, count: i32) -> &'a [T] {
    match usize::try_from(count) {
        // SAFETY: the caller passes that many items, which outlive 'a.
        Ok(length @ 1..) => unsafe { std::slice::from_raw_parts(first, length) },
        _ => &[],
    }
}
