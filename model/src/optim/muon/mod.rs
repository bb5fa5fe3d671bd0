//! Muon: momentum whose matrices are orthogonalized, as `torch.optim.Muon` computes it with Nesterov momentum and
//! `adjust_lr_fn = "match_rms_adamw"`.
//!
//! The momentum is sharded like any optimizer state. Each matrix's direction is gathered on one rank, its *home*, which
//! orthogonalizes it whole and sends the result to all that hold a part. So every layout gives the one-rank update.

mod holders;
mod newton_schulz;
mod plan;

use primus_rt_collectives::{Group, Pending};
use primus_rt_kernels::{DType, Device, Tensor, ops, optim};

use self::plan::{Batch, Home, Place, Round, Segment};
use super::AdamW;
use super::clip::Clip;
use super::part::{Part, Slice};
use crate::error::Result;
use crate::params::State;
use crate::zero::ShardedParams;

/// The hyperparameters of Muon, which trains the projections inside the layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Muon {
    /// The decay rate of the momentum.
    pub momentum: f64,
    /// The algorithm for all other tensors: the embedding, the head, routers, filters and vectors.
    pub adamw: AdamW,
}

impl Muon {
    /// The running mean of a projection's gradient. Checkpoints store it under this name.
    pub const STATE: State = State::Optimizer("momentum");
}

/// One rank's plan of a Muon update.
pub(super) struct MuonPlan {
    momentum: f64,
    rounds: Vec<Round>,
    world: Group,
    device: Device,
    /// The dtype of the messages and of the iteration.
    dtype: DType,
}

/// A round whose messages are in flight.
struct InFlight<'a> {
    round: &'a Round,
    /// One row for each of the round's batches.
    batches: Vec<Tensor>,
    /// Each segment's direction: a view of its batch, or a message.
    directions: Vec<Tensor>,
    messages: Pending<Vec<Tensor>>,
}

impl MuonPlan {
    pub fn new(muon: Muon, shards: &ShardedParams, parts: &[Part]) -> Self {
        Self {
            momentum: muon.momentum,
            rounds: plan::rounds(shards, parts),
            world: shards.mesh().world().clone(),
            device: shards.device().clone(),
            dtype: shards.precision(),
        }
    }

    /// Updates the projections. `slices` has the tensors of each part that the plan was made for.
    ///
    /// A round's iterations overlap the next round's gather and the previous round's scatter.
    pub fn update(&self, slices: &[Slice], clip: &Clip) -> Result<()> {
        let kernel =
            optim::Muon { momentum: self.momentum, clip: clip.max_norm, norm_squared: clip.grad_norm.squared() };
        let mut gathers = self.rounds.iter().map(|round| self.gather(round, slices, kernel));
        let mut gathering = gathers.next().transpose()?;
        let mut scattering = None;
        while let Some(gathered) = gathering {
            gathering = gathers.next().transpose()?;
            if let Some(previous) = scattering.replace(self.orthogonalize_and_scatter(gathered)?) {
                apply(previous, slices, kernel)?;
            }
        }
        scattering.map_or(Ok(()), |last| apply(last, slices, kernel))
    }

