//! The reduction of a flat buffer's f32 gradients: a reduce-scatter over the shard group, then an all-reduce of each
//! shard over the HSDP replicas.

use std::cell::OnceCell;

use primus_rt_collectives::{Axis, Group, Mesh, Pending, Reduce};
use primus_rt_kernels::{DType, Device, Tensor, ops};

use super::unsharded_gradients::UnshardedGradients;
use crate::error::{Error, Result};

/// A flat buffer's gradients, and the collectives that are summing them.
pub(super) struct Gradients {
    shards: Group,
    replicas: Group,
    /// The unsharded gradients, which backward passes add to. Under ZeRO 2 and 3, each reduce-scatter frees them.
    whole: OnceCell<UnshardedGradients>,
    /// Whether `whole` is never freed (ZeRO 1). `sum` is then a view of it.
    keeps_whole: bool,
    /// This rank's shard of the sum over the ranks.
    sum: Tensor,
    /// Whether a reduce-scatter of this step has been added to `sum`. The first one overwrites it.
    has_sum: bool,
    /// Whether the step's last reduce-scatter has started.
    closed: bool,
    reduce_scatter: Option<Pending<Tensor>>,
    replica_all_reduce: Option<Pending<Tensor>>,
}

impl Gradients {
    pub fn new(device: &Device, mesh: &Mesh, shards: &Group, shard_len: usize, keeps_whole: bool) -> Result<Self> {
        let whole = keeps_whole.then(|| UnshardedGradients::new(device, shard_len * shards.size())).transpose()?;
        let whole = whole.map_or_else(OnceCell::new, OnceCell::from);
        let sum = match whole.get() {
            Some(whole) => shards.shard_of(whole.row())?,
            None => Tensor::empty(device, DType::F32, 1, shard_len)?,
        };
        Ok(Self {
            shards: shards.clone(),
            replicas: mesh.group(Axis::Replicas).clone(),
            whole,
            keeps_whole,
            sum,
            has_sum: false,
            closed: false,
            reduce_scatter: None,
            replica_all_reduce: None,
        })
    }

    /// The unsharded gradients, for a backward pass to add to. They are allocated on first use.
    pub fn unsharded(&self) -> Result<&UnshardedGradients> {
        if self.closed {
            return Err(Error::Misuse("a pass ran between the step's last one and the update".into()));
        }
        if let Some(whole) = self.whole.get() {
            return Ok(whole);
        }
        let whole = UnshardedGradients::new(self.sum.device(), self.sum.len() * self.shards.size())?;
        Ok(self.whole.get_or_init(|| whole))
    }

    /// Starts the reduce-scatter of what has been added. Under ZeRO 1, only the step's `last` call does.
    pub fn reduce(&mut self, last: bool) -> Result<()> {
        if self.closed || (self.keeps_whole && !last) {
            return Ok(());
        }
        self.finish_reduce_scatter()?;
        let whole = self.unsharded()?;
        whole.zero_unwritten(0..whole.row().len())?;
        self.reduce_scatter = Some(self.shards.reduce_scatter(whole.row().clone())?);
        if !self.keeps_whole {
            self.whole.take();
        }
        self.closed = last;
        Ok(())
    }

    /// Waits for the reduce-scatter if that frees memory, or lets the all-reduce over the replicas start.
    pub fn advance(&mut self) -> Result<()> {
        if self.keeps_whole && self.replicas.size() == 1 { Ok(()) } else { self.finish_reduce_scatter() }
    }

    /// Makes later work on the device wait for both collectives.
    pub fn finish(&mut self) -> Result<()> {
        self.finish_reduce_scatter()?;
        self.replica_all_reduce.take().map(Pending::wait).transpose()?;
        Ok(())
    }

    /// This rank's shard of the step's gradient. The reduction must be finished.
    pub fn sum(&self) -> Result<&Tensor> {
        let finished = self.closed && self.reduce_scatter.is_none() && self.replica_all_reduce.is_none();
        finished.then_some(&self.sum).ok_or_else(|| Error::Misuse("the step's gradients are not finished".into()))
    }

    /// Clears the gradients for the next step.
    pub fn clear(&mut self) {
        self.closed = false;
        self.has_sum = false;
        self.whole.get().into_iter().for_each(UnshardedGradients::clear);
    }

    /// Accumulates the reduce-scatter's result. After the step's last one, it starts the all-reduce over the replicas.
    fn finish_reduce_scatter(&mut self) -> Result<()> {
        let Some(pending) = self.reduce_scatter.take() else { return Ok(()) };
        let shard = pending.wait()?;
        if !self.keeps_whole {
            let accumulate = if std::mem::replace(&mut self.has_sum, true) { ops::add } else { ops::copy };
            accumulate(&shard, &self.sum)?;
        }
        if self.closed {
            self.replica_all_reduce = Some(self.replicas.all_reduce(self.sum.clone(), Reduce::Sum)?);
        }
        Ok(())
    }
}
