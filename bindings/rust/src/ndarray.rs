//! Dense arrays.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::{fmt, ptr, slice};

use crate::{ffi, DataType, Device, Element, Error, Result};

const CACHE_LINE: usize = 64;

/// A dense, row-major array.
///
/// Like a `Cell`, it is written through a shared reference and read only by copying, which is how
/// one call can name it as an input and as an output. So it is `Send`, but not `Sync`:
///
/// ```compile_fail
/// fn shared<T: Sync>() {}
/// shared::<tensorsmith::NDArray>();
/// ```
pub struct NDArray {
    tensor: ffi::Tensor,
    shape: Vec<i64>,
    bytes: usize,
    /// `None` for memory that compiled code lends, which users see only behind a reference.
    layout: Option<Layout>,
    is_read_only: bool,
}

// SAFETY: an array that users own has memory that nothing else points to.
unsafe impl Send for NDArray {}

impl NDArray {
    /// A new array. Safe Rust may not see memory that is not set, so the elements are zero.
    pub fn empty(shape: &[i64], device: Device, dtype: DataType) -> Result<Self> {
        if device.device_type != Device::cpu(0).device_type {
            let message = format!("the device type is {}, expected 1, the CPU", device.device_type);
            return Err(Error::new("ValueError", message));
        }
        if shape.iter().any(|&size| size < 0) {
            return Err(Error::new("ShapeError", format!("{shape:?} has a negative size")));
        }
        let too_large = || Error::new("MemoryError", format!("cannot allocate {dtype}{shape:?}"));
        let bytes = byte_count(shape, dtype).ok_or_else(too_large)?;
        let layout = Layout::from_size_align(bytes.max(1), CACHE_LINE).map_err(|_| too_large())?;
        // SAFETY: the layout's size is not zero.
        let data = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(too_large)?;
        Ok(Self::over(data, shape, device, dtype, Some(layout)))
    }

    /// A new array on the CPU, with a copy of `elements`.
    pub fn from_slice<T: Element>(shape: &[i64], elements: &[T]) -> Result<Self> {
        let array = Self::empty(shape, Device::cpu(0), T::DTYPE)?;
        array.copy_from_buffer(elements)?;
        Ok(array)
    }

    /// The size along each axis.
    pub fn shape(&self) -> &[i64] {
        &self.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DataType {
        self.tensor.dtype
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.tensor.device
    }

    /// The number of elements.
    pub fn size(&self) -> usize {
        self.bytes / self.dtype().bytes()
    }

    /// A copy of the elements, whose type must be `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.require(T::DTYPE)?;
        // SAFETY: no other thread has this array, and nothing writes it before this returns.
        let bytes = unsafe { slice::from_raw_parts(self.tensor.data, self.bytes) };
        Ok(bytes.chunks_exact(size_of::<T>()).map(T::decode).collect())
    }

    /// A copy of the elements' bytes, for types that Rust lacks.
    pub fn to_bytes(&self) -> Vec<u8> {
        // SAFETY: as in `to_vec`.
        unsafe { slice::from_raw_parts(self.tensor.data, self.bytes) }.to_vec()
    }

    /// Overwrites all the elements.
    pub fn copy_from_buffer<T: Element>(&self, elements: &[T]) -> Result<()> {
        self.require(T::DTYPE)?;
        self.require_room(elements.len(), self.size(), "elements")?;
        // SAFETY: no reference to an array's memory outlives a method, so this is the only one.
        let bytes = unsafe { slice::from_raw_parts_mut(self.tensor.data, self.bytes) };
        for (element, place) in elements.iter().zip(bytes.chunks_exact_mut(size_of::<T>())) {
            element.encode(place);
        }
        Ok(())
    }

    /// Overwrites all the elements with their bytes.
    pub fn copy_from_bytes(&self, bytes: &[u8]) -> Result<()> {
        self.require_room(bytes.len(), self.bytes, "bytes")?;
        // SAFETY: both sides have this many bytes.
        unsafe { ptr::copy(bytes.as_ptr(), self.tensor.data, self.bytes) };
        Ok(())
    }

