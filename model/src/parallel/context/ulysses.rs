//! Handing heads to those who read them: on this rank, or across a Ulysses group.

use std::ops::Range;
use std::sync::Arc;

use primus_rt_collectives::{Axis::Ulysses, Group};
use primus_rt_kernels::{Tensor, ops};

use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::partition::Partition;
use crate::tokens::ZigzagLayout;

/// Which of a tensor's heads each of some takers gets.
struct Picks {
    heads: usize,
    takers: Vec<Vec<usize>>,
}

impl Picks {
    /// Each taker's heads of `x`, side by side.
    fn take(&self, x: &Tensor) -> Result<Vec<Tensor>> {
        let width = x.width() / self.heads;
        let take = |picks: &Vec<usize>| {
            let taken = Tensor::empty(x.device(), x.dtype(), x.height(), picks.len() * width)?;
            stretches(picks, width).try_for_each(|[from, to]| ops::copy(&x.columns(from)?, &taken.columns(to)?))?;
            Ok(taken)
        };
        self.takers.iter().map(take).collect()
    }

    /// The transpose: each head of `target` is set to the sum of what its takers give back.
    fn give_back(&self, parts: &[Tensor], target: &Tensor) -> Result<()> {
        let each_once = self.takers.iter().flatten().copied().eq(0..self.heads);
        let zeros = || Tensor::zeros(target.device(), target.dtype(), target.height(), target.width());
        let sum = if each_once { target.clone() } else { zeros()? };
        let write = if each_once { ops::copy } else { ops::add };
        for (picks, part) in self.takers.iter().zip(parts) {
            let mut pairs = stretches(picks, target.width() / self.heads);
            pairs.try_for_each(|[to, from]| write(&part.columns(from)?, &sum.columns(to)?))?;
        }
        if each_once { Ok(()) } else { Ok(ops::copy(&sum, target)?) }
    }
}

/// The columns of each run of consecutive heads in `picks`: among all the heads, and among the picked.
fn stretches(picks: &[usize], width: usize) -> impl Iterator<Item = [Range<usize>; 2]> {
    picks.chunk_by(|a, b| a + 1 == *b).scan(0, move |taken, run| {
        *taken += run.len();
        Some([run[0], *taken - run.len()].map(|first| first * width..(first + run.len()) * width))
    })
}

/// The key heads, or groups, that a tensor-parallel rank holds, and how its other heads read them.
#[derive(Clone)]
pub(crate) struct SharedHeads(Arc<Picks>);

impl SharedHeads {
    pub fn new(heads: usize, tp: Partition) -> Self {
        let held = tp.of_heads(heads).range(heads);
        let picks = tp.reads(heads).into_iter().map(|head| head - held.start).collect();
        Self(Arc::new(Picks { heads: held.len(), takers: vec![picks] }))
    }

    /// How many there are after [`Tape::spread_heads`].
    pub fn count(&self) -> usize {
        self.0.takers[0].len()
    }
}

/// Ulysses' all-to-all, between a rank's runs with all heads and whole segments with a share of the heads.
struct UlyssesAllToAll {
    group: Group,
    picks: Picks,
    runs: ZigzagLayout,
}

impl UlyssesAllToAll {
    fn to_heads(&self, x: &Tensor) -> Result<Tensor> {
        let parts = self.picks.take(x)?;
        let joined = Tensor::empty(x.device(), x.dtype(), parts.len() * x.height(), parts[0].width())?;
        let [sends, receives] = self.messages(&parts, &joined)?;
        self.group.exchange(sends, receives)?.wait()?;
        Ok(joined)
    }

    fn to_tokens(&self, joined: &Tensor, x: &Tensor) -> Result<()> {
        let part = |_| Tensor::empty(x.device(), x.dtype(), x.height(), joined.width());
        let parts = (0..self.group.size()).map(part).collect::<Result<Vec<_>, _>>()?;
        let [receives, sends] = self.messages(&parts, joined)?;
        self.group.exchange(sends, receives)?.wait()?;
        self.picks.give_back(&parts, x)
    }

    /// Each run of each peer: in that peer's part, and in its place in the segments.
    fn messages(&self, parts: &[Tensor], joined: &Tensor) -> Result<[Vec<(usize, Tensor)>; 2]> {
        let run = |tensor: &Tensor, index: usize| tensor.rows(index * self.runs.length..(index + 1) * self.runs.length);
        let (mut apart, mut together) = (Vec::new(), Vec::new());
        for index in 0..self.runs.rows() / self.runs.length {
            for (peer, part) in parts.iter().enumerate() {
                apart.push((peer, run(part, index)?));
                together.push((peer, run(joined, index * parts.len() + peer)?));
            }
        }
        Ok([apart, together])
    }
}

impl Tape<'_> {
    /// Lines the held heads up with their readers. That is no work unless neither count divides the other.
    pub fn spread_heads(&mut self, x: Var, SharedHeads(picks): &SharedHeads) -> Result<Var> {
        if picks.takers[0].iter().copied().eq(0..picks.heads) {
            return Ok(x);
        }
        let (picks, gradient) = (Arc::clone(picks), x.gradient);
        let y = picks.take(&x.value)?.remove(0);
        Ok(self.record(y, move |_, dy| picks.give_back(&[dy], &gradient.open()?)))
    }

    /// From this rank's runs with all `heads`, to its ring rank's segments with the heads that [`Partition::reads`] lists.
    pub(crate) fn trade_tokens_for_heads(&mut self, x: Var, heads: usize, runs: ZigzagLayout) -> Result<Var> {
        let Some(trade) = self.trade(heads, runs) else { return Ok(x) };
        let gradient = x.gradient;
        Ok(self.record(trade.to_heads(&x.value)?, move |_, dy| trade.to_tokens(&dy, &gradient.open()?)))
    }

    /// The way back, for `heads` that the group divides.
    pub(crate) fn trade_heads_for_tokens(&mut self, x: Var, heads: usize, runs: ZigzagLayout) -> Result<Var> {
        let Some(trade) = self.trade(heads, runs) else { return Ok(x) };
        let y = Tensor::empty(x.value.device(), x.value.dtype(), runs.rows(), x.value.width() * runs.ulysses.of)?;
        trade.to_tokens(&x.value, &y)?;
        let gradient = x.gradient;
        Ok(self.record(y, move |_, dy| gradient.send(trade.to_heads(&dy)?)))
    }

    fn trade(&self, heads: usize, runs: ZigzagLayout) -> Option<UlyssesAllToAll> {
        let of = runs.ulysses.of;
        let picks = Picks { heads, takers: (0..of).map(|rank| Partition { rank, of }.reads(heads)).collect() };
        (of > 1).then(|| UlyssesAllToAll { group: self.shards.group(Ulysses).clone(), picks, runs })
    }
}
