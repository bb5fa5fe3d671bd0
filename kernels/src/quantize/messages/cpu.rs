use super::{BLOCK, Format};
use crate::device::cpu::{fill_rows, read};
use crate::quantize::element::{Scale, amax};
use crate::{Result, Tensor};

impl Format {
    /// The number of elements that share a scale.
    fn block(self) -> usize {
        if self.by_blocks { BLOCK } else { self.width.max(1) }
    }
}

pub(super) fn encode(
    format: Format,
    x: &Tensor,
    expected: Option<&Tensor>,
    seen: Option<&Tensor>,
    target: &Tensor,
) -> Result<()> {
    let element = format.element;
    let expected = expected.map(Tensor::to_f32).transpose()?.map(amax);
    let x = read(x)?;
    let mut bytes = vec![0_u8; target.len()];
    let mut largest = 0.0;
    for (row, bytes) in bytes.chunks_mut(format.row_bytes()).enumerate() {
        let (elements, scales) = bytes.split_at_mut(format.width);
        let blocks = x.row(row).chunks(format.block()).zip(elements.chunks_mut(format.block()));
        for ((values, elements), stored) in blocks.zip(scales) {
            let own = amax(values.iter().copied());
            let scale = element.scale(expected.unwrap_or(own));
            elements.iter_mut().zip(values).for_each(|(byte, &value)| *byte = element.encode(value, scale));
            *stored = scale.0;
            largest = own.max(largest);
        }
    }
    target.write_raw(&bytes)?;
    seen.map_or(Ok(()), |seen| seen.write_f32(&[amax([largest, seen.to_f32()?[0]])]))
}

pub(super) fn decode(format: Format, bytes: &Tensor, x: &Tensor) -> Result<()> {
    let bytes = bytes.read_raw::<u8>()?;
    fill_rows([x], |row, [values]| {
        let (elements, scales) = bytes[row * format.row_bytes()..].split_at(format.width);
        for (col, (value, &byte)) in values.iter_mut().zip(elements).enumerate() {
            *value = format.element.decode(byte, Scale(scales[col / format.block()]).value());
        }
    })
}
