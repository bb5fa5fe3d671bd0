//! The all-gather of a flat buffer's weights: from this rank's shard to the whole buffer.

use primus_rt_collectives::{Group, Pending};
use primus_rt_kernels::{DType, Device, Tensor, ops};

use crate::error::{Error, Result};

/// This rank's shard of a buffer's weights, and the whole buffer while it is gathered.
pub(super) struct Weights {
    group: Group,
    shard: Tensor,
    /// The memory of the whole buffer, if it is never freed (ZeRO 1 and 2). The shard is then a view of it, so the
    /// all-gather is in place.
    persistent: Option<Tensor>,
    whole: Whole,
}

#[derive(Default)]
enum Whole {
    #[default]
    Absent,
    Gathering(Pending<Tensor>),
    Ready(Tensor),
}

impl Weights {
    pub fn new(device: &Device, group: &Group, dtype: DType, shard_len: usize, keeps_whole: bool) -> Result<Self> {
        let persistent = keeps_whole.then(|| Tensor::empty(device, dtype, 1, shard_len * group.size())).transpose()?;
        let shard = match &persistent {
            Some(whole) => group.shard_of(whole)?,
            None => Tensor::empty(device, dtype, 1, shard_len)?,
        };
        Ok(Self { group: group.clone(), shard, persistent, whole: Whole::Absent })
    }

    pub fn shard(&self) -> &Tensor {
        &self.shard
    }

    /// Whether the whole buffer's memory is never freed.
    pub fn is_persistent(&self) -> bool {
        self.persistent.is_some()
    }

    pub fn is_gathered(&self) -> bool {
        matches!(self.whole, Whole::Ready(_))
    }

    /// The whole buffer, which [`Self::unshard`] must have gathered.
    pub fn whole(&self) -> Result<&Tensor> {
        match &self.whole {
            Whole::Ready(whole) => Ok(whole),
            _ => Err(Error::Misuse("weights were used before they were gathered".into())),
        }
    }

    /// Starts the all-gather, unless it has started or finished.
    pub fn prefetch(&mut self) -> Result<()> {
        if matches!(self.whole, Whole::Absent) {
            let whole = self.persistent.clone().map_or_else(|| self.allocate_whole(), Ok)?;
            self.whole = match self.group.size() {
                1 => Whole::Ready(whole),
                _ => Whole::Gathering(self.group.all_gather(whole)?),
            };
        }
        Ok(())
    }

    /// Starts the all-gather if need be, and makes later work on the device wait for it.
    pub fn unshard(&mut self) -> Result<()> {
        self.prefetch()?;
        self.whole = match std::mem::take(&mut self.whole) {
            Whole::Gathering(pending) => Whole::Ready(pending.wait()?),
            ready => ready,
        };
        Ok(())
    }

    /// Frees the whole buffer, unless it is persistent.
    pub fn reshard(&mut self) {
        if self.persistent.is_none() {
            self.whole = Whole::Absent;
        }
    }

    /// Lets `write` change the shard. The whole buffer must then be gathered again.
    pub fn change<T>(&mut self, write: impl FnOnce(&Tensor) -> Result<T>) -> Result<T> {
        self.whole = Whole::Absent; // waits for an all-gather that still reads the shard
        write(&self.shard)
    }

    /// Sets the weights from a `whole` buffer that every rank has, with no communication.
    pub fn replace(&mut self, whole: &Tensor) -> Result<()> {
        self.whole = Whole::Absent;
        let Some(persistent) = &self.persistent else {
            return Ok(ops::copy(&self.group.shard_of(whole)?, &self.shard)?);
        };
        ops::copy(whole, persistent)?;
        self.whole = Whole::Ready(persistent.clone());
        Ok(())
    }

    /// Allocates the whole buffer, and copies this rank's shard into its place.
    fn allocate_whole(&self) -> Result<Tensor> {
        let whole = Tensor::empty(self.shard.device(), self.shard.dtype(), 1, self.shard.len() * self.group.size())?;
        ops::copy(&self.shard, &self.group.shard_of(&whole)?)?;
        Ok(whole)
    }
}
