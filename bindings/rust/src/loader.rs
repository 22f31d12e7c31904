//! Checks that a file is a whole library of ours, and only then maps it.

use std::ffi::{c_char, c_int, CString};
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::{env, mem};

use crate::{ffi, Error, Result};

const FORMAT_VERSION: u64 = 1;
pub const MAGIC: &[u8] = b"\x89tensorsmith\r\n\x1a\n";
const RECORD_HEADER: u64 = 32;
const RTLD_NOW_AND_LOCAL: c_int = if cfg!(target_vendor = "apple") { 6 } else { 2 };

extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> ffi::Handle;
    fn dlsym(handle: ffi::Handle, name: *const c_char) -> ffi::Handle;
    fn dlclose(handle: ffi::Handle) -> c_int;
    fn dlerror() -> *const c_char;
}

/// An open shared library.
pub struct Mapping(ffi::Handle);

// SAFETY: any thread may close the handle, and nothing else uses it.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and whatever uses the library holds this mapping.
        unsafe { dlclose(self.0) };
    }
}

/// The table lasts as long as the mapping.
pub fn open(path: &Path) -> Result<(Mapping, *const ffi::Library)> {
    let refuse = |reason: String| Error::new("OSError", format!("{} {reason}", path.display()));
    let unloadable = || {
        // SAFETY: `dlerror` gives null or a C string.
        let reason = unsafe { ffi::string(dlerror()) }.unwrap_or_default();
        refuse(format!("cannot be loaded: {}", reason.split_once(": ").unwrap_or_default().1))
    };
    let before = validate(path).map_err(refuse)?;
    let spelled = spell_with_identity(path, &before)?;
    // SAFETY: the file is a whole library of ours, which runs no code when it is opened.
    let handle = unsafe { dlopen(spelled.as_ptr(), RTLD_NOW_AND_LOCAL) };
    let mapping = (!handle.is_null()).then(|| Mapping(handle)).ok_or_else(unloadable)?;
    if fs::metadata(path).ok().map(|after| identity(&after)) != Some(identity(&before)) {
        return Err(refuse("was replaced while it was being loaded; try again".into()));
    }
    // SAFETY: this is the symbol's type, and every version of the table starts with its version.
    let (table, version) = unsafe {
        let symbol = dlsym(handle, c"tensorsmith_library".as_ptr());
        let entry: Option<unsafe extern "C" fn() -> *const ffi::Library> = mem::transmute(symbol);
        let table = entry.ok_or_else(unloadable)?();
        (table, *table.cast::<u32>())
    };
    if version != ffi::ABI_VERSION {
        return Err(refuse(format!("has ABI version {version}, expected {}", ffi::ABI_VERSION)));
    }
    Ok((mapping, table))
}

fn identity(status: &Metadata) -> u128 {
    u128::from(status.dev()) << 64 | u128::from(status.ino())
}

/// `dlopen` returns what it already has under a name, even if the file was replaced since. So the
/// name that it gets spells out the file's identity, in slashes and dots that lead nowhere.
fn spell_with_identity(path: &Path, status: &Metadata) -> Result<CString> {
    let path = Path::new(".").join(path);
    let detour = format!("{:0128b}", identity(status)).replace('0', "/").replace('1', "/.");
    let folder = path.parent().unwrap_or(&path).as_os_str().as_bytes();
    let name = path.file_name().unwrap_or_default().as_bytes();
    Ok(CString::new([folder, detour.as_bytes(), b"/", name].concat())?)
}

/// An error is the end of a sentence about the file.
fn validate(path: &Path) -> std::result::Result<Metadata, String> {
    let unreadable = |error| format!("cannot be read: {error}");
    if !fs::metadata(path).map_err(unreadable)?.is_file() {
        return Err("is a folder or a device, not a file".into());
    }
    let file = File::open(path).map_err(unreadable)?;
    let status = file.metadata().map_err(unreadable)?;
    Contents { file, size: status.len() }.check()?;
    Ok(status)
}

