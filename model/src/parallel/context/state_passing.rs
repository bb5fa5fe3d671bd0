//! What recurrent mixers pass between the runs of a sequence. None of it grows with the length.

use primus_rt_collectives::Axis;
use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, DeltaRule};

use crate::error::Result;
use crate::parallel::SequenceParallel;
use crate::tokens::ZigzagLayout;
use crate::zero::ShardedParams;

/// Values go to later runs, and gradients to earlier ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Toward {
    Later,
    Earlier,
}

impl ZigzagLayout {
    /// The state, or its gradient, that reaches each of this rank's runs, from the `summaries` of what each does to one.
    pub(crate) fn states(
        self,
        op: DeltaRule,
        summaries: &Tensor,
        toward: Toward,
        shards: &ShardedParams,
    ) -> Result<Tensor> {
        let all = SequenceParallel::along(Axis::Context, shards).gather(summaries)?.wait()?;
        let states = op.zero_state(shards.device(), summaries.height())?;
        let first_row = |run| {
            let (rank, part) = self.holder(run);
            (rank * self.parts() + part) * self.sequences
        };
        for part in 0..self.parts() {
            let order: Vec<_> = match toward {
                Toward::Later => (0..self.own(part)).map(first_row).collect(),
                Toward::Earlier => (self.own(part) + 1..self.count()).rev().map(first_row).collect(),
            };
            op.fold(&all, &order, &self.part(&states, part)?)?;
        }
        Ok(states)
    }

    /// The last `halo` rows of x in the run before each of this rank's.
    pub(crate) fn history(self, x: &Tensor, halo: usize, shards: &ShardedParams) -> Result<Tensor> {
        let tails = Tensor::empty(x.device(), x.dtype(), x.height() / self.length * halo, x.width())?;
        self.for_each_tail(x, &tails, ops::copy)?;
        self.shift(&tails, Toward::Later, shards)
    }

    /// The transpose of [`Self::history`], added to `dx`.
    pub(crate) fn return_history(self, dhistory: &Tensor, dx: &Tensor, shards: &ShardedParams) -> Result<()> {
        let dtails = self.shift(dhistory, Toward::Earlier, shards)?;
        self.for_each_tail(dx, &dtails, |in_place, apart| ops::add(apart, in_place))
    }

    fn for_each_tail(
        self,
        x: &Tensor,
        tails: &Tensor,
        apply: fn(&Tensor, &Tensor) -> primus_rt_kernels::Result<()>,
    ) -> Result<()> {
        let count = x.height() / self.length;
        let halo = tails.height() / count;
        let tail = |tensor: &Tensor, end: usize| tensor.rows(end - halo..end);
        Ok((1..=count).try_for_each(|runs| apply(&tail(x, runs * self.length)?, &tail(tails, runs * halo)?))?)
    }

    /// Sends each part's rows to the neighbouring run, and returns what came from the other side: zeros, at the ends.
    fn shift(self, outgoing: &Tensor, toward: Toward, shards: &ShardedParams) -> Result<Tensor> {
        let incoming = Tensor::zeros(outgoing.device(), outgoing.dtype(), outgoing.height(), outgoing.width())?;
        let messages = |tensor: &Tensor, step: isize| -> Result<Vec<_>> {
            let neighbour = |part| self.own(part).checked_add_signed(step).filter(|&run| run < self.count());
            let peers = (0..self.parts()).filter_map(|part| Some((part, self.holder(neighbour(part)?).0)));
            peers.map(|(part, peer)| Ok((peer, self.part(tensor, part)?))).collect()
        };
        let step = if toward == Toward::Later { 1 } else { -1 };
        shards.group(Axis::Context).exchange(messages(outgoing, step)?, messages(&incoming, -step)?)?.wait()?;
        Ok(incoming)
    }

    fn part(self, tensor: &Tensor, part: usize) -> Result<Tensor> {
        let rows = tensor.height() / self.parts();
        Ok(tensor.rows(part * rows..(part + 1) * rows)?)
    }
}
