//! Context parallelism for recurrent layers (GDN, KDA, Mamba2) and their short convolutions.
//!
//! A run of tokens maps the incoming recurrent state affinely to the outgoing one. All ranks compute that map, the
//! run's *summary*, in parallel. A prefix scan over the ranks then gives each run its initial state. A convolution
//! needs only a *halo*: the last few inputs of the run before. Neither message grows with the sequence length.

use primus_rt_collectives::Axis;
use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, DeltaRule};

use super::state_tree::StateTree;
use super::zigzag::ZigzagLayout;
use crate::autograd::Ctx;
use crate::error::Result;

/// The direction along the sequence: states flow to later runs, and their gradients to earlier ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    ToLater,
    ToEarlier,
}

impl ZigzagLayout {
    /// The recurrent state, or its gradient, that enters each of this rank's runs of tokens, given their affine maps
    /// (`summaries`).
    pub fn incoming_states(self, ctx: Ctx, op: DeltaRule, summaries: &Tensor, direction: Direction) -> Result<Tensor> {
        // Either direction's order is its own inverse.
        let in_order = |run: usize| if direction == Direction::ToLater { run } else { self.runs() - 1 - run };
        let tree = StateTree {
            group: ctx.group(Axis::Context),
            leaves: self.runs(),
            heads: self.sequences * op.value_heads,
            own: (0..self.parts()).map(|part| in_order(self.run_of(part))).collect(),
            holder: &|leaf| self.holder(in_order(leaf)).0,
        };
        let by_part = |tensor: &Tensor| tensor.reshape(self.parts(), tensor.len() / self.parts());
        let states = op.zero_state(ctx.device, summaries.height())?;
        tree.scan(op, &by_part(summaries)?, &by_part(&states)?).map(|()| states)
    }

    /// Halo exchange: returns, for each of this rank's runs of tokens, the last `halo` rows of `x` in the run before.
    pub fn exchange_halo(self, ctx: Ctx, x: &Tensor, halo: usize) -> Result<Tensor> {
        let tails = Tensor::empty(x.device(), x.dtype(), x.height() / self.run_length * halo, x.width())?;
        self.for_each_tail(x, &tails, ops::copy)?;
        self.send_to_neighbour(ctx, &tails, Direction::ToLater)
    }

    /// The backward of [`Self::exchange_halo`]: returns the halo's gradient to its rank, which adds it to `dx`.
    pub fn exchange_halo_backward(self, ctx: Ctx, dhalo: &Tensor, dx: &Tensor) -> Result<()> {
        let dtails = self.send_to_neighbour(ctx, dhalo, Direction::ToEarlier)?;
        self.for_each_tail(dx, &dtails, |dx, dtail| ops::add(dtail, dx))
    }

    /// For each run of tokens in `x`, calls `apply` with its last rows (the next run's convolution halo) and with its
    /// rows of `tails`, which holds one halo for each run.
    fn for_each_tail(
        self,
        x: &Tensor,
        tails: &Tensor,
        apply: fn(&Tensor, &Tensor) -> primus_rt_kernels::Result<()>,
    ) -> Result<()> {
        let count = x.height() / self.run_length;
        let halo = tails.height() / count;
        let tail = |tensor: &Tensor, end: usize| tensor.rows(end - halo..end);
        Ok((1..=count).try_for_each(|runs| apply(&tail(x, runs * self.run_length)?, &tail(tails, runs * halo)?))?)
    }

    /// Sends each part of `outgoing` to the next run in `direction`, and returns what came from the other side. The run
    /// at the end of the sequence gets zeros.
    fn send_to_neighbour(self, ctx: Ctx, outgoing: &Tensor, direction: Direction) -> Result<Tensor> {
        let incoming = Tensor::zeros(outgoing.device(), outgoing.dtype(), outgoing.height(), outgoing.width())?;
        let messages = |tensor: &Tensor, step: isize| -> Result<Vec<_>> {
            let neighbour = |part| self.run_of(part).checked_add_signed(step).filter(|&run| run < self.runs());
            let peers = (0..self.parts()).filter_map(|part| Some((part, self.holder(neighbour(part)?).0)));
            peers.map(|(part, peer)| Ok((peer, self.part_of(tensor, part)?))).collect()
        };
        let step = if direction == Direction::ToLater { 1 } else { -1 };
        ctx.group(Axis::Context).exchange(messages(outgoing, step)?, messages(&incoming, -step)?)?.wait()?;
        Ok(incoming)
    }
}
