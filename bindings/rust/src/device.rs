//! Devices. A GPU is reached through a loaded library that was compiled for it.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::{fmt, ptr};

use crate::loader::Mapping;
use crate::{ffi, Error, Result};

const NAMES: [(i32, &str); 4] = [(1, "cpu"), (2, "cuda"), (4, "opencl"), (8, "metal")];

/// A place for arrays.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Device {
    /// As in DLPack: 1 is the CPU, 2 CUDA, 4 OpenCL and 8 Metal.
    pub device_type: i32,
    /// Which device of that kind.
    pub device_id: i32,
}

impl Device {
    /// The processor and its memory.
    pub const fn cpu(device_id: i32) -> Self {
        Self { device_type: 1, device_id }
    }

    /// An NVIDIA GPU.
    pub const fn cuda(device_id: i32) -> Self {
        Self { device_type: 2, device_id }
    }

    /// An OpenCL device. Those of all platforms are numbered together, with GPUs first.
    pub const fn opencl(device_id: i32) -> Self {
        Self { device_type: 4, device_id }
    }

    /// An Apple GPU.
    pub const fn metal(device_id: i32) -> Self {
        Self { device_type: 8, device_id }
    }

    /// Whether this machine has the device, and a loaded library can reach it.
    pub fn exist(self) -> bool {
        self.is_cpu()
            || Driver::of(self).is_ok_and(|one| (0..one.count()).contains(&self.device_id))
    }

    /// Waits for the device's work.
    pub fn sync(self) -> Result<()> {
        if self.is_cpu() {
            return Ok(());
        }
        let driver = Driver::of(self)?;
        // SAFETY: the library checks the index, and a stream may be null.
        driver.check(unsafe { (driver.table().synchronize)(self.device_id, ptr::null_mut()) })
    }

    pub(crate) fn is_cpu(self) -> bool {
        self.device_type == Self::cpu(0).device_type
    }

    pub(crate) fn kind(self) -> Option<&'static str> {
        NAMES.iter().find(|(number, _)| *number == self.device_type).map(|(_, name)| *name)
    }
}

/// Such as `cuda(0)`.
impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind() {
            Some(kind) => write!(out, "{kind}({})", self.device_id),
            None => write!(out, "a device of type {}", self.device_type),
        }
    }
}

/// The earliest library for each type of device serves all arrays, so that they share a context.
pub struct Driver {
    library: *const ffi::Library,
    table: *const ffi::Devices,
    _mapping: Arc<Mapping>,
}

// SAFETY: tensorsmith.h lets any number of threads call these functions at once.
unsafe impl Send for Driver {}
// SAFETY: as for `Send`.
unsafe impl Sync for Driver {}

static OFFERED: Mutex<Vec<Weak<Driver>>> = Mutex::new(Vec::new());

impl Driver {
    /// `None` for a library for the CPU. `library` is the table of `mapping`.
    pub unsafe fn offer(library: *const ffi::Library, mapping: &Arc<Mapping>) -> Option<Arc<Self>> {
        // SAFETY: the caller passes a library's table, whose size says how much of it there is.
        let table = unsafe {
            let is_recent = (*library).size as usize >= size_of::<ffi::RecentLibrary>();
            is_recent.then(|| (*library.cast::<ffi::RecentLibrary>()).devices)
        };
        let table = table.filter(|table| !table.is_null())?;
        let driver = Arc::new(Self { library, table, _mapping: mapping.clone() });
        let mut offered = OFFERED.lock().unwrap_or_else(PoisonError::into_inner);
        offered.retain(|one| one.strong_count() > 0);
        offered.push(Arc::downgrade(&driver));
        Some(driver)
    }

    pub fn of(device: Device) -> Result<Arc<Self>> {
        let offered = OFFERED.lock().unwrap_or_else(PoisonError::into_inner);
        let mut alive = offered.iter().filter_map(Weak::upgrade);
        alive.find(|one| one.table().device_type == device.device_type).ok_or_else(|| {
            Error::new("ValueError", format!("no loaded library was compiled for {device}"))
        })
    }

    pub fn table(&self) -> &ffi::Devices {
        // SAFETY: the table lasts as long as the mapping.
        unsafe { &*self.table }
    }

    pub fn count(&self) -> i32 {
        // SAFETY: it takes nothing.
        unsafe { (self.table().count)() }
    }

    pub fn check(&self, status: i32) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the table lasts as long as the mapping, and the record belongs to this thread.
        Err(Error::from_c(unsafe { &*((*self.library).last_error)() }))
    }
}
