//! Sends and receives.

use primus_rt_kernels::{Tensor, ops};

use super::{Group, Pending, ensure_dense};
use crate::backend::Work;
use crate::{Error, Result};

impl Group {
    /// One batch of sends and receives of dense tensors, each with its peer's rank in the group. Yields the tensors of
    /// `receives`, in order. They must not overlap each other or those of `sends`.
    ///
    /// Only the ranks named take part, and what one sends to another arrives in order. A rank may name itself, which
    /// makes a copy. Empty tensors are left out. With every rank named, this is an all-to-all, even or not.
    ///
    /// Each peer must answer with one batch that mirrors this one. NCCL connects ranks and moves a batch's tensors in
    /// an order of its own, and may hang if the answers are spread over several.
    pub fn exchange(
        &self,
        sends: Vec<(usize, Tensor)>,
        receives: Vec<(usize, Tensor)>,
    ) -> Result<Pending<Vec<Tensor>>> {
        self.exchange_as("exchange", sends, receives)
    }

    pub(super) fn exchange_as(
        &self,
        kind: &'static str,
        sends: Vec<(usize, Tensor)>,
        receives: Vec<(usize, Tensor)>,
    ) -> Result<Pending<Vec<Tensor>>> {
        let results = receives.iter().map(|(_, tensor)| tensor.clone()).collect();
        let [sources, sends] = self.own_and_others(sends)?;
        let [targets, receives] = self.own_and_others(receives)?;
        let contents = |(_, tensor): &(usize, Tensor)| (tensor.dtype(), tensor.len());
        if !sources.iter().map(contents).eq(targets.iter().map(contents)) {
            return Err(Error::Misuse(format!("a rank sends itself {sources:?}, but receives {targets:?}")));
        }
        let in_flight = self.start(kind, Work::Exchange { sends: &sends, receives: &receives })?;
        let pending = Pending::new(in_flight, results).reading(sends.into_iter().map(|(_, tensor)| tensor).collect());
        for ((_, source), (_, target)) in sources.iter().zip(&targets) {
            ops::copy(&source.reshape(target.height(), target.width())?, target)?;
        }
        Ok(pending)
    }

    /// Checks `messages`, and separates those for this rank itself from those for other ranks.
    fn own_and_others(&self, messages: Vec<(usize, Tensor)>) -> Result<[Vec<(usize, Tensor)>; 2]> {
        for (peer, tensor) in &messages {
            if *peer >= self.size {
                return Err(Error::Misuse(format!("{} has {} ranks, so no rank {peer}", self.name(), self.size)));
            }
            ensure_dense("exchange", tensor)?;
        }
        let filled = messages.into_iter().filter(|(_, tensor)| !tensor.is_empty());
        Ok(filled.partition(|&(peer, _)| peer == self.rank).into())
    }
}
