//! A tensor of a Hugging Face file, as an arrangement of the elements of our tensors.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::params::{DOWN, Region, UP, WEIGHT};

/// The way in which several of our tensors make up one tensor of a file.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arrangement {
    /// Stacked by rows.
    Stacked,
    /// Stacked, and then transposed.
    Transposed,
    /// Stacked head by head, for this number of heads.
    ByHead(usize),
    /// `[experts, rows, columns]`, with this number of matrices stacked for each expert.
    ByExpert(usize),
    /// A vector as `[1, 1, heads, 1]`.
    OnHeadAxis,
}

/// A tensor as a family's files hold it, and which of our tensors it is made of.
#[derive(Clone, Debug)]
pub struct FileTensor {
    /// The tensor's name in the file.
    pub name: String,
    /// The tensor's shape in the file.
    pub shape: Vec<usize>,
    /// Ranges of the elements of our tensors. Concatenated, they are this tensor or its transpose.
    pub(super) parts: Vec<(Region, Range<usize>)>,
    transposed: bool,
}

impl FileTensor {
    pub(super) fn stack(name: String, arrangement: Arrangement, sources: impl Iterator<Item = Region>) -> Self {
        let sources: Vec<_> = sources.collect();
        let heads = if let Arrangement::ByHead(heads) = arrangement { heads } else { 1 };
        let parts = (0..heads).flat_map(|head| {
            sources.iter().map(move |source| {
                let len = source.elements() / heads;
                (source.clone(), head * len..(head + 1) * len)
            })
        });
        let mut shape = sources[0].shape.clone();
        shape[0] = sources.iter().map(|source| source.shape[0]).sum();
        let transposed = arrangement == Arrangement::Transposed && shape.len() == 2;
        match arrangement {
            Arrangement::Transposed if transposed => shape.reverse(),
            Arrangement::ByExpert(matrices) => {
                shape = vec![sources.len() / matrices, matrices * sources[0].shape[0], shape[1]];
            }
            Arrangement::OnHeadAxis => shape = vec![1, 1, shape[0], 1],
            _ => {}
        }
        Self { name, shape, parts: parts.collect(), transposed }
    }

    /// Whether this tensor is a router's selection bias, which has no gradient and is always kept in F32.
    pub fn is_selection_bias(&self) -> bool {
        self.name.ends_with(".e_score_correction_bias")
    }

    /// The tensor's values, in the file's order. `source` is asked once for each of our tensors in it, whole.
    /// Those tensors are all in one layer.
    ///
    /// # Panics
    /// If `source` gives fewer values than the region has.
    pub fn assemble<V: AsRef<[f32]>, E>(&self, mut source: impl FnMut(&Region) -> Result<V, E>) -> Result<Vec<f32>, E> {
        let regions: BTreeMap<_, _> = self.parts.iter().map(|(ours, _)| (&ours.name, ours)).collect();
        let sources = regions.into_iter().map(|(name, region)| Ok((name, source(region)?)));
        let sources: BTreeMap<_, _> = sources.collect::<Result<_, E>>()?;
        let parts: Vec<_> = self.parts.iter().map(|(ours, part)| &sources[&ours.name].as_ref()[part.clone()]).collect();
        let stacked = parts.concat();
        if !self.transposed {
            return Ok(stacked);
        }
        let mut values = vec![0.0; stacked.len()];
        stacked.into_iter().enumerate().for_each(|(index, value)| values[self.position(index)] = value);
        Ok(values)
    }

    /// Whether the file holds a linear layer's matrix as `[in, out]`.
    pub(super) fn is_transposed(&self) -> bool {
        self.transposed
    }

    /// LoRA's A and B for this linear layer's weight, whose A our module `owner` holds. B's rows are in the order of
    /// the layer's outputs.
    pub(super) fn lora_factors(&self, owner: &str, rank: usize) -> [Self; 2] {
        let inputs = self.shape[usize::from(!self.transposed)];
        let outputs = self.shape[usize::from(self.transposed)];
        let factor = |weight: &str, ending| format!("{}{ending}", weight.trim_end_matches(WEIGHT));
        let down = Region::whole(&factor(owner, DOWN), &[rank, inputs]);
        let ups = self.parts.iter().map(|(ours, elements)| {
            let up = Region::whole(&factor(&ours.name, UP), &[ours.shape[0], rank]);
            (up, elements.start / inputs * rank..elements.end / inputs * rank)
        });
        [
            Self::stack(factor(&self.name, DOWN), Arrangement::Stacked, [down].into_iter()),
            Self { name: factor(&self.name, UP), shape: vec![outputs, rank], parts: ups.collect(), transposed: false },
        ]
    }

    /// Maps an `index` into the concatenated parts to that element's position in the file's tensor.
    pub(super) fn position(&self, index: usize) -> usize {
        match self.shape[..] {
            [rows, columns] if self.transposed => index % rows * columns + index / rows,
            _ => index,
        }
    }

    /// Puts each head's rows in the `order` given, in those parts that are whole tensors of these `modules` of ours.
    pub(super) fn reorder_rows(&mut self, modules: &[&str], order: &[usize]) {
        for (ours, elements) in std::mem::take(&mut self.parts) {
            if !modules.iter().any(|module| ours.name.contains(module)) {
                self.parts.push((ours, elements));
                continue;
            }
            let width = ours.elements() / ours.shape[0];
            let rows = (0..ours.shape[0]).map(|row| row - row % order.len() + order[row % order.len()]);
            self.parts.extend(rows.map(|row| (ours.clone(), row * width..(row + 1) * width)));
        }
    }

    /// Concatenates the tensors of `set` by rows, and splits the result again into tensors with these numbers of rows.
    pub(super) fn recut(set: &mut [Self], rows: &[usize]) {
        let mut parts: Vec<_> = set.iter_mut().flat_map(|tensor| tensor.parts.drain(..)).rev().collect();
        for (tensor, &rows) in set.iter_mut().zip(rows) {
            tensor.shape[0] = rows;
            let mut missing: usize = tensor.shape.iter().product();
            while missing > 0
                && let Some((ours, part)) = parts.pop()
            {
                let cut = part.start + part.len().min(missing);
                parts.extend((cut < part.end).then(|| (ours.clone(), cut..part.end)));
                missing -= cut - part.start;
                tensor.parts.push((ours, part.start..cut));
            }
        }
    }
}
