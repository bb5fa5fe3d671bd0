//! Packing on the CPU.

use half::bf16;

use super::{ELEMENT, MatrixShard, Packing, Sharing};
use crate::quantize::element::{Scale, amax};
use crate::{Result, Tensor};

pub(super) fn measure(packing: Packing, own: MatrixShard, scales: &Tensor) -> Result<()> {
    let values = rounded(own)?;
    scales.with_bytes_mut(|scales| {
        for (place, x) in own.range().zip(values) {
            let scale = &mut scales[packing.scale_index(place)];
            *scale = ELEMENT.scale(amax([x])).0.max(*scale);
        }
    })
}

pub(super) fn encode(packing: Packing, own: MatrixShard, scales: &Tensor, elements: &Tensor) -> Result<()> {
    let scales = read(packing, scales)?;
    let bytes = own.range().zip(rounded(own)?).map(|(place, x)| ELEMENT.encode(x, scales[packing.scale_index(place)]));
    elements.write_raw(&bytes.collect::<Vec<_>>())
}

pub(super) fn decode(packing: Packing, elements: &Tensor, scales: &Tensor, values: &Tensor) -> Result<()> {
    let element = packing.element(scales.device());
    let scales = read(packing, scales)?;
    let bytes = elements.read_raw::<u8>()?.into_iter().enumerate();
    let decoded = bytes.map(|(place, byte)| element.decode(byte, scales[packing.scale_index(place)].value()));
    values.write_f32(&decoded.collect::<Vec<_>>())
}

fn rounded(own: MatrixShard) -> Result<Vec<f32>> {
    Ok(own.values.to_f32()?.into_iter().map(|x| bf16::from_f32(x).to_f32()).collect())
}

fn read(packing: Packing, scales: &Tensor) -> Result<Vec<Scale>> {
    if packing.sharing == Sharing::Whole {
        // A power of two's exponent field is its E8M0 byte.
        return Ok(vec![Scale((scales.to_f32()?[0].to_bits() >> 23) as u8)]);
    }
    Ok(scales.read_raw()?.into_iter().map(Scale).collect())
}
