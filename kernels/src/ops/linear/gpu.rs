//! Plain products go to the vendor's library.

use super::Product;
use crate::Result;
use crate::device::gpu::{Fp8Scales, Matmul, MatmulInput, records};
use crate::device::meta::{Cost, GemmKernel};

/// What NVIDIA recommends for Hopper and later.
const WORKSPACE_BYTES: usize = 32 << 20;

pub(super) fn product(product: &Product) -> Result<()> {
    let device = product.out.device();
    let workspace = records(device, 1, WORKSPACE_BYTES)?;
    let _cost = device.costs(|| cost(product));
    match device.as_gpu() {
        Some(gpu) if !product.a.is_empty() && !product.b.is_empty() => gpu.matmul(&matmul(product), &workspace),
        _ => Ok(()),
    }
}

fn matmul<'a>(product: &Product<'a>) -> Matmul<'a> {
    let &Product { name, a, transpose_a, b, transpose_b, codes, out, accumulate } = product;
    let [a_fp8, b_fp8] = codes.map(|code| {
        code.map(|code| Fp8Scales { element: code.element, scales: &code.scales, per_block: code.is_by_blocks() })
    });
    let a = MatmulInput { values: a, transposed: transpose_a, fp8: a_fp8 };
    let b = MatmulInput { values: b, transposed: transpose_b, fp8: b_fp8 };
    Matmul { name, a, b, out, accumulate }
}

fn cost(&Product { a, b, out, transpose_a, codes, accumulate, .. }: &Product) -> Cost {
    let (depth, [rows, columns]) = (a.shape()[usize::from(!transpose_a)], out.shape());
    Cost::Gemm {
        kernel: if codes[0].is_some() { GemmKernel::LibraryFp8 } else { GemmKernel::LibraryBf16 },
        // A result is made of whole tiles.
        flops: 2.0 * depth as f64 * rows.next_multiple_of(64) as f64 * columns.next_multiple_of(64) as f64,
        read: a.bytes() + b.bytes() + if accumulate { out.bytes() } else { 0 },
        written: out.bytes(),
    }
}
