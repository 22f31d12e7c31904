//! Runs the GPU libraries of tests/runtime/gpu/samples.py, in the folder that
//! TENSORSMITH_GPU_SAMPLES names. TENSORSMITH_GPU says which kind they are for.

use std::path::PathBuf;
use std::{env, fs};

use tensorsmith::function::Builder;
use tensorsmith::*;

fn sample(name: &str) -> PathBuf {
    PathBuf::from(env::var_os("TENSORSMITH_GPU_SAMPLES").expect("the samples' folder")).join(name)
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: &str, words: &str) {
    let error = result.err().expect("a failure");
    assert!(error.kind() == kind && error.message().contains(words), "{error:?}");
}

/// One test, since its start needs a process without a library.
#[test]
#[ignore = "needs a device and the samples"]
fn arrays_and_calls_on_a_gpu() -> Result<()> {
    let kind = env::var("TENSORSMITH_GPU").expect("a kind of GPU");
    let (gpu, format) = match kind.as_str() {
        "cuda" => (Device::cuda(0), "ptx"),
        _ => (Device::opencl(0), "cl"),
    };
    let code = |stem: &str| Module::load(sample(stem).with_extension(format));
    let a = NDArray::empty(&[2], gpu, f32::DTYPE)?;
    a.copy_from_buffer(&[3f32, 4.0])?;
    let mut sum = NDArray::empty(&[2], gpu, f32::DTYPE)?;
    assert!(!gpu.exist());
    assert_fails(gpu.sync(), "ValueError", "no loaded library was compiled for");

    let mut kernels = Module::load(sample("kernels.so"))?;
    assert!(kernels.enabled("gpu") && kernels.enabled(&kind) && !kernels.enabled("metal"));
    assert!(gpu.exist() && !Device { device_id: 99, ..gpu }.exist());
    kernels.import_module(code("kernels")?);
    Builder::from(&kernels).arg(&a).arg(&a).set_output(&mut sum).invoke()?;
    gpu.sync()?;
    assert_eq!(sum.to_vec::<f32>()?, [6.0, 8.0]);

    let on_host = NDArray::from_slice(&[2], &[1f32, 2.0])?;
    let made = kernels.entry()?.run(&[(&on_host).into(), (&sum).into()])?.remove(0);
    assert_eq!((made.device(), made.to_vec::<f32>()?), (gpu, vec![7.0, 10.0]));
    assert_eq!(NDArray::empty(&[3], gpu, u8::DTYPE)?.to_bytes(), [0; 3]);
    let nowhere = Device { device_id: 99, ..gpu };
    assert_fails(on_host.copy_to_device(nowhere), "ValueError", "there is no device");

    let graph = fs::read_to_string(sample("graph.json"))?;
    let executor = GraphExecutor::new(&graph, &Module::load(sample("graph.so"))?, gpu)?;
    let image = NDArray::empty(&[1, 3, 8, 8], gpu, f32::DTYPE)?;
    image.copy_from_bytes(&fs::read(sample("image.bin"))?)?;
    executor.load_params(&fs::read(sample("graph.params"))?)?;
    executor.set_input("data", &image)?;
    executor.run()?;
    let logits = executor.get_output(0)?;
    let expected = NDArray::empty(&[1, 5], Device::cpu(0), f32::DTYPE)?;
    expected.copy_from_bytes(&fs::read(sample("logits.bin"))?)?;
    let mut pairs = logits.to_vec::<f32>()?.into_iter().zip(expected.to_vec::<f32>()?);
    assert!(logits.device() == gpu && pairs.all(|(a, b)| (a - b).abs() < 1e-4));

    assert_fails(code("kernels")?.entry(), "ValueError", "cannot run alone");
    kernels.import_module(code("other")?);
    assert_fails(kernels.entry(), "ValueError", "this code has no kernel");
    drop((kernels, executor));
    assert_eq!(made.copy_to_device(gpu)?.to_vec::<f32>()?, [7.0, 10.0]);
    Ok(())
}
