//! The caching allocator's bookkeeping. GPUs and the meta device share it, so a dry run's peak is exact.
//!
//! Each allocation from the driver is a *slab*. Free slabs are split for smaller requests, and the pieces coalesce when
//! they are freed. So a short-lived large tensor wastes nothing when long-lived small ones take its place.

use std::collections::{BTreeMap, BTreeSet};

const GRANULE: u64 = 512;
/// The size in bytes from which a request counts as large. Small requests have slabs of their own, so that a scalar
/// never fragments the memory of a matrix.
const LARGE: u64 = 1 << 20;

/// A range of device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    pub address: u64,
    pub bytes: u64,
    place: Place,
}

/// A position in a slab. The allocator orders pieces by it and never by an address, which differs from run to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    slab: u64,
    offset: u64,
}

struct Slab {
    address: u64,
    bytes: u64,
}

#[derive(Default)]
pub(crate) struct Pool {
    slabs: BTreeMap<u64, Slab>,
    /// The sizes of the free pieces, by place. `by_size` indexes the same pieces, for small slabs and for large ones.
    free: BTreeMap<Place, u64>,
    by_size: [BTreeSet<(u64, Place)>; 2],
    held: u64,
    peak: u64,
    /// The bytes held at the last merge, or at the first call of [`Self::merge_if_grown`].
    settled: Option<u64>,
}

impl Pool {
    /// Allocates a block by best fit: the start of the tightest free piece, or else a new slab at the address that
    /// `allocate` returns.
    pub fn take<E>(&mut self, bytes: usize, allocate: impl FnOnce(u64) -> Result<u64, E>) -> Result<Block, E> {
        let bytes = (bytes as u64).max(1).next_multiple_of(GRANULE);
        let tightest = self.by_size[usize::from(bytes >= LARGE)].range((bytes, Place::default())..).next();
        let place = match tightest {
            Some(&(room, place)) => {
                self.remove_free(place);
                self.add_free(Place { offset: place.offset + bytes, ..place }, room - bytes);
                place
            }
            None => self.add_slab(Slab { address: allocate(bytes)?, bytes }),
        };
        Ok(Block { address: self.slabs[&place.slab].address + place.offset, bytes, place })
    }

    pub fn give_back(&mut self, Block { bytes, place, .. }: Block) {
        let after = self.remove_free(Place { offset: place.offset + bytes, ..place });
        let touches = |&(start, len): &(&Place, &u64)| start.slab == place.slab && start.offset + len == place.offset;
        let start = self.free.range(..place).next_back().filter(touches).map_or(place, |(&start, _)| start);
        let before = self.remove_free(start);
        self.add_free(start, before + bytes + after);
    }

    /// Forgets every slab that is wholly free, and returns their addresses for the caller to release.
    pub fn drain(&mut self) -> Vec<u64> {
        let whole = self.free.iter().filter(|&(place, &bytes)| bytes == self.slabs[&place.slab].bytes);
        let places: Vec<_> = whole.map(|(&place, _)| place).collect();
        let forget = |place: Place| {
            self.held -= self.remove_free(place);
            self.slabs.remove(&place.slab).map(|slab| slab.address)
        };
        places.into_iter().filter_map(forget).collect()
    }

