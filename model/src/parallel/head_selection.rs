//! Copying selected attention heads out of a tensor, and the transpose of that. Tensor parallelism and Ulysses use it.

use std::ops::Range;

use primus_rt_kernels::{Tensor, ops};

use crate::error::Result;

/// For each of several outputs, the heads of one input that it holds. A head may be selected more than once.
pub(super) struct HeadSelection {
    /// The number of heads in the input.
    pub heads: usize,
    pub outputs: Vec<Vec<usize>>,
}

impl HeadSelection {
    /// Whether the outputs, side by side, are exactly the input.
    pub fn is_one_to_one(&self) -> bool {
        self.outputs.iter().flatten().copied().eq(0..self.heads)
    }

    /// Copies each output's heads of `x` into a contiguous tensor.
    pub fn gather(&self, x: &Tensor) -> Result<Vec<Tensor>> {
        let width = x.width() / self.heads;
        let gather = |heads: &Vec<usize>| {
            let output = Tensor::empty(x.device(), x.dtype(), x.height(), heads.len() * width)?;
            for [from, to] in column_ranges(heads, width) {
                ops::copy(&x.columns(from)?, &output.columns(to)?)?;
            }
            Ok(output)
        };
        self.outputs.iter().map(gather).collect()
    }

    /// The transpose of [`Self::gather`]: sets each head of `target` to the sum of its copies in `outputs`.
    pub fn scatter(&self, outputs: &[Tensor], target: &Tensor) -> Result<()> {
        let one_to_one = self.is_one_to_one();
        let zeros = || Tensor::zeros(target.device(), target.dtype(), target.height(), target.width());
        let sum = if one_to_one { target.clone() } else { zeros()? };
        let write = if one_to_one { ops::copy } else { ops::add };
        for (heads, output) in self.outputs.iter().zip(outputs) {
            for [to, from] in column_ranges(heads, target.width() / self.heads) {
                write(&output.columns(from)?, &sum.columns(to)?)?;
            }
        }
        if one_to_one { Ok(()) } else { Ok(ops::copy(&sum, target)?) }
    }
}

/// For each group of consecutive `heads`, its columns in the input and in the output.
fn column_ranges(heads: &[usize], width: usize) -> impl Iterator<Item = [Range<usize>; 2]> {
    heads.chunk_by(|a, b| a + 1 == *b).scan(0, move |copied, group| {
        *copied += group.len();
        Some([group[0], *copied - group.len()].map(|first| first * width..(first + group.len()) * width))
    })
}
