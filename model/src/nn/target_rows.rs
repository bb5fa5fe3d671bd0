//! Leaving the rows that have no target out of the LM head.

use primus_rt_kernels::{Device, Tensor, ops};

use super::embedding::NO_ROW;
use crate::error::Result;

/// The selected rows are padded to a multiple of this, so that the GEMMs see few shapes.
const ROW_MULTIPLE: usize = 32;
/// Rows are selected if that spares at least one in this many, which pays for copying the others.
const WORTHWHILE: usize = 64;

/// The rows of a micro-batch for which the head computes logits.
pub(super) struct TargetRows {
    /// The target id of each selected row, or −1 for padding.
    pub ids: Vec<i32>,
    /// The micro-batch's row for each selected one, and the reverse. `None` if all rows are selected.
    maps: Option<[Vec<i32>; 2]>,
}

impl TargetRows {
    /// Selects the rows whose entry of `targets` is not negative. A dry run takes all, which needs the most memory.
    pub fn new(targets: &[i32], device: &Device) -> Self {
        let mut rows = Vec::from_iter((0..targets.len() as i32).filter(|&row| targets[row as usize] >= 0));
        let count = rows.len().max(1).next_multiple_of(ROW_MULTIPLE);
        if device.is_meta() || count + targets.len() / WORTHWHILE >= targets.len() {
            return Self { ids: targets.to_vec(), maps: None };
        }
        let mut places = vec![NO_ROW; targets.len()];
        rows.iter().zip(0..).for_each(|(&row, place)| places[row as usize] = place);
        let mut ids = Vec::from_iter(rows.iter().map(|&row| targets[row as usize]));
        ids.resize(count, -1);
        rows.resize(count, NO_ROW);
        Self { ids, maps: Some([rows, places]) }
    }

    /// The selected rows of `x`.
    pub fn select(&self, x: Tensor) -> Result<Tensor> {
        self.look_up(x, 0)
    }

    /// The transpose of [`Self::select`]: each row in its place, and zeros in the others.
    pub fn scatter(&self, selected: Tensor) -> Result<Tensor> {
        self.look_up(selected, 1)
    }

    fn look_up(&self, table: Tensor, map: usize) -> Result<Tensor> {
        match &self.maps {
            Some(maps) => Ok(ops::embed(&table, &maps[map], 1.0)?),
            None => Ok(table),
        }
    }
}

#[cfg(test)]
mod tests {
    use primus_rt_kernels::DType;

    use super::*;

    #[test]
    fn rows_without_a_target_are_left_out_and_get_zeros() -> Result<()> {
        let device = &Device::cpu();
        for (every, selected) in [(1, 100), (3, 64), (50, 32), (101, 32)] {
            let has_target = |row: i32| (row + 1) % every == 0;
            let targets = Vec::from_iter((0..100).map(|row| if has_target(row) { row } else { -1 }));
            let rows = TargetRows::new(&targets, device);
            let numbered = |ids: &[i32]| Vec::from_iter(ids.iter().flat_map(|&id| [(id + 1) as f32; 16]));
            let x = Tensor::from_f32(device, DType::F32, 100, 16, &numbered(&Vec::from_iter(0..100)))?;
            let kept = rows.select(x)?;
            assert_eq!((kept.height(), kept.to_f32()?), (selected, numbered(&rows.ids)));
            assert_eq!(rows.scatter(kept)?.to_f32()?, numbered(&targets));
        }
        Ok(())
    }
}
