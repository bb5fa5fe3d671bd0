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
/// With a driver for an earlier CUDA, NCCL orders its kernels by running them one after another.
const ORDERING_DRIVER: [u32; 2] = [12, 3];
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

/// Why the collectives of all groups would share one stream on this vendor's GPUs, if they would.
pub fn why_one_queue(vendor: Vendor) -> Result<Option<String>> {
    why_unordered(&load(vendor)?, vendor)
}

/// Why the library does not launch all communicators' kernels in the host's order and side by side, if it does not.
/// RCCL is not relied on for that, whatever its version: sharing one stream is always safe.
pub(super) fn why_unordered(api: &Api, vendor: Vendor) -> Result<Option<String>> {
    if vendor == Vendor::Amd {
        return Ok(Some("RCCL does not order the launches of several communicators".into()));
    }
    let driver = vendor.libraries().swap_remove(0).version?;
    let release: Vec<u32> = driver.split('.').map_while(|number| number.parse().ok()).collect();
    Ok(if env::var_os(ORDERED_LAUNCHES).is_none_or(|value| value != "1") {
        Some(format!("{ORDERED_LAUNCHES} is not 1; set it so"))
    } else if version_code(api)? < ORDERS_LAUNCHES_SINCE {
        Some("NCCL is older than 2.26; update it".into())
    } else {
        (release[..] < ORDERING_DRIVER[..])
            .then(|| format!("the driver is for CUDA {driver}; update it to 12.3 or later"))
    })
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
    let fault = describe(api, status);
    let way_out = if fault.contains("out of memory") {
        "Free the GPU of other programs, or lower train.micro_batch"
    } else if fault.contains("ibv_reg_mr") {
        "Raise `ulimit -l` to unlimited, also on the host that submits the job"
    } else {
        "If each rank is bound to one GPU, let it see all of its host's, as with `srun --gpu-bind=none`"
    };
    Err(Error::Transport(format!("{call} failed with {fault}. NCCL_DEBUG=INFO shows more. {way_out}")))
}

/// A status in words, with the library's last warning. It keeps that whatever `NCCL_DEBUG` is, and for a broken
/// connection it has the peer's address.
pub(super) fn describe(api: &Api, status: sys::Status) -> String {
    // SAFETY: both return C strings that NCCL keeps, and the second ignores its communicator.
    let [kind, detail] = unsafe {
        [(api.get_error_string)(status), (api.get_last_error)(ptr::null_mut())]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    format!("status {status}, {kind}: {}", detail.trim())
}
