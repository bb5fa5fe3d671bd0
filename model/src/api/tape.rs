//! The tape on which a user's sublayer or context exchange runs its ops.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use primus_rt_collectives::{Axis, Layout};
use primus_rt_kernels::{self as kernels, ops, padded};

use super::error::Public;
use super::{Error, Group, Linear, Norm, Parameter, Result, Tensor, Tokens};
use crate::autograd::{self, Ctx};
use crate::nn::{Rope, TokenInfo};
use crate::spec::RopeSpec;

/// The indices of the [`Parameter`]s that a forward has read, and that its backward has given no gradient yet.
pub(super) type MissingGradients = Rc<RefCell<BTreeSet<usize>>>;

/// A layer's mixer or MLP, run as `x += sublayer(norm(x))`. `model.pattern` and `model.mlp` name it.
pub trait Sublayer: Send + Sync {
    /// Maps this rank's tokens, `[tokens, hidden]`, to the update that is added to the residual stream.
    ///
    /// The tape supplies the backward. Recompute calls this again, so it must be a function of its inputs alone.
    fn forward(&self, t: &mut Tape, x: Var) -> Result<Var>;

    /// Refuses a layout that the sublayer cannot run in, such as context parallelism for a mixer that cannot cross
    /// ranks.
    fn check_layout(&self, _layout: Layout) -> Result<()> {
        Ok(())
    }

    /// The forward's mean multiply-adds per token, besides the GEMMs with weight matrices. It balances pipeline stages,
    /// and counts in `mfu`.
    fn mixing_cost(&self, _seq_len: usize) -> f64 {
        0.0
    }
}

/// An activation `[tokens, channels]` on a [`Tape`].
///
/// Exactly one op must read each, which is why ops take it by value. For two readers, [fork](Tape::fork) it.
#[must_use = "an op must read it, or it gets no gradient"]
pub struct Var(pub(super) autograd::Var);

impl Var {
    /// The activation's values. Other ops may have saved them, so do not change them.
    pub fn value(&self) -> Tensor {
        Tensor(self.0.value.clone())
    }

    /// Splits the channels into parts of these [stored](super::Width::stored) widths, without copying.
    pub fn split<const N: usize>(self, widths: [usize; N]) -> Result<[Self; N]> {
        self.0.split(widths).map(|parts| parts.map(Self)).public()
    }

    pub(super) fn expect_shape(self, shape: [usize; 2], maker: &str) -> Result<Self> {
        let given = self.0.value.shape();
        if given == shape {
            Ok(self)
        } else {
            Err(Error::failed(format!("{maker} must return {shape:?}, not {given:?}")))
        }
    }
}

/// An elementwise activation function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `z σ(z)`.
    Silu,
    /// GELU in its tanh form.
    Gelu,
    /// `σ(z)`. It needs a factor, since alone it would fill the padding.
    Sigmoid,
}

/// Runs the ops of a forward, and records their backwards.
///
/// Between sublayers, tensor parallelism shards the tokens. Inside one it usually shards the channels instead:
/// [`column_linear`](Self::column_linear) leads in, and [`row_linear`](Self::row_linear) leads out. Any other
/// sharding is a matter of [recording](Self::record) collectives.
pub struct Tape<'a> {
    pub(super) inner: autograd::Tape<'a>,
    info: &'a TokenInfo,
    /// The dtype of the activations.
    dtype: kernels::DType,
    pub(super) is_in_exchange: bool,
    pub(super) missing_gradients: MissingGradients,
}

