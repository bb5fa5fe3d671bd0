//! The pipeline that takes chunks of tokens to their experts' ranks, and the results back.
//!
//! In each tick every chunk under way goes through one stage. A stage waits for the all-to-all that the last tick
//! started, so the other chunks' stages overlap that all-to-all. With two hops:
//!
//! ```text
//! tick      0        1        2         3         4         5
//! chunk 0   across   within   experts   back      sum
//! chunk 1            across   within    experts   back      sum
//! ```

use std::collections::VecDeque;
use std::rc::Rc;

use primus_rt_collectives::{Group, Mesh, Pending};
use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{Permutation, Router};

use super::counts::{Message, Messages, total};
use super::plan::Plan;
use crate::error::{Error, Result};

/// Tensors with a row for each token, on their way to the tokens' experts.
pub(crate) struct RoundTrip {
    plan: Rc<Plan>,
    /// What is sent. On a plan's first trip it starts with the tokens' choices, which each rank on the way sorts.
    inputs: Vec<Tensor>,
    carries_choices: bool,
    /// For each chunk, its rows of the first `inputs` that are in the order of the first hop already.
    sorted: Vec<Vec<Tensor>>,
    /// The all-to-all that each chunk is in.
    transfers: Vec<Option<Transfer>>,
    tick: usize,
}

/// Where a round trip leaves one of its results: `target` gets each token's sum over the ranks, plus any `addend`.
pub(crate) struct Sum {
    pub target: Tensor,
    pub addend: Option<Tensor>,
}

/// An all-to-all that has started, and the tensors that it fills.
struct Transfer {
    pending: Pending<Vec<Tensor>>,
    arriving: Vec<Tensor>,
}

impl RoundTrip {
    /// Plans the all-to-alls of the tokens with these `choices`, and prepares a first trip that sends their `inputs`.
    pub fn first(mesh: &Mesh, router: &Router, choices: &Tensor, inputs: &[Tensor]) -> Result<Self> {
        let inputs = [std::slice::from_ref(choices), inputs].concat();
        let (plan, mut sorted) = Plan::new(mesh, router, choices, &inputs)?;
        sorted.resize(plan.chunks.len(), Vec::new());
        Ok(Self { carries_choices: true, sorted, ..Self::again(Rc::new(plan), inputs) })
    }

    /// Prepares another trip by a `plan` whose first trip is finished.
    pub fn again(plan: Rc<Plan>, inputs: Vec<Tensor>) -> Self {
        let transfers = plan.chunks.iter().map(|_| None).collect();
        Self { sorted: vec![Vec::new(); plan.chunks.len()], plan, inputs, carries_choices: false, transfers, tick: 0 }
    }

    pub fn plan(&self) -> &Rc<Plan> {
        &self.plan
    }

    /// Adds a last input to a trip that has not started.
    pub fn push(&mut self, input: Tensor) {
        self.inputs.push(input);
    }

    /// Starts the first chunk's all-to-all, which the ops before [`Self::finish`] then overlap.
    pub fn start(&mut self) -> Result<()> {
        self.tick = 1;
        self.send_out(0, 0)
    }

    /// Runs the rest of the trip.
    ///
    /// `compute` is given each chunk's inputs as they have arrived, and the permutation that sorts them by this rank's
    /// experts. It returns a tensor for each of the `sums`, with a row for each arrived token, and any work that can
    /// wait. `complete` is given that work once the chunk is on its last hop, so that it overlaps that hop.
    pub fn finish<Work>(
        mut self,
        sums: &[Sum],
        mut compute: impl FnMut(Vec<Tensor>, Permutation) -> Result<(Vec<Tensor>, Work)>,
        mut complete: impl FnMut(Work) -> Result<()>,
    ) -> Result<()> {
        let hops = self.plan.topology.hops.len();
        let chunks = self.plan.chunks.len();
        let mut waiting = VecDeque::new();
        for tick in self.tick..chunks + 2 * hops {
            for stage in (0..=tick.min(2 * hops)).filter(|stage| tick - stage < chunks) {
                let chunk = tick - stage;
                if stage < hops {
                    self.send_out(chunk, stage)?;
                } else if stage == hops {
                    let mut arrived = self.wait(chunk)?;
                    let choices = self.carries_choices.then(|| arrived.remove(0));
                    let (results, work) = compute(arrived, self.plan.order(chunk, hops, choices.as_ref())?)?;
                    self.send_back(chunk, hops - 1, &results)?;
                    waiting.push_back(work);
                } else if stage < 2 * hops {
                    self.relay_back(chunk, 2 * hops - stage)?;
                } else {
                    self.add_up(chunk, sums)?;
                }
                if stage + 1 == 2 * hops {
                    waiting.pop_front().map(&mut complete).transpose()?;
                }
            }
        }
        Ok(())
    }

