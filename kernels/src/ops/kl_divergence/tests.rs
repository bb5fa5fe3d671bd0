use super::{KlDivergence, KlInputs};
use crate::ops::{CrossEntropy, copy};
use crate::testing::{Grid, Heads, Tolerance, Trial, grid, on_every_device};
use crate::{DType, Result, Tensor};

const SCALE: f64 = 0.25;

#[derive(Clone, Copy)]
struct Case {
    tokens: usize,
    /// The student's classes in each shard.
    shards: &'static [usize],
    shared: usize,
    temperature: f64,
    /// The divergence's weight. The cross-entropy has the rest.
    weight: f64,
    z_loss: f64,
    /// The middle of the logits' range.
    level: f64,
}

const PLAIN: Case =
    Case { tokens: 11, shards: &[131], shared: 131, temperature: 1.0, weight: 1.0, z_loss: 0.0, level: 0.0 };
const MIXED: Case = Case { temperature: 2.0, weight: 0.75, z_loss: 0.01, ..PLAIN };

const CASES: [(&str, Case); 6] = [
    ("the divergence alone", PLAIN),
    ("every term", MIXED),
    ("logits far below the padding's zeros", Case { level: -100.0, ..MIXED }),
    ("a teacher with fewer classes", Case { shared: 100, ..MIXED }),
    ("a shard with no shared class", Case { shards: &[44, 43, 44], shared: 50, ..MIXED }),
    ("50257 classes", Case { tokens: 5, shards: &[50257], shared: 50257, ..MIXED }),
];

on_every_device!(CASES, matches_twin);

fn log_softmax(logits: &[f64], temperature: f64) -> Vec<f64> {
    let lse = logits.iter().map(|logit| (logit / temperature).exp()).sum::<f64>().ln();
    logits.iter().map(|logit| logit / temperature - lse).collect()
}

/// The summed divergence, and the gradient of the whole objective.
fn twin(case: &Case, student: &Grid, teacher: &Grid, targets: &[i32]) -> (f64, Grid) {
    let &Case { shared, temperature, weight, z_loss, .. } = case;
    let mut divergence = 0.0;
    let mut gradient = grid(student.len(), student[0].len(), |_, _| 0.0);
    for token in (0..student.len()).filter(|&token| targets[token] >= 0) {
        let plain = log_softmax(&student[token], 1.0);
        let lse = student[token][0] - plain[0];
        let [own, wanted] = [student, teacher].map(|logits| log_softmax(&logits[token][..shared], temperature));
        for (class, entry) in gradient[token].iter_mut().enumerate() {
            let one_hot = f64::from(targets[token] == class as i32);
            *entry = SCALE * ((1.0 - weight + 2.0 * z_loss * lse) * plain[class].exp() - (1.0 - weight) * one_hot);
            if class < shared {
                divergence += temperature.powi(2) * wanted[class].exp() * (wanted[class] - own[class]);
                *entry += SCALE * weight * temperature * (own[class].exp() - wanted[class].exp());
            }
        }
    }
    (divergence, gradient)
}

fn matches_twin(t: &mut Trial, case: &Case) -> Result<()> {
    let &Case { tokens, shards, shared, temperature, weight, z_loss, level } = case;
    let vocab: usize = shards.iter().sum();
    let one = Heads::exact(1);
    let mut logits = || -> Result<Vec<_>> {
        shards.iter().map(|&size| t.input(tokens, Heads::padded(1, size), level - 4.0..level + 4.0)).collect()
    };
    let student = logits()?;
    let teacher = logits()?;
    let join =
        |parts: Vec<Grid>| (0..tokens).map(|i| parts.iter().flat_map(|part| part[i].clone()).collect()).collect();
    let [own, wanted] = [&student, &teacher].map(|parts| join(parts.iter().map(|part| part.values.clone()).collect()));
    let targets: Vec<_> =
        (0..tokens).map(|i| if i == 2 { -1 } else { ((vocab - 1 + 37 * i) % vocab) as i32 }).collect();
    let (divergence, gradient) = twin(case, &own, &wanted, &targets);

    let first = |shard: usize| shards[..shard].iter().sum::<usize>();
    let ops = |shard: usize| {
        let plain = CrossEntropy::new(shards[shard], Some(SCALE as f32));
        let divergence = KlDivergence {
            shared: shared.saturating_sub(first(shard)).min(shards[shard]),
            temperature: temperature as f32,
            gradient_scale: (SCALE * weight) as f32,
        };
        (CrossEntropy { weight: 1.0 - weight as f32, z_loss: z_loss as f32, ..plain }, divergence)
    };
    let for_shards = || Tensor::empty(&t.device, DType::F32, shards.len(), tokens);
    let [lse, student_lse, teacher_lse] = [for_shards()?, for_shards()?, for_shards()?];
    for shard in 0..shards.len() {
        let (cross_entropy, op) = ops(shard);
        cross_entropy.lse(&student[shard].tensor, &lse.rows(shard..shard + 1)?)?;
        copy(&op.lse(&student[shard].tensor)?, &student_lse.rows(shard..shard + 1)?)?;
        copy(&op.lse(&teacher[shard].tensor)?, &teacher_lse.rows(shard..shard + 1)?)?;
    }
    let total = t.parameter(1, one, 1.0..2.0)?;
    let targets = &Tensor::from_i32(&t.device, &targets)?;
    for shard in 0..shards.len() {
        let (cross_entropy, op) = ops(shard);
        let logits = &student[shard].tensor;
        let others = Tensor::zeros(&t.device, DType::F32, 1, cross_entropy.terms())?;
        let at_targets = &Tensor::empty(&t.device, DType::F32, tokens, 1)?;
        let part = Some((first(shard), &lse));
        let inputs = KlInputs {
            logits,
            teacher_logits: &teacher[shard].tensor,
            lse: [&student_lse, &teacher_lse],
            targets,
            classes: [first(shard), shards[shard]],
            softmax: &cross_entropy.run_without_gradient(logits, part, targets, &others, at_targets)?,
            at_targets: Some(at_targets),
        };
        op.run(&inputs, &total.tensor)?;
    }
    let want = vec![vec![total[0][0] + divergence]];
    t.check_within(Tolerance::relative(1e-4), "divergence", &total.tensor, one, &want)?;
    let got = student.iter().map(|part| t.download("dlogits", &part.tensor, part.heads)).collect::<Result<_>>()?;
    t.report.compare("dlogits", &join(got), &gradient, t.tolerance(t.dtype));
    Ok(())
}
