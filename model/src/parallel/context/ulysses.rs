//! DeepSpeed-Ulysses: an all-to-all before attention turns a share of the tokens with all heads into all the group's
//! tokens with a share of the heads. A second all-to-all after attention turns the output back.

use primus_rt_collectives::{Axis, Group};
use primus_rt_kernels::Tensor;

use super::zigzag::ZigzagLayout;
use crate::autograd::{Collective, PendingVar, Tape, Var, WaitForGradient, WaitForOutput};
use crate::error::Result;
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
        match self.ulysses(heads, zigzag) {
            Some(all_to_all) => self.start(x, all_to_all),
            None => Ok(PendingVar::ready(x)),
        }
    }

    /// The all-to-all back, to this rank's tokens with all `heads`. The size of the Ulysses group must divide `heads`.
    pub fn ulysses_to_tokens(&mut self, x: Var, heads: usize, zigzag: ZigzagLayout) -> Result<Var> {
        let Some(all_to_all) = self.ulysses(heads, zigzag) else { return Ok(x) };
        let y = Tensor::empty(self.ctx.device, x.value.dtype(), zigzag.rows(), x.value.width() * zigzag.ulysses.of)?;
        let wait_into = all_to_all.start_to_tokens(&x.value)?;
        wait_into(&y)?;
        let dx = x.gradient;
        Ok(self.record(y, move |_, dy| {
            let wait = all_to_all.start(&dy)?;
            dx.send(wait()?)
        }))
    }

    fn ulysses(&self, heads: usize, zigzag: ZigzagLayout) -> Option<UlyssesAllToAll> {
        let group = self.ctx.group(Axis::Ulysses);
        (group.size() > 1).then(|| UlyssesAllToAll { group: group.clone(), heads, zigzag })
    }
}
