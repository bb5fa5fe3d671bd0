//! The GPUs that a meta device can stand in for.

use crate::device::gpu::{Arch, Limits};

/// A kind of GPU, with its vendor's figures. Rates are per second, and FLOPs are those of dense GEMMs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Card {
    /// The memory that the driver offers, in bytes.
    pub memory: u64,
    /// The memory's bandwidth.
    pub bytes_per_s: f64,
    /// The peak FLOPs in bf16.
    pub bf16_flops: f64,
    /// The peak FLOPs in FP8.
    pub fp8_flops: f64,
    /// The share of the bf16 peak that the portable kernels of attention and the experts reach. Ours were timed on an
    /// H100. The other shares follow FlashAttention-2, which also multiplies with `mma.sync`, and AMD's are guesses.
    pub(crate) portable_share: f64,
    pub(crate) limits: Limits,
}

impl Card {
    /// NVIDIA's A100 SXM with 80 GB. It has no FP8 tensor cores.
    pub const A100: Self = Self {
        memory: 81_000 << 20,
        bytes_per_s: 2.039e12,
        bf16_flops: 312e12,
        fp8_flops: 312e12,
        portable_share: 0.5,
        limits: Limits { sms: 108, shared_bytes: 163 << 10, arch: Arch::Sm80, fp8: false, ..Limits::H100 },
    };
    /// NVIDIA's H100 SXM.
    pub const H100: Self = Self {
        memory: 81_000 << 20,
        bytes_per_s: 3.35e12,
        bf16_flops: 989e12,
        fp8_flops: 1979e12,
        portable_share: 0.3,
        limits: Limits::H100,
    };
    /// NVIDIA's H200 SXM.
    pub const H200: Self = Self { memory: 139 << 30, bytes_per_s: 4.8e12, ..Self::H100 };
    /// NVIDIA's B200.
    pub const B200: Self = Self {
        memory: 178 << 30,
        bytes_per_s: 7.7e12,
        bf16_flops: 2250e12,
        fp8_flops: 4500e12,
        portable_share: 0.14,
        limits: Limits { sms: 148, arch: Arch::Sm80, mxfp8: true, ..Limits::H100 },
    };
    /// AMD's MI300X.
    pub const MI300X: Self = Self {
        memory: 191 << 30,
        bytes_per_s: 5.3e12,
        bf16_flops: 1307e12,
        fp8_flops: 2615e12,
        portable_share: 0.2,
        limits: Limits::MI300X,
    };
    /// AMD's MI355X.
    pub const MI355X: Self = Self {
        memory: 287 << 30,
        bytes_per_s: 8e12,
        bf16_flops: 2517e12,
        fp8_flops: 5033e12,
        portable_share: 0.2,
        limits: Limits::MI355X,
    };
}
