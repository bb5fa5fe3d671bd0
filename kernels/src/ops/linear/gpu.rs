//! Plain products go to the vendor's library.

use super::Product;
use crate::Result;
use crate::gpu::records;

/// What NVIDIA recommends for Hopper and later.
const WORKSPACE_BYTES: usize = 32 << 20;

pub(super) fn product(product: &Product) -> Result<()> {
    let device = product.out.device();
    let workspace = records(device, 1, WORKSPACE_BYTES)?;
    match device.as_gpu() {
        Some(gpu) if !product.a.is_empty() && !product.b.is_empty() => gpu.multiply(product, &workspace),
        _ => Ok(()),
    }
}
