//! MoE's router: choosing each token's experts, and balancing their load.

mod balance;
mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

pub use self::balance::{Balance, Load, update_expert_bias};
use crate::validate::Check;
use crate::{DType, Error, Result, Tensor, padded};

/// The largest number of experts behind one router.
pub const MAX_EXPERTS: usize = 1024;
/// The largest top-k.
pub const MAX_TOP_K: usize = 32;

/// The function that turns a router's logits into scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scoring {
    /// A softmax over all experts.
    Softmax,
    /// A sigmoid of each logit alone.
    Sigmoid,
}

/// A top-k router. It gives each token the `top_k` experts with the largest keys, where a key is the score plus a bias.
///
/// Ties go to the lower index, among experts and among groups. A NaN beats every number, so it reaches the weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    /// The number of experts, over all ranks.
    pub experts: usize,
    /// Experts per token.
    pub top_k: usize,
    /// The function that turns logits into scores.
    pub scoring: Scoring,
    /// The number of equal groups of consecutive experts. Groups are ranked by the sum of their two largest keys.
    pub groups: usize,
    /// The number of best groups that a token may choose from.
    pub top_groups: usize,
    /// Whether the chosen scores are divided by their sum.
    pub normalize: bool,
    /// The factor on the chosen scores, after any normalization.
    pub scale: f32,
}

/// A router's choices and weights.
#[derive(Clone)]
pub struct Routes {
    /// Each token's experts, the best first, as I32 `[tokens, top_k]`.
    pub choices: Tensor,
    /// The weight of each choice, as f32 `[tokens, top_k]`. The bias has no part in them.
    pub weights: Tensor,
    /// The scores, divided by their sum over all experts, as f32 `[tokens, experts]`.
    pub shares: Tensor,
}

impl Router {
    /// The reason why these options are invalid, if they are.
    pub fn fault(&self) -> Option<String> {
        let Self { experts, top_k, groups, top_groups, .. } = *self;
        if !(1..=MAX_EXPERTS).contains(&experts) {
            return Some(format!("there are {experts} experts, but must be from 1 to {MAX_EXPERTS}"));
        }
        if !experts.is_multiple_of(groups) {
            return Some(format!("{experts} experts cannot form {groups} equal groups"));
        }
        if !(1..=groups).contains(&top_groups) {
            return Some(format!("a token is limited to {top_groups} groups, but must have from 1 to {groups}"));
        }
        let most = MAX_TOP_K.min(experts / groups * top_groups);
        (!(1..=most).contains(&top_k)).then(|| format!("a token takes {top_k} experts, but must take from 1 to {most}"))
    }

    /// Routes the tokens. `logits` are dense f32 `[tokens, padded(experts)]`, and `bias` has an element for each
    /// expert, or a row of them for each token.
    pub fn forward(&self, logits: &Tensor, bias: Option<&Tensor>) -> Result<Routes> {
        let check = self.check("route", logits)?;
        let tokens = logits.height();
        check.dense("logits", logits, DType::F32, [tokens, padded(self.experts)])?;
        let rows = if bias.is_some_and(|bias| bias.shape() == [tokens, self.experts]) { tokens } else { 1 };
        bias.map(|bias| check.parameter("the bias", bias, rows * self.experts)).transpose()?;
        let empty = |dtype, cols| Tensor::empty(logits.device(), dtype, tokens, cols);
        let routes = Routes {
            choices: empty(DType::I32, self.top_k)?,
            weights: empty(DType::F32, self.top_k)?,
            shares: empty(DType::F32, self.experts)?,
        };
        let forward = if logits.device().is_cpu() { cpu::forward } else { gpu::forward };
        forward(self, logits, bias, &routes).map(|()| routes)
    }

    /// Sets `dlogits`, an activation. With `balance`, it includes the gradient of the balancing loss.
    pub fn backward(
        &self,
        logits: &Tensor,
        choices: &Tensor,
        dweights: &Tensor,
        balance: Option<&Balance>,
        dlogits: &Tensor,
    ) -> Result<()> {
        let check = self.check("route_backward", dlogits)?;
        let tokens = logits.height();
        check
            .dense("logits", logits, DType::F32, [tokens, padded(self.experts)])?
            .dense("choices", choices, DType::I32, [tokens, self.top_k])?
            .dense("dweights", dweights, DType::F32, [tokens, self.top_k])?
            .activation("dlogits", dlogits, logits.shape())?;
        if let Some(balance) = balance {
            balance.check(check.dense("owners", balance.owners, DType::I32, [tokens, 1])?, self.experts)?;
        }
        let backward = if logits.device().is_cpu() { cpu::backward } else { gpu::backward };
        backward(self, logits, choices, dweights, balance, dlogits)
    }

    fn check<'a>(&self, op: &'static str, first: &'a Tensor) -> Result<Check<'a>> {
        self.fault().map_or(Ok(Check::new(op, first)), |fault| Err(Error::argument(op, fault)))
    }
}
