//! The memory behind a tensor and its views.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError};

use crate::device::pool::Block;
use crate::{Device, Error, Result};

pub(crate) struct Storage {
    pub device: Device,
    memory: Memory,
}

enum Memory {
    /// Words of four bytes, whatever the dtype, so that ops work on f32 in place.
    Host {
        words: RwLock<Vec<f32>>,
        /// The same allocation on the CPU's [mirror](Device::cpu_mirrored_on), if it has one.
        mirrored: Option<Block>,
    },
    Pooled(Block),
}

impl Storage {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let memory = match device {
            Device::Cpu(cpu) => Memory::Host {
                words: RwLock::new(cpu.heap.take(bytes.div_ceil(4))?),
                mirrored: cpu.mirror.as_ref().map(|meta| meta.allocate(bytes)),
            },
            Device::Gpu(gpu) => Memory::Pooled(gpu.allocate(bytes)?),
            Device::Meta(meta) => Memory::Pooled(meta.allocate(bytes)),
        };
        Ok(Self { device: device.clone(), memory })
    }

    /// The memory's address on its GPU; zero on other devices.
    pub fn address(&self) -> u64 {
        match self.memory {
            Memory::Host { .. } => 0,
            Memory::Pooled(block) => block.address,
        }
    }

    pub fn read(&self) -> Result<RwLockReadGuard<'_, Vec<f32>>> {
        granted(self.words()?.try_read())
    }

    pub fn write(&self) -> Result<RwLockWriteGuard<'_, Vec<f32>>> {
        granted(self.words()?.try_write())
    }

    fn words(&self) -> Result<&RwLock<Vec<f32>>> {
        match &self.memory {
            Memory::Host { words, .. } => Ok(words),
            Memory::Pooled(_) => Err(Error::argument("host access", format!("the tensor is on {:?}", self.device))),
        }
    }
}

/// The guard from a `try_read` or `try_write`, or an error. Only the same op could hold the lock, so waiting would
/// deadlock.
fn granted<Guard>(attempt: Result<Guard, TryLockError<Guard>>) -> Result<Guard> {
    attempt.map_err(|_| Error::argument("host access", "a tensor is written while a view of its buffer is in use"))
}

impl Drop for Storage {
    fn drop(&mut self) {
        match (&self.device, &mut self.memory) {
            (Device::Cpu(cpu), Memory::Host { words, mirrored }) => {
                cpu.heap.give_back(std::mem::take(words.get_mut().unwrap_or_else(PoisonError::into_inner)));
                cpu.mirror.iter().zip(*mirrored).for_each(|(meta, block)| meta.free(block));
            }
            (Device::Gpu(gpu), Memory::Pooled(block)) => gpu.free(*block),
            (Device::Meta(meta), Memory::Pooled(block)) => meta.free(*block),
            _ => {}
        }
    }
}
