//! A flat buffer's unsharded gradients, which are zeroed only where no GEMM overwrites them first.

use std::cell::RefCell;
use std::ops::Range;

use primus_rt_kernels::{DType, Device, Tensor};

use crate::error::Result;

/// One f32 row of gradients. The elements that no op has asked for yet count as zero, whatever the memory holds.
pub(super) struct UnshardedGradients {
    row: Tensor,
    /// The ranges that hold gradients, in order and without overlap.
    written: RefCell<Vec<Range<usize>>>,
}

impl UnshardedGradients {
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        Ok(Self { row: Tensor::empty(device, DType::F32, 1, len)?, written: RefCell::default() })
    }

    /// The memory, of which only what has been zeroed or claimed may be read.
    pub fn row(&self) -> &Tensor {
        &self.row
    }

    /// Zeroes what `range` has of unwritten elements, so that an op can add to all of it.
    pub fn zero_unwritten(&self, range: Range<usize>) -> Result<()> {
        for gap in self.gaps(range) {
            self.row.columns(gap.clone())?.zero()?;
            self.mark(gap);
        }
        Ok(())
    }

    /// Returns whether all of `range` is unwritten. If so, the caller must overwrite it.
    pub fn claim(&self, range: Range<usize>) -> bool {
        let is_unwritten = self.gaps(range.clone()).first() == Some(&range);
        if is_unwritten {
            self.mark(range);
        }
        is_unwritten
    }

    /// Makes every element count as zero again.
    pub fn clear(&self) {
        self.written.borrow_mut().clear();
    }

    fn gaps(&self, within: Range<usize>) -> Vec<Range<usize>> {
        let written = self.written.borrow();
        let starts = [0].into_iter().chain(written.iter().map(|range| range.end));
        let ends = written.iter().map(|range| range.start).chain([self.row.len()]);
        let gaps = starts.zip(ends).map(|(start, end)| start.max(within.start)..end.min(within.end));
        gaps.filter(|gap| !gap.is_empty()).collect()
    }

    fn mark(&self, range: Range<usize>) {
        let mut written = self.written.borrow_mut();
        let place = written.partition_point(|other| other.start < range.start);
        written.insert(place, range);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_neither_claimed_nor_zeroed_yet_is_zeroed() -> Result<()> {
        let gradients = UnshardedGradients::new(&Device::cpu(), 6)?;
        gradients.row().write_f32(&[1.0; 6])?;
        assert!(gradients.claim(3..5) && gradients.claim(0..1) && !gradients.claim(2..4) && !gradients.claim(3..5));
        gradients.zero_unwritten(2..6)?;
        assert_eq!(gradients.row().to_f32()?, [1.0, 1.0, 0.0, 1.0, 1.0, 0.0]);
        gradients.row().write_f32(&[2.0; 6])?;
        gradients.zero_unwritten(0..6)?;
        assert_eq!(gradients.row().to_f32()?, [2.0, 0.0, 2.0, 2.0, 2.0, 2.0]);
        gradients.clear();
        assert!(gradients.claim(0..6));
        Ok(())
    }
}
