//! A buffer's weights in the run's precision: this rank's shard, and the whole while it is gathered.

use primus_rt_collectives::{Group, Pending};
use primus_rt_kernels::{DType, Device, Tensor, ops};

use crate::error::{Error, Result};

pub(super) struct Weights {
    group: Group,
    shard: Tensor,
    /// Below ZeRO 3 the whole has a lasting place. The shard is then a view of it, so one rank copies nothing.
    home: Option<Tensor>,
    whole: Whole,
}

#[derive(Default)]
enum Whole {
    #[default]
    Absent,
    Arriving(Pending<Tensor>),
    Ready(Tensor),
}

impl Weights {
    pub fn new(device: &Device, group: &Group, dtype: DType, shard_len: usize, keeps_whole: bool) -> Result<Self> {
        let home = keeps_whole.then(|| Tensor::empty(device, dtype, 1, shard_len * group.size())).transpose()?;
        let shard = match &home {
            Some(home) => group.shard_of(home)?,
            None => Tensor::empty(device, dtype, 1, shard_len)?,
        };
        Ok(Self { group: group.clone(), shard, home, whole: Whole::Absent })
    }

    pub fn shard(&self) -> &Tensor {
        &self.shard
    }

    pub fn whole(&self) -> Result<&Tensor> {
        match &self.whole {
            Whole::Ready(whole) => Ok(whole),
            _ => Err(Error::Misuse("weights were used before they were gathered".into())),
        }
    }

    /// Starts gathering the whole, unless it is here or on its way.
    pub fn prefetch(&mut self) -> Result<()> {
        if matches!(self.whole, Whole::Absent) {
            let whole = self.home.clone().map_or_else(|| self.new_whole(), Ok)?;
            self.whole = Whole::Arriving(self.group.all_gather(whole)?);
        }
        Ok(())
    }

    /// Makes later work on the device follow the gather.
    pub fn acquire(&mut self) -> Result<()> {
        self.prefetch()?;
        self.whole = match std::mem::take(&mut self.whole) {
            Whole::Arriving(pending) => Whole::Ready(pending.wait()?),
            ready => ready,
        };
        Ok(())
    }

    /// Frees the whole, if it has no lasting place.
    pub fn release(&mut self) {
        if self.home.is_none() {
            self.whole = Whole::Absent;
        }
    }

    /// Lets `write` change the shard. The whole must then be gathered again.
    pub fn change(&mut self, write: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
        self.whole = Whole::Absent; // waits for a gather that still reads the shard
        write(&self.shard)
    }

    /// Takes a new `whole` that every rank has.
    pub fn replace(&mut self, whole: &Tensor) -> Result<()> {
        self.whole = Whole::Absent;
        let Some(home) = &self.home else { return Ok(ops::copy(&self.group.shard_of(whole)?, &self.shard)?) };
        ops::copy(whole, home)?;
        self.whole = Whole::Ready(home.clone());
        Ok(())
    }

    fn new_whole(&self) -> Result<Tensor> {
        let whole = Tensor::empty(self.shard.device(), self.shard.dtype(), 1, self.shard.len() * self.group.size())?;
        ops::copy(&self.shard, &self.group.shard_of(&whole)?)?;
        Ok(whole)
    }
}
