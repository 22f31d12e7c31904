//! Runs the libraries of tests/runtime/samples.py, in the folder that TENSORSMITH_SAMPLES names.
//! Without that variable it has the `python3` on the path compile them first.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, thread};

use tensorsmith::function::Builder;
use tensorsmith::*;

static SAMPLES: LazyLock<PathBuf> = LazyLock::new(|| {
    env::var_os("TENSORSMITH_SAMPLES").map(PathBuf::from).unwrap_or_else(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("samples");
        let _ = fs::remove_dir_all(&folder);
        let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests");
        let mut python = Command::new("python3");
        python.args(["-m", "runtime.samples"]).arg(&folder).current_dir(tests);
        assert!(python.status().unwrap().success(), "python3 cannot run tensorsmith");
        folder
    })
});

fn load(name: &str) -> Result<Module> {
    Module::load_with_threads(SAMPLES.join(name), 2)
}

fn read(name: &str) -> Result<Vec<u8>> {
    Ok(fs::read(SAMPLES.join(name))?)
}

fn zeros(shape: &[i64]) -> Result<NDArray> {
    NDArray::empty(shape, Device::cpu(0), "float32".parse()?)
}

fn image() -> Result<NDArray> {
    let image = zeros(&[1, 3, 8, 8])?;
    image.copy_from_bytes(&read("image.bin")?)?;
    Ok(image)
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: &str, words: &str) {
    let error = result.err().expect("a failure");
    assert!(error.kind() == kind && error.message().contains(words), "{error:?}");
}

#[test]
fn arrays_copy_and_check() -> Result<()> {
    let array = NDArray::from_slice(&[2, 2], &[1i16, 2, 3, 4])?;
    let copy = array.copy_to_device(Device::cpu(0))?;
    array.copy_from_buffer(&[0i16; 4])?;
    assert_eq!((copy.size(), copy.to_vec::<i16>()?), (4, vec![1, 2, 3, 4]));
    assert_fails(array.to_vec::<f32>(), "TypeError", "int16, not float32");
    assert_fails(array.copy_from_buffer(&[0i16; 3]), "ShapeError", "got 3 elements, expected 4");
    assert_fails(zeros(&[2])?.copy_to_ndarray(&zeros(&[3])?), "ShapeError", "expected [2]");
    assert_fails(zeros(&[-1]), "ShapeError", "negative");
    assert_fails(zeros(&[1 << 40, 1 << 40]), "MemoryError", "cannot allocate");
    assert_fails("float8".parse::<DataType>(), "ValueError", "not a dtype");
    let flags = NDArray::empty(&[2], Device::cpu(0), bool::DTYPE)?;
    flags.copy_from_bytes(&[0, 7])?;
    assert_eq!(flags.to_vec::<bool>()?, [false, true]);
    Ok(())
}

#[test]
fn a_module_lists_and_calls_its_functions() -> Result<()> {
    let mut module = load("kernels.so")?;
    assert_eq!(module.function_names(), ["add", "through_host", "outer"]);
    assert!(module.enabled("cpu") && !module.enabled("gpu"));
    assert_eq!(
        module.entry()?.to_string(),
        "add(a: float32(n,), b: float32(n,)) -> (c: float32(n,))"
    );
    let (array, mut sum) = (NDArray::from_slice(&[2], &[3f32, 4.0])?, zeros(&[2])?);
    Builder::from(&module).arg(&array).arg(&array).set_output(&mut sum).invoke()?;
    assert_eq!(sum.to_vec::<f32>()?, [6.0, 8.0]);

    let add = module.get_function("add", false)?;
    assert_fails(call_packed!(add, &array, &array, &zeros(&[3])?), "ShapeError", "expected (2,)");
    assert_fails(call_packed!(add, &array, "text", &sum), "TypeError", "must be a tensor");
    assert_fails(call_packed!(add,), "TypeError", "takes 3 arguments (a, b, c), got 0");
    call_packed!(add, &sum, &array, &sum)?;
    assert_eq!(sum.to_vec::<f32>()?, [9.0, 12.0]);

    module.import_module(load("model.so")?);
    assert_fails(module.get_function("main", false), "KeyError", "the functions are add, ");
    let main = module.get_function("main", true)?;
    drop(module);
    assert_eq!(main.run(&[Arg::from(&image()?)])?[0].to_bytes(), read("logits.bin")?);
    Ok(())
}

#[test]
fn threads_share_a_model() -> Result<()> {
    let (module, logits) = (load("model.so")?, read("logits.bin")?);
    assert_fails(module.run(&[("image", &image()?)]), "KeyError", "the inputs are data");
    assert_fails(module.run(&[]), "KeyError", "data: float32(n, 3, 8, 8) is missing");
    thread::scope(|scope| {
        for _ in 0..8 {
            let image = image()?;
            let (module, logits) = (&module, &logits);
            scope.spawn(move || {
                for _ in 0..50 {
                    assert_eq!(
                        module.run(&[("data", &image)]).unwrap()["logits"].to_bytes(),
                        *logits
                    );
                }
            });
        }
        Ok(())
    })
}

#[test]
fn weights_come_from_a_params_file() -> Result<()> {
    let module = load("apart.so")?;
    assert_fails(module.run(&[("data", &image()?)]), "RuntimeError", "without its weights");
    assert_fails(module.load_params(&read("graph.params")?), "ValueError", "has layout");
    module.load_params(&read("apart.params")?)?;
    assert_eq!(module.run(&[("data", &image()?)])?["logits"].to_bytes(), read("logits.bin")?);
    Ok(())
}

