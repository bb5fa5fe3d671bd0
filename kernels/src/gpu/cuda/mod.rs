//! NVIDIA's driver, compiler and matrix products, loaded at run time. Nothing outside this folder names them.

mod blas;
mod driver;
mod nvrtc;
mod stream;
mod tensor_map;

pub(super) use blas::Blas;
pub(crate) use driver::PinnedBuffer;
pub(super) use driver::{Context, Function, Module, count};
pub(super) use nvrtc::Compiler;
pub use stream::{Event, Stream};
pub(super) use tensor_map::TensorMap;

use super::Library;
use crate::{Error, Result};

/// The libraries that a GPU needs.
pub(super) fn libraries() -> Vec<Library> {
    vec![
        Library { name: "CUDA driver", version: driver::version() },
        Library { name: "NVRTC", version: nvrtc::version() },
        Library { name: "cuBLASLt", version: blas::version() },
    ]
}

/// Dense bf16 FLOPs per second, from NVIDIA's data sheets.
pub(super) fn peak_flops(name: &str) -> Option<f64> {
    const TERAFLOPS: [(&str, f64); 7] = [
        ("H100 PCIe", 756.0),
        ("H100 NVL", 835.0),
        ("H200 NVL", 835.0),
        ("NVIDIA H100", 989.0),
        ("H200", 989.0),
        ("NVIDIA A100", 312.0),
        ("NVIDIA B200", 2250.0),
    ];
    TERAFLOPS.iter().find(|(card, _)| name.contains(card)).map(|(_, teraflops)| teraflops * 1e12)
}

/// All three libraries report success as zero.
fn check<Status: std::fmt::Debug>(call: &'static str, code: u32, status: Status) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::Vendor { call, status: format!("{status:?}") }) }
}

/// Whether the library of the `sys` module in scope opens and has these functions, the newest that we call.
/// cudarc would panic otherwise.
macro_rules! library_has {
    ($($function:ident),*) => {
        // SAFETY: the libraries' initialisers have no preconditions, and the symbols are not used.
        unsafe { sys::is_culib_present() $(&& sys::culib().get::<*const ()>(stringify!($function).as_bytes()).is_ok())* }
    };
}
use library_has;

/// Calls a function of the `sys` module in scope and turns its status into a `Result`.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let status = sys::$function($($argument),*);
        super::check(stringify!($function), status as u32, status)
    }};
}
use call;
