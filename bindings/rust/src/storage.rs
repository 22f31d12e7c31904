//! The memory of arrays, on the host or on a GPU.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use crate::device::Driver;
use crate::{ffi, Device, Element, Result};

const CACHE_LINE: usize = 64;

enum Owner {
    /// Compiled code, which lends the memory. Users see such an array only behind a reference.
    Library,
    Host(Layout),
    Gpu(Arc<Driver>),
}

pub struct Storage {
    /// On a GPU this is a handle.
    pub data: *mut u8,
    pub device: Device,
    bytes: usize,
    owner: Owner,
}

impl Storage {
    pub fn zeroed(bytes: usize) -> Option<Self> {
        let layout = Layout::from_size_align(bytes.max(1), CACHE_LINE).ok()?;
        // SAFETY: the layout's size is not zero.
        let data = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?.as_ptr();
        Some(Self { data, device: Device::cpu(0), bytes, owner: Owner::Host(layout) })
    }

    /// Its bytes are not set. They reach Rust only by a copy, which makes them some value.
    pub fn on_gpu(bytes: usize, device: Device) -> Result<Self> {
        let (driver, mut data) = (Driver::of(device)?, ptr::null_mut());
        // SAFETY: the pointer is valid for the call.
        driver.check(unsafe { (driver.table().allocate)(device.device_id, bytes, &mut data) })?;
        Ok(Self { data, device, bytes, owner: Owner::Gpu(driver) })
    }

    /// `data` must have `bytes` for as long as the result lives.
    pub unsafe fn lent(data: *mut u8, bytes: usize, device: Device) -> Self {
        let data = NonNull::new(data).unwrap_or(NonNull::dangling()).as_ptr();
        Self { data, device, bytes, owner: Owner::Library }
    }

    /// The two have the same size, and may be the same.
    pub fn copy_to(&self, target: &Self) -> Result<()> {
        assert_eq!(self.bytes, target.bytes);
        let gpu = if self.device.is_cpu() { target.device } else { self.device };
        if gpu.is_cpu() {
            // SAFETY: both sides have this many bytes, and `copy` lets them overlap.
            unsafe { ptr::copy(self.data, target.data, self.bytes) };
            return Ok(());
        }
        let (driver, size) = (Driver::of(gpu)?, [self.bytes as i64]);
        let [from, to] =
            [self, target].map(|side| ffi::Tensor::dense(side.data, side.device, u8::DTYPE, &size));
        // SAFETY: both tensors have this many bytes, and the host's are free again on return.
        driver.check(unsafe { (driver.table().copy)(&from, &to, ptr::null_mut()) })
    }

    pub fn read<T>(&self, reader: impl FnOnce(&[u8]) -> T) -> Result<T> {
        if self.device.is_cpu() {
            // SAFETY: no other thread has this memory, and nothing writes it before this returns.
            return Ok(reader(unsafe { std::slice::from_raw_parts(self.data, self.bytes) }));
        }
        let mut bytes = vec![0; self.bytes];
        // SAFETY: the vector outlives the statement.
        self.copy_to(&unsafe { Self::lent(bytes.as_mut_ptr(), self.bytes, Device::cpu(0)) })?;
        Ok(reader(&bytes))
    }

    /// `writer` sets every byte.
    pub fn write(&self, writer: impl FnOnce(&mut [u8])) -> Result<()> {
        if self.device.is_cpu() {
            // SAFETY: no reference to this memory outlives a method, so this is the only one.
            writer(unsafe { std::slice::from_raw_parts_mut(self.data, self.bytes) });
            return Ok(());
        }
        let mut bytes = vec![0; self.bytes];
        writer(&mut bytes);
        // SAFETY: the vector outlives the statement.
        unsafe { Self::lent(bytes.as_mut_ptr(), self.bytes, Device::cpu(0)) }.copy_to(self)
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        match &self.owner {
            Owner::Library => {}
            // SAFETY: `zeroed` allocated this memory, with this layout.
            Owner::Host(layout) => unsafe { alloc::dealloc(self.data, *layout) },
            // SAFETY: this driver allocated it, on this device.
            Owner::Gpu(driver) => unsafe {
                (driver.table().release)(self.device.device_id, self.data)
            },
        }
    }
}
