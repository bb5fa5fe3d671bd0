use super::Rope;
use crate::device::cpu::{fill_rows, read};
use crate::{Result, Tensor};

pub(super) fn rotate(op: &Rope, sign: f32, source: &Tensor, target: &Tensor) -> Result<()> {
    let source = read(source)?;
    let frequencies = op.frequencies.to_f32()?;
    let positions = op.sequences.positions().to_i32()?;
    let (step, apart) = if op.interleaved { (2, 1) } else { (1, frequencies.len()) };
    fill_rows([target], |token, [row]| {
        row.copy_from_slice(source.row(token));
        for (pair, frequency) in frequencies.iter().enumerate() {
            // The angle is rounded to f32, as it was when published models were trained.
            let (sin, cos) = (positions[token] as f32 * frequency).sin_cos();
            let sin = sign * op.scale * sin;
            let cos = op.scale * cos;
            let first = op.first + step * pair;
            for head in row.chunks_mut(op.stored) {
                let a = head[first];
                let b = head[first + apart];
                (head[first], head[first + apart]) = (a * cos - b * sin, b * cos + a * sin);
            }
        }
    })
}