    /// Replaces the wholly free slabs by one of their total size, if the pool has grown by a sixteenth since it last
    /// did. `reallocate` releases the slabs at the given addresses, and then tries to allocate that many bytes.
    ///
    /// Where sizes drift from step to step, each record size takes a new slab, and the outgrown ones stay unused.
    /// Within one slab, free pieces join again.
    pub fn merge_if_grown<E>(
        &mut self,
        reallocate: impl FnOnce(Vec<u64>, u64) -> Result<Option<u64>, E>,
    ) -> Result<(), E> {
        let held = self.held;
        let settled = *self.settled.get_or_insert(held);
        if held <= settled + settled / 16 {
            return Ok(());
        }
        let addresses = self.drain();
        let bytes = held - self.held;
        if bytes > 0
            && let Some(address) = reallocate(addresses, bytes)?
        {
            let place = self.add_slab(Slab { address, bytes });
            self.add_free(place, bytes);
        }
        self.settled = Some(self.held);
        Ok(())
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

    fn add_slab(&mut self, slab: Slab) -> Place {
        self.held = self.held.saturating_add(slab.bytes);
        self.peak = self.peak.max(self.held);
        let number = self.slabs.last_key_value().map_or(0, |(last, _)| last + 1);
        self.slabs.insert(number, slab);
        Place { slab: number, offset: 0 }
    }

    fn add_free(&mut self, place: Place, bytes: u64) {
        if bytes > 0 {
            self.free.insert(place, bytes);
            self.sizes_of(place).insert((bytes, place));
        }
    }

    /// Returns the size of the free piece at `place`, or zero if there is none.
    fn remove_free(&mut self, place: Place) -> u64 {
        let bytes = self.free.remove(&place).unwrap_or(0);
        self.sizes_of(place).remove(&(bytes, place));
        bytes
    }

    fn sizes_of(&mut self, place: Place) -> &mut BTreeSet<(u64, Place)> {
        &mut self.by_size[usize::from(self.slabs[&place.slab].bytes >= LARGE)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn take(pool: &mut Pool, bytes: usize) -> Block {
        let next = pool.held();
        pool.take(bytes, |_| Ok::<_, ()>(next)).unwrap()
    }

    #[test]
    fn a_freed_slab_is_cut_up_and_joins_again_in_any_order() {
        for order in [[0, 1, 2], [2, 1, 0], [0, 2, 1], [1, 0, 2]] {
            let mut pool = Pool::default();
            let whole = take(&mut pool, 8 * MIB);
            pool.give_back(whole);
            let pieces = [1, 4, 2].map(|size| take(&mut pool, size * MIB));
            assert_eq!(pieces.map(|piece| piece.address as usize / MIB), [0, 1, 5]);
            order.into_iter().for_each(|piece| pool.give_back(pieces[piece]));
            assert_eq!((take(&mut pool, 8 * MIB), pool.peak()), (whole, whole.bytes));
        }
    }

    #[test]
    fn neither_a_small_request_nor_a_neighbouring_slab_joins_a_large_one() {
        let mut pool = Pool::default();
        [take(&mut pool, MIB), take(&mut pool, MIB)].into_iter().for_each(|block| pool.give_back(block));
        let _ = [take(&mut pool, 4), take(&mut pool, 2 * MIB)];
        assert_eq!(pool.held() as usize, 4 * MIB + 512);
    }

    /// The peak of 3,000 steps through six layers of experts, whose `load` is a function of the step and the layer.
    fn peak_of_steps(merges: bool, load: impl Fn(usize, usize) -> f64) -> u64 {
        let mut pool = Pool::default();
        for step in 0..3000 {
            let size = |layer, mib: f64| (mib * load(step, layer) * MIB as f64) as usize;
            let mut saved = Vec::new();
            for layer in 0..6 {
                let arrived = take(&mut pool, size(layer, 200.0));
                saved.push([600 * MIB, size(layer, 320.0), size(layer, 160.0)].map(|bytes| take(&mut pool, bytes)));
                [take(&mut pool, size(layer, 320.0)), arrived].into_iter().for_each(|block| pool.give_back(block));
            }
            for (layer, saved) in saved.into_iter().enumerate().rev() {
                let gradients = [200.0, 320.0, 160.0].map(|mib| take(&mut pool, size(layer, mib)));
                gradients.into_iter().chain(saved).for_each(|block| pool.give_back(block));
            }
            if merges {
                pool.merge_if_grown(|_, _| Ok::<_, ()>(Some(0))).unwrap();
            }
        }
        pool.peak()
    }

    #[test]
    fn merging_keeps_the_pool_near_what_the_largest_load_needs() {
        let needed = peak_of_steps(false, |_, _| 2.0);
        let rising = |step: usize, _| 1.0 + step as f64 / 3000.0;
        let swinging = |step: usize, layer: usize| 1.1 + 0.9 * (step as f64 / (7 + 40 * layer) as f64).sin();
        assert!(peak_of_steps(false, rising) > 3 * needed);
        for peak in [peak_of_steps(true, rising), peak_of_steps(true, swinging)] {
            assert!(peak < needed * 5 / 4, "{peak} bytes against {needed}");
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_gpu_that_is_defragmented_holds_little_more_than_its_largest_tensors() -> crate::Result<()> {
        let device = crate::Device::gpu(0)?;
        let before = device.peak_memory();
        for step in 0..3000 {
            let zeros = || crate::Tensor::zeros(&device, crate::DType::I32, 1000 + step, 1024);
            let [first, second] = [zeros()?, zeros()?];
            assert_eq!(second.rows(0..1)?.download_i32()?.wait()?, [0; 1024]);
            drop((first, second));
            device.defragment()?;
        }
        let needed = 2 * 4000 * 4096;
        assert!(device.peak_memory() - before < 2 * needed, "{} bytes", device.peak_memory());
        Ok(())
    }

    #[test]
    fn draining_releases_only_wholly_free_slabs_and_keeps_the_peak() {
        let mut pool = Pool::default();
        let [freed, cut] = [take(&mut pool, 2048), take(&mut pool, 1024)];
        [freed, cut].into_iter().for_each(|block| pool.give_back(block));
        assert_eq!(take(&mut pool, 512).address, cut.address);
        assert_eq!(pool.drain(), [freed.address]);
        assert_eq!((pool.held(), pool.peak()), (1024, 3072));
    }
}
