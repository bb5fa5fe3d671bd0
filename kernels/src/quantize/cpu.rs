use rayon::prelude::*;

use super::element::{Scale, amax};
use super::{BLOCK, Encoding, Fp8Matrix, Pass};
use crate::device::cpu::{TASK_LEN, read};
use crate::{DType, Result, Tensor};

pub(super) fn run(pass: Pass) -> Result<()> {
    let stored = pass.x.stored()?;
    let input = read(&stored)?;
    let [rows, cols] = stored.shape();
    let x = input.matrix();
    if let Some(plain) = pass.copies[0] {
        write(pass, plain, |row, col| if row < rows && col < cols { x.row(row)[col] } else { 0.0 })?;
    }
    if let Some(transposed) = pass.copies[1] {
        write(pass, transposed, |col, row| if row < rows { x.row(row)[col] } else { 0.0 })?;
    }
    let Some(seen) = pass.seen else { return Ok(()) };
    let of_rows = (0..rows).map(|row| amax(x.row(row).iter().copied()));
    seen.write_f32(&[amax(of_rows.chain(seen.to_f32()?))])
}

pub(super) fn decode(bytes: &Tensor, encoding: &Encoding) -> Result<Tensor> {
    let [rows, cols] = bytes.shape();
    let mut values = Vec::with_capacity(bytes.len());
    let (common, of_blocks) = if encoding.is_by_blocks() {
        (0.0, encoding.scales.read_raw()?)
    } else {
        (encoding.scales.to_f32()?[0], Vec::new())
    };
    for (row, bytes) in bytes.read_raw::<u8>()?.chunks(cols.max(1)).enumerate() {
        for (block, bytes) in bytes.chunks(BLOCK).enumerate() {
            let scale =
                encoding.blocks.map_or(common, |layout| Scale(of_blocks[layout.place(cols, row, block)]).value());
            values.extend(bytes.iter().map(|&byte| encoding.element.decode(byte, scale)));
        }
    }
    Tensor::from_f32(bytes.device(), DType::Bf16, rows, cols, &values)
}

/// Fills `copy`, given the value that belongs in each of its rows and columns.
fn write(pass: Pass, copy: &Fp8Matrix, value: impl Fn(usize, usize) -> f32 + Sync) -> Result<()> {
    let element = pass.element;
    let [rows, cols] = copy.values.shape();
    let expected = pass.expected.map(Tensor::to_f32).transpose()?;
    let common = element.scale(amax(expected.into_iter().flatten()));
    let mut bytes = vec![0; rows * cols];
    let mut scales = vec![0; rows * cols.div_ceil(BLOCK)];
    let lines = bytes.par_chunks_mut(cols).zip(scales.par_chunks_mut(cols.div_ceil(BLOCK))).enumerate();
    lines.with_min_len(TASK_LEN.div_ceil(cols)).for_each(|(row, (bytes, scales))| {
        for (block, (bytes, stored)) in bytes.chunks_mut(BLOCK).zip(scales).enumerate() {
            let values = (block * BLOCK..).take(bytes.len()).map(|col| value(row, col));
            let scale = if pass.by_blocks { element.scale(amax(values.clone())) } else { common };
            bytes.iter_mut().zip(values).for_each(|(byte, x)| *byte = element.encode(x, scale));
            *stored = scale.0;
        }
    });
    let Some(encoding) = &copy.encoding else {
        let blocks = bytes.chunks(cols).flat_map(|row| row.chunks(BLOCK)).zip(scales.into_iter().map(Scale));
        let values = blocks.flat_map(|(bytes, scale)| bytes.iter().map(move |&b| element.decode(b, scale.value())));
        return copy.values.write_f32(&values.collect::<Vec<_>>());
    };
    // The copy may be a view of some columns.
    bytes.chunks(cols).enumerate().try_for_each(|(row, bytes)| copy.values.rows(row..row + 1)?.write_raw(bytes))?;
    let Some(layout) = encoding.blocks else { return encoding.scales.write_f32(&[common.value()]) };
    let place = |index| layout.place(cols, index / (cols / BLOCK), index % (cols / BLOCK));
    encoding
        .scales
        .with_bytes_mut(|stored| scales.iter().enumerate().for_each(|(index, &scale)| stored[place(index)] = scale))
}
