//! LoRA's merge of a weight, and the backward of its B.

use crate::check::random::Random;
use crate::gemm::Gemm;
use crate::ops::{LowRank, UpGrad};
use crate::{DType, Device, Result, Tensor};

pub(super) fn merge(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let update = LowRank { up: random.bf16(80, 32)?, down: random.bf16(32, 272)?, scale: 0.75 };
    let [up, down] = update.scaled_factors()?;
    Ok(vec![update.added_to(&random.bf16(80, 272)?)?, up, down])
}

/// Two strips of columns and three bands of tokens, each with a partial square at its end.
pub(super) fn up_grad(device: &Device) -> Result<Vec<Tensor>> {
    const COLUMNS: usize = 656;
    let mut random = Random::new(device);
    let dy = &random.bf16(super::TOKENS, COLUMNS + 16)?.columns(16..COLUMNS + 16)?;
    let up = &random.bf16(COLUMNS, 16)?;
    let projected = &random.bf16(super::TOKENS, 16)?;
    let dprojected = random.bf16(super::TOKENS, 16)?;
    let dup = Tensor::zeros(device, DType::F32, COLUMNS, 16)?;
    if UpGrad::is_available(device, 16) {
        UpGrad { dy, up, projected, scale: 1.0 }.add_to(&dprojected, &dup)?;
    } else {
        Gemm::input_grad(dy, up).add_to(&dprojected)?;
        Gemm::weight_grad(dy, projected).add_to(&dup)?;
    }
    Ok(vec![dprojected, dup])
}
