//! A loaded library and one instance of it. The calls through the C table are here and in
//! `executor`.

use std::collections::BTreeMap;
use std::ffi::{c_char, CString};
use std::path::Path;
use std::ptr;
use std::sync::Arc;

use crate::device::Driver;
use crate::loader::{self, Mapping};
use crate::value::with_c_values;
use crate::{ffi, registry, Arg, DataType, Device, Error, NDArray, Parameter, Result};

pub struct Instance {
    table: *const ffi::Library,
    pub handle: ffi::Handle,
    /// `None` for the CPU.
    pub driver: Option<Arc<Driver>>,
    _mapping: Arc<Mapping>,
}

// SAFETY: tensorsmith.h lets any number of threads use an instance at once.
unsafe impl Send for Instance {}
// SAFETY: as for `Send`.
unsafe impl Sync for Instance {}

impl Instance {
    pub fn load(path: &Path, threads: usize) -> Result<Self> {
        let (mapping, table) = loader::open(path)?;
        let mapping = Arc::new(mapping);
        // SAFETY: this is the mapping's table.
        let driver = unsafe { Driver::offer(table, &mapping) };
        let mut instance = Self { table, handle: ptr::null_mut(), driver, _mapping: mapping };
        let options = ffi::Options {
            size: size_of::<ffi::Options>() as u32,
            threads: threads.try_into().unwrap_or(i32::MAX),
            host: registry::serve,
            host_user: ptr::null_mut(),
        };
        // SAFETY: both pointers are valid for the call.
        let status = unsafe { (instance.table().create)(&options, &mut instance.handle) };
        instance.check(status)?;
        Ok(instance)
    }

    pub fn table(&self) -> &ffi::Library {
        // SAFETY: the table lasts as long as the mapping.
        unsafe { &*self.table }
    }

    pub fn check(&self, status: i32) -> Result<i32> {
        if status >= 0 {
            return Ok(status);
        }
        // SAFETY: the record belongs to this thread.
        Err(Error::from_c(unsafe { &*(self.table().last_error)() }))
    }

    pub fn description(&self) -> String {
        // SAFETY: `describe` gives a C string.
        unsafe { ffi::string((self.table().describe)()) }.unwrap_or_default()
    }

    pub fn threads(&self) -> usize {
        // SAFETY: the instance is alive.
        unsafe { (self.table().threads)(self.handle) as usize }
    }

    pub fn function_names(&self) -> Vec<String> {
        names(self.table().function_name)
    }

    pub fn method_names(&self) -> Vec<String> {
        names(self.table().executor_method)
    }

    pub fn find(&self, name: &str) -> Result<i32> {
        let name = CString::new(name)?;
        // SAFETY: the name is a C string.
        self.check(unsafe { (self.table().find)(name.as_ptr()) })
    }

    pub fn parameters(&self, function: i32) -> Vec<Parameter> {
        // SAFETY: `parameter` gives one that lasts as long as the library, or null.
        (0..)
            .map_while(|at| unsafe { Parameter::from_c((self.table().parameter)(function, at)) })
            .collect()
    }

    pub fn load_params(&self, params: &[u8]) -> Result<()> {
        // SAFETY: the library copies the bytes, and lets calls run meanwhile.
        let status =
            unsafe { (self.table().load_params)(self.handle, params.as_ptr(), params.len()) };
        self.check(status).map(drop)
    }

    pub fn load_code(&self, format: &str, code: &[u8]) -> Result<()> {
        let refusal = || Error::new("ValueError", "a library for the CPU takes no device code");
        let (driver, format) = (self.driver.as_ref().ok_or_else(refusal)?, CString::new(format)?);
        let (format, data, size) = (format.as_ptr(), code.as_ptr(), code.len());
        let code = ffi::DeviceCode { format, architecture: 0, data, size };
        // SAFETY: the library copies the code, and lets calls run meanwhile.
        driver.check(unsafe { (driver.table().load_code)(self.handle, &code) })
    }

    pub fn call(&self, function: i32, arguments: &[Arg<'_>]) -> Result<()> {
        self.call_with(function, arguments, ptr::null(), None)
    }

    pub fn run(&self, function: i32, inputs: &[Arg<'_>]) -> Result<Vec<NDArray>> {
        let arrays = inputs.iter().filter_map(|&input| <&NDArray>::try_from(input).ok());
        let gpu = arrays.map(NDArray::device).find(|device| !device.is_cpu());
        let mut outputs =
            Outputs { device: gpu.unwrap_or(Device::cpu(0)), arrays: BTreeMap::new() };
        let allocator = ffi::Allocator { allocate, user: (&raw mut outputs).cast() };
        self.call_with(function, inputs, &allocator, gpu)?;
        Ok(outputs.arrays.into_values().collect())
    }

    /// `gpu` is where `allocator` allocates, unless that is the host.
    fn call_with(
        &self,
        function: i32,
        arguments: &[Arg<'_>],
        allocator: *const ffi::Allocator,
        gpu: Option<Device>,
    ) -> Result<()> {
        let options = gpu.map(|device| ffi::CallOptions {
            size: size_of::<ffi::CallOptions>() as u32,
            device: device.device_id,
            stream: ptr::null_mut(),
            allocator,
            allocates_on_device: true,
        });
        with_c_values(arguments, |values, count| {
            // SAFETY: the values outlive the call, and the library checks each of them.
            let status = unsafe {
                match (&self.driver, &options) {
                    (Some(driver), Some(options)) => {
                        (driver.table().call)(self.handle, function, values, count, options)
                    }
                    _ => (self.table().call)(self.handle, function, values, count, allocator),
                }
            };
            self.check(status).map(drop)
        })
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: a running call would hold a reference, and an executor holds its instance.
        unsafe { (self.table().destroy)(self.handle) }
    }
}

fn names(name_of: unsafe extern "C" fn(i32) -> *const c_char) -> Vec<String> {
    // SAFETY: such a function gives C strings, and then null.
    (0..).map_while(|at| unsafe { ffi::string(name_of(at)) }).collect()
}

struct Outputs {
    device: Device,
    arrays: BTreeMap<i32, NDArray>,
}

unsafe extern "C" fn allocate(
    outputs: ffi::Handle,
    output: i32,
    dtype: DataType,
    ndim: i32,
    shape: *const i64,
) -> *mut u8 {
    // SAFETY: the library passes back what `run` gave it, on the same thread, and a whole shape.
    let (outputs, shape) = unsafe { (&mut *outputs.cast::<Outputs>(), ffi::slice(shape, ndim)) };
    let Some((array, data)) = NDArray::output(shape, outputs.device, dtype) else {
        return ptr::null_mut();
    };
    outputs.arrays.insert(output, array);
    data
}
