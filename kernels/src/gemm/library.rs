//! Dense GEMMs through cuBLASLt or hipBLASLt.

use super::inputs::{Input, Inputs};
use super::{Pass, hopper};
use crate::device::gpu::{Fp8Scales, Matmul, MatmulInput, records};
use crate::device::meta::{Cost, GemmKernel};
use crate::{Result, Tensor, ops};

/// The size of the library's workspace, as NVIDIA recommends for Hopper and later.
pub(super) const WORKSPACE_BYTES: usize = 32 << 20;

/// Sets `out` to the result plus any `addend`, which has its layout and may be `out` itself.
pub(super) fn run(inputs: &Inputs, out: &Tensor, addend: Option<&Tensor>) -> Result<()> {
    let padded_tokens = inputs.a.values.height();
    if inputs.pass == Pass::WeightGrad || padded_tokens == out.height() {
        return matmul(inputs, out, addend);
    }
    // MXFP8 has padded the tokens for the tensor cores.
    let taller = Tensor::empty(out.device(), out.dtype(), padded_tokens, out.width())?;
    matmul(inputs, &taller, None)?;
    let result = taller.rows(0..out.height())?;
    addend.map(|addend| ops::add(addend, &result)).transpose()?;
    ops::copy(&result, out)
}

fn matmul(inputs: &Inputs, out: &Tensor, addend: Option<&Tensor>) -> Result<()> {
    let device = out.device();
    let workspace = records(device, 1, WORKSPACE_BYTES)?;
    let _cost = device.costs(|| Cost::Gemm {
        kernel: GemmKernel::Library,
        fp8: inputs.is_fp8(),
        // A result is made of whole tiles.
        flops: 2.0
            * device.gemm_slowdown()
            * inputs.k as f64
            * inputs.m.next_multiple_of(64) as f64
            * inputs.n.next_multiple_of(64) as f64,
        read: inputs.bytes() + addend.map_or(0, Tensor::bytes),
        written: out.bytes(),
    });
    let Some(gpu) = device.as_gpu() else { return Ok(()) };
    let name = inputs.pass.name();
    let [a, b] = [&inputs.a, &inputs.b].map(matmul_input);
    let addend = addend.map(|addend| (1.0, addend));
    let fast_accumulation = inputs.is_fp8() && hopper::takes(inputs) && !hopper::promotes(inputs);
    gpu.matmul(&Matmul { name, a, b, out, alpha: 1.0, addend, count: 1, fast_accumulation }, &workspace)
}

fn matmul_input(input: &Input) -> MatmulInput<'_> {
    let fp8 = input.encoding.as_ref().map(|encoding| Fp8Scales {
        element: encoding.element,
        scales: &encoding.scales,
        per_block: encoding.is_by_blocks(),
    });
    MatmulInput { values: &input.values, transposed: input.transposed, fp8 }
}
