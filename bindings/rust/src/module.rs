//! Modules: named collections of functions.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs};

use crate::executor::Executor;
use crate::function::Body;
use crate::instance::Instance;
use crate::loader::MAGIC;
use crate::{Arg, Device, Error, Function, NDArray, Result};

const CODE_FORMATS: [&str; 5] = ["ptx", "cubin", "cl", "metal", "metallib"];

#[derive(Clone)]
pub enum Content {
    Library(Arc<Instance>),
    Code(&'static str, Arc<[u8]>),
    /// A library that refused the device code that was imported into it.
    Failed(Error),
}

/// A loaded library, a graph executor, or device code. Any number of threads may share one, and so
/// do clones.
#[derive(Clone)]
pub struct Module {
    pub(crate) content: Content,
    pub(crate) executor: Option<Arc<Executor>>,
    pub(crate) imports: Vec<Module>,
}

impl Module {
    /// Checks and loads a library, which then uses one thread per core that the process may use.
    ///
    /// A file of device code, such as `kernels.ptx`, is for [`import_module`](Self::import_module).
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with_threads(path, 0)
    }

    /// As [`load`](Self::load), with this many threads unless that is 0.
    pub fn load_with_threads(path: impl AsRef<Path>, threads: usize) -> Result<Self> {
        let path = path.as_ref();
        let suffix = path.extension().unwrap_or_default();
        let unreadable =
            |error| Error::new("OSError", format!("{} cannot be read: {error}", path.display()));
        let format = CODE_FORMATS.into_iter().find(|format| suffix == *format);
        let content = match format.map(|format| (format, fs::read(path))) {
            Some((_, Err(error))) => return Err(unreadable(error)),
            Some((format, Ok(code))) if !code.windows(MAGIC.len()).any(|part| part == MAGIC) => {
                Content::Code(format, code.into())
            }
            _ => Content::Library(Arc::new(Instance::load(path, threads)?)),
        };
        Ok(Self { content, executor: None, imports: Vec::new() })
    }

    pub(crate) fn instance(&self) -> Result<&Arc<Instance>> {
        match &self.content {
            Content::Library(instance) => Ok(instance),
            Content::Code(..) => {
                Err(Error::new("ValueError", "device code cannot run alone; import it"))
            }
            Content::Failed(error) => Err(error.clone()),
        }
    }

    /// The names of its own functions.
    pub fn function_names(&self) -> Vec<String> {
        match (self.instance(), &self.executor) {
            (Ok(instance), Some(_)) => instance.method_names(),
            (Ok(instance), None) => instance.function_names(),
            (Err(_), _) => Vec::new(),
        }
    }

    /// The function `name`: its own, or else with `query_imports` that of a module it imports.
    pub fn get_function(&self, name: &str, query_imports: bool) -> Result<Function> {
        self.own_function(name).or_else(|error| {
            let mut imports = self.imports.iter().filter(|_| query_imports);
            imports.find_map(|module| module.get_function(name, true).ok()).ok_or(error)
        })
    }

    fn own_function(&self, name: &str) -> Result<Function> {
        let instance = self.instance()?;
        let body = match &self.executor {
            None => Body::Compiled(instance.clone(), instance.find(name)?),
            Some(executor) if self.has(name) => Body::Method(executor.clone()),
            Some(_) => return Err(Error::unknown_name("function", name, &self.function_names())),
        };
        Ok(Function { name: name.into(), body })
    }

    fn has(&self, name: &str) -> bool {
        self.function_names().iter().any(|own| own == name)
    }

    /// Lets [`get_function`](Self::get_function) find the functions of `dependency` too.
    ///
    /// Device code replaces the library's own instead. If the library refuses it, asking this module
    /// for any function gives the reason.
    pub fn import_module(&mut self, dependency: Module) {
        let Content::Code(format, code) = &dependency.content else {
            return self.imports.push(dependency);
        };
        if let Err(error) = self.instance().and_then(|instance| instance.load_code(format, code)) {
            self.content = Content::Failed(error);
        }
    }

    /// `main`, or else the first function. For a graph executor it is `run`.
    pub fn entry(&self) -> Result<Function> {
        let usual = if self.executor.is_some() { "run" } else { "main" };
        match self.function_names().first() {
            Some(first) if !self.has(usual) => self.own_function(first),
            _ => self.own_function(usual),
        }
    }

    /// Whether the module can run code for `target` here. That is true of `cpu` and `llvm`, and of
    /// `gpu` and the name of its kind if the library is for a GPU that this machine has.
    pub fn enabled(&self, target: &str) -> bool {
        let driver = self.instance().ok().and_then(|instance| instance.driver.as_ref());
        matches!(target, "cpu" | "llvm")
            || driver.is_some_and(|driver| {
                let device = Device { device_type: driver.table().device_type, device_id: 0 };
                (target == "gpu" || device.kind() == Some(target)) && driver.count() > 0
            })
    }

    /// Runs the entry function on named inputs, and gives new arrays by name.
    pub fn run(&self, inputs: &[(&str, &NDArray)]) -> Result<BTreeMap<String, NDArray>> {
        let function = self.entry()?;
        let parameters = function.inputs();
        let names: Vec<_> = parameters.iter().map(|input| input.name.clone()).collect();
        if let Some((name, _)) =
            inputs.iter().find(|(name, _)| !names.iter().any(|own| own == name))
        {
            return Err(Error::unknown_name("input", name, &names));
        }
        let mut arguments = Vec::new();
        for input in &parameters {
            arguments.push(match inputs.iter().find(|(name, _)| *name == input.name) {
                Some((_, array)) => Arg::Array(array),
                None if input.is_optional => Arg::None,
                None => {
                    return Err(Error::new("KeyError", format!("the input {input} is missing")))
                }
            });
        }
        let outputs = function.outputs().into_iter().map(|output| output.name);
        Ok(outputs.zip(function.run(&arguments)?).collect())
    }

    /// Takes the contents of a `.params` file.
    pub fn load_params(&self, params: &[u8]) -> Result<()> {
        match &self.executor {
            Some(executor) => executor.call("load_params", &[params.into()]).map(drop),
            None => self.instance()?.load_params(params),
        }
    }

    /// The library's description, as JSON.
    pub fn description(&self) -> String {
        self.instance().map(|instance| instance.description()).unwrap_or_default()
    }

    /// How many threads a call may use.
    pub fn threads(&self) -> usize {
        self.instance().map_or(0, |instance| instance.threads())
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Module({})", self.function_names().join(", "))
    }
}
