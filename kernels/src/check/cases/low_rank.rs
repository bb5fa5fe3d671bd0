//! LoRA's merge of a weight.

use crate::check::random::Random;
use crate::ops::LowRank;
use crate::{Device, Result, Tensor};

pub(super) fn merge(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let update = LowRank { up: random.bf16(80, 32)?, down: random.bf16(32, 272)?, scale: 0.75 };
    let [up, down] = update.scaled_factors()?;
    Ok(vec![update.added_to(&random.bf16(80, 272)?)?, up, down])
}