    /// Copies each token of a `chunk` once for each of its destinations in a `hop`, and starts that hop.
    fn send_out(&mut self, chunk: usize, hop: usize) -> Result<()> {
        let tokens = self.plan.chunks[chunk].tokens.clone();
        let own = |input: &Tensor| Ok(input.rows(tokens.clone())?);
        let inputs = if hop == 0 { self.inputs.iter().map(own).collect::<Result<_>>()? } else { self.wait(chunk)? };
        let order = self.plan.order(chunk, hop, inputs.first().filter(|_| self.carries_choices))?;
        let mut sorted = std::mem::take(&mut self.sorted[chunk]);
        for input in &inputs[sorted.len()..] {
            sorted.push(order.permute(input)?);
        }
        let Messages { sent, received } = &self.plan.chunks[chunk].messages[hop];
        self.transfers[chunk] = Some(Transfer::start(&self.plan.topology.hops[hop].group, &sorted, sent, received)?);
        Ok(())
    }

    /// Starts returning the `results` of a `chunk` over a `hop`.
    fn send_back(&mut self, chunk: usize, hop: usize, results: &[Tensor]) -> Result<()> {
        let Messages { sent, received } = &self.plan.chunks[chunk].messages[hop];
        self.transfers[chunk] = Some(Transfer::start(&self.plan.topology.hops[hop].group, results, received, sent)?);
        Ok(())
    }

    /// Sums each token's results that have returned over a `hop`, and starts returning the sums over the hop before it.
    fn relay_back(&mut self, chunk: usize, hop: usize) -> Result<()> {
        let order = self.plan.order(chunk, hop, None)?;
        let mut sums = Vec::new();
        for rows in self.wait(chunk)? {
            let sum = Tensor::empty(rows.device(), rows.dtype(), order.token_count(), rows.width())?;
            order.unpermute(&rows, None, &sum)?;
            sums.push(sum);
        }
        self.send_back(chunk, hop - 1, &sums)
    }

    /// Sums each token's results that have returned to this rank.
    fn add_up(&mut self, chunk: usize, sums: &[Sum]) -> Result<()> {
        let order = self.plan.order(chunk, 0, None)?;
        let tokens = self.plan.chunks[chunk].tokens.clone();
        for (rows, Sum { target, addend }) in self.wait(chunk)?.iter().zip(sums) {
            let addend = addend.as_ref().map(|addend| addend.rows(tokens.clone())).transpose()?;
            order.unpermute(rows, addend.as_ref(), &target.rows(tokens.clone())?)?;
        }
        Ok(())
    }

    fn wait(&mut self, chunk: usize) -> Result<Vec<Tensor>> {
        let transfer = self.transfers[chunk].take().ok_or_else(|| Error::Misuse("a chunk was not sent".into()))?;
        Ok(transfer.pending.wait().map(|_| transfer.arriving)?)
    }
}

impl Transfer {
    /// Starts one all-to-all of the first rows of all `tensors`.
    fn start(group: &Group, tensors: &[Tensor], sent: &[Message], received: &[Message]) -> Result<Self> {
        let buffer = |tensor: &Tensor| Tensor::empty(tensor.device(), tensor.dtype(), total(received), tensor.width());
        let arriving = tensors.iter().map(buffer).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { pending: group.exchange(split(tensors, sent)?, split(&arriving, received)?)?, arriving })
    }
}

/// Splits the rows of `tensors` into `messages`, peer after peer.
fn split(tensors: &[Tensor], messages: &[Message]) -> Result<Vec<(usize, Tensor)>> {
    let mut parts = Vec::new();
    let mut end = 0;
    for &(peer, rows) in messages {
        end += rows;
        for tensor in tensors {
            parts.push((peer, tensor.rows(end - rows..end)?));
        }
    }
    Ok(parts)
}
