//! NCCL or RCCL, loaded at run time: the functions and constants of `nccl.h` (2.18 and later) that primus-rt uses.
//!
//! RCCL is AMD's port of NCCL and exports the same names, so [`Api::load`] takes the library's paths. Every function,
//! constant and struct here was read against `nccl.h.in` of RCCL 2.20.5 (ROCm 6.2), and the types, reductions and
//! communicators again in the `rocm-systems` repository (2.30). They differ from NCCL's only in that a stream is a
//! `hipStream_t`, which is a pointer too.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::PathBuf;

use libloading::Library;

/// NCCL's file names. The unversioned one is often not installed.
pub const NCCL: [&str; 2] = ["libnccl.so.2", "libnccl.so"];
/// RCCL's file names, in ROCm 6 and 7.
pub const RCCL: [&str; 2] = ["librccl.so.1", "librccl.so"];

/// `ncclResult_t`.
pub type Status = c_int;
/// `ncclSuccess`.
pub const SUCCESS: Status = 0;
/// `ncclInProgress`, which is no error.
pub const IN_PROGRESS: Status = 7;

/// `ncclComm_t`.
pub type Comm = *mut c_void;
/// `cudaStream_t`, which is also the driver's `CUstream`, or `hipStream_t`.
pub type Stream = *mut c_void;

/// `ncclUniqueId`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as version 2.18 has it. Later versions take their defaults for the fields that they have added.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// `cgaClusterSize`: the number of blocks in each cluster of a kernel, from Hopper on.
    pub cluster_size: c_int,
    min_blocks: c_int,
    /// `maxCTAs`: the most blocks of a kernel, and so the most channels.
    pub max_blocks: c_int,
    net_name: *const c_char,
    split_share: c_int,
}

impl Default for Config {
    /// `NCCL_CONFIG_INITIALIZER`.
    fn default() -> Self {
        const UNDEFINED: c_int = c_int::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21_800,
            blocking: UNDEFINED,
            cluster_size: UNDEFINED,
            min_blocks: UNDEFINED,
            max_blocks: UNDEFINED,
            net_name: std::ptr::null(),
            split_share: UNDEFINED,
        }
    }
}

/// `ncclDataType_t`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[repr(C)]
pub enum DataType {
    /// `ncclUint8`.
    Uint8 = 1,
    /// `ncclInt32`.
    Int32 = 2,
    /// `ncclFloat32`.
    Float32 = 7,
    /// `ncclBfloat16`.
    Bfloat16 = 9,
}

/// `ncclRedOp_t`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[repr(C)]
pub enum RedOp {
    /// `ncclSum`.
    Sum = 0,
    /// `ncclMax`.
    Max = 2,
}

macro_rules! api {
    ($($field:ident = $symbol:ident($($name:ident: $type:ty),*) -> $result:ty;)*) => {
        /// The library's functions. They may be called for as long as this value lives.
        pub struct Api {
            $(#[doc = concat!("`", stringify!($symbol), "`.")]
            pub $field: unsafe extern "C" fn($($name: $type),*) -> $result,)*
            // Never unloaded: NCCL's own threads outlive the calls that start them.
            _library: std::mem::ManuallyDrop<Library>,
        }

        impl Api {
            fn resolve(library: Library) -> Result<Self, libloading::Error> {
                Ok(Self {
                    // SAFETY: the field's type is the function's declaration in nccl.h, and the library stays loaded.
                    $($field: unsafe { *library.get(stringify!($symbol))? },)*
                    _library: std::mem::ManuallyDrop::new(library),
                })
            }
        }
    };
}

api! {
    get_version = ncclGetVersion(version: *mut c_int) -> Status;
    get_error_string = ncclGetErrorString(status: Status) -> *const c_char;
    get_last_error = ncclGetLastError(comm: Comm) -> *const c_char;
    get_unique_id = ncclGetUniqueId(id: *mut UniqueId) -> Status;
    comm_init_rank = ncclCommInitRankConfig(
        comm: *mut Comm, size: c_int, id: UniqueId, rank: c_int, config: *mut Config
    ) -> Status;
    comm_get_async_error = ncclCommGetAsyncError(comm: Comm, error: *mut Status) -> Status;
    comm_split = ncclCommSplit(comm: Comm, color: c_int, key: c_int, part: *mut Comm, config: *mut c_void) -> Status;
    comm_destroy = ncclCommDestroy(comm: Comm) -> Status;
    comm_abort = ncclCommAbort(comm: Comm) -> Status;
    all_reduce = ncclAllReduce(
        send: *const c_void, receive: *mut c_void, count: usize, dtype: DataType, op: RedOp, comm: Comm, stream: Stream
    ) -> Status;
    reduce_scatter = ncclReduceScatter(
        send: *const c_void, receive: *mut c_void, receive_count: usize, dtype: DataType, op: RedOp, comm: Comm,
        stream: Stream
    ) -> Status;
    all_gather = ncclAllGather(
        send: *const c_void, receive: *mut c_void, send_count: usize, dtype: DataType, comm: Comm, stream: Stream
    ) -> Status;
    group_start = ncclGroupStart() -> Status;
    group_end = ncclGroupEnd() -> Status;
    send = ncclSend(
        send: *const c_void, count: usize, dtype: DataType, peer: c_int, comm: Comm, stream: Stream
    ) -> Status;
    recv = ncclRecv(
        receive: *mut c_void, count: usize, dtype: DataType, peer: c_int, comm: Comm, stream: Stream
    ) -> Status;
}

impl Api {
    /// Loads the first of `paths` that opens. If none does, the error is that of the first that is a file, which may
    /// name a library that it lacks, or else of the first.
    ///
    /// # Safety
    ///
    /// Each path must be that of a library which implements `nccl.h`, or of none.
    pub unsafe fn load(paths: &[PathBuf]) -> Result<Self, libloading::Error> {
        let mut faults = Vec::new();
        for path in paths {
            // SAFETY: the caller vouches for the library, and NCCL's initializers ask nothing of the process.
            match unsafe { Library::new(path) } {
                Ok(library) => return Self::resolve(library),
                Err(error) => faults.push((path, error)),
            }
        }
        let telling = faults.into_iter().min_by_key(|(path, _)| !path.is_file());
        Err(telling.map_or(libloading::Error::DlOpenUnknown, |(_, error)| error))
    }
}
