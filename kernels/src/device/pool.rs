//! The caching allocator's bookkeeping. GPUs and the meta device share it, so a dry run's peak is exact.
//!
//! Each allocation from the driver is a *slab*. Free slabs are split for smaller requests, and the pieces coalesce when
//! they are freed. So a short-lived large tensor wastes nothing when long-lived small ones take its place.
//!
//! A step takes a slab that it has not used yet only where the first step had to allocate one. So it repeats the first
//! step's places, and no saved activation cuts a slab that a larger tensor needs later.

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
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Small,
    Large,
    /// A large slab that has been wholly free since the step started.
    Idle,
}

impl Kind {
    fn of(bytes: u64) -> Self {
        if bytes >= LARGE { Self::Large } else { Self::Small }
    }
}

#[derive(Default)]
pub(crate) struct Pool {
    slabs: BTreeMap<u64, Slab>,
    /// The sizes of the free pieces, by place. `by_size` indexes the same pieces, for each [`Kind`] of slab.
    free: BTreeMap<Place, u64>,
    by_size: [BTreeSet<(u64, Place)>; 3],
    held: u64,
    peak: u64,
    /// The bytes of all slabs that were allocated in order to [spare](Self::spares) an idle one.
    beside_idle: u64,
    /// The bytes held at the last merge, or at the first call of [`Self::merge_if_grown`].
    settled: Option<u64>,
}

impl Pool {
    /// Allocates a block by best fit: the start of the tightest free piece, or else of the tightest idle slab, or else a
    /// new slab at the address that `allocate` returns.
    pub fn take<E>(&mut self, bytes: usize, allocate: impl FnOnce(u64) -> Result<u64, E>) -> Result<Block, E> {
        let bytes = (bytes as u64).max(1).next_multiple_of(GRANULE);
        let kind = Kind::of(bytes);
        let fitting = |kind: Kind| self.by_size[kind as usize].range((bytes, Place::default())..).copied();
        let mut pieces = fitting(kind).chain(fitting(Kind::Idle).take_while(|_| kind == Kind::Large));
        let place = match pieces.find(|&(room, place)| !self.would_strand(bytes, room, place)) {
            Some((room, place)) if !self.spares(bytes, room, place) => {
                self.remove_free(place);
                self.set_kind(place, kind);
                self.add_free(Place { offset: place.offset + bytes, ..place }, room - bytes);
                place
            }
            spared => {
                let address = allocate(bytes)?;
                self.beside_idle += spared.map_or(0, |_| bytes);
                self.add_slab(address, bytes)
            }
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

    /// Marks the large slabs that are wholly free as idle.
    pub fn start_step(&mut self) {
        for place in self.free_slabs() {
            if self.slabs[&place.slab].kind == Kind::Large {
                let bytes = self.remove_free(place);
                self.set_kind(place, Kind::Idle);
                self.add_free(place, bytes);
            }
        }
    }

    /// Forgets every slab that is wholly free, and returns their addresses for the caller to release.
    pub fn drain(&mut self) -> Vec<u64> {
        let places = self.free_slabs();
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
            let place = self.add_slab(address, bytes);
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

    /// Whether a request of `bytes` should leave the free piece of `room` at `place` for its remainder.
    ///
    /// Each layer saves tensors of a few sizes. If those fill the slabs of its temporaries badly, every layer strands a
    /// remainder. So once a 32nd of the step's memory is stranded, they leave slabs of which over an eighth would be.
    fn would_strand(&self, bytes: u64, room: u64, place: Place) -> bool {
        let is_slab = |room: u64, place: Place| room == self.slabs[&place.slab].bytes;
        if bytes < LARGE || room < 2 * bytes || room % bytes <= room / 8 || !is_slab(room, place) {
            return false;
        }
        let of_step = self.held - self.by_size[Kind::Idle as usize].iter().map(|(idle, _)| idle).sum::<u64>();
        let too_small = self.by_size[Kind::Large as usize].range(..(bytes, Place::default()));
        let stranded = too_small.filter(|&&(room, place)| !is_slab(room, place)).map(|(room, _)| room);
        bytes < of_step / 64 && stranded.sum::<u64>() > of_step / 32
    }

    /// Whether a request of `bytes` should get a new slab rather than the idle one of `room` at `place`.
    ///
    /// A step that differs a little from the first would otherwise cut an idle slab that it needs whole later, and then
    /// allocate another as large. Where steps differ much, such new slabs stop at a 32nd of the pool.
    fn spares(&self, bytes: u64, room: u64, place: Place) -> bool {
        self.slabs[&place.slab].kind == Kind::Idle && bytes <= room / 4 && self.beside_idle + bytes <= self.held / 32
    }

    /// The starts of the slabs that are wholly free.
    fn free_slabs(&self) -> Vec<Place> {
        let whole = self.free.iter().filter(|&(place, &bytes)| bytes == self.slabs[&place.slab].bytes);
        whole.map(|(&place, _)| place).collect()
    }

    /// Sets the kind of the slab at `place`. If that changes it, the slab must have no piece in `by_size`.
    fn set_kind(&mut self, place: Place, kind: Kind) {
        self.slabs.entry(place.slab).and_modify(|slab| slab.kind = kind);
    }

    fn add_slab(&mut self, address: u64, bytes: u64) -> Place {
        let slab = Slab { address, bytes, kind: Kind::of(bytes) };
        self.held = self.held.saturating_add(bytes);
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
        &mut self.by_size[self.slabs[&place.slab].kind as usize]
    }
}

#[cfg(test)]
mod tests;
