//! The routed experts under expert parallelism, as one op whose forward and backward are each a [`RoundTrip`].
//!
//! The experts' rank records each chunk on a tape of its own. It keeps none of those in a replay, whose output is not
//! needed, nor under a skew for which they would not fit. The backward then sends the tokens along with their
//! gradient, and runs each chunk's forward just before its backward.

use std::cell::Cell;
use std::rc::Rc;

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::Permutation;
use primus_rt_kernels::quantize::Quantizer;

use super::mlp::Mlp;
use super::router::Routing;
use crate::autograd::{Backward, Ctx, GradReader, GradWriter, Recording, Tape, Var, WeightSteps};
use crate::error::{Error, Result};
use crate::options::Recompute;
use crate::parallel::{RoundTrip, Sum};

/// Tokens on their way to other ranks' experts.
pub(crate) struct RemoteTokens {
    experts: Mlp,
    x: Tensor,
    /// What the `trip` sends: the tokens as they travel, and the weights of their choices.
    inputs: Vec<Tensor>,
    trip: RoundTrip,
    /// Passes the backward's trip from the step that starts it to the step that finishes it.
    started: Rc<Cell<Option<BackwardTrip>>>,
}

/// The trip of the output's gradient, and the recorded forward of each chunk if those were kept.
struct BackwardTrip {
    trip: RoundTrip,
    kept: Vec<ChunkPass>,
}

/// The recorded forward of this rank's experts on one chunk.
struct ChunkPass {
    recording: Recording,
    dy: GradWriter,
    dx: GradReader,
    dweights: GradReader,
}

/// How rows of this `width` travel: in the FP8 format of the GEMM that reads them, if it has one.
struct Encoding {
    quantizer: Option<Quantizer>,
    width: usize,
}

impl Tape<'_> {
    /// Starts sending `x` to the ranks of its experts. The backward adds `other_gradient` to that of `x`, if an op has
    /// written it.
    pub(super) fn send_tokens(
        &mut self,
        x: Var,
        other_gradient: GradReader,
        Routing { op, choices, weights }: Routing,
        experts: Mlp,
    ) -> Result<RemoteTokens> {
        let encoded = Encoding::of_input(self.ctx, experts, self.is_recording())?.encode(&x.value)?;
        let inputs = vec![encoded, weights.value];
        let mut trip = RoundTrip::first(self.ctx.mesh, &op, &choices, &inputs)?;
        if experts.has_output() {
            trip.start()?;
        }
        let started = Rc::new(Cell::new(None::<BackwardTrip>));
        let to_finish = Rc::clone(&started);
        let dx = x.gradient;
        let dweights = weights.gradient;
        self.record_step(move |backward| {
            let trip = to_finish.take().ok_or_else(|| Error::Misuse("tokens were sent to no experts".into()))?;
            let sums = [
                Sum { target: dx.open()?, addend: other_gradient.take_if_used()? },
                Sum { target: dweights.open()?, addend: None },
            ];
            trip.finish(backward, experts, &sums)
        });
        Ok(RemoteTokens { experts, x: x.value, inputs, trip, started })
    }

    /// Returns each token's weighted sum of its experts' outputs, plus any `addend`.
    pub(super) fn remote_experts(&mut self, tokens: RemoteTokens, addend: Option<Var>) -> Result<Var> {
        let RemoteTokens { experts, x, inputs, mut trip, started } = tokens;
        let (addend, daddend) = addend.map(|addend| (addend.value, addend.gradient)).unzip();
        let y = x.empty_like()?;
        drop(x);
        let mut kept = Vec::new();
        if experts.has_output() {
            let plan = Rc::clone(trip.plan());
            let keeps = self.is_recording() && !plan.is_skewed();
            let again = RoundTrip::again(plan, if keeps { Vec::new() } else { inputs });
            let forward = |arrived: Vec<Tensor>, order| {
                let tape = Tape::new(self.ctx, self.recompute().filter(|_| keeps));
                let (y, pass) = ChunkPass::forward(tape, experts, arrived, order)?;
                kept.extend(keeps.then_some(pass));
                Ok((vec![y], ()))
            };
            trip.finish(&[Sum { target: y.clone(), addend }], forward, Ok)?;
            trip = again;
        }
        Ok(self.record(y, move |backward, dy| {
            trip.push(Encoding::of_gradient(backward.ctx, experts)?.encode(&dy)?);
            trip.start()?;
            started.set(Some(BackwardTrip { trip, kept }));
            daddend.map_or(Ok(()), |daddend| daddend.send(dy))
        }))
    }
}

