use super::{ELEMENT, Packing, Sharing, Stretch};
use crate::quantize::element::{Scale, amax};
use crate::{Result, Tensor};

pub(super) fn measure(packing: Packing, own: Stretch, scales: &Tensor) -> Result<()> {
    let values = own.values.to_f32()?;
    scales.with_bytes_mut(|scales| {
        for (place, x) in own.range().zip(values) {
            let scale = &mut scales[packing.scale_index(place)];
            *scale = ELEMENT.scale(amax([x])).0.max(*scale);
        }
    })
}

pub(super) fn encode(packing: Packing, own: Stretch, scales: &Tensor, elements: &Tensor) -> Result<()> {
    let element = packing.element(scales.device());
    let (scales, values) = (read(packing, scales)?, own.range().zip(own.values.to_f32()?));
    let bytes = values.map(|(place, x)| element.encode(x, scales[packing.scale_index(place)]));
    elements.write_raw(&bytes.collect::<Vec<_>>())
}

pub(super) fn decode(packing: Packing, elements: &Tensor, scales: &Tensor, values: &Tensor) -> Result<()> {
    let element = packing.element(scales.device());
    let (scales, bytes) = (read(packing, scales)?, elements.read_raw::<u8>()?.into_iter().enumerate());
    let decoded = bytes.map(|(place, byte)| element.decode(byte, scales[packing.scale_index(place)].value()));
    values.write_f32(&decoded.collect::<Vec<_>>())
}

fn read(packing: Packing, scales: &Tensor) -> Result<Vec<Scale>> {
    if packing.sharing == Sharing::Whole {
        return Ok(vec![packing.element(scales.device()).scale(amax(scales.to_f32()?))]);
    }
    Ok(scales.read_raw()?.into_iter().map(Scale).collect())
}
