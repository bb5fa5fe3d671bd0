use super::{KlDivergence, KlInputs};
use crate::device::cpu::scalar::exp;
use crate::device::cpu::{add_to, read, sum_rows};
use crate::{Result, Tensor};

pub(super) fn run(op: &KlDivergence, inputs: &KlInputs, total: &Tensor) -> Result<()> {
    let [first, vocab] = inputs.classes;
    let teacher = read(inputs.teacher_logits)?;
    let student_lse = over_shards(inputs.lse[0])?;
    let teacher_lse = over_shards(inputs.lse[1])?;
    let targets = inputs.targets.to_i32()?;
    let softmax = inputs.softmax.to_f32()?;
    let at_targets = inputs.at_targets.map(Tensor::to_f32).transpose()?;
    let softening = op.temperature.recip();
    let scale = op.gradient_scale * op.temperature;
    let sum = sum_rows(
        inputs.logits.shape(),
        [inputs.logits],
        1,
        #[inline(always)]
        |token, [row], sum| {
            let Ok(target) = usize::try_from(targets[token]) else { return row.fill(0.0) };
            let [lse, factor] = softmax.as_chunks().0[token];
            let at_target = at_targets.as_ref().map_or(0.0, |values| values[token]);
            let (logits, padding) = row.split_at_mut(vocab);
            let mut divergence = 0.0;
            for (class, (logit, teacher_logit)) in logits.iter_mut().zip(teacher.row(token)).enumerate() {
                let log_student = softening * *logit - student_lse[token];
                let log_teacher = softening * teacher_logit - teacher_lse[token];
                *logit = if first + class == target { at_target } else { factor * exp(*logit - lse) };
                if class < op.shared {
                    let probability = exp(log_teacher);
                    divergence += f64::from(probability * (log_teacher - log_student));
                    *logit += scale * (exp(log_student) - probability);
                }
            }
            padding.fill(0.0);
            sum[0] += op.temperature.powi(2) * divergence as f32;
        },
    )?;
    add_to(total, sum)
}

/// Each token's log-sum-exp over the whole vocabulary, from those of its shards.
fn over_shards(lse: &Tensor) -> Result<Vec<f32>> {
    let values = lse.to_f32()?;
    let merged = |token: usize| {
        let shards = || values[token..].iter().step_by(lse.width()).copied().map(f64::from);
        let top = shards().fold(f64::MIN, f64::max);
        (top + shards().map(|lse| (lse - top).exp()).sum::<f64>().ln()) as f32
    };
    Ok((0..lse.width()).map(merged).collect())
}