impl BackwardTrip {
    /// Runs each chunk's backward on its experts' ranks, and returns the gradients of the tokens and their weights to
    /// the `sums`. A chunk's weight gradients overlap that return.
    fn finish(self, backward: &mut Backward, experts: Mlp, sums: &[Sum]) -> Result<()> {
        let ctx = backward.ctx;
        let is_skewed = self.trip.plan().is_skewed();
        let mut kept = self.kept.into_iter();
        let input_grads = |mut arrived: Vec<Tensor>, order| {
            let dy = arrived.remove(arrived.len() - 1);
            let pass = match kept.next() {
                Some(pass) => pass,
                None => {
                    let tape = Tape::new(ctx, Some(Recompute::None));
                    ChunkPass::forward(tape, experts.without_output(), arrived, order)?.1
                }
            };
            pass.backward(ctx, Encoding::of_gradient(ctx, experts)?.decode(dy)?)
        };
        // Postponed weight gradients would hold every chunk's rows.
        let weight_grads =
            |steps: WeightSteps| if is_skewed { steps.run(ctx) } else { backward.for_weights(|ctx| steps.run(ctx)) };
        self.trip.finish(sums, input_grads, weight_grads)
    }
}

impl ChunkPass {
    /// Runs the experts on the tokens and weights that have `arrived`, and returns each token's sum over them.
    fn forward(mut t: Tape, experts: Mlp, arrived: Vec<Tensor>, order: Permutation) -> Result<(Tensor, Self)> {
        let [x, weights] = arrived.try_into().map_err(|_| Error::Misuse("a chunk came without its tokens".into()))?;
        let (x, dx) = Var::new(Encoding::of_input(t.ctx, experts, false)?.decode(x)?);
        let (weights, dweights) = Var::new(weights);
        let tokens = t.sort_tokens(x, None, order, weights, experts)?;
        let y = t.local_experts(tokens, None)?;
        Ok((y.value, Self { recording: t.finish(), dy: y.gradient, dx, dweights }))
    }

    /// Returns the gradients of the tokens and of their weights, and the work that is left for the experts' weights.
    fn backward(self, ctx: Ctx, dy: Tensor) -> Result<(Vec<Tensor>, WeightSteps)> {
        self.dy.send(dy)?;
        let steps = self.recording.backward_inputs(ctx)?;
        Ok((vec![self.dx.take()?, self.dweights.take()?], steps))
    }
}

impl Encoding {
    fn of_input(ctx: Ctx, experts: Mlp, records_amax: bool) -> Result<Self> {
        Ok(Self { quantizer: experts.up.weight.input_quantizer(ctx, records_amax)?, width: experts.width() })
    }

    fn of_gradient(ctx: Ctx, experts: Mlp) -> Result<Self> {
        Ok(Self { quantizer: experts.down.weight.gradient_quantizer(ctx)?, width: experts.width() })
    }

    fn encode(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.quantizer.as_ref().map_or_else(|| Ok(x.clone()), |quantizer| quantizer.encode_rows(x))?)
    }

    fn decode(&self, arrived: Tensor) -> Result<Tensor> {
        let Some(quantizer) = &self.quantizer else { return Ok(arrived) };
        Ok(quantizer.decode_rows(&arrived, self.width)?)
    }
}
