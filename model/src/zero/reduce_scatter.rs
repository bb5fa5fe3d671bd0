//! A buffer's gradients in f32, on their way from each rank's passes to one sum for each shard.

use std::cell::OnceCell;

use primus_rt_collectives::{Axis, Group, Mesh, Pending, Reduce};
use primus_rt_kernels::{DType, Device, Tensor, ops};

use crate::error::{Error, Result};

pub(super) struct Gradients {
    shards: Group,
    replicas: Group,
    /// What passes add to. Under ZeRO 1 it lasts, and `sum` is a view of it; otherwise each reduction uses one up.
    whole: OnceCell<Tensor>,
    keeps_whole: bool,
    sum: Tensor,
    /// Whether the step's last reduction has started.
    closed: bool,
    scattering: Option<Pending<Tensor>>,
    crossing_replicas: Option<Pending<Tensor>>,
}

impl Gradients {
    pub fn new(device: &Device, mesh: &Mesh, shards: &Group, shard_len: usize, keeps_whole: bool) -> Result<Self> {
        let (shards, replicas) = (shards.clone(), mesh.group(Axis::Replicas).clone());
        let zeros = |len| Tensor::zeros(device, DType::F32, 1, len);
        let (sum, whole) = if keeps_whole {
            let whole = zeros(shard_len * shards.size())?;
            (shards.shard_of(&whole)?, OnceCell::from(whole))
        } else {
            (zeros(shard_len)?, OnceCell::new())
        };
        Ok(Self { shards, replicas, whole, keeps_whole, sum, closed: false, scattering: None, crossing_replicas: None })
    }

    /// The whole gradients, for a pass to add to.
    pub fn open(&self) -> Result<&Tensor> {
        if self.closed {
            return Err(Error::Misuse("a pass ran between the step's last one and the update".into()));
        }
        if let Some(whole) = self.whole.get() {
            return Ok(whole);
        }
        let whole = Tensor::zeros(self.sum.device(), DType::F32, 1, self.sum.len() * self.shards.size())?;
        Ok(self.whole.get_or_init(|| whole))
    }

    /// Starts summing what has been added into the shards. A lasting whole waits for the step's `last` call.
    pub fn reduce(&mut self, last: bool) -> Result<()> {
        if self.closed || (self.keeps_whole && !last) {
            return Ok(());
        }
        self.land()?;
        self.scattering = Some(self.shards.reduce_scatter(self.open()?.clone())?);
        if !self.keeps_whole {
            self.whole.take();
        }
        self.closed = last;
        Ok(())
    }

    /// Waits for the reduction if that frees memory, or lets the sum set off across the replicas.
    pub fn advance(&mut self) -> Result<()> {
        if self.keeps_whole && self.replicas.size() == 1 { Ok(()) } else { self.land() }
    }

    /// Makes later work on the device follow all the reductions.
    pub fn finish(&mut self) -> Result<()> {
        self.land()?;
        self.crossing_replicas.take().map(Pending::wait).transpose()?;
        Ok(())
    }

    /// This rank's shard of the step's sum.
    pub fn sum(&self) -> Result<&Tensor> {
        let finished = self.closed && self.scattering.is_none() && self.crossing_replicas.is_none();
        finished.then_some(&self.sum).ok_or_else(|| Error::Misuse("the step's gradients are not finished".into()))
    }

    pub fn clear(&mut self) -> Result<()> {
        self.closed = false;
        Ok(self.whole.get().unwrap_or(&self.sum).zero()?)
    }

    fn land(&mut self) -> Result<()> {
        let Some(scattering) = self.scattering.take() else { return Ok(()) };
        let shard = scattering.wait()?;
        if !self.keeps_whole {
            ops::add(&shard, &self.sum)?;
        }
        if self.closed {
            self.crossing_replicas = Some(self.replicas.all_reduce(self.sum.clone(), Reduce::Sum)?);
        }
        Ok(())
    }
}
