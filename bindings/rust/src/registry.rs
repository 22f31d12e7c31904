//! Global functions, which Rust and compiled code find by name.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use crate::function::{Body, Closure};
use crate::value::number_to_c;
use crate::{executor, ffi, Arg, Error, Function, Result, Value};

static FUNCTIONS: LazyLock<RwLock<BTreeMap<String, Arc<Closure>>>> = LazyLock::new(|| {
    let create: Arc<Closure> = Arc::new(executor::create);
    RwLock::new(BTreeMap::from([("tvm.graph_runtime.create".into(), create)]))
});

/// Registers `closure` as `name`, which must be new unless `replace` is set.
///
/// Compiled code may call it from several threads at once. Its error reaches the caller of the
/// compiled function, and so does a panic, as an error of the kind `Panic`.
pub fn register_global_function(
    name: &str,
    closure: impl Fn(&[Arg<'_>]) -> Result<Value> + Send + Sync + 'static,
    replace: bool,
) -> Result<()> {
    let mut functions = FUNCTIONS.write().unwrap_or_else(PoisonError::into_inner);
    if !replace && functions.contains_key(name) {
        return Err(Error::new("ValueError", format!("'{name}' is already registered")));
    }
    let replaced = functions.insert(name.into(), Arc::new(closure));
    // Dropping a closure runs its owner's code, which may come back here.
    drop((functions, replaced));
    Ok(())
}

/// Registers each of the functions that it is given under its own name, and gives a `Result`.
#[macro_export]
macro_rules! register_global_func {
    ($($(#[$meta:meta])* fn $name:ident($($parameters:tt)*) -> $result:ty $body:block)+) => {{
        $($(#[$meta])* fn $name($($parameters)*) -> $result $body)+
        $crate::Result::Ok(())
            $(.and_then(|()| $crate::register_global_function(stringify!($name), $name, false)))+
    }};
}

/// The names of all global functions, in order.
pub fn global_function_names() -> Vec<String> {
    FUNCTIONS.read().unwrap_or_else(PoisonError::into_inner).keys().cloned().collect()
}

pub(crate) fn find(name: &str) -> Result<Function> {
    let closure = FUNCTIONS.read().unwrap_or_else(PoisonError::into_inner).get(name).cloned();
    let unknown = || Error::unknown_name("global function", name, &global_function_names());
    Ok(Function { name: name.into(), body: Body::Closure(closure.ok_or_else(unknown)?) })
}

/// The host function of every instance. Nothing unwinds out of it: `Function::call` stops panics.
pub(crate) unsafe extern "C" fn serve(
    _user: ffi::Handle,
    name: *const c_char,
    arguments: *const ffi::Value,
    count: i32,
    result: *mut ffi::Value,
    error: *mut ffi::Error,
) -> i32 {
    // SAFETY: all the pointers are valid until this returns, and the closure sees only references.
    unsafe {
        let name = ffi::string(name).unwrap_or_default();
        let values: Vec<_> =
            ffi::slice(arguments, count).iter().map(|one| Value::lent(one)).collect();
        let arguments: Vec<_> = values.iter().map(Value::as_arg).collect();
        match find(&name).and_then(|function| function.call(&arguments)) {
            Ok(answer) => {
                *result = number_to_c(answer.as_arg());
                0
            }
            Err(failure) => {
                failure.write_to(&mut *error);
                -1
            }
        }
    }
}