    /// Overwrites `target`, which has the same shape and dtype.
    pub fn copy_to_ndarray(&self, target: &NDArray) -> Result<()> {
        target.require(self.dtype())?;
        if self.shape != target.shape {
            let message =
                format!("the target has shape {:?}, expected {:?}", target.shape, self.shape);
            return Err(Error::new("ShapeError", message));
        }
        target.require_room(self.bytes, target.bytes, "bytes")?;
        // SAFETY: both sides have this many bytes, and `copy` lets them overlap.
        unsafe { ptr::copy(self.tensor.data, target.tensor.data, self.bytes) };
        Ok(())
    }

    /// A new array with the same elements, on `device`.
    pub fn copy_to_device(&self, device: Device) -> Result<NDArray> {
        let copy = Self::empty(&self.shape, device, self.dtype())?;
        self.copy_to_ndarray(&copy)?;
        Ok(copy)
    }

    pub(crate) fn data(&self) -> *mut u8 {
        self.tensor.data
    }

    pub(crate) fn to_c(&self) -> ffi::Value {
        let flags = if self.is_read_only { ffi::READ_ONLY } else { 0 };
        ffi::Value { flags, ..ffi::Value::pointer(ffi::TAG_TENSOR, &self.tensor) }
    }

    /// A view of a dense tensor of the library's, which must outlive the result.
    pub(crate) unsafe fn lent(value: &ffi::Value) -> Self {
        // SAFETY: the caller passes a value with the tensor's tag.
        let (tensor, shape) = unsafe {
            let tensor = &*value.payload.pointer.cast::<ffi::Tensor>();
            (tensor, ffi::slice(tensor.shape, tensor.ndim))
        };
        let data = NonNull::new(tensor.data).unwrap_or(NonNull::dangling());
        let mut array = Self::over(data, shape, tensor.device, tensor.dtype, None);
        array.is_read_only = value.flags & ffi::READ_ONLY != 0;
        array
    }

    fn over(
        data: NonNull<u8>,
        shape: &[i64],
        device: Device,
        dtype: DataType,
        layout: Option<Layout>,
    ) -> Self {
        let shape = shape.to_vec();
        let tensor = ffi::Tensor {
            data: data.as_ptr(),
            device,
            ndim: shape.len().try_into().unwrap_or(i32::MAX),
            dtype,
            shape: shape.as_ptr(),
            strides: ptr::null(),
            byte_offset: 0,
        };
        let bytes = byte_count(&shape, dtype).unwrap_or(0);
        Self { tensor, shape, bytes, layout, is_read_only: false }
    }

    fn require(&self, dtype: DataType) -> Result<()> {
        if self.dtype() == dtype {
            return Ok(());
        }
        Err(Error::new("TypeError", format!("the array has dtype {}, not {dtype}", self.dtype())))
    }

    fn require_room(&self, given: usize, expected: usize, unit: &str) -> Result<()> {
        if self.is_read_only {
            return Err(Error::new("ValueError", "the array is read-only"));
        }
        if given != expected {
            return Err(Error::new(
                "ShapeError",
                format!("got {given} {unit}, expected {expected}"),
            ));
        }
        Ok(())
    }
}

fn byte_count(shape: &[i64], dtype: DataType) -> Option<usize> {
    shape.iter().try_fold(dtype.bytes(), |bytes, &size| bytes.checked_mul(size.try_into().ok()?))
}

impl Drop for NDArray {
    fn drop(&mut self) {
        if let Some(layout) = self.layout {
            // SAFETY: `empty` allocated this memory, with this layout.
            unsafe { alloc::dealloc(self.tensor.data, layout) }
        }
    }
}

impl fmt::Debug for NDArray {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "NDArray({}{:?})", self.dtype(), self.shape)
    }
}
