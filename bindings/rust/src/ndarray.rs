//! Dense arrays.

use std::cell::{Cell, RefCell};
use std::fmt;

use crate::device::Driver;
use crate::storage::Storage;
use crate::{ffi, DataType, Device, Element, Error, Result};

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
    /// An array for a GPU waits on the host until a library is loaded that can reach the GPU.
    storage: RefCell<Storage>,
    /// What the latest call was given.
    tensor: Cell<ffi::Tensor>,
    shape: Vec<i64>,
    dtype: DataType,
    device: Device,
    bytes: usize,
    is_read_only: bool,
}

// SAFETY: an array that users own has memory that nothing else points to.
unsafe impl Send for NDArray {}

impl NDArray {
    /// A new array. Safe Rust may not see memory that is not set, so the elements are zero.
    pub fn empty(shape: &[i64], device: Device, dtype: DataType) -> Result<Self> {
        if device.kind().is_none() {
            return Err(Error::new("ValueError", format!("an array cannot be on {device}")));
        }
        if shape.iter().any(|&size| size < 0) {
            return Err(Error::new("ShapeError", format!("{shape:?} has a negative size")));
        }
        let too_large = || Error::new("MemoryError", format!("cannot allocate {dtype}{shape:?}"));
        let bytes = byte_count(shape, dtype).ok_or_else(too_large)?;
        let array = Self::over(Storage::zeroed(bytes).ok_or_else(too_large)?, shape, device, dtype);
        if Driver::of(device).is_ok() {
            array.move_to_device()?;
        }
        Ok(array)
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
        self.dtype
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The number of elements.
    pub fn size(&self) -> usize {
        self.bytes / self.dtype().bytes()
    }

    /// A copy of the elements, whose type must be `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.require(T::DTYPE)?;
        let decode = |bytes: &[u8]| bytes.chunks_exact(size_of::<T>()).map(T::decode).collect();
        self.storage.borrow().read(decode)
    }

    /// A copy of the elements' bytes, for types that Rust lacks.
    ///
    /// # Panics
    ///
    /// If the array's GPU has failed. [`copy_to_device`](Self::copy_to_device) gives that as an error.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.storage.borrow().read(<[u8]>::to_vec).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Overwrites all the elements.
    pub fn copy_from_buffer<T: Element>(&self, elements: &[T]) -> Result<()> {
        self.require(T::DTYPE)?;
        self.require_room(elements.len(), self.size(), "elements")?;
        self.storage.borrow().write(|bytes| {
            for (element, place) in elements.iter().zip(bytes.chunks_exact_mut(size_of::<T>())) {
                element.encode(place);
            }
        })
    }

    /// Overwrites all the elements with their bytes.
    pub fn copy_from_bytes(&self, bytes: &[u8]) -> Result<()> {
        self.require_room(bytes.len(), self.bytes, "bytes")?;
        self.storage.borrow().write(|own| own.copy_from_slice(bytes))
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
        self.storage.borrow().copy_to(&target.storage.borrow())
    }

    /// A new array with the same elements, on `device`.
    pub fn copy_to_device(&self, device: Device) -> Result<NDArray> {
        let copy = Self::empty(&self.shape, device, self.dtype())?;
        self.copy_to_ndarray(&copy)?;
        Ok(copy)
    }

    /// An output for compiled code to fill, and its `data`.
    pub(crate) fn output(
        shape: &[i64],
        device: Device,
        dtype: DataType,
    ) -> Option<(Self, *mut u8)> {
        let bytes = byte_count(shape, dtype)?;
        let storage = if device.is_cpu() {
            Storage::zeroed(bytes)
        } else {
            Storage::on_gpu(bytes, device).ok()
        }?;
        let data = storage.data;
        Some((Self::over(storage, shape, device, dtype), data))
    }

    pub(crate) fn to_c(&self) -> Result<ffi::Value> {
        self.move_to_device()?;
        let data = self.storage.borrow().data;
        self.tensor.set(ffi::Tensor::dense(data, self.device, self.dtype, &self.shape));
        let flags = if self.is_read_only { ffi::READ_ONLY } else { 0 };
        Ok(ffi::Value { flags, ..ffi::Value::pointer(ffi::TAG_TENSOR, self.tensor.as_ptr()) })
    }

    fn move_to_device(&self) -> Result<()> {
        if self.storage.borrow().device.device_type != self.device.device_type {
            let moved = Storage::on_gpu(self.bytes, self.device)?;
            self.storage.borrow().copy_to(&moved)?;
            self.storage.replace(moved);
        }
        Ok(())
    }

    /// A view of a dense tensor of the library's, which must outlive the result.
    pub(crate) unsafe fn lent(value: &ffi::Value) -> Self {
        // SAFETY: the caller passes a value with the tensor's tag.
        let (tensor, shape) = unsafe {
            let tensor = &*value.payload.pointer.cast::<ffi::Tensor>();
            (tensor, ffi::slice(tensor.shape, tensor.ndim))
        };
        let bytes = byte_count(shape, tensor.dtype).unwrap_or(0);
        // SAFETY: a dense tensor has that many bytes.
        let storage = unsafe { Storage::lent(tensor.data, bytes, tensor.device) };
        let mut array = Self::over(storage, shape, tensor.device, tensor.dtype);
        array.is_read_only = value.flags & ffi::READ_ONLY != 0;
        array
    }

    fn over(storage: Storage, shape: &[i64], device: Device, dtype: DataType) -> Self {
        let (shape, bytes) = (shape.to_vec(), byte_count(shape, dtype).unwrap_or(0));
        let tensor = Cell::new(ffi::Tensor::dense(storage.data, device, dtype, &shape));
        Self { storage: storage.into(), tensor, shape, dtype, device, bytes, is_read_only: false }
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

impl fmt::Debug for NDArray {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "NDArray({}{:?})", self.dtype(), self.shape)
    }
}
