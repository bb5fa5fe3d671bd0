//! The meta device's cost model: how long a GPU would have taken. The constants are fitted to one H100, and other cards
//! scale by their peaks.

use super::Card;
use crate::device::gpu::Arch;

/// The fractions of the vendor's peak bandwidth and FLOPs that kernels reach.
const BANDWIDTH: f64 = 0.85;
const LIBRARY_BF16: f64 = 0.76;
const LIBRARY_FP8: f64 = 0.69;
const HOPPER_TIER: f64 = 0.72;
const HOPPER_FP8: f64 = 0.65;
/// The fraction of the time to write a GEMM's output that its main loop does not hide.
const EXPOSED_WRITES: f64 = 0.35;
const EXPOSED_FUSED_WRITES: f64 = 0.8;

/// The launch overhead of any kernel, and of a library GEMM, on the device and on the host. The host's only
/// matters for short launches, so it is that of a launch in a replayed CUDA graph.
const KERNEL: Overhead = Overhead { device_s: 3.2e-6, host_s: 2e-6 };
const LIBRARY_GEMM: Overhead = Overhead { device_s: 6e-6, host_s: 4e-6 };
/// The seconds for which the device idles after each synchronization with the host.
const ROUND_TRIP_S: f64 = 40e-6;

struct Overhead {
    device_s: f64,
    host_s: f64,
}

/// The time and memory that a meta device's work would have taken so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Usage {
    /// The seconds that kernels would have run for.
    pub busy_s: f64,
    /// The seconds that the device would have waited for collectives.
    pub waiting_s: f64,
    /// The seconds that the host would have taken to launch the kernels, which it does while they run.
    pub host_s: f64,
    /// The number of kernel launches.
    pub launches: u64,
    /// The bytes of the tensors that are alive.
    pub live_bytes: u64,
}

/// Which kernel runs a GEMM.
#[derive(Clone, Copy)]
pub(crate) enum GemmKernel {
    /// cuBLASLt or hipBLASLt.
    Library,
    /// One of our own kernels: Hopper's or the portable one, whichever the card runs.
    Own,
    /// One of our Hopper kernels, with a fused epilogue.
    Fused,
}

/// An op's cost, for ops that do more than read or write each of their tensors once.
#[derive(Clone, Copy)]
pub(crate) enum Cost {
    /// This many bytes of memory traffic.
    Bytes(usize),
    Gemm {
        kernel: GemmKernel,
        fp8: bool,
        flops: f64,
        read: usize,
        written: usize,
    },
}

pub(super) struct Clock {
    card: Card,
    pub usage: Usage,
    /// Whether the op that is running has stated its cost.
    pub is_stated: bool,
}

impl Clock {
    pub fn new(card: Card) -> Self {
        Self { card, usage: Usage::default(), is_stated: false }
    }

    /// Charges a launch's overhead and, unless the op has stated its cost, `bytes` of memory traffic.
    pub fn launch(&mut self, bytes: usize) {
        self.start(KERNEL);
        if !self.is_stated {
            self.spend(Cost::Bytes(bytes));
        }
    }

    pub fn spend(&mut self, cost: Cost) {
        let Card { bytes_per_s, bf16_flops, fp8_flops, portable_share, limits, .. } = self.card;
        let moving = |bytes: usize| bytes as f64 / (BANDWIDTH * bytes_per_s);
        self.usage.busy_s += match cost {
            Cost::Bytes(bytes) => moving(bytes),
            Cost::Gemm { kernel, fp8, flops, read, written } => {
                let rate = match kernel {
                    GemmKernel::Library if fp8 => LIBRARY_FP8 * fp8_flops,
                    GemmKernel::Library => LIBRARY_BF16 * bf16_flops,
                    _ if fp8 => HOPPER_FP8 * fp8_flops,
                    GemmKernel::Own | GemmKernel::Fused => {
                        bf16_flops * if limits.arch == Arch::Sm90 { HOPPER_TIER } else { portable_share }
                    }
                };
                if matches!(kernel, GemmKernel::Library) {
                    self.start(LIBRARY_GEMM);
                }
                let exposed = if matches!(kernel, GemmKernel::Fused) { EXPOSED_FUSED_WRITES } else { EXPOSED_WRITES };
                (flops / rate + exposed * moving(written)).max(moving(read.saturating_add(written)))
            }
        };
    }

    pub fn round_trip(&mut self) {
        self.usage.busy_s += ROUND_TRIP_S;
    }

    fn start(&mut self, Overhead { device_s, host_s }: Overhead) {
        self.usage.busy_s += device_s;
        self.usage.host_s += host_s;
        self.usage.launches += 1;
    }
}
