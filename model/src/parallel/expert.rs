//! Expert parallelism's uneven all-to-all.

use std::cell::Cell;
use std::rc::Rc;

use primus_rt_collectives::{Group, Pending};
use primus_rt_kernels::ops::Permutation;
use primus_rt_kernels::{Device, Tensor};

use crate::autograd::{Tape, Var};
use crate::error::{Error, Result};
use crate::partition::Partition;

/// A dry run has no routes. It makes room for this many times an even share of each other rank's rows.
const DRY_RUN_SKEW: usize = 2;

/// How many rows this rank sends to each of the group, and receives from each.
#[derive(Clone)]
pub(crate) struct Dispatch {
    group: Group,
    sent: Vec<usize>,
    received: Vec<usize>,
}

/// Rows on their way, and the tensor that they fill.
struct Arriving(Pending<Vec<Tensor>>, Tensor);

impl Dispatch {
    /// From how many of this rank's `rows` each expert takes. Also returns the order by expert of those that arrive.
    ///
    /// It waits for the device, since the host must know the sizes of the messages.
    pub fn plan(group: &Group, counts: &Tensor, rows: usize) -> Result<(Self, Permutation)> {
        let (experts, held) = (counts.len(), counts.len() / group.size());
        let table = match (gathered(group, counts)?, counts.device()) {
            (_, Device::Meta(meta)) => {
                skewed(group, experts, rows, if meta.routes_evenly() { 1 } else { DRY_RUN_SKEW })
            }
            (table, _) => table,
        };
        let between = |source: usize, target: usize| &table[source * experts + target * held..][..held];
        let (rank, peers) = (group.rank(), || 0..group.size());
        let arriving: Vec<_> = peers().flat_map(|peer| between(peer, rank)).copied().collect();
        let sent = peers().map(|peer| between(rank, peer).iter().sum()).collect();
        let received = peers().map(|peer| between(peer, rank).iter().sum()).collect();
        Ok((Self { group: group.clone(), sent, received }, Permutation::regroup(counts.device(), &arriving, held)?))
    }

    pub fn reversed(self) -> Self {
        Self { sent: self.received, received: self.sent, ..self }
    }

    fn start(&self, rows: &Tensor) -> Result<Arriving> {
        let target = Tensor::empty(rows.device(), rows.dtype(), self.received.iter().sum(), rows.width())?;
        let pending = self.group.exchange(messages(rows, &self.sent)?, messages(&target, &self.received)?)?;
        Ok(Arriving(pending, target))
    }
}

impl Arriving {
    fn wait(self) -> Result<Tensor> {
        Ok(self.0.wait().map(|_| self.1)?)
    }
}

impl Tape<'_> {
    /// Returns the rows that arrive. In both passes, `meanwhile` runs while they travel.
    pub(crate) fn send_rows<T>(
        &mut self,
        Var { value, gradient, .. }: Var,
        dispatch: Dispatch,
        meanwhile: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Var, T)> {
        let (arriving, departure) = (dispatch.start(&value)?, Rc::new(Cell::new(None::<Arriving>)));
        let arrival = Rc::clone(&departure);
        self.record_step(move |_| {
            let returning = arrival.take().ok_or_else(|| Error::Misuse("the rows' gradients were not sent".into()))?;
            gradient.send(returning.wait()?)
        });
        let other = meanwhile(self)?;
        let arrived = self.record(arriving.wait()?, move |_, drows| {
            dispatch.reversed().start(&drows).map(|returning| departure.set(Some(returning)))
        });
        Ok((arrived, other))
    }
}

/// `[ranks, experts]`: every rank's counts.
fn gathered(group: &Group, counts: &Tensor) -> Result<Vec<usize>> {
    let all = crate::parallel::SequenceParallel::among(group).gather(counts)?.wait()?;
    Ok(all.to_f32()?.into_iter().map(|count| count as usize).collect())
}

fn skewed(group: &Group, experts: usize, rows: usize, skew: usize) -> Vec<usize> {
    let of_rank = |source| {
        let skew = if source == group.rank() { 1 } else { skew };
        (0..experts).map(move |rank| Partition { rank, of: experts }.range(skew * rows).len())
    };
    (0..group.size()).flat_map(of_rank).collect()
}

/// Cuts `rows` into a message for each rank.
fn messages(rows: &Tensor, counts: &[usize]) -> Result<Vec<(usize, Tensor)>> {
    let mut end = 0;
    let message = |(peer, &count): (usize, &usize)| {
        end += count;
        Ok((peer, rows.rows(end - count..end)?))
    };
    counts.iter().enumerate().map(message).collect()
}
