//! A CPU rank's memory for tensors.
//!
//! It keeps freed buffers for the next step, which would otherwise spend a tenth of its time on page faults.

use std::collections::VecDeque;
use std::sync::Mutex;

use crate::{Error, Result, lock};

/// The smallest buffer that is kept, in words. The system's allocator reuses smaller ones by itself.
const MIN_SPARE_WORDS: usize = 1 << 14;
/// The most bytes that cached free buffers may take. They also never exceed the peak of the memory in use.
const MAX_SPARE_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub(crate) struct Heap(Mutex<State>);

#[derive(Default)]
struct State {
    live: u64,
    peak: u64,
    /// Freed buffers that can be reused, oldest first.
    spares: VecDeque<Vec<f32>>,
    spare_bytes: u64,
}

impl Heap {
    /// A buffer of `len` words with unspecified values. Tests make them NaN, to expose an op that reads what it never
    /// wrote.
    pub fn take(&self, len: usize) -> Result<Vec<f32>> {
        let spare = lock(&self.0).take_spare(len);
        let fresh = || bytemuck::try_zeroed_vec(len).map_err(|()| Error::OutOfHostMemory(bytes(len)));
        let mut words = spare.map_or_else(fresh, Ok)?;
        if cfg!(test) {
            words.fill(f32::from_bits(u32::MAX));
        }
        let state = &mut *lock(&self.0);
        state.live += bytes(len);
        state.peak = state.peak.max(state.live);
        Ok(words)
    }

    pub fn give_back(&self, words: Vec<f32>) {
        let state = &mut *lock(&self.0);
        state.live -= bytes(words.len());
        if words.len() >= MIN_SPARE_WORDS {
            state.spare_bytes += bytes(words.len());
            state.spares.push_back(words);
        }
        while state.spare_bytes > state.peak.min(MAX_SPARE_BYTES)
            && let Some(oldest) = state.spares.pop_front()
        {
            state.spare_bytes -= bytes(oldest.len());
        }
    }

    /// The most bytes that were in use at once.
    pub fn peak(&self) -> u64 {
        lock(&self.0).peak
    }

    /// Frees the spare buffers, and restarts the peak from those in use.
    pub fn reset_peak(&self) {
        let state = &mut *lock(&self.0);
        *state = State { live: state.live, peak: state.live, ..State::default() };
    }
}

impl State {
    fn take_spare(&mut self, len: usize) -> Option<Vec<f32>> {
        let newest = self.spares.iter().rposition(|spare| spare.len() == len)?;
        self.spare_bytes -= bytes(len);
        self.spares.remove(newest)
    }
}

fn bytes(words: usize) -> u64 {
    (words as u64).saturating_mul(4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_comes_back_and_spares_stay_under_the_peak() {
        let heap = Heap::default();
        let first = heap.take(MIN_SPARE_WORDS).unwrap();
        let address = first.as_ptr();
        heap.give_back(first);
        let second = heap.take(MIN_SPARE_WORDS).unwrap();
        assert_eq!(second.as_ptr(), address);
        heap.give_back(second);

        for len in MIN_SPARE_WORDS..MIN_SPARE_WORDS + 50 {
            heap.give_back(heap.take(len).unwrap());
        }
        assert_eq!(heap.peak(), bytes(MIN_SPARE_WORDS + 49));
        assert_eq!(lock(&heap.0).spares.len(), 1);
    }
}
