//! Expert parallelism (EP): the uneven all-to-all that sends tokens to the ranks of their experts, and back.

use primus_rt_collectives::Group;
use primus_rt_kernels::ops::Permutation;
use primus_rt_kernels::{Device, Tensor};

use super::row_collectives::all_gather_rows;
use crate::autograd::{Collective, WaitForGradient, WaitForOutput};
use crate::error::Result;
use crate::partition::Partition;

/// A dry run has no real routing. It assumes that each other rank sends this many times an even share of its rows.
const DRY_RUN_SKEW: usize = 2;

/// One all-to-all over the EP group: the number of rows that this rank sends to each peer, and receives from each.
#[derive(Clone)]
pub(crate) struct Dispatch {
    group: Group,
    sent: Vec<usize>,
    received: Vec<usize>,
}

impl Dispatch {
    /// Plans the all-to-all from `counts`, the number of this rank's `rows` that go to each expert. Also returns the
    /// permutation that sorts the arriving rows by expert.
    ///
    /// It synchronizes with the device, since the host must know the message sizes.
    pub fn plan(group: &Group, counts: &Tensor, rows: usize) -> Result<(Self, Permutation)> {
        let experts = counts.len();
        let experts_per_rank = experts / group.size();
        let mut table = all_gather_counts(group, counts)?;
        if let Device::Meta(meta) = counts.device() {
            table = dry_run_counts(group, experts, rows, if meta.routes_evenly() { 1 } else { DRY_RUN_SKEW });
        }
        let between =
            |source: usize, target: usize| &table[source * experts + target * experts_per_rank..][..experts_per_rank];
        let rank = group.rank();
        let peers = || 0..group.size();
        let arriving: Vec<_> = peers().flat_map(|peer| between(peer, rank)).copied().collect();
        let sent = peers().map(|peer| between(rank, peer).iter().sum()).collect();
        let received = peers().map(|peer| between(peer, rank).iter().sum()).collect();
        let by_expert = Permutation::regroup(counts.device(), &arriving, experts_per_rank)?;
        Ok((Self { group: group.clone(), sent, received }, by_expert))
    }

    /// The all-to-all that returns each row to the rank that it came from.
    pub fn reversed(&self) -> Self {
        Self { group: self.group.clone(), sent: self.received.clone(), received: self.sent.clone() }
    }
}

impl Collective for Dispatch {
    fn start(&self, rows: &Tensor) -> Result<WaitForOutput> {
        let arrived = Tensor::empty(rows.device(), rows.dtype(), self.received.iter().sum(), rows.width())?;
        let pending = self.group.exchange(messages(rows, &self.sent)?, messages(&arrived, &self.received)?)?;
        Ok(Box::new(|| Ok(pending.wait().map(|_| arrived)?)))
    }

    fn start_transpose(&self, drows: &Tensor) -> Result<WaitForGradient> {
        let wait = self.reversed().start(drows)?;
        Ok(Box::new(|gradient| gradient.send(wait()?)))
    }
}

/// Every rank's counts, as a row-major `[ranks, experts]` table on the host.
fn all_gather_counts(group: &Group, counts: &Tensor) -> Result<Vec<usize>> {
    let all = all_gather_rows(group, counts)?.wait()?;
    Ok(all.to_f32()?.into_iter().map(|count| count as usize).collect())
}

/// A `[ranks, experts]` table in which every other rank has `skew` times as many rows, spread evenly.
fn dry_run_counts(group: &Group, experts: usize, rows: usize, skew: usize) -> Vec<usize> {
    let of_rank = |source| {
        let skew = if source == group.rank() { 1 } else { skew };
        (0..experts).map(move |rank| Partition { rank, of: experts }.range(skew * rows).len())
    };
    (0..group.size()).flat_map(of_rank).collect()
}

/// Splits `rows` into one message for each peer, of `counts` rows.
fn messages(rows: &Tensor, counts: &[usize]) -> Result<Vec<(usize, Tensor)>> {
    let mut end = 0;
    let message = |(peer, &count): (usize, &usize)| {
        end += count;
        Ok((peer, rows.rows(end - count..end)?))
    };
    counts.iter().enumerate().map(message).collect()
}
