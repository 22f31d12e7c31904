//! Continues a sequence of tokens with a compiled language model, always with the likeliest.
//!
//!     tensorsmith compile HuggingFaceTB/SmolLM2-135M-Instruct --weights q4 -o smol.so
//!     cargo run --release --manifest-path bindings/rust/Cargo.toml --example generate -- \
//!         smol.so 32 6403 1980 253 655
//!
//! That is at most 32 tokens after "Once upon a time". It prints their numbers.

use std::env;
use std::process::ExitCode;

use tensorsmith::{Arg, Device, Function, Module, NDArray, Parameter};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A number or a list from the model's settings, which are JSON in a string of the description.
fn setting(module: &Module, name: &str) -> Result<Vec<i64>> {
    let (description, key) = (module.description(), format!("\\\"{name}\\\":"));
    let (_, rest) = description.split_once(&key).ok_or("the library is not a language model")?;
    let value = rest.split('"').next().unwrap_or(rest);
    Ok(value.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect())
}

/// An array for `parameter`, whose first size is open.
fn allocate(parameter: &Parameter, first: i64) -> Result<NDArray> {
    let mut shape = parameter.shape.clone().ok_or("expected a tensor")?;
    shape[0] = first;
    Ok(NDArray::empty(&shape, Device::cpu(0), parameter.dtype)?)
}

/// One sequence, with a cache for so many positions.
struct Session {
    main: Function,
    pages: NDArray,
    cache: Vec<NDArray>,
    logits: NDArray,
    length: i64,
}

impl Session {
    fn new(module: &Module, positions: i64) -> Result<Self> {
        let (main, count) = (module.entry()?, positions / setting(module, "page_tokens")?[0] + 1);
        let pages = NDArray::from_slice(&[1, count], &Vec::from_iter(0..count))?;
        let cache = main.inputs()[3..].iter().map(|x| allocate(x, count)).collect::<Result<_>>()?;
        let logits = allocate(&main.outputs()[0], 1)?;
        Ok(Self { main, pages, cache, logits, length: 0 })
    }

    /// Appends tokens, and gives the logits that follow the last.
    fn feed(&mut self, tokens: &[i64]) -> Result<Vec<f32>> {
        let row = NDArray::from_slice(&[1, tokens.len() as i64], tokens)?;
        let start = NDArray::from_slice(&[1], &[self.length])?;
        // The cache is both input and output, so it is updated in place.
        let inputs = [&row, &start, &self.pages].into_iter().chain(&self.cache);
        let outputs = [&self.logits].into_iter().chain(&self.cache);
        self.main.call(&Vec::from_iter(inputs.chain(outputs).map(Arg::from)))?;
        self.length += tokens.len() as i64;
        Ok(self.logits.to_vec()?)
    }
}

fn generate(arguments: &[String]) -> Result<()> {
    let [path, count, prompt @ ..] = arguments else {
        return Err("usage: generate LIBRARY COUNT TOKEN...".into());
    };
    let (module, count) = (Module::load(path)?, count.parse::<u32>()?);
    let positions = i64::from(count) + prompt.len() as i64;
    if positions > setting(&module, "context")?[0] {
        return Err("so many tokens do not fit in the context".into());
    }
    let stops = setting(&module, "stop_tokens")?;
    let mut tokens = prompt.iter().map(|word| Ok(word.parse()?)).collect::<Result<Vec<i64>>>()?;

    let mut session = Session::new(&module, positions)?;
    for _ in 0..count {
        let scored = (0..).zip(session.feed(&tokens)?);
        let (best, _) = scored.min_by(|(_, a), (_, b)| b.total_cmp(a)).ok_or("no logits")?;
        println!("{best}");
        if stops.contains(&best) {
            break;
        }
        tokens = vec![best];
    }
    Ok(())
}

fn main() -> ExitCode {
    if let Err(error) = generate(&Vec::from_iter(env::args().skip(1))) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
