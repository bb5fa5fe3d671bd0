//! Finding NCCL or RCCL, and what it reports.

use std::ffi::CStr;
use std::{env, ptr};

use primus_rt_kernels::Vendor;
use primus_rt_nccl_sys::{self as sys, Api, NCCL, RCCL};

use crate::{Error, Result};

/// With this variable at 1, NCCL launches the kernels of all communicators in the order of the host's calls.
const ORDERED_LAUNCHES: &str = "NCCL_LAUNCH_ORDER_IMPLICIT";
/// The version code of NCCL 2.26, the first that reads [`ORDERED_LAUNCHES`].
const ORDERS_LAUNCHES_SINCE: i32 = 22_600;
/// Unless this variable is 1, RCCL refuses to start on an MI300 or MI355 with older firmware or HIP.
const KEPT_SCRATCH: &str = "HSA_NO_SCRATCH_RECLAIM";

/// Sets the variables that NCCL and RCCL need, unless the user has. Only with ordered launches can the collectives of
/// different groups run side by side.
///
/// # Safety
///
/// It changes the environment, so the process must have no other thread yet.
pub unsafe fn set_nccl_variables() {
    for name in [ORDERED_LAUNCHES, KEPT_SCRATCH].into_iter().filter(|name| env::var_os(name).is_none()) {
        // SAFETY: by this function's contract, nothing reads the environment meanwhile.
        unsafe { env::set_var(name, "1") };
    }
}

/// Whether the library launches all communicators' kernels in the host's order. RCCL is not relied on for that,
/// whatever its version: sharing one stream is always safe.
pub(super) fn orders_launches(api: &Api, vendor: Vendor) -> Result<bool> {
    let is_asked = env::var_os(ORDERED_LAUNCHES).is_some_and(|value| value == "1");
    Ok(vendor == Vendor::Nvidia && is_asked && version_code(api)? >= ORDERS_LAUNCHES_SINCE)
}

/// What this vendor calls its library of collectives.
pub fn nccl_name(vendor: Vendor) -> &'static str {
    ["NCCL", "RCCL"][vendor]
}

/// The version of the library that GPU ranks would use, or why there is none.
pub fn nccl_version(vendor: Vendor) -> Result<String> {
    let code = version_code(&load(vendor)?)?;
    Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
}

fn version_code(api: &Api) -> Result<i32> {
    let mut code = 0;
    // SAFETY: `code` is a valid place for the result.
    check(api, "ncclGetVersion", unsafe { (api.get_version)(&mut code) })?;
    Ok(code)
}

pub(super) fn load(vendor: Vendor) -> Result<Api> {
    let files = [NCCL, RCCL][vendor];
    let name = nccl_name(vendor);
    let or_wheel = [", or install primus-rt's wheel with its extra `cuda`", ""][vendor];
    // SAFETY: these are the library's own file names.
    unsafe { Api::load(&vendor.library_paths(&files)) }.map_err(|error| {
        let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        Error::Refused(format!(
            "{} cannot be loaded ({cause}), and several GPU ranks need it; \
             install {name} 2.18 or later and add its folder to LD_LIBRARY_PATH{or_wheel}",
            files[0]
        ))
    })
}

pub(super) fn check(api: &Api, call: &str, status: sys::Status) -> Result<()> {
    if status == sys::SUCCESS {
        return Ok(());
    }
    // SAFETY: both return C strings that NCCL keeps, and the second ignores its communicator.
    let [kind, detail] = unsafe {
        [(api.get_error_string)(status), (api.get_last_error)(ptr::null_mut())]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    Err(Error::Transport(format!(
        "{call} failed with status {status}, {kind}: {}. NCCL_DEBUG=INFO shows more. If each rank is bound to one GPU, \
         let it see all of its host's, as with `srun --gpu-bind=none`",
        detail.trim()
    )))
}
