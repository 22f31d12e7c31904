//! Functions, and ways to call them.

use std::any::Any;
use std::fmt;
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::sync::Arc;

use crate::executor::Executor;
use crate::instance::Instance;
use crate::{ffi, registry, Arg, DataType, Error, Module, NDArray, Result, Value};

/// Calls a [`Function`] with anything that converts to an [`Arg`]: `call_packed!(f, "data", &x)`.
#[macro_export]
macro_rules! call_packed {
    ($function:expr $(, $argument:expr)* $(,)?) => {
        $function.call(&[$($crate::Arg::from($argument)),*])
    };
}

/// An input or an output.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name in the model.
    pub name: String,
    /// The type of its elements.
    pub dtype: DataType,
    /// `None` for a scalar. A size that is open is -1.
    pub shape: Option<Vec<i64>>,
    /// The shape with the names of open sizes, such as `(batch, 1000)`.
    pub shape_text: String,
    /// Whether the function writes it.
    pub is_output: bool,
    /// Whether it has a default, which [`Arg::None`] asks for.
    pub is_optional: bool,
}

impl Parameter {
    pub(crate) unsafe fn from_c(raw: *const ffi::Parameter) -> Option<Self> {
        // SAFETY: the caller passes null, or a parameter of the library's.
        unsafe {
            let raw = raw.as_ref()?;
            Some(Self {
                name: ffi::string(raw.name)?,
                dtype: raw.dtype,
                shape: (raw.ndim >= 0).then(|| ffi::slice(raw.shape, raw.ndim).to_vec()),
                shape_text: ffi::string(raw.shape_text)?,
                is_output: raw.is_output,
                is_optional: raw.is_optional,
            })
        }
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}{}", self.name, self.dtype, self.shape_text)
    }
}

pub(crate) type Closure = dyn Fn(&[Arg<'_>]) -> Result<Value> + Send + Sync;

#[derive(Clone)]
pub(crate) enum Body {
    Compiled(Arc<Instance>, i32),
    Method(Arc<Executor>),
    Closure(Arc<Closure>),
}

/// A compiled function, a method of a graph executor, or a closure. It keeps its module loaded.
#[derive(Clone)]
pub struct Function {
    pub(crate) name: String,
    pub(crate) body: Body,
}

impl Function {
    /// The global function `name`.
    pub fn get(name: &str) -> Result<Self> {
        registry::find(name)
    }

    /// Its name in its module, or among the global functions.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// In the order of a call. Only a compiled function declares any.
    pub fn parameters(&self) -> Vec<Parameter> {
        match &self.body {
            Body::Compiled(instance, number) => instance.parameters(*number),
            _ => Vec::new(),
        }
    }

    /// The parameters that it reads.
    pub fn inputs(&self) -> Vec<Parameter> {
        self.parameters().into_iter().filter(|parameter| !parameter.is_output).collect()
    }

    /// The parameters that it writes.
    pub fn outputs(&self) -> Vec<Parameter> {
        self.parameters().into_iter().filter(|parameter| parameter.is_output).collect()
    }

    /// A compiled function takes every parameter, and fills the outputs among them.
    pub fn call(&self, arguments: &[Arg<'_>]) -> Result<Value> {
        match &self.body {
            Body::Compiled(instance, number) => instance.call(*number, arguments).map(Value::from),
            Body::Method(executor) => executor.call(&self.name, arguments),
            Body::Closure(closure) => catch_unwind(AssertUnwindSafe(|| closure(arguments)))
                .unwrap_or_else(|payload| Err(self.panicked(&*payload))),
        }
    }

    /// Calls a compiled function with its inputs only, and gives new arrays for its outputs.
    pub fn run(&self, inputs: &[Arg<'_>]) -> Result<Vec<NDArray>> {
        match &self.body {
            Body::Compiled(instance, number) => instance.run(*number, inputs),
            _ => Err(Error::new("TypeError", "only a compiled function has outputs; use `call`")),
        }
    }

    fn panicked(&self, payload: &(dyn Any + Send)) -> Error {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Error::new("Panic", format!("'{}' panicked: {text}", self.name))
    }
}

/// Such as `main(data: float32(1, 3)) -> (logits: float32(1, 10))`.
impl fmt::Display for Function {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [inputs, outputs] = [self.inputs(), self.outputs()]
            .map(|side| side.iter().map(Parameter::to_string).collect::<Vec<_>>().join(", "));
        write!(out, "{}({inputs}) -> ({outputs})", self.name)
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Function({self})")
    }
}

/// Collects the arguments of a call. Start from a function, from a module for its entry function,
/// or from the default and a global function's name.
#[derive(Debug, Default)]
#[must_use = "a builder does nothing until `invoke`"]
pub struct Builder<'a> {
    function: Option<Result<Function>>,
    arguments: Vec<Arg<'a>>,
    outputs: Vec<Arg<'a>>,
}

impl<'a> Builder<'a> {
    /// Chooses the global function `name`.
    pub fn get_function(self, name: &str) -> Self {
        Self { function: Some(Function::get(name)), ..self }
    }

    /// Adds an argument.
    pub fn arg(mut self, argument: impl Into<Arg<'a>>) -> Self {
        self.arguments.push(argument.into());
        self
    }

    /// Adds an output. Outputs are passed after all the arguments.
    pub fn set_output(mut self, output: &'a mut NDArray) -> Self {
        self.outputs.push(output.into());
        self
    }

    /// Makes the call.
    pub fn invoke(&self) -> Result<Value> {
        let unchosen = || Err(Error::new("ValueError", "the builder has no function"));
        let function = self.function.clone().unwrap_or_else(unchosen)?;
        function.call(&[&self.arguments[..], &self.outputs].concat())
    }
}

impl From<&Function> for Builder<'_> {
    fn from(function: &Function) -> Self {
        Self { function: Some(Ok(function.clone())), ..Self::default() }
    }
}

impl From<&Module> for Builder<'_> {
    fn from(module: &Module) -> Self {
        Self { function: Some(module.entry()), ..Self::default() }
    }
}
