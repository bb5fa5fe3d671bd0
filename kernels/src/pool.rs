//! The books of the caching allocator. GPUs and the meta device share them, so a dry run's peak is exact.

use std::collections::BTreeMap;

const GRANULE: u64 = 512;
/// A free block serves requests down to this fraction of its size, so a shorter micro-batch reuses a longer one's.
const MOST_SLACK: u64 = 4;

/// A range of device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    pub address: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub(crate) struct Pool {
    free: BTreeMap<u64, Vec<u64>>,
    held: u64,
    peak: u64,
}

impl Pool {
    /// The tightest free block that fits, or else a new one at the address that `allocate` returns.
    pub fn take<E>(&mut self, bytes: usize, allocate: impl FnOnce(u64) -> Result<u64, E>) -> Result<Block, E> {
        let bytes = (bytes as u64).max(1).next_multiple_of(GRANULE);
        let mut fitting = self.free.range_mut(bytes..=bytes.saturating_mul(MOST_SLACK));
        if let Some(block) = fitting.find_map(|(&bytes, free)| Some(Block { address: free.pop()?, bytes })) {
            return Ok(block);
        }
        let address = allocate(bytes)?;
        self.held = self.held.saturating_add(bytes);
        self.peak = self.peak.max(self.held);
        Ok(Block { address, bytes })
    }

    pub fn give_back(&mut self, block: Block) {
        self.free.entry(block.bytes).or_default().push(block.address);
    }

    /// Forgets every free block, and returns their addresses for the caller to release.
    pub fn drain(&mut self) -> Vec<u64> {
        let free = std::mem::take(&mut self.free);
        self.held -= free.iter().map(|(bytes, addresses)| bytes * addresses.len() as u64).sum::<u64>();
        free.into_values().flatten().collect()
    }

    pub fn reset_peak(&mut self) {
        self.peak = self.held;
    }

    /// Bytes taken from the device, in use or free.
    pub fn held(&self) -> u64 {
        self.held
    }

    pub fn peak(&self) -> u64 {
        self.peak
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take(pool: &mut Pool, bytes: usize) -> Block {
        let next = pool.held();
        pool.take(bytes, |_| Ok::<_, ()>(next)).unwrap()
    }

    #[test]
    fn a_freed_block_serves_requests_of_about_its_size() {
        let mut pool = Pool::default();
        let block = take(&mut pool, 8192);
        pool.give_back(block);
        assert_ne!(take(&mut pool, 8193).address, block.address);
        assert_ne!(take(&mut pool, 1024).address, block.address);
        assert_eq!(take(&mut pool, 4096), block);
        assert_eq!(pool.peak(), 8192 + 8704 + 1024);
    }

    #[test]
    fn draining_releases_only_free_blocks_and_keeps_the_peak() {
        let mut pool = Pool::default();
        let (freed, _kept) = (take(&mut pool, 1024), take(&mut pool, 512));
        pool.give_back(freed);
        assert_eq!(pool.drain(), [freed.address]);
        assert_eq!((pool.held(), pool.peak()), (512, 1536));
    }
}
