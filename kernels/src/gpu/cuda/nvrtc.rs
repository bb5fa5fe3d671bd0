//! Compiling kernels with NVRTC. That needs no GPU, and no toolkit, since the kernels include only our own headers.

use std::ffi::{CString, c_char, c_int};
use std::ptr::null_mut;

use cudarc::nvrtc::sys;

use super::{call, library_has};
use crate::gpu::Program;
use crate::{Error, Result};

pub fn version() -> Result<String> {
    if !library_has!(nvrtcVersion, nvrtcGetCUBIN) {
        let fix = "install the CUDA toolkit (12 or 13), and add its lib64 folder to LD_LIBRARY_PATH";
        return Err(Error::MissingLibrary { library: "libnvrtc.so", fix });
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both pointers are to live integers.
    unsafe { call!(nvrtcVersion(&mut major, &mut minor))? };
    Ok(format!("{major}.{minor}"))
}

/// NVRTC, aimed at one architecture.
pub struct Compiler {
    architecture: String,
    version: String,
}

impl Compiler {
    pub fn new(architecture: String) -> Result<Self> {
        Ok(Self { architecture, version: version()? })
    }

    /// Everything but the program that decides the binary.
    pub fn identity(&self) -> String {
        format!("NVRTC {} {:?}", self.version, self.options())
    }

    pub fn compile(&self, program: &Program) -> Result<Vec<u8>> {
        let unit = Unit::new(program)?;
        let defines = program.defines.iter().map(|(name, value)| format!("-D{name}={value}"));
        let options = CStrings::new(self.options().into_iter().chain(defines));
        // SAFETY: the unit is live, and `options` holds that many strings.
        if let Err(error) = unsafe { call!(nvrtcCompileProgram(unit.0, options.count(), options.pointers.as_ptr())) } {
            let log = unit.output(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
            let log = format!("{}{error}", String::from_utf8_lossy(&log).trim_end_matches('\0'));
            return Err(Error::Compile { program: program.to_string(), architecture: self.architecture.clone(), log });
        }
        unit.output(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)
    }

    fn options(&self) -> [String; 3] {
        [format!("--gpu-architecture={}", self.architecture), "--std=c++17".into(), "-default-device".into()]
    }
}

/// A program inside NVRTC.
struct Unit(sys::nvrtcProgram);

type SizeOf = unsafe fn(sys::nvrtcProgram, *mut usize) -> sys::nvrtcResult;
type Fetch = unsafe fn(sys::nvrtcProgram, *mut c_char) -> sys::nvrtcResult;

impl Unit {
    fn new(program: &Program) -> Result<Self> {
        let main = CStrings::new([program.source.text, program.source.name]);
        let names = CStrings::new(program.headers().map(|header| header.name));
        let texts = CStrings::new(program.headers().map(|header| header.text));
        let (text, name, mut raw) = (main.pointers[0], main.pointers[1], null_mut());
        // SAFETY: every string ends in a nul and outlives the call, and both lists have `count` entries.
        unsafe {
            call!(nvrtcCreateProgram(
                &mut raw,
                text,
                name,
                names.count(),
                texts.pointers.as_ptr(),
                names.pointers.as_ptr()
            ))?;
        }
        Ok(Self(raw))
    }

    /// The log or the binary, by its pair of functions.
    fn output(&self, size_of: SizeOf, fetch: Fetch) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the unit is live, and the pointer is to a live integer.
        let status = unsafe { size_of(self.0, &mut size) };
        super::check("sizing NVRTC's output", status as u32, status)?;
        let mut bytes = vec![0u8; size];
        // SAFETY: the buffer has the size that NVRTC asked for.
        let status = unsafe { fetch(self.0, bytes.as_mut_ptr().cast()) };
        super::check("reading NVRTC's output", status as u32, status).map(|()| bytes)
    }
}

impl Drop for Unit {
    fn drop(&mut self) {
        // SAFETY: the unit is live, and is not used again.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

/// A C array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _strings: Vec<CString>,
}

impl CStrings {
    fn new(texts: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Self {
        let strings: Vec<_> = texts.into_iter().map(|text| CString::new(text).unwrap_or_default()).collect();
        Self { pointers: strings.iter().map(|string| string.as_ptr()).collect(), _strings: strings }
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }
}
