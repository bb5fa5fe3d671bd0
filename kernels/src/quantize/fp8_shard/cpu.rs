use half::bf16;

use super::{Fp8Shard, STRIP};
use crate::quantize::Element;
use crate::quantize::element::{Scale, amax};
use crate::{Result, Tensor};

pub(super) fn write(shard: &Fp8Shard, values: &Tensor) -> Result<()> {
    let element = Element::E4M3.on(values.device());
    let values = Vec::from_iter(values.to_f32()?.into_iter().map(|x| bf16::from_f32(x).to_f32()));
    let needed = values.chunks(STRIP).map(|strip| element.scale(amax(strip.iter().copied())).0);
    shard.needed.write_raw(&needed.collect::<Vec<_>>())?;
    let used = shard.used.read_raw::<u8>()?;
    let bytes = values.iter().enumerate().map(|(place, &x)| element.encode(x, Scale(used[place / STRIP])));
    shard.elements.write_raw(&bytes.collect::<Vec<_>>())
}

pub(super) fn measure(shard: &Fp8Shard, edges: &[usize], scales: &Tensor) -> Result<()> {
    let needed = shard.needed.read_raw::<u8>()?;
    let mut values = vec![0.0; scales.len()];
    for (strips, value) in edges.windows(2).zip(values.iter_mut().step_by(Fp8Shard::SCALE_PITCH)) {
        let scale = Scale(needed[strips[0]..strips[1]].iter().copied().max().unwrap_or(0)).value();
        *value = if scale.is_nan() { f32::INFINITY } else { scale };
    }
    scales.write_f32(&values)
}

pub(super) fn rescale(shard: &Fp8Shard, values: &Tensor, edges: &[usize], scales: &Tensor) -> Result<()> {
    let used = shard.used.read_raw::<u8>()?;
    for (strips, scale) in edges.windows(2).zip(scales.to_f32()?.into_iter().step_by(Fp8Shard::SCALE_PITCH)) {
        // A power of two's exponent field is its E8M0 byte.
        let scale = (scale.to_bits() >> 23) as u8;
        if used[strips[0]..strips[1]].iter().any(|&used| used != scale) {
            let range = strips[0] * STRIP..strips[1] * STRIP;
            let matrix = shard.columns(range.clone())?;
            matrix.used.with_bytes_mut(|used| used.fill(scale))?;
            write(&matrix, &values.columns(range)?)?;
        }
    }
    Ok(())
}
