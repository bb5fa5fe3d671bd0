//! Collectives on the host's data. They block the host, so they are for use between steps.

use primus_rt_kernels::{DType, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Group, Pending};
use crate::backend::{Backend, Work};
use crate::{Error, Result};

/// The size of an element of the integer tensors in which bytes travel.
const WORD: usize = size_of::<i32>();
/// A gather passes through the device in pieces of this size, so that it takes little of its memory.
const PIECE_BYTES: usize = 1 << 23;

impl Group {
    /// Blocks the host until every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.all_gather_slots("barrier", &[0; WORD]).map(drop)
    }

    /// Every rank's bytes, in rank order. Lengths may differ.
    pub fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        const KIND: &str = "all-gather of bytes";
        let lengths = self.all_lengths(KIND, bytes)?;
        let slot = lengths.iter().max().unwrap_or(&0).next_multiple_of(WORD);
        let mut padded = bytes.to_vec();
        padded.resize(slot, 0);
        let all = self.all_gather_slots(KIND, &padded)?;
        Ok(lengths.iter().enumerate().map(|(rank, &length)| all[rank * slot..][..length].to_vec()).collect())
    }

    /// Every rank's value, in rank order, by way of [`Self::all_gather_bytes`]. Floats keep their bits.
    pub fn all_gather_values<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let misuse = |error: &dyn std::fmt::Display| Error::Misuse(format!("a value cannot cross ranks: {error}"));
        let bytes = rmp_serde::to_vec_named(value).map_err(|error| misuse(&error))?;
        let all = self.all_gather_bytes(&bytes)?;
        all.iter().map(|bytes| rmp_serde::from_slice(bytes).map_err(|error| misuse(&error))).collect()
    }

    /// Every rank's bytes, on rank 0 alone. Unlike [`Self::all_gather_bytes`] it suits any amount of data.
    pub fn gather_bytes(&self, bytes: &[u8]) -> Result<Option<Vec<Vec<u8>>>> {
        const KIND: &str = "gather of bytes";
        let Some(backend) = self.backend.as_deref() else { return Ok(Some(vec![bytes.to_vec()])) };
        let device = backend.device();
        let lengths = self.all_lengths(KIND, bytes)?;
        if self.rank > 0 {
            for piece in bytes.chunks(PIECE_BYTES) {
                let piece = Tensor::from_i32(&device, &bytemuck::pod_collect_to_vec(piece))?;
                self.exchange_as(KIND, vec![(0, piece)], Vec::new())?.wait()?;
                // Otherwise all pieces would queue up in page-locked memory.
                device.synchronize()?;
            }
            return backend.check().map(|()| None);
        }
        let receive = |(peer, &length): (usize, &usize)| {
            let mut bytes = Vec::with_capacity(length.next_multiple_of(WORD));
            while bytes.len() < length {
                let piece =
                    Tensor::empty(&device, DType::I32, 1, PIECE_BYTES.min(length - bytes.len()).div_ceil(WORD))?;
                self.exchange_as(KIND, Vec::new(), vec![(peer, piece.clone())])?.wait()?;
                bytes.extend(download(backend, &piece)?);
            }
            bytes.truncate(length);
            Ok(bytes)
        };
        let others = lengths.iter().enumerate().skip(1).map(receive);
        std::iter::once(Ok(bytes.to_vec())).chain(others).collect::<Result<_>>().map(Some)
    }

    fn all_lengths(&self, kind: &'static str, bytes: &[u8]) -> Result<Vec<usize>> {
        let lengths = self.all_gather_slots(kind, &(bytes.len() as u64).to_le_bytes())?;
        Ok(lengths.as_chunks().0.iter().map(|&length| u64::from_le_bytes(length) as usize).collect())
    }

    /// Every rank's `slot`, joined in rank order. All give the same whole number of words.
    fn all_gather_slots(&self, kind: &'static str, slot: &[u8]) -> Result<Vec<u8>> {
        let Some(backend) = self.backend.as_deref().filter(|_| !slot.is_empty()) else { return Ok(slot.to_vec()) };
        // This rank's bytes go in every slot, where a dry run leaves them.
        let whole = Tensor::from_i32(&backend.device(), &bytemuck::pod_collect_to_vec(slot).repeat(self.size))?;
        download(backend, &Pending::new(self.start(kind, Work::AllGather(&whole))?, whole).wait()?)
    }
}

fn download(backend: &dyn Backend, words: &Tensor) -> Result<Vec<u8>> {
    let words = words.to_i32()?;
    backend.check().map(|()| bytemuck::pod_collect_to_vec(&words))
}
