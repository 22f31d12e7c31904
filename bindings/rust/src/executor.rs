//! The graph executor of the C runtime.

use std::ffi::CString;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::instance::Instance;
use crate::module::Content;
use crate::value::with_c_values;
use crate::{ffi, Arg, Device, Error, Module, NDArray, Parameter, Result, Value};

pub struct Executor {
    instance: Arc<Instance>,
    handle: Mutex<ffi::Handle>,
}

// SAFETY: tensorsmith.h lets any thread use an executor, one at a time, and the mutex sees to that.
unsafe impl Send for Executor {}
// SAFETY: as for `Send`.
unsafe impl Sync for Executor {}

impl Executor {
    fn lock(&self) -> MutexGuard<'_, ffi::Handle> {
        self.handle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn call(&self, method: &str, arguments: &[Arg<'_>]) -> Result<Value> {
        let method = CString::new(method)?;
        let call = self.instance.table().executor_call;
        with_c_values(arguments, |values, count| {
            let (handle, mut result) = (self.lock(), ffi::Value::NONE);
            // SAFETY: the values outlive the call, and the library checks each of them.
            let status = unsafe { call(*handle, method.as_ptr(), values, count, &mut result) };
            self.instance.check(status)?;
            // SAFETY: what the result points to lasts while the lock is held, and is copied.
            match unsafe { Value::lent(&result) } {
                Value::Array(lent) => lent.copy_to_device(lent.device()).map(Value::Array),
                other => Ok(other),
            }
        })
    }

    fn parameters(&self) -> Vec<Parameter> {
        let (handle, parameter) = (self.lock(), self.instance.table().executor_parameter);
        // SAFETY: this gives a parameter that lasts as long as the executor, or null.
        (0..).map_while(|at| unsafe { Parameter::from_c(parameter(*handle, at)) }).collect()
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle, and the instance is still alive.
        unsafe { (self.instance.table().destroy_executor)(*self.lock()) }
    }
}

/// Runs a model that was exported as TVM's three files. A key is a name or a position.
///
/// Arrays are copied in and out. As a [`Module`], it offers its methods as packed functions.
pub struct GraphExecutor(Arc<Executor>);

impl GraphExecutor {
    /// Reads the graph, and checks it against the functions of `kernels`.
    pub fn new(json: &str, kernels: &Module, device: Device) -> Result<Self> {
        let (instance, mut handle) = (kernels.instance()?.clone(), ptr::null_mut());
        let create = instance.table().create_executor;
        // SAFETY: the library copies the text.
        instance.check(unsafe {
            create(instance.handle, json.as_ptr(), json.len(), device, &mut handle)
        })?;
        Ok(Self(Arc::new(Executor { instance, handle: Mutex::new(handle) })))
    }

    /// Takes the contents of a `.params` file.
    pub fn load_params(&self, params: &[u8]) -> Result<()> {
        self.0.call("load_params", &[params.into()]).map(drop)
    }

    /// Copies an input in.
    pub fn set_input<'a>(&self, key: impl Into<Arg<'a>>, input: &'a NDArray) -> Result<()> {
        self.0.call("set_input", &[key.into(), input.into()]).map(drop)
    }

    /// Runs every node.
    pub fn run(&self) -> Result<()> {
        self.0.call("run", &[]).map(drop)
    }

    /// A copy of an output.
    pub fn get_output<'a>(&self, key: impl Into<Arg<'a>>) -> Result<NDArray> {
        self.0.call("get_output", &[key.into()])?.try_into()
    }

    /// The number of outputs.
    pub fn get_num_outputs(&self) -> usize {
        self.get_output_info().len()
    }

    /// The inputs that [`load_params`](Self::load_params) has not filled.
    pub fn get_input_info(&self) -> Vec<Parameter> {
        self.0.parameters().into_iter().filter(|one| !one.is_output && !one.is_optional).collect()
    }

    /// The outputs, in order.
    pub fn get_output_info(&self) -> Vec<Parameter> {
        self.0.parameters().into_iter().filter(|one| one.is_output).collect()
    }
}

impl From<GraphExecutor> for Module {
    fn from(GraphExecutor(executor): GraphExecutor) -> Self {
        let content = Content::Library(executor.instance.clone());
        Self { content, executor: Some(executor), imports: Vec::new() }
    }
}

/// The global function `tvm.graph_runtime.create`.
pub fn create(arguments: &[Arg<'_>]) -> Result<Value> {
    let &[Arg::Str(json), Arg::Module(kernels), Arg::Int(kind), Arg::Int(index)] = arguments else {
        let message = "expected (graph JSON, module, device type, device index)";
        return Err(Error::new("TypeError", message));
    };
    let [device_type, device_id] =
        [kind, index].map(|number| number.try_into().unwrap_or(i32::MAX));
    let executor = GraphExecutor::new(json, kernels, Device { device_type, device_id })?;
    Ok(Value::Module(executor.into()))
}
