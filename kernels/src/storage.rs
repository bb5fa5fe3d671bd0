//! The memory behind a tensor and its views.

use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError};

use crate::pool::Block;
use crate::{Device, Error, Result};

pub(crate) struct Storage {
    pub device: Device,
    memory: Memory,
}

enum Memory {
    /// Words of four bytes, whatever the dtype, so that an op's f32 result becomes a tensor without a copy.
    Host {
        words: RwLock<Vec<f32>>,
        bytes: usize,
    },
    Pooled(Block),
}

impl Storage {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let block = match device {
            Device::Cpu(_) => {
                let words = bytemuck::try_zeroed_vec(bytes.div_ceil(4));
                return Ok(Self::on_host(device, words.map_err(|()| Error::OutOfHostMemory(bytes as u64))?));
            }
            Device::Gpu(gpu) => gpu.allocate(bytes)?,
            Device::Meta(meta) => meta.allocate(bytes),
        };
        Ok(Self { device: device.clone(), memory: Memory::Pooled(block) })
    }

    pub fn on_host(device: &Device, words: Vec<f32>) -> Self {
        let bytes = size_of_val(words.as_slice());
        if let Device::Cpu(cpu) = device {
            cpu.allocated(bytes);
        }
        Self { device: device.clone(), memory: Memory::Host { words: RwLock::new(words), bytes } }
    }

    /// Where the memory starts on its GPU; zero on other devices.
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

/// Never waits for the lock: its holder is the same op, and waiting would hang.
fn granted<Guard>(attempt: Result<Guard, TryLockError<Guard>>) -> Result<Guard> {
    attempt.map_err(|_| Error::argument("host access", "a tensor is written while a view of its buffer is in use"))
}

impl Drop for Storage {
    fn drop(&mut self) {
        match (&self.device, &self.memory) {
            (Device::Cpu(cpu), Memory::Host { bytes, .. }) => cpu.freed(*bytes),
            (Device::Gpu(gpu), Memory::Pooled(block)) => gpu.free(*block),
            (Device::Meta(meta), Memory::Pooled(block)) => meta.free(*block),
            _ => {}
        }
    }
}