#[test]
fn the_graph_executor_through_packed_functions() -> Result<()> {
    let (graph, device) = (fs::read_to_string(SAMPLES.join("graph.json"))?, Device::cpu(0));
    let create = Function::get("tvm.graph_runtime.create")?;
    let executor: Module =
        call_packed!(create, &graph, &load("graph.so")?, &device.device_type, &device.device_id)?
            .try_into()?;
    let method = |name| executor.get_function(name, false);
    let params = read("graph.params")?;
    assert_fails(call_packed!(method("load_params")?, &params[..99]), "ValueError", "cut short");
    call_packed!(method("load_params")?, &ByteArray::from(&params))?;
    call_packed!(method("set_input")?, "data", &image()?)?;
    call_packed!(method("run")?)?;
    let (output, too_small) = (zeros(&[1, 5])?, zeros(&[1, 2])?);
    assert_fails(
        call_packed!(method("get_output")?, &0, &too_small),
        "ShapeError",
        "expected (1, 5)",
    );
    call_packed!(method("get_output")?, &0, &output)?;
    assert_eq!(output.to_bytes(), read("logits.bin")?);
    assert_eq!(i64::try_from(call_packed!(method("get_num_outputs")?)?)?, 2);
    assert!(String::try_from(call_packed!(method("get_input_info")?)?)?.contains("[1, 3, 8, 8]"));
    assert_fails(method("launch"), "KeyError", "load_params, set_input");
    assert_fails(call_packed!(create, &graph), "TypeError", "expected (graph JSON, module");
    Ok(())
}

#[test]
fn the_graph_executor_through_methods() -> Result<()> {
    let (graph, kernels) = (fs::read_to_string(SAMPLES.join("graph.json"))?, load("graph.so")?);
    assert_fails(
        GraphExecutor::new(&graph[..50], &kernels, Device::cpu(0)),
        "ValueError",
        "cut short",
    );
    let executor = GraphExecutor::new(&graph, &kernels, Device::cpu(0))?;
    executor.load_params(&read("graph.params")?)?;
    assert_eq!(executor.get_input_info().len(), 1);
    assert_eq!(executor.get_output_info()[0].to_string(), "logits: float32(1, 5)");
    executor.set_input("data", &image()?)?;
    executor.run()?;
    let logits = executor.get_output("logits")?;
    drop((executor, kernels));
    assert_eq!(logits.to_bytes(), read("logits.bin")?);
    Ok(())
}

#[test]
fn rust_calls_a_global_function() -> Result<()> {
    register_global_func! {
        fn sum(arguments: &[Arg<'_>]) -> Result<Value> {
            let mut total = 0f32;
            for &argument in arguments {
                total += <&NDArray>::try_from(argument)?.to_vec::<f32>()?.iter().sum::<f32>();
            }
            Ok(total.into())
        }
    }?;
    let array = NDArray::from_slice(&[2], &[3f32, 4.0])?;
    let total = Builder::default().get_function("sum").arg(&array).arg(&array).invoke()?;
    assert_eq!(f64::try_from(total)?, 14.0);
    assert!(global_function_names().contains(&"sum".into()));
    assert_fails(call_packed!(Function::get("sum")?, 1), "TypeError", "expected Array");
    assert_fails(
        register_global_function("sum", |_| Ok(Value::None), false),
        "ValueError",
        "already",
    );
    Ok(())
}

#[test]
fn compiled_code_calls_a_closure() -> Result<()> {
    let function = load("kernels.so")?.get_function("through_host", false)?;
    let array = NDArray::from_slice(&[2], &[3f32, 4.0])?;
    let run = || function.run(&[Arg::from(&array)]);
    assert_fails(run(), "KeyError", "no global function 'sample.scale'");

    let register = |closure: fn(&[Arg<'_>]) -> Result<Value>| {
        register_global_function("sample.scale", closure, true)
    };
    register(|_| Err(Error::new("Custom", "not today")))?;
    assert_eq!(run().err(), Some(Error::new("Custom", "not today")));
    register(|arguments| panic!("given {}", arguments.len()))?;
    assert_fails(run(), "Panic", "'sample.scale' panicked: given 3");
    register(|arguments| {
        let &[Arg::Array(x), Arg::Array(y), Arg::Int(factor)] = arguments else { unreachable!() };
        assert_fails(y.copy_to_ndarray(x), "ValueError", "read-only");
        let scaled: Vec<_> = x.to_vec::<f32>()?.iter().map(|one| one * factor as f32).collect();
        y.copy_from_buffer(&scaled).map(Value::from)
    })?;
    assert_eq!(run()?[0].to_vec::<f32>()?, [9.0, 12.0]);
    Ok(())
}

#[test]
fn bad_files_are_refused() -> Result<()> {
    let cases = fs::read_to_string(SAMPLES.join("bad.txt"))?;
    assert!(cases.lines().count() > 9);
    for (name, reason) in cases.lines().filter_map(|line| line.split_once(' ')) {
        assert_fails(load(name), "OSError", reason);
    }
    Ok(())
}

#[test]
fn a_replaced_file_loads_anew() -> Result<()> {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("replaced.so");
    let mut loaded = Vec::new();
    for name in ["kernels.so", "model.so"] {
        fs::copy(SAMPLES.join(name), &path)?;
        loaded.push(Module::load(&path)?);
        fs::remove_file(&path)?;
    }
    assert_eq!([loaded[0].entry()?.name(), loaded[1].entry()?.name()], ["add", "main"]);
    Ok(())
}
