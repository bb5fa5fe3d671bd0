//! The errors of devices and ops.

/// The result of anything that touches a device.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of a device or an op.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An op was given tensors that break its contract: a fault of the calling code.
    #[error("{op}: {fault}")]
    Argument {
        /// The op that refused its arguments.
        op: &'static str,
        /// The argument, what it is and what it must be.
        fault: String,
    },
    /// A library that the GPU needs cannot be loaded.
    #[error("{library} was not found, or is too old: {fix}")]
    MissingLibrary {
        /// The library's file name.
        library: &'static str,
        /// How to install the library.
        fix: &'static str,
    },
    /// The GPU is absent, or cannot run what was asked of it.
    #[error("{0}")]
    Unavailable(String),
    /// The GPU does not compute what the CPU does.
    #[error("{0}")]
    FailedChecks(String),
    /// The GPU has no room for a tensor.
    #[error("out of GPU memory: {requested} more bytes were needed with {held} held, on a card of {total}")]
    OutOfMemory {
        /// Bytes of the allocation that failed.
        requested: u64,
        /// Bytes that this device's tensors held then.
        held: u64,
        /// Bytes on the card, some of which other processes may hold.
        total: u64,
    },
    /// The host has no room for a tensor.
    #[error("out of memory: the host refused {0} more bytes")]
    OutOfHostMemory(u64),
    /// The GPU's compiler rejected a kernel.
    #[error("compiling {program} for {architecture} failed:\n{log}")]
    Compile {
        /// The source file and its options.
        program: String,
        /// The target, such as `sm_90a`.
        architecture: String,
        /// The compiler's output.
        log: String,
    },
    /// A call into the GPU's driver or libraries failed.
    #[error("{call} failed with {status}")]
    Vendor {
        /// The function that was called.
        call: &'static str,
        /// The status that the function returned.
        status: String,
    },
}

impl Error {
    pub(crate) fn argument(op: &'static str, fault: impl Into<String>) -> Self {
        Self::Argument { op, fault: fault.into() }
    }
}
