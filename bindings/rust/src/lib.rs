//! Loads and calls libraries compiled by tensorsmith. There is nothing to link against.
//!
//! ```no_run
//! use tensorsmith::{Module, NDArray};
//!
//! let module = Module::load("model.so")?;
//! let image = NDArray::from_slice(&[1, 3, 224, 224], &vec![0f32; 3 * 224 * 224])?;
//! let outputs = module.run(&[("data", &image)])?;
//! let logits = outputs["logits"].to_vec::<f32>()?;
//! # Ok::<(), tensorsmith::Error>(())
//! ```

#[cfg(not(unix))]
compile_error!("tensorsmith loads libraries with dlopen, which this system lacks");

mod device;
mod dtype;
mod error;
mod executor;
mod ffi;
pub mod function;
mod instance;
mod loader;
mod module;
mod ndarray;
mod registry;
mod storage;
mod value;

pub use device::Device;
pub use dtype::{DataType, Element};
pub use error::{Error, Result};
pub use executor::GraphExecutor;
pub use function::{Function, Parameter};
pub use module::Module;
pub use ndarray::NDArray;
pub use registry::{global_function_names, register_global_function};
pub use value::{Arg, ByteArray, Value};
