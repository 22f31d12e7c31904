// Runs a model compiled for wasm32-wasi, whose sizes are fixed, on raw tensors in files:
//
//   node run.mjs model.wasm INPUT.bin... OUTPUT.bin...
import { readFileSync, writeFileSync } from "node:fs";
import { WASI } from "node:wasi";

// From tensorsmith.h, where a pointer has 4 bytes.
const LIBRARY = { describe: 8, lastError: 12 };
const ERROR_MESSAGE = 64;
const TENSOR = { bytes: 40, data: 0, device: 4, ndim: 12, code: 16, bits: 17, lanes: 18, shape: 20 };
const VALUE = { bytes: 16, tag: 0, pointer: 8 };
const CODES = { int: 0, uint: 1, float: 2, bfloat: 4, bool: 6 };
const CPU = 1;
const TAG_TENSOR = 7;

const [path, ...files] = process.argv.slice(2);
const wasi = new WASI({ version: "preview1", args: [path] });
const { instance } = await WebAssembly.instantiate(readFileSync(path), wasi.getImportObject());
wasi.initialize(instance);
const wasm = instance.exports;

// Memory moves when it grows, so each use takes a new view.
const view = () => new DataView(wasm.memory.buffer);
const bytes = (address, length) => new Uint8Array(wasm.memory.buffer, address, length);

function allocate(length) {
  const address = wasm.malloc(Math.max(length, 1)) >>> 0;
  if (!address) throw new Error(`cannot allocate ${length} bytes`);
  bytes(address, length).fill(0);
  return address;
}

function text(address) {
  return new TextDecoder().decode(bytes(address, bytes(address).indexOf(0)));
}

function callLibrary(member) {
  const slot = view().getUint32(wasm.tensorsmith_library() + member, true);
  return wasm.__indirect_function_table.get(slot)() >>> 0;
}

function makeTensor({ dtype, shape }) {
  const [, kind, width] = dtype.match(/([a-z]+)(\d*)/);
  const bits = Number(width || 8);
  const length = shape.reduce((product, size) => product * size, bits / 8);
  const [address, data, sizes] = [TENSOR.bytes, length, 8 * shape.length].map(allocate);
  shape.forEach((size, axis) => view().setBigInt64(sizes + 8 * axis, BigInt(size), true));
  view().setUint32(address + TENSOR.data, data, true);
  view().setInt32(address + TENSOR.device, CPU, true);
  view().setInt32(address + TENSOR.ndim, shape.length, true);
  view().setUint8(address + TENSOR.code, CODES[kind]);
  view().setUint8(address + TENSOR.bits, bits);
  view().setUint16(address + TENSOR.lanes, 1, true);
  view().setUint32(address + TENSOR.shape, sizes, true);
  return { address, data, length };
}

const [{ name, inputs, outputs }] = JSON.parse(text(callLibrary(LIBRARY.describe))).functions;
const tensors = [...inputs, ...outputs].map(makeTensor);
const values = allocate(VALUE.bytes * tensors.length);
tensors.forEach(({ address, data, length }, at) => {
  view().setInt32(values + VALUE.bytes * at + VALUE.tag, TAG_TENSOR, true);
  view().setUint32(values + VALUE.bytes * at + VALUE.pointer, address, true);
  if (at < inputs.length) bytes(data, length).set(readFileSync(files[at]));
});

if (wasm[`__tvm_ffi_${name}`](0, values, tensors.length, allocate(VALUE.bytes))) {
  throw new Error(text(callLibrary(LIBRARY.lastError) + ERROR_MESSAGE));
}
for (let at = inputs.length; at < tensors.length; ++at) {
  writeFileSync(files[at], bytes(tensors[at].data, tensors[at].length));
}