struct Contents {
    file: File,
    size: u64,
}

impl Contents {
    fn check(&self) -> std::result::Result<(), String> {
        let size = self.size;
        if size == 0 {
            return Err("is empty".into());
        }
        let (needed, last) = self.layout().ok_or("is not a tensorsmith library")?;
        if size >= needed && last.iter().max() == Some(&0) {
            return Err("is damaged: it ends in zeros".into());
        }
        let start = self.search(0, MAGIC).unwrap_or(size);
        if start == size && size >= needed {
            let kind = self.search(0, b"__tvm_").map_or("", |_| ": it is a library built by TVM");
            return Err(format!("is not a tensorsmith library{kind}"));
        }
        // `strip` shortens a library and leaves it whole. Its own headers then vouch for it.
        let recorded = self.field(start + 24, 8);
        if size < needed.max(start + RECORD_HEADER) || (size < recorded && needed <= start) {
            return Err(format!("is cut short: it has {size} of {} bytes", needed.max(recorded)));
        }
        let version = self.field(start + 16, 4);
        if version > FORMAT_VERSION {
            return Err(format!("has format version {version}, expected {FORMAT_VERSION} at most"));
        }
        let key = br#""triple": ""#;
        let text = self.read(self.search(start, key).ok_or("is damaged")? + key.len() as u64, 64);
        let text = String::from_utf8_lossy(&text);
        let (triple, machine) = (text.split('"').next().unwrap_or_default(), env::consts::ARCH);
        if triple.split('-').next() != Some(machine) {
            return Err(format!("was compiled for {triple}, and this machine is {machine}"));
        }
        Ok(())
    }

    /// For ELF and Mach-O: the least length that the file's own headers allow, and bytes of its last
    /// part that are never all zeros. That is a table of sections, names of symbols or a signature.
    fn layout(&self) -> Option<(u64, Vec<u8>)> {
        const ELF: u64 = 0x464c_457f;
        const MACH_O: u64 = 0xfeed_facf;
        const SEGMENT: u64 = 0x19;
        const CODE_SIGNATURE: u64 = 0x1d;
        let before = |end: u64, count| self.read(end.saturating_sub(count), count);
        match self.field(0, 4) {
            ELF => {
                let sections = self.field(58, 2) * self.field(60, 2);
                let end = self.field(40, 8).saturating_add(sections).max(64);
                Some((end, if sections > 0 { before(end, 16) } else { Vec::new() }))
            }
            MACH_O => {
                let (mut at, mut end, mut signed_end) = (32, 64, None);
                for _ in 0..self.field(16, 4).min(self.size / 8) {
                    match self.field(at, 4) {
                        SEGMENT => {
                            let size = self.field(at + 48, 8);
                            end = self.field(at + 40, 8).saturating_add(size).max(end);
                        }
                        CODE_SIGNATURE => {
                            let start = self.field(at + 8, 4);
                            let length = (self.field(start + 4, 4) as u32).swap_bytes();
                            signed_end = Some(start + u64::from(length.max(32)));
                        }
                        _ => {}
                    }
                    at += self.field(at + 4, 4);
                }
                Some((end, before(signed_end.unwrap_or(end), 32)))
            }
            _ => None,
        }
    }

    /// As many of these bytes as the file has.
    fn read(&self, at: u64, count: u64) -> Vec<u8> {
        let mut bytes = vec![0; count.min(self.size.saturating_sub(at)) as usize];
        self.file.read_exact_at(&mut bytes, at).map_or(Vec::new(), |()| bytes)
    }

    fn field(&self, at: u64, bytes: u64) -> u64 {
        self.read(at, bytes).iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    fn search(&self, from: u64, text: &[u8]) -> Option<u64> {
        const CHUNK: usize = 1 << 14;
        (from..self.size).step_by(CHUNK).find_map(|at| {
            let chunk = self.read(at, (CHUNK + text.len()) as u64);
            Some(at + chunk.windows(text.len()).position(|window| window == text)? as u64)
        })
    }
}