impl Tape<'_> {
    /// Runs a user's `forward` on a tape that holds only its own ops, and appends those to `t`.
    pub(super) fn run(
        t: &mut autograd::Tape,
        info: &TokenInfo,
        dtype: kernels::DType,
        forward: impl FnOnce(&mut Tape) -> Result<Var>,
    ) -> crate::Result<autograd::Var> {
        let mut public =
            Tape { inner: t.branch(), info, dtype, is_in_exchange: false, missing_gradients: Rc::default() };
        let Var(y) = forward(&mut public).map_err(|error| error.0)?;
        t.join(public.inner);
        Ok(y)
    }

    /// This rank's group along `axis`.
    pub fn group(&self, axis: Axis) -> Group {
        Group(self.inner.ctx.group(axis).clone())
    }

    /// Where the sequences and documents lie among the rows of all tensor-parallel ranks together.
    ///
    /// `generate` has no state to give a custom mixer, so there this is a refusal.
    pub fn tokens(&self) -> Result<Tokens> {
        let refusal = || Error::refused("`generate` cannot run a sublayer that mixes tokens by ops of its own");
        self.info.placement.clone().map(Tokens).ok_or_else(refusal)
    }

    /// A column-parallel linear: all-gathers the tensor-parallel ranks' tokens, and computes this rank's outputs.
    pub fn column_linear(&mut self, x: Var, linear: Linear) -> Result<Var> {
        self.inner.column_linear(x.0, linear.0).map(Var).public()
    }

    /// A linear layer that needs no communication.
    pub fn linear(&mut self, x: Var, linear: Linear) -> Result<Var> {
        self.inner.linear(x.0, linear.0).map(Var).public()
    }

    /// A row-parallel linear: multiplies this rank's inputs, and reduce-scatters the result to this rank's tokens.
    pub fn row_linear(&mut self, x: Var, linear: Linear) -> Result<Var> {
        self.inner.row_linear(x.0, linear.0).map(Var).public()
    }

    /// `activation(z)`, times `factor` if there is one.
    pub fn activate(&mut self, activation: Activation, z: Var, factor: Option<Var>) -> Result<Var> {
        let activation = match activation {
            Activation::Silu => ops::Activation::Silu,
            Activation::Gelu => ops::Activation::GeluTanh,
            Activation::Sigmoid if factor.is_some() => ops::Activation::Sigmoid,
            Activation::Sigmoid => return Err(Error::failed("a sigmoid needs a factor, to keep the padding zero")),
        };
        self.inner.activate(activation, z.0, factor.map(|factor| factor.0)).map(Var).public()
    }

    /// The RMSNorm of each group of `x`'s channels.
    pub fn norm(&mut self, x: Var, norm: Norm) -> Result<Var> {
        self.inner.norm(x.0, None, norm.0).map(Var).public()
    }

    /// `a + b`.
    pub fn add(&mut self, a: Var, b: Var) -> Result<Var> {
        self.inner.add(a.0, b.0).map(Var).public()
    }

    /// Returns `x` twice, for two ops to read. The backward adds their gradients.
    pub fn fork(&mut self, x: Var) -> Result<[Var; 2]> {
        self.inner.fork(x.0).map(|(first, second)| [Var(first), Var(second)]).public()
    }

    /// RoPE with the base `theta`, on heads of an even `head_dim`.
    pub fn rope(&mut self, x: Var, head_dim: usize, theta: f64) -> Result<Var> {
        let fits = head_dim.is_multiple_of(2) && (2..=x.0.value.width()).contains(&head_dim);
        if !(fits && theta > 1.0 && theta.is_finite()) {
            let way_out = "use an even width within the activation's, and a base above 1";
            return Err(Error::refused(format!("RoPE on heads of {head_dim} with the base {theta}: {way_out}")));
        }
        let rope = Rope { spec: RopeSpec { theta, ..RopeSpec::new(head_dim) }, stored: padded(head_dim), first: 0 };
        self.inner.rope(x.0, rope, self.info).map(Var).public()
    }

    /// Causal attention within documents, on heads of `head_dim`, across ranks by the run's context exchange.
    ///
    /// k and v may have fewer heads than q. `parallel.ulysses` must divide this rank's query heads.
    pub fn attention(&mut self, qkv: [Var; 3], head_dim: usize) -> Result<Var> {
        let [heads, kv_heads] = [0, 1].map(|input| qkv[input].0.value.width() / padded(head_dim.max(1)));
        if self.is_in_exchange {
            return Err(Error::failed("a context exchange cannot call itself; compute with its `Attention`"));
        }
        let ulysses = self.group(Axis::Ulysses).size();
        if kv_heads == 0 || !heads.is_multiple_of(ulysses) {
            let problem = format!("it cannot share {heads} query and {kv_heads} key heads of {head_dim}");
            return Err(Error::refused(format!("parallel.ulysses = {ulysses}: {problem}; use parallel.ring")));
        }
        let scale = (head_dim as f32).sqrt().recip();
        let op = ops::Attention { heads, kv_heads, key_dim: head_dim, value_dim: head_dim, scale, window: None };
        self.inner.attention(qkv.map(|input| input.0), op, self.info).map(Var).public()
    }

    /// This rank's shard of a parameter, with its padding. Do not change it, or keep it for the backward.
    ///
    /// Unless the parameter is frozen, a backward of this forward must then [give it a
    /// gradient](Backward::add_gradient).
    pub fn weight(&self, parameter: Parameter) -> Result<Tensor> {
        if self.needs_gradient(parameter) {
            self.missing_gradients.borrow_mut().insert(parameter.index);
        }
        self.inner.ctx.params.weight(parameter.id).map(Tensor).public()
    }

    /// Whether a backward will need the parameter's gradient: not if the parameter is frozen, or in evaluation.
    ///
    /// If not, a custom op can skip that gradient, and the tensors that it would save for it.
    pub fn needs_gradient(&self, parameter: Parameter) -> bool {
        self.inner.trains(parameter.id)
    }

    /// Records a custom op, which has computed `output` from `inputs`: by collectives, on the host, or in any other
    /// way.
    ///
    /// `backward` gets the output's gradient, which it must not change, and returns one for each input. Evaluation
    /// drops it. The output and the gradients are rounded to the activations' dtype.
    pub fn record<const N: usize>(
        &mut self,
        inputs: [Var; N],
        output: Tensor,
        backward: impl FnOnce(&Backward, Tensor) -> Result<[Tensor; N]> + 'static,
    ) -> Result<Var> {
        let missing_gradients = self.missing_gradients.clone();
        let backward = |ctx: Ctx, dy| match backward(&Backward { ctx, missing_gradients }, Tensor(dy)) {
            Ok(gradients) => Ok(gradients.map(|gradient| gradient.0)),
            Err(error) => Err(error.0),
        };
        self.inner.custom(inputs.map(|input| input.0), &output.0, self.dtype, backward).map(Var).public()
    }
}

/// The parameters, as the backward of a [recorded](Tape::record) op sees them.
pub struct Backward<'a> {
    ctx: Ctx<'a>,
    missing_gradients: MissingGradients,
}

impl Backward<'_> {
    /// This rank's shard of a parameter, as [`Tape::weight`] gives it.
    pub fn weight(&self, parameter: Parameter) -> Result<Tensor> {
        self.ctx.params.weight(parameter.id).map(Tensor).public()
    }

    /// Adds to a parameter's gradient. `gradient` has the shape of its weight, with zeros in the padding.
    ///
    /// It does nothing if the parameter is frozen.
    pub fn add_gradient(&self, parameter: Parameter, gradient: &Tensor) -> Result<()> {
        self.missing_gradients.borrow_mut().remove(&parameter.index);
        match self.ctx.params.gradient(parameter.id).public()? {
            Some(sum) => Tensor(sum).add_from(gradient),
            None => Ok(()),
        }
    }
}
