//! One named tensor, and where its elements lie among the padding of a flat buffer.

use std::ops::Range;

use primus_rt_kernels::padded;
use rayon::prelude::*;

use super::{Init, Region};

/// An axis made of `groups` runs of `size` entries, stored `pitch` apart with zeros in between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    groups: usize,
    size: usize,
    pitch: usize,
    /// How many of a group's zeros come in front of it.
    lead: usize,
}

impl Axis {
    pub fn exact(size: usize) -> Self {
        Self { groups: 1, size, pitch: size, lead: 0 }
    }

    pub fn padded(size: usize) -> Self {
        Self::heads(1, size)
    }

    /// Each head is padded on its own.
    pub fn heads(count: usize, size: usize) -> Self {
        Self { groups: count, size, pitch: padded(size), lead: 0 }
    }

    /// Heads of two parts, each padded on its own. The first part's zeros go in front, so that the entries touch.
    pub fn two_part_heads(count: usize, first: usize, second: usize) -> Self {
        Self { groups: count, size: first + second, pitch: padded(first) + padded(second), lead: padded(first) - first }
    }

    /// The length without padding.
    pub fn size(self) -> usize {
        self.groups * self.size
    }

    /// The length with padding.
    pub fn stored(self) -> usize {
        self.groups * self.pitch
    }

    /// Where entry `index` is stored.
    fn position(self, index: usize) -> usize {
        index / self.size * self.pitch + self.lead + index % self.size
    }

    /// How many entries are stored before `position`.
    fn entries_before(self, position: usize) -> usize {
        position / self.pitch * self.size + (position % self.pitch).saturating_sub(self.lead).min(self.size)
    }

    fn is_padding(self, position: usize) -> bool {
        !(self.lead..self.lead + self.size).contains(&(position % self.pitch))
    }

    /// The stretches of `entries` without padding inside: each as positions and as entries, both from the first.
    fn runs(self, entries: Range<usize>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let origin = self.position(entries.start);
        (entries.start / self.size..entries.end.div_ceil(self.size)).map(move |group| {
            let (start, end) = (entries.start.max(group * self.size), entries.end.min((group + 1) * self.size));
            let position = self.position(start) - origin;
            (position..position + end - start, start - entries.start..end - entries.start)
        })
    }
}

/// The one declaration of a tensor, from which its initial values, optimizer state and checkpoints all follow.
#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    pub name: String,
    /// The shape in checkpoints. Its last axis is `columns` and the others are `rows`.
    pub shape: Vec<usize>,
    pub init: Init,
    pub decays: bool,
    pub rows: Axis,
    pub columns: Axis,
    /// Where it starts in its buffer.
    pub offset: usize,
}

impl Parameter {
    /// Its size without padding.
    pub fn elements(&self) -> usize {
        self.rows.size() * self.columns.size()
    }

    /// The part of the buffer that it takes, padding included.
    pub fn span(&self) -> Range<usize> {
        self.offset..self.offset + self.rows.stored() * self.columns.stored()
    }

    /// What lies in the part `held` of the buffer: up to a row's end, some whole rows and a row's beginning.
    pub fn regions(&self, held: &Range<usize>) -> impl Iterator<Item = Region> {
        let width = self.columns.size();
        let (start, end) = (self.elements_before(held.start), self.elements_before(held.end));
        let first_edge = start.next_multiple_of(width).min(end);
        let last_edge = (end - end % width).max(first_edge);
        let pieces = [start..first_edge, first_edge..last_edge, last_edge..end];
        pieces.into_iter().filter(|piece| !piece.is_empty()).map(move |piece| Region {
            rows: piece.start / width..piece.end.div_ceil(width),
            columns: piece.start % width..(piece.end - 1) % width + 1,
            ..Region::whole(&self.name, &self.shape)
        })
    }

    /// The values of one of [`Self::regions`], out of `stored`, which is the buffer from `origin` on.
    pub fn unpack(&self, region: &Region, stored: &[f32], origin: usize) -> Vec<f32> {
        let width = self.columns.size();
        region.tabulate(|first, values| {
            let stored = &stored[self.position(first / width, first % width) - origin..];
            for (positions, entries) in self.columns.runs(region.columns.clone()) {
                values[entries].copy_from_slice(&stored[positions]);
            }
        })
    }

    /// The inverse of [`Self::unpack`]. It leaves the padding alone.
    pub fn pack(&self, region: &Region, values: &[f32], stored: &mut [f32], origin: usize) {
        let Region { rows, columns, .. } = region;
        let stored = &mut stored[self.position(rows.start, columns.start) - origin..];
        let positions = self.rows.position(rows.start)..self.rows.position(rows.end - 1) + 1;
        let stored_rows = stored.par_chunks_mut(self.columns.stored()).zip(positions);
        stored_rows.filter(|&(_, position)| !self.rows.is_padding(position)).for_each(|(stored, position)| {
            let values = &values[(self.rows.entries_before(position) - rows.start) * columns.len()..];
            for (positions, entries) in self.columns.runs(columns.clone()) {
                stored[positions].copy_from_slice(&values[entries]);
            }
        });
    }

    fn position(&self, row: usize, column: usize) -> usize {
        self.offset + self.rows.position(row) * self.columns.stored() + self.columns.position(column)
    }

    /// How many elements lie before `position` of the buffer.
    fn elements_before(&self, position: usize) -> usize {
        let inside = position.clamp(self.offset, self.span().end) - self.offset;
        let (row, column) = (inside / self.columns.stored(), inside % self.columns.stored());
        let in_row = if self.rows.is_padding(row) { 0 } else { self.columns.entries_before(column) };
        self.rows.entries_before(row) * self.columns.size() + in_row
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cut_of_the_buffer_holds_each_element_once_and_in_its_place() {
        let (rows, columns) = (Axis::two_part_heads(2, 1, 2), Axis::heads(3, 5));
        let (name, shape, init) = ("w".to_owned(), vec![6, 15], Init::Constant(0.0));
        let parameter = Parameter { name, shape, init, decays: true, rows, columns, offset: 7 };
        let len = parameter.span().end + 9;
        let mut want = vec![0.0; len];
        for (row, column) in (0..6).flat_map(|row| (0..15).map(move |column| (row, column))) {
            want[7 + (row / 3 * 32 + 15 + row % 3) * 48 + column / 5 * 16 + column % 5] =
                (row * 15 + column + 1) as f32;
        }

        for shard_len in [1, 2, 7, 48, 50, 131, 800, len] {
            let (mut buffer, mut seen) = (vec![0.0; len], 0);
            for (index, shard) in buffer.chunks_mut(shard_len).enumerate() {
                let origin = index * shard_len;
                for region in parameter.regions(&(origin..origin + shard.len())) {
                    let values = region.tabulate(|first, row| (first + 1..).zip(row).for_each(|(i, x)| *x = i as f32));
                    parameter.pack(&region, &values, shard, origin);
                    assert_eq!(parameter.unpack(&region, shard, origin), values);
                    seen += values.len();
                }
            }
            assert_eq!((seen, &buffer), (90, &want), "shards of {shard_len}");
        }
    }
}
