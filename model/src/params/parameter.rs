//! One named tensor, and where a rank's piece of it lies among the padding of a flat buffer.

use std::ops::Range;

use rayon::prelude::*;

use super::{Dim, Init, Region, Training};

/// The one declaration of a tensor, from which its initial values, reduction, optimizer state and checkpoints follow.
#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    pub name: String,
    /// The whole shape, as in checkpoints. Its last axis is `columns` and the others are `rows`.
    pub shape: Vec<usize>,
    pub init: Init,
    /// How the optimizer treats the tensor, or `None` if it is frozen.
    pub training: Option<Training>,
    /// Whether the tensor is the matrix of a projection inside a layer, which Muon trains.
    pub is_projection: bool,
    pub rows: Dim,
    pub columns: Dim,
    /// The index of the tensor's first stored element in its flat buffer.
    pub offset: usize,
}

impl Parameter {
    pub fn is_trainable(&self) -> bool {
        self.training.is_some()
    }

    /// The number of values in this rank's piece, without padding.
    pub fn elements(&self) -> usize {
        self.rows.size() * self.columns.size()
    }

    /// The number of pieces that tensor parallelism splits the tensor into. It is 1 if the tensor is replicated.
    pub fn pieces(&self) -> usize {
        self.rows.pieces() * self.columns.pieces()
    }

    /// The range of the flat buffer that the piece takes, padding included.
    pub fn span(&self) -> Range<usize> {
        self.offset..self.offset + self.rows.stored() * self.columns.stored()
    }

    /// The regions of the tensor in the range `held` of the flat buffer: at most the end of a row, some whole rows, and
    /// the start of a row.
    pub fn regions(&self, held: &Range<usize>) -> impl Iterator<Item = Region> {
        let width = self.columns.size();
        let top = self.rows.entries().start;
        let left = self.columns.entries().start;
        let start = self.elements_before(held.start);
        let end = self.elements_before(held.end);
        let first_edge = start.next_multiple_of(width).min(end);
        let last_edge = (end - end % width).max(first_edge);
        let pieces = [start..first_edge, first_edge..last_edge, last_edge..end];
        pieces.into_iter().filter(|piece| !piece.is_empty()).map(move |piece| Region {
            rows: top + piece.start / width..top + piece.end.div_ceil(width),
            columns: left + piece.start % width..left + (piece.end - 1) % width + 1,
            ..Region::whole(&self.name, &self.shape)
        })
    }

    /// The values of one of [`Self::regions`], out of `stored`, which is the buffer from `origin` on.
    pub fn unpack(&self, region: &Region, stored: &[f32], origin: usize) -> Vec<f32> {
        let [rows, columns] = self.within_piece(region);
        let mut values = vec![0.0; region.elements()];
        values.par_chunks_mut(columns.len()).zip(rows).for_each(|(values, row)| {
            let stored = &stored[self.position(row, columns.start) - origin..];
            for (positions, entries) in self.columns.runs(columns.clone()) {
                values[entries].copy_from_slice(&stored[positions]);
            }
        });
        values
    }

    /// Writes a region's `values` into `stored`: the inverse of [`Self::unpack`]. It leaves the padding alone.
    pub fn pack(&self, region: &Region, values: &[f32], stored: &mut [f32], origin: usize) {
        let [rows, columns] = self.within_piece(region);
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

    fn within_piece(&self, region: &Region) -> [Range<usize>; 2] {
        [(&region.rows, self.rows), (&region.columns, self.columns)]
            .map(|(range, dim)| range.start - dim.entries().start..range.end - dim.entries().start)
    }

    fn position(&self, row: usize, column: usize) -> usize {
        self.offset + self.rows.position(row) * self.columns.stored() + self.columns.position(column)
    }

    /// The number of the piece's values that lie before `position` in the flat buffer.
    fn elements_before(&self, position: usize) -> usize {
        let inside = position.clamp(self.offset, self.span().end) - self.offset;
        let row = inside / self.columns.stored();
        let column = inside % self.columns.stored();
        let in_row = if self.rows.is_padding(row) { 0 } else { self.columns.entries_before(column) };
        self.rows.entries_before(row) * self.columns.size() + in_row
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cut_of_the_buffer_holds_each_element_once_and_in_its_place() {
        let rows = Dim::two_part_heads(2, 1, 2);
        let columns = Dim::heads(3, 5);
        let init = Init::Constant(0.0);
        let parameter = Parameter {
            name: "w".into(),
            shape: vec![6, 15],
            init,
            training: None,
            is_projection: false,
            rows,
            columns,
            offset: 7,
        };
        let len = parameter.span().end + 9;
        let mut want = vec![0.0; len];
        for (row, column) in (0..6).flat_map(|row| (0..15).map(move |column| (row, column))) {
            want[7 + (row / 3 * 32 + 15 + row % 3) * 48 + column / 5 * 16 + column % 5] =
                (row * 15 + column + 1) as f32;
        }

        for shard_len in [1, 2, 7, 48, 50, 131, 800, len] {
            let mut buffer = vec![0.0; len];
            let mut seen = 0;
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
