//! Which head sizes fit in a GPU's shared memory.

use super::{Case, Layer, USUAL};
use crate::device::gpu::Limits;
use crate::device::meta::Meta;
use crate::ops::{DeltaInputs, MAX_HEAD_DIM, MAX_VALUE_DIM, Sequences};
use crate::testing::positions;
use crate::{DType, Device, Result, Tensor};

/// Whether the case is too large for the device. If so, it checks that the device says so.
pub(super) fn is_duly_refused(device: &Device, case: &Case) -> bool {
    let refused = is_refused(case.layer, case.dims[0], device.limits());
    if refused {
        assert_refused(run(&device.to_meta(), case.layer, case.dims));
    }
    refused
}

/// Whether the heads are too large for the GPU: KDA keeps a chunk's gates in shared memory.
fn is_refused(layer: Layer, key_dim: usize, limits: Limits) -> bool {
    layer == Layer::Kda && key_dim > 144 && limits.shared_bytes <= 99 << 10
}

fn assert_refused(result: Result<()>) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains("bytes of shared memory") && message.contains("use smaller heads"), "{message}");
}

/// Runs one head, forward and backward, over a sequence that is cut into segments.
fn run(meta: &Device, layer: Layer, dims: [usize; 2]) -> Result<()> {
    const LENGTH: usize = 1024;
    let rule = Case { layer, heads: [1, 1], dims, beta: 0.0..2.0, ..USUAL }.rule();
    let tensor = |dtype, cols| Tensor::empty(meta, dtype, LENGTH, cols);
    let inputs = || -> Result<_> {
        let [q, k, v] = [dims[0], dims[0], dims[1]].map(|cols| tensor(DType::Bf16, cols));
        let [g, beta] = [if layer == Layer::Kda { dims[0] } else { 1 }, 1].map(|cols| tensor(DType::F32, cols));
        Ok(DeltaInputs { q: q?, k: k?, v: v?, g: g?, beta: beta?, skip: None })
    };
    let grads = inputs()?;
    let inputs = inputs()?;
    let sequences = Sequences::new(meta, LENGTH, &positions(&[LENGTH]))?;
    let (o, saved) = rule.forward(&inputs, &sequences)?;
    rule.backward(&inputs, &sequences, &saved, &o, &grads)
}

#[test]
fn every_size_fits_a_gpu_with_less_shared_memory_or_is_refused() {
    let sizes = || (16..=MAX_HEAD_DIM).step_by(16);
    for limits in [Limits::MI300X, Limits::MI355X, Limits::H100.with_99_kib()] {
        let meta = Device::Meta(Meta::new(limits));
        for dims in sizes()
            .flat_map(|keys| sizes().chain([MAX_VALUE_DIM - 16, MAX_VALUE_DIM]).map(move |values| [keys, values]))
        {
            for layer in [Layer::Gdn, Layer::Kda, Layer::Mamba2] {
                match run(&meta, layer, dims) {
                    result if is_refused(layer, dims[0], limits) => assert_refused(result),
                    result => result.unwrap_or_else(|error| panic!("{dims:?}: {error}")),
                }
            }
        }
    }
}
