//! The losses of distillation.

use super::{TOKENS, gradient_of, ids};
use crate::check::head::Head;
use crate::check::random::Random;
use crate::gemm::{Gemm, TeacherLoss};
use crate::ops::{self, CrossEntropy, KlDivergence};
use crate::{DType, Device, Result, Tensor, padded};

pub(super) fn losses(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let op = CrossEntropy { weight: 0.25, z_loss: 0.01, ..CrossEntropy::new(600, Some(0.5)) };
    let [x, teacher_x] = [random.bf16(TOKENS, 48)?, random.bf16(TOKENS, 48)?];
    let [weight, teacher_weight] = [random.weight(padded(op.vocab), 48)?, random.weight(padded(op.vocab), 48)?];
    let dx = Tensor::zeros(device, DType::Bf16, TOKENS, 48)?;
    let dweight = gradient_of(&weight)?;
    let targets = Tensor::from_i32(device, &ids(op.vocab))?;
    let zeros = |terms| Tensor::zeros(device, DType::F32, 1, terms);
    let [total, divergence, distance] = [zeros(op.terms())?, zeros(1)?, zeros(1)?];
    let teacher = TeacherLoss {
        divergence: KlDivergence { shared: 590, temperature: 2.0, gradient_scale: 0.375 },
        logits: Gemm::forward(&teacher_x, &teacher_weight),
        total: &divergence,
    };
    Head { x: &x, weight: &weight, dx: &dx, dweight: &dweight }.run(op, &targets, &total, Some(teacher))?;
    let dy = ops::distance(&x, &teacher_x, &targets, 0.5, &distance)?;
    Ok(vec![dx, dweight, total, divergence, dy, distance])
}
