//! An asynchronous copy of tensors to host memory, which overlaps a GPU's later ops.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::device::gpu::PinnedBuffer;
use crate::{DType, Device, Error, Event, Gpu, Result, Stream, Tensor};

/// Host memory for a list of dense f32 tensors. For a GPU it is pinned, which is slow to allocate, so make it once.
pub struct HostSnapshot(Memory);

enum Memory {
    Plain(Vec<Vec<f32>>),
    Pinned {
        gpu: Gpu,
        stream: Stream,
        buffers: Vec<PinnedBuffer>,
        /// The tensors being copied. Holding them keeps the allocator from reusing their memory while the stream reads
        /// it.
        sources: Vec<Tensor>,
    },
}

/// An event at the end of a [`HostSnapshot`]'s copy.
#[must_use = "wait for it before the tensors change"]
pub struct Fence(Option<(Gpu, Event)>);

impl HostSnapshot {
    /// Allocates room for tensors with these numbers of elements.
    pub fn new(device: &Device, lens: &[usize]) -> Result<Self> {
        let bytes = |len: usize| len * size_of::<f32>();
        let Some(gpu) = device.as_gpu() else {
            let plain = |&len| bytemuck::try_zeroed_vec(len).map_err(|()| Error::OutOfHostMemory(bytes(len) as u64));
            return lens.iter().map(plain).collect::<Result<_>>().map(Memory::Plain).map(Self);
        };
        let buffers = lens.iter().map(|&len| gpu.pinned(bytes(len))).collect::<Result<_>>()?;
        Ok(Self(Memory::Pinned { gpu: gpu.clone(), stream: gpu.new_stream()?, buffers, sources: Vec::new() }))
    }

    /// Copies the values that `tensors` have after the ops issued so far. On a GPU neither the host nor later ops wait
    /// for the copy.
    pub fn copy(&mut self, tensors: &[&Tensor]) -> Result<Fence> {
        let fits = |tensor: &&Tensor| (tensor.is_dense() && tensor.dtype() == DType::F32).then(|| tensor.len());
        if !tensors.iter().map(fits).eq(self.lens().into_iter().map(Some)) {
            return Err(Error::argument(
                "host_snapshot",
                "the tensors are not dense f32 of the lengths that it was made for",
            ));
        }
        match &mut self.0 {
            Memory::Plain(buffers) => {
                for (tensor, buffer) in tensors.iter().zip(buffers) {
                    tensor.with_bytes(|bytes| cast_slice_mut(buffer).copy_from_slice(bytes))?;
                }
                Ok(Fence(None))
            }
            Memory::Pinned { gpu, stream, buffers, sources } => {
                stream.synchronize()?;
                *sources = tensors.iter().copied().cloned().collect();
                stream.wait(&gpu.stream().record()?)?;
                for (tensor, buffer) in tensors.iter().zip(buffers) {
                    // SAFETY: the lengths agree, and `values` and `drop` wait for the stream first.
                    unsafe { buffer.fetch(stream, tensor.address())? };
                }
                Ok(Fence(Some((gpu.clone(), stream.record()?))))
            }
        }
    }

    /// The copied values of each tensor. It blocks until the copy is complete.
    pub fn values(&mut self) -> Result<Vec<&[f32]>> {
        match &mut self.0 {
            Memory::Plain(buffers) => Ok(buffers.iter().map(Vec::as_slice).collect()),
            Memory::Pinned { stream, buffers, .. } => {
                stream.synchronize()?;
                Ok(buffers.iter_mut().map(|buffer| cast_slice(buffer.bytes())).collect())
            }
        }
    }

    fn lens(&self) -> Vec<usize> {
        match &self.0 {
            Memory::Plain(buffers) => buffers.iter().map(Vec::len).collect(),
            Memory::Pinned { buffers, .. } => buffers.iter().map(|buffer| buffer.len() / size_of::<f32>()).collect(),
        }
    }
}

impl Drop for HostSnapshot {
    fn drop(&mut self) {
        if let Memory::Pinned { stream, .. } = &self.0 {
            // Only a broken device fails here, and it copies no more.
            let _ = stream.synchronize();
        }
    }
}

impl Fence {
    /// Makes later ops wait for the copy. The host does not wait.
    pub fn wait(&self) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |(gpu, copied)| gpu.stream().wait(copied))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_keeps_the_values_from_before_the_fence(device: &Device, len: usize) -> Result<()> {
        let values: Vec<f32> = (0..len).map(|index| (index % 1009) as f32).collect();
        let whole = Tensor::empty(device, DType::F32, 1, len)?;
        let parts = [whole.columns(3..len)?, whole.columns(0..0)?, whole.columns(1..3)?];
        let mut snapshot = HostSnapshot::new(device, &[len - 3, 0, 2])?;
        for _ in 0..2 {
            whole.write_f32(&values)?;
            snapshot.copy(&parts.each_ref())?.wait()?;
            whole.zero()?;
            assert!(snapshot.values()? == [&values[3..], &[], &values[1..3]]);
        }
        assert!(snapshot.copy(&[&whole]).is_err());
        Ok(())
    }

    #[test]
    fn a_snapshot_keeps_the_values_from_before_its_fence() -> Result<()> {
        assert_keeps_the_values_from_before_the_fence(&Device::cpu(), 100)
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_snapshot_keeps_the_values_from_before_its_fence_on_the_gpu() -> Result<()> {
        assert_keeps_the_values_from_before_the_fence(&Device::gpu(0)?, 1 << 24)
    }
}
