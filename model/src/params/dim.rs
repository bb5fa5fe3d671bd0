//! One axis of a parameter: its padding, and which piece of it a rank holds under tensor parallelism.

use std::ops::Range;

use primus_rt_kernels::padded;

use crate::partition::Partition;

/// An axis made of `groups` runs of `size` entries, stored `pitch` apart with zeros in between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dim {
    groups: usize,
    size: usize,
    pitch: usize,
    /// How many of a group's zeros come in front of it.
    lead: usize,
    /// Those entries are the ones from `first` on, of `whole`, which is cut into `pieces`.
    first: usize,
    whole: usize,
    pieces: usize,
}

impl Dim {
    /// No padding: an entry per head, or per tap.
    pub fn exact(count: usize) -> Self {
        Self::uncut(count, 1, 1, 0)
    }

    pub fn padded(size: usize) -> Self {
        Self::heads(1, size)
    }

    /// Each head is padded on its own.
    pub fn heads(count: usize, size: usize) -> Self {
        Self::uncut(count, size, padded(size), 0)
    }

    /// Heads of two parts, each padded on its own. The first part's zeros go in front, so that the entries touch.
    pub fn two_part_heads(count: usize, first: usize, second: usize) -> Self {
        Self::uncut(count, first + second, padded(first) + padded(second), padded(first) - first)
    }

    /// One rank's part of a plain width. It need not divide: all parts are stored as wide as the widest.
    pub fn part(whole: usize, share: Partition) -> Self {
        let (entries, pitch) = (share.range(whole), padded(whole.div_ceil(share.of)));
        Self { first: entries.start, whole, pieces: share.of, ..Self::uncut(1, entries.len(), pitch, 0) }
    }

    /// The heads that one rank holds. Where they are too few to go round, neighbours hold the same.
    pub fn cut(self, share: Partition) -> Self {
        let piece = share.of_heads(self.groups);
        let heads = piece.range(self.groups);
        Self { groups: heads.len(), first: heads.start * self.size, pieces: piece.of, ..self }
    }

    /// With so many more zeros after each group.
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

    /// Which entries of the whole axis these are.
    pub fn entries(self) -> Range<usize> {
        self.first..self.first + self.size()
    }

    /// The length of the whole axis.
    pub fn whole(self) -> usize {
        self.whole
    }

    pub fn pieces(self) -> usize {
        self.pieces
    }

    /// Where entry `index` of this piece is stored.
    pub(crate) fn position(self, index: usize) -> usize {
        index / self.size * self.pitch + self.lead + index % self.size
    }

    /// How many entries are stored before `position`.
    pub(crate) fn entries_before(self, position: usize) -> usize {
        position / self.pitch * self.size + (position % self.pitch).saturating_sub(self.lead).min(self.size)
    }

    pub(crate) fn is_padding(self, position: usize) -> bool {
        !(self.lead..self.lead + self.size).contains(&(position % self.pitch))
    }

    /// The stretches of `entries` without padding inside: each as positions and as entries, both from the first.
    pub(crate) fn runs(self, entries: Range<usize>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let origin = self.position(entries.start);
        (entries.start / self.size..entries.end.div_ceil(self.size)).map(move |group| {
            let (start, end) = (entries.start.max(group * self.size), entries.end.min((group + 1) * self.size));
            let position = self.position(start) - origin;
            (position..position + end - start, start - entries.start..end - entries.start)
        })
    }
}
