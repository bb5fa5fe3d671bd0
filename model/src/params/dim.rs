//! One dimension of a parameter: its padding, and which piece of it a rank holds under tensor parallelism.

use std::ops::Range;

use primus_rt_kernels::padded;

use crate::partition::Partition;

/// One rank's piece of a dimension: `groups` runs (such as heads) of `size` entries, stored `pitch` apart with zeros in
/// between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dim {
    groups: usize,
    size: usize,
    pitch: usize,
    /// The number of padding zeros in front of each group.
    lead: usize,
    /// The index of the piece's first entry in the whole dimension.
    first: usize,
    /// The length of the whole dimension.
    whole: usize,
    /// The number of pieces that tensor parallelism splits the whole dimension into.
    pieces: usize,
}

impl Dim {
    /// A dimension without padding, such as one entry per head or per filter tap.
    pub fn exact(count: usize) -> Self {
        Self::uncut(count, 1, 1, 0)
    }

    /// A dimension that is padded at its end, to the alignment that kernels need.
    pub fn padded(size: usize) -> Self {
        Self::heads(1, size)
    }

    /// A dimension of `count` heads, each padded on its own.
    pub fn heads(count: usize, size: usize) -> Self {
        Self::uncut(count, size, padded(size), 0)
    }

    /// A dimension of heads with two parts, each padded on its own, as in MLA. The first part's zeros go in front, so
    /// that a head's entries are contiguous.
    pub fn two_part_heads(count: usize, first: usize, second: usize) -> Self {
        Self::uncut(count, first + second, padded(first) + padded(second), padded(first) - first)
    }

    /// One rank's piece of a dimension without heads. The number of ranks need not divide it: all pieces are padded to
    /// the widest.
    pub fn part(whole: usize, share: Partition) -> Self {
        let entries = share.range(whole);
        let pitch = padded(whole.div_ceil(share.of));
        Self { first: entries.start, whole, pieces: share.of, ..Self::uncut(1, entries.len(), pitch, 0) }
    }

    /// One rank's heads of this dimension. If the ranks do not divide the heads, neighbouring ranks replicate them.
    pub fn cut(self, share: Partition) -> Self {
        let piece = share.of_heads(self.groups);
        let heads = piece.range(self.groups);
        Self { groups: heads.len(), first: heads.start * self.size, pieces: piece.of, ..self }
    }

    /// `size` entries that start at position `first` of `stored` ones, such as a block's columns in a block-diagonal
    /// matrix.
    pub(super) fn block(size: usize, first: usize, stored: usize) -> Self {
        Self::uncut(1, size, stored, first)
    }

    /// This dimension with more padding after each group.
    pub fn followed_by(self, zeros: usize) -> Self {
        Self { pitch: self.pitch + zeros, ..self }
    }

    fn uncut(groups: usize, size: usize, pitch: usize, lead: usize) -> Self {
        Self { groups, size, pitch, lead, first: 0, whole: groups * size, pieces: 1 }
    }

    /// The length without padding.
    pub fn size(self) -> usize {
        self.groups * self.size
    }

    /// The length with padding.
    pub fn stored(self) -> usize {
        self.groups * self.pitch
    }

    /// Which entries of the whole dimension this piece holds.
    pub fn entries(self) -> Range<usize> {
        self.first..self.first + self.size()
    }

    /// The length of the whole dimension.
    pub fn whole(self) -> usize {
        self.whole
    }

    /// The number of pieces that tensor parallelism splits the whole dimension into.
    pub fn pieces(self) -> usize {
        self.pieces
    }

    /// The stored position of entry `index` of this piece.
    pub(super) fn position(self, index: usize) -> usize {
        index / self.size * self.pitch + self.lead + index % self.size
    }

    /// The number of entries that are stored before `position`.
    pub(super) fn entries_before(self, position: usize) -> usize {
        position / self.pitch * self.size + (position % self.pitch).saturating_sub(self.lead).min(self.size)
    }

    pub(super) fn is_padding(self, position: usize) -> bool {
        !(self.lead..self.lead + self.size).contains(&(position % self.pitch))
    }

    /// Splits `entries` into runs with no padding inside. Gives each run's stored positions and its entries, both
    /// relative to the start of `entries`.
    pub(super) fn runs(self, entries: Range<usize>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let origin = self.position(entries.start);
        (entries.start / self.size..entries.end.div_ceil(self.size)).map(move |group| {
            let start = entries.start.max(group * self.size);
            let end = entries.end.min((group + 1) * self.size);
            let position = self.position(start) - origin;
            (position..position + end - start, start - entries.start..end - entries.start)
        })
    }
}
