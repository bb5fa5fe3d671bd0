//! DeepSpeed-Ulysses: an all-to-all before attention turns a share of the tokens with all heads into all the group's
//! tokens with a share of the heads. A second all-to-all after attention turns the output back.

use std::cell::Cell;

use primus_rt_collectives::{Axis, Group};
use primus_rt_kernels::Tensor;

use super::zigzag::ZigzagLayout;
use crate::autograd::{Collective, PendingVar, Tape, Var, WaitForGradient, WaitForOutput};
use crate::error::{Error, Result};
use crate::parallel::head_selection::HeadSelection;
use crate::partition::Partition;

/// The all-to-all for one tensor. As a [`Collective`] it goes from sharded tokens to sharded heads.
struct UlyssesAllToAll {
    group: Group,
    /// The number of heads before they are sharded.
    heads: usize,
    zigzag: ZigzagLayout,
}

impl Collective for UlyssesAllToAll {
    fn start(&self, x: &Tensor) -> Result<WaitForOutput> {
        let by_peer = self.heads_by_peer().gather(x)?;
        let segments = Tensor::empty(x.device(), x.dtype(), by_peer.len() * x.height(), by_peer[0].width())?;
        let [sends, receives] = self.messages(&by_peer, &segments)?;
        let pending = self.group.exchange(sends, receives)?;
        Ok(Box::new(|| Ok(pending.wait().map(|_| segments)?)))
    }

    fn start_transpose(&self, dy: &Tensor) -> Result<WaitForGradient> {
        let wait_into = self.start_to_tokens(dy)?;
        Ok(Box::new(|dx| wait_into(&dx.open()?)))
    }
}

/// The opposite collective, from sharded heads to sharded tokens.
struct ToTokens {
    all_to_all: UlyssesAllToAll,
    /// Where the result goes. The start takes it, so that the backward does not keep it alive.
    target: Cell<Option<Tensor>>,
}

impl Collective for ToTokens {
    fn start(&self, x: &Tensor) -> Result<WaitForOutput> {
        let target = self.target.take().ok_or_else(|| Error::Misuse("an all-to-all was started twice".into()))?;
        let wait_into = self.all_to_all.start_to_tokens(x)?;
        Ok(Box::new(move || wait_into(&target).map(|()| target)))
    }

    fn start_transpose(&self, dy: &Tensor) -> Result<WaitForGradient> {
        let wait = self.all_to_all.start(dy)?;
        Ok(Box::new(|dx| dx.send(wait()?)))
    }
}

impl UlyssesAllToAll {
    /// Starts the all-to-all from sharded heads to sharded tokens. The returned function waits, and writes the result.
    fn start_to_tokens(&self, segments: &Tensor) -> Result<impl FnOnce(&Tensor) -> Result<()> + use<>> {
        let buffer = |_| Tensor::empty(segments.device(), segments.dtype(), self.zigzag.rows(), segments.width());
        let by_peer = (0..self.group.size()).map(buffer).collect::<Result<Vec<_>, _>>()?;
        let [receives, sends] = self.messages(&by_peer, segments)?;
        let pending = self.group.exchange(sends, receives)?;
        let selection = self.heads_by_peer();
        Ok(move |target: &Tensor| {
            pending.wait()?;
            selection.scatter(&by_peer, target)
        })
    }

    /// The heads that each rank of the group attends with. Key/value heads are repeated if they are too few.
    fn heads_by_peer(&self) -> HeadSelection {
        let of = self.group.size();
        let outputs = (0..of).map(|rank| Partition { rank, of }.heads_read(self.heads)).collect();
        HeadSelection { heads: self.heads, outputs }
    }

    /// One message for each run of tokens and each peer, as two matching lists: views of `by_peer`, and views of
    /// `segments`.
    fn messages(&self, by_peer: &[Tensor], segments: &Tensor) -> Result<[Vec<(usize, Tensor)>; 2]> {
        let length = self.zigzag.run_length;
        let run = |tensor: &Tensor, index: usize| tensor.rows(index * length..(index + 1) * length);
        let mut token_side = Vec::new();
        let mut head_side = Vec::new();
        for index in 0..self.zigzag.rows() / length {
            for (peer, tensor) in by_peer.iter().enumerate() {
                token_side.push((peer, run(tensor, index)?));
                head_side.push((peer, run(segments, index * by_peer.len() + peer)?));
            }
        }
        Ok([token_side, head_side])
    }
}

impl Tape<'_> {
    /// Starts the all-to-all from this rank's tokens with all `heads`, to the Ulysses group's tokens with the heads
    /// that [`Partition::heads_read`] lists.
    pub fn ulysses_to_heads(&mut self, x: Var, heads: usize, zigzag: ZigzagLayout) -> Result<PendingVar> {
        self.start(x, UlyssesAllToAll { group: self.ctx.group(Axis::Ulysses).clone(), heads, zigzag })
    }

    /// Starts the all-to-all back, to this rank's tokens with all `heads`, which it writes to `target`. The size of the
    /// Ulysses group must divide `heads`.
    pub fn ulysses_to_tokens(
        &mut self,
        x: Var,
        heads: usize,
        zigzag: ZigzagLayout,
        target: Tensor,
    ) -> Result<PendingVar> {
        let all_to_all = UlyssesAllToAll { group: self.ctx.group(Axis::Ulysses).clone(), heads, zigzag };
        self.start(x, ToTokens { all_to_all, target: Cell::new(Some(target)) })
    }
}
