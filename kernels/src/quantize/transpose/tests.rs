use super::{len, transpose_bytes};
use crate::testing::Random;
use crate::{DType, Device, Result, Tensor};

/// More matrices than one launch takes, with sides below, at and above a square's.
const SHAPES: [[usize; 2]; 10] =
    [[16, 16], [144, 48], [16, 272], [128, 128], [400, 144], [32, 16], [16, 32], [48, 144], [272, 16], [80, 112]];
/// The number of bytes after the last matrix, which must stay as they are.
const TAIL: usize = 256;

fn each_matrix_is_transposed_in_its_place(device: &Device) -> Result<()> {
    let mut random = Random::default();
    let bytes = Vec::from_iter((0..len(&SHAPES) + TAIL).map(|_| random.uniform(&(1.0..256.0)) as u8));
    let from = Tensor::empty(device, DType::U8, 1, bytes.len())?;
    let to = Tensor::zeros(device, DType::U8, 1, bytes.len())?;
    from.write_raw(&bytes)?;
    transpose_bytes(&SHAPES, &from, &to)?;
    let mut want = vec![0; bytes.len()];
    for (index, [rows, cols]) in SHAPES.into_iter().enumerate() {
        let start = len(&SHAPES[..index]);
        for (row, col) in (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col))) {
            want[start + col * rows + row] = bytes[start + row * cols + col];
        }
    }
    assert!(to.read_raw::<u8>()? == want);
    Ok(())
}

#[test]
fn cpu_each_matrix_is_transposed_in_its_place() -> Result<()> {
    each_matrix_is_transposed_in_its_place(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_bf16_each_matrix_is_transposed_in_its_place() -> Result<()> {
    each_matrix_is_transposed_in_its_place(&Device::gpu(0)?)
}

crate::testing::waves::on_wide_waves!(each_matrix_is_transposed_in_its_place);
