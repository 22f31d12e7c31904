//! Modules: named collections of functions.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::executor::Executor;
use crate::function::Body;
use crate::instance::Instance;
use crate::{Arg, Error, Function, NDArray, Result};

/// A loaded library, or a graph executor. Any number of threads may share one, and so do clones.
#[derive(Clone)]
pub struct Module {
    pub(crate) instance: Arc<Instance>,
    pub(crate) executor: Option<Arc<Executor>>,
    pub(crate) imports: Vec<Module>,
}

impl Module {
    /// Checks and loads a library, which then uses one thread per core that the process may use.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with_threads(path, 0)
    }

    /// As [`load`](Self::load), with this many threads unless that is 0.
    pub fn load_with_threads(path: impl AsRef<Path>, threads: usize) -> Result<Self> {
        let instance = Arc::new(Instance::load(path.as_ref(), threads)?);
        Ok(Self { instance, executor: None, imports: Vec::new() })
    }

    /// The names of its own functions.
    pub fn function_names(&self) -> Vec<String> {
        match self.executor {
            Some(_) => self.instance.method_names(),
            None => self.instance.function_names(),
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
        let body = match &self.executor {
            None => Body::Compiled(self.instance.clone(), self.instance.find(name)?),
            Some(executor) if self.has(name) => Body::Method(executor.clone()),
            Some(_) => return Err(Error::unknown_name("function", name, &self.function_names())),
        };
        Ok(Function { name: name.into(), body })
    }

    fn has(&self, name: &str) -> bool {
        self.function_names().iter().any(|own| own == name)
    }

    /// Lets [`get_function`](Self::get_function) find the functions of `dependency` too.
    pub fn import_module(&mut self, dependency: Module) {
        self.imports.push(dependency);
    }

    /// `main`, or else the first function. For a graph executor it is `run`.
    pub fn entry(&self) -> Result<Function> {
        let usual = if self.executor.is_some() { "run" } else { "main" };
        match self.function_names().first() {
            Some(first) if !self.has(usual) => self.own_function(first),
            _ => self.own_function(usual),
        }
    }

    /// Whether the module can run code for `target` here, which is true of `cpu` and `llvm`.
    pub fn enabled(&self, target: &str) -> bool {
        matches!(target, "cpu" | "llvm")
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
            None => self.instance.load_params(params),
        }
    }

    /// The library's description, as JSON.
    pub fn description(&self) -> String {
        self.instance.description()
    }

    /// How many threads a call may use.
    pub fn threads(&self) -> usize {
        self.instance.threads()
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Module({})", self.function_names().join(", "))
    }
}