    /// Advances the momentum of this rank's segments, and starts sending their directions to the home ranks.
    fn gather<'a>(&self, round: &'a Round, slices: &[Slice], kernel: optim::Muon) -> Result<InFlight<'a>> {
        let batches = round.batches.iter().map(|&Batch { shape, count }| {
            let allocate = if shape.has_extra_rows { Tensor::zeros } else { Tensor::empty };
            allocate(&self.device, self.dtype, 1, count * shape.len())
        });
        let batches = batches.collect::<Result<Vec<_>, _>>()?;
        let mut directions = Vec::new();
        let mut sends = Vec::new();
        for Segment { part, range, home, .. } in &round.segments {
            let Slice { gradient, states, .. } = slices[*part].within(range.clone())?;
            let (direction, is_source) = match home {
                Home::Here(place) => (view(&batches, place)?, true),
                Home::Away(link) => (Tensor::empty(&self.device, self.dtype, 1, range.len())?, link.is_source),
            };
            kernel.advance(&gradient, &states[0], is_source.then_some(&direction))?;
            if let (Home::Away(link), true) = (home, is_source) {
                sends.push((link.rank, direction.clone()));
            }
            directions.push(direction);
        }
        let sources = round.transfers.iter().filter(|transfer| transfer.holder.is_source);
        let receives = sources.map(|transfer| Ok((transfer.holder.rank, view(&batches, &transfer.place)?)));
        let messages = self.world.exchange(sends, receives.collect::<Result<_>>()?)?;
        Ok(InFlight { round, batches, directions, messages })
    }

    /// Orthogonalizes this rank's matrices, and starts sending the results to the ranks that hold them.
    fn orthogonalize_and_scatter<'a>(&self, gathered: InFlight<'a>) -> Result<InFlight<'a>> {
        let InFlight { round, batches, mut directions, messages } = gathered;
        messages.wait()?;
        let results = round.batches.iter().zip(batches).map(|(batch, pieces)| orthogonalize(batch, pieces));
        let batches = results.collect::<Result<Vec<_>>>()?;
        let mut receives = Vec::new();
        for (segment, direction) in round.segments.iter().zip(&mut directions) {
            match &segment.home {
                Home::Here(place) => *direction = view(&batches, place)?,
                Home::Away(link) => receives.push((link.rank, direction.clone())),
            }
        }
        let sends = round.transfers.iter().map(|transfer| Ok((transfer.holder.rank, view(&batches, &transfer.place)?)));
        let messages = self.world.exchange(sends.collect::<Result<_>>()?, receives)?;
        Ok(InFlight { round, batches, directions, messages })
    }
}

/// Decays the weights of this rank's segments, and moves them against their orthogonalized directions.
fn apply(scattered: InFlight, slices: &[Slice], kernel: optim::Muon) -> Result<()> {
    scattered.messages.wait()?;
    for (segment, direction) in scattered.round.segments.iter().zip(&scattered.directions) {
        let Slice { master, rounded, hyper, .. } = slices[segment.part].within(segment.range.clone())?;
        let factors = [1.0 - hyper.lr * hyper.weight_decay, hyper.lr * segment.gain];
        kernel.apply(factors, direction, &master, rounded.as_ref())?;
    }
    Ok(())
}

/// Orthogonalizes a batch. Both `pieces` and the result are one row, with the matrices' pieces one after the other.
fn orthogonalize(&Batch { shape, count }: &Batch, pieces: Tensor) -> Result<Tensor> {
    let [rows, columns] = shape.whole();
    let [_, cuts] = shape.cuts;
    if cuts == 1 {
        let result = newton_schulz::orthogonalize(pieces.reshape(count * rows, columns)?, count)?;
        return Ok(result.reshape(1, pieces.len())?);
    }
    // The pieces of a row-parallel layer belong side by side.
    let width = columns / cuts;
    let stacked = pieces.reshape(count * cuts * rows, width)?;
    let for_each_piece = |whole: &Tensor, copy: fn(&Tensor, &Tensor) -> primus_rt_kernels::Result<()>| {
        (0..count * cuts).try_for_each(|piece| {
            let matrix = whole.rows(piece / cuts * rows..(piece / cuts + 1) * rows)?;
            let beside = matrix.columns(piece % cuts * width..(piece % cuts + 1) * width)?;
            copy(&stacked.rows(piece * rows..(piece + 1) * rows)?, &beside)
        })
    };
    let whole = Tensor::empty(pieces.device(), pieces.dtype(), count * rows, columns)?;
    for_each_piece(&whole, ops::copy)?;
    for_each_piece(&newton_schulz::orthogonalize(whole, count)?, |piece, beside| ops::copy(beside, piece))?;
    Ok(pieces)
}

fn view(batches: &[Tensor], place: &Place) -> Result<Tensor> {
    Ok(batches[place.batch].columns(place.range.clone())?)
}
