//! RCCL, loaded at run time. It is AMD's port of NCCL, and keeps its names.
//!
//! Every function, constant and struct of [`Api`] was read against `nccl.h.in` of RCCL 2.20.5 (ROCm 6.2), and the
//! types, reductions and communicators again in the `rocm-systems` repository (2.30). They differ from NCCL's only in
//! that a stream is a `hipStream_t`, which is a pointer too.

pub use primus_rt_nccl_sys::Api;

/// RCCL's file names, in ROCm 6 and 7. The unversioned one is often not installed.
pub const RCCL: [&str; 2] = ["librccl.so.1", "librccl.so"];
