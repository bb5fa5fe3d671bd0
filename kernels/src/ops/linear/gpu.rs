//! Plain products go to the vendor's library.

use super::Product;
use crate::Result;
use crate::gpu::records;
use crate::meta::{Cost, Multiplier};

/// What NVIDIA recommends for Hopper and later.
const WORKSPACE_BYTES: usize = 32 << 20;

pub(super) fn product(product: &Product) -> Result<()> {
    let device = product.out.device();
    let workspace = records(device, 1, WORKSPACE_BYTES)?;
    let _cost = device.costs(|| cost(product));
    match device.as_gpu() {
        Some(gpu) if !product.a.is_empty() && !product.b.is_empty() => gpu.multiply(product, &workspace),
        _ => Ok(()),
    }
}

fn cost(&Product { a, b, out, transpose_a, codes, accumulate, .. }: &Product) -> Cost {
    let (depth, [rows, columns]) = (a.shape()[usize::from(!transpose_a)], out.shape());
    Cost::Products {
        by: if codes[0].is_some() { Multiplier::LibraryFp8 } else { Multiplier::LibraryBf16 },
        // A result is made of whole tiles.
        flops: 2.0 * depth as f64 * rows.next_multiple_of(64) as f64 * columns.next_multiple_of(64) as f64,
        read: a.bytes() + b.bytes() + if accumulate { out.bytes() } else { 0 },
        written: out.bytes(),
    }
}
