//! Classifies a photo with a compiled ResNet-18.
//!
//!     tensorsmith demo -o demo
//!     cargo run --release --manifest-path bindings/rust/Cargo.toml --example classify -- demo
//!
//! With a second argument, it also writes the logits to that file.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use tensorsmith::{Device, Module, NDArray};

/// The elements of a .npy file, which follow a header of one line.
fn read_npy(path: &Path) -> Result<Vec<u8>, Box<dyn Error>> {
    let mut bytes = fs::read(path)?;
    let header = bytes.iter().skip(10).position(|&byte| byte == b'\n');
    Ok(bytes.split_off(11 + header.ok_or("the photo is not a .npy file")?))
}

fn classify(folder: &Path, logits_path: Option<&Path>) -> Result<(), Box<dyn Error>> {
    let module = Module::load(folder.join("resnet18.so"))?;
    let main = module.entry()?;
    println!("{main}");

    // The library says what it takes, and allocates what it gives.
    let input = &main.inputs()[0];
    let photo = NDArray::empty(input.shape.as_deref().unwrap_or(&[]), Device::cpu(0), input.dtype)?;
    photo.copy_from_bytes(&read_npy(&folder.join("cat.npy"))?)?;
    let output = &module.run(&[(&input.name, &photo)])?["logits"];
    if let Some(path) = logits_path {
        fs::write(path, output.to_bytes())?;
    }

    let labels = fs::read_to_string(folder.join("labels.txt"))?;
    let mut ranking: Vec<_> = output.to_vec::<f32>()?.into_iter().enumerate().collect();
    ranking.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let power = |logit: f32| (logit - ranking[0].1).exp();
    let total: f32 = ranking.iter().map(|&(_, logit)| power(logit)).sum();
    for &(class, logit) in ranking.iter().take(5) {
        let label = labels.lines().nth(class).unwrap_or_default();
        println!("{:.3}  {class:3}  {label}", power(logit) / total);
    }
    Ok(())
}

fn main() -> ExitCode {
    let paths: Vec<_> = env::args_os().skip(1).map(PathBuf::from).collect();
    let Some(folder) = paths.first() else {
        eprintln!("usage: classify FOLDER [LOGITS]");
        return ExitCode::FAILURE;
    };
    if let Err(error) = classify(folder, paths.get(1).map(PathBuf::as_path)) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
