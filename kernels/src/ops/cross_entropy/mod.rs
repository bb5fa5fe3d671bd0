//! The cross-entropy, the z-loss and their gradient: in one pass over the logits, or in two if the vocabulary is sharded.

mod cpu;
mod gpu;
#[cfg(test)]
pub(crate) mod tests;

pub(crate) use self::gpu::HEADER;
use crate::device::meta::Cost;
use crate::validate::Check;
use crate::{DType, Result, Tensor, padded};

/// Softmax cross-entropy over the first `vocab` columns of logits `[tokens, padded(vocab)]`.
///
/// A token's objective is `weight × cross-entropy + z_loss × lse²`, where lse is its logits' log-sum-exp.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy {
    /// The number of classes, without padding.
    pub vocab: usize,
    /// If given, the logits are overwritten with the gradient of this multiple of the summed objective.
    pub gradient_scale: Option<f32>,
    /// The cross-entropy's weight in the gradient. The reported loss is not weighted.
    pub weight: f32,
    /// The coefficient of the z-loss.
    pub z_loss: f32,
}

/// A shard of a vocabulary: its first class, and the log-sum-exps of all shards.
#[derive(Clone, Copy)]
struct Part<'a> {
    first: usize,
    lse: &'a Tensor,
}

/// The largest vocabulary, so that a class's number, and its distance from any target, fit an `int`.
const MAX_CLASSES: usize = 1 << 30;

impl CrossEntropy {
    /// The cross-entropy alone.
    pub fn new(vocab: usize, gradient_scale: Option<f32>) -> Self {
        Self { vocab, gradient_scale, weight: 1.0, z_loss: 0.0 }
    }

    /// The number of elements in a `total`: the cross-entropy, and then the z-loss if there is one.
    pub fn terms(&self) -> usize {
        1 + usize::from(self.z_loss != 0.0)
    }

    /// Adds each [term](Self::terms) of the loss, summed over the counted tokens, to its element of `total`.
    ///
    /// `targets` is I32 `[tokens, 1]`. A target outside the vocabulary, such as −1, is not counted: it has no loss,
    /// and its row's gradient is zero.
    pub fn run(&self, logits: &Tensor, targets: &Tensor, total: &Tensor) -> Result<()> {
        self.apply(logits, None, targets, total, None)
    }

    /// Sets `lse`, dense f32 `[1, tokens]`, to each row's log-sum-exp.
    pub fn lse(&self, logits: &Tensor, lse: &Tensor) -> Result<()> {
        self.scaled_lse(logits, 1.0, lse)
    }

    /// As [`Self::lse`], of the logits times a positive `factor`.
    pub(crate) fn scaled_lse(&self, logits: &Tensor, factor: f32, lse: &Tensor) -> Result<()> {
        self.check(logits)?.dense("lse", lse, DType::F32, [1, logits.height()])?;
        let run = if logits.device().is_cpu() { cpu::lse } else { gpu::lse };
        run(self, logits, factor, lse)
    }

    /// As [`Self::run`], for the classes `first..first + vocab` of a larger vocabulary. `lse` is dense f32
    /// `[parts, tokens]`: the [`Self::lse`] of every part, this one included.
    ///
    /// Only a negative target is not counted. A token's loss is added by the part that holds its target.
    pub fn run_part(
        &self,
        logits: &Tensor,
        first: usize,
        lse: &Tensor,
        targets: &Tensor,
        total: &Tensor,
    ) -> Result<()> {
        self.apply(logits, Some(Part { first, lse }), targets, total, None)
    }

    /// As [`Self::run`], or as [`Self::run_part`] if there is a `part`, but the logits stay and may have more padding.
    ///
    /// It writes only the gradient's entry at each row's target, to `at_targets`. It returns f32 `[tokens, 2]`: each
    /// row's log-sum-exp and a factor, with which its other entries are `factor × exp(logit − lse)`.
    pub(crate) fn run_without_gradient(
        &self,
        logits: &Tensor,
        part: Option<(usize, &Tensor)>,
        targets: &Tensor,
        total: &Tensor,
        at_targets: &Tensor,
    ) -> Result<Tensor> {
        Check::new("cross_entropy", logits).dense("at_targets", at_targets, DType::F32, [logits.height(), 1])?;
        let softmax = Tensor::empty(logits.device(), DType::F32, logits.height(), 2)?;
        let part = part.map(|(first, lse)| Part { first, lse });
        self.apply(&logits.columns(0..padded(self.vocab))?, part, targets, total, Some([&softmax, at_targets]))?;
        Ok(softmax)
    }

    /// Checks the arguments, and runs the kernel. With `deferred` the logits stay, and those two tensors get each
    /// token's log-sum-exp and factor, which are infinity and 0 if it has no loss, and the gradient's entry at its target.
    fn apply(
        &self,
        logits: &Tensor,
        part: Option<Part>,
        targets: &Tensor,
        total: &Tensor,
        deferred: Option<[&Tensor; 2]>,
    ) -> Result<()> {
        let check = self.check(logits)?;
        check.dense("targets", targets, DType::I32, [logits.height(), 1])?.parameter("total", total, self.terms())?;
        if let Some(Part { first, lse }) = part {
            check.that(first < MAX_CLASSES, || format!("a part that starts at class {first} is not supported"))?;
            check.dense("lse", lse, DType::F32, [lse.height().max(1), logits.height()])?;
        }
        // Without a gradient to write, a given log-sum-exp leaves only the targets to read.
        let writes_gradient = deferred.is_none() && self.gradient_scale.is_some();
        let passes = if writes_gradient { 2 } else { usize::from(part.is_none()) };
        let _cost = logits.device().costs(|| Cost::Bytes(passes * logits.bytes()));
        let run = if logits.device().is_cpu() { cpu::run } else { gpu::run };
        run(self, logits, part, targets, total, deferred)
    }

    pub(crate) fn check<'a>(&self, logits: &'a Tensor) -> Result<Check<'a>> {
        let check = Check::new("cross_entropy", logits);
        let vocab = self.vocab;
        check.that((1..MAX_CLASSES).contains(&vocab), || format!("a vocabulary of {vocab} is not supported"))?;
        check.activation("logits", logits, [logits.height(), padded(vocab)])?;
        Ok(check)
    }
}
