//! The CPU's GEMM, by the `gemm` crate.

use std::marker::PhantomData;
use std::ops::Range;

use gemm::Parallelism;
use rayon::prelude::*;

use super::{Matrix, MatrixMut};

/// The largest M, N and K of one block of a GEMM. The block's operands then stay in a core's own cache.
const BLOCK: [usize; 3] = [512, 256, 256];

/// An operand of a GEMM: a [`Matrix`], perhaps transposed.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    /// The strides from row to row, and from column to column.
    steps: [usize; 2],
}

impl<'a> Matrix<'a> {
    pub fn plain(self) -> Operand<'a> {
        Operand { shape: self.shape(), steps: [self.stride(), 1], values: self.into_values() }
    }

    pub fn transposed(self) -> Operand<'a> {
        let [rows, cols] = self.shape();
        Operand { shape: [cols, rows], steps: [1, self.stride()], values: self.into_values() }
    }
}

impl Operand<'_> {
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn at(&self, row: usize, col: usize) -> *const f32 {
        self.values.as_ptr().wrapping_add(row * self.steps[0] + col * self.steps[1])
    }
}

/// How a GEMM updates its output.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Update {
    Set,
    Add,
    Subtract,
}

/// Updates `out` with `a b`, on this thread.
pub(crate) fn matmul(out: MatrixMut, update: Update, a: Operand, b: Operand) {
    let [rows, cols] = out.shape();
    // SAFETY: the block is all of `out`, and there is no other.
    unsafe { Matmul::new(out, update, a, b).block(0..rows, 0..cols, Parallelism::None) }
}

/// As [`matmul`], on all cores.
pub(crate) fn matmul_in_parallel(out: MatrixMut, update: Update, a: Operand, b: Operand) {
    let [rows, cols] = out.shape();
    let across = cols.div_ceil(BLOCK[1]).max(1);
    // A small result is cut into four blocks if it has the rows for that.
    let down = rows.div_ceil(BLOCK[0]).max(4usize.div_ceil(across).min(rows / 48));
    let blocks: Vec<_> =
        parts(rows, down, 6).flat_map(|rows| parts(cols, across, 16).map(move |cols| (rows.clone(), cols))).collect();
    // The order of `gemm`'s sums does not depend on its threads.
    let threads = Parallelism::Rayon(rayon::current_num_threads().div_ceil(blocks.len().max(1)));
    let matmul = Matmul::new(out, update, a, b);
    // SAFETY: the blocks lie inside `out`, and apart from each other.
    blocks.into_par_iter().with_max_len(1).for_each(|(rows, cols)| unsafe { matmul.block(rows, cols, threads) });
}

/// Cuts `0..len` into at most `count` similar ranges, at multiples of a side of `gemm`'s register tile.
fn parts(len: usize, count: usize, side: usize) -> impl Iterator<Item = Range<usize>> {
    let step = len.div_ceil(count.max(1)).max(1).next_multiple_of(side);
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}

struct Matmul<'a> {
    out: *mut f32,
    stride: usize,
    borrowed: PhantomData<MatrixMut<'a>>,
    update: Update,
    a: Operand<'a>,
    b: Operand<'a>,
}

// SAFETY: only `block` uses the pointer, and its callers keep threads apart.
unsafe impl Sync for Matmul<'_> {}

impl<'a> Matmul<'a> {
    fn new(out: MatrixMut<'a>, update: Update, a: Operand<'a>, b: Operand<'a>) -> Self {
        let [rows, cols] = out.shape();
        let depth = a.shape[1];
        let stride = out.stride();
        assert_eq!([a.shape, b.shape], [[rows, depth], [depth, cols]], "the operands' shapes do not fit the output");
        Self { out: out.into_values().as_mut_ptr(), stride, borrowed: PhantomData, update, a, b }
    }

    /// # Safety
    /// The block must lie inside the result, and overlap none that another thread is computing.
    unsafe fn block(&self, rows: Range<usize>, cols: Range<usize>, threads: Parallelism) {
        let Self { update, a, b, .. } = self;
        let depth = a.shape[1];
        for first in (0..depth.max(1)).step_by(BLOCK[2]) {
            // SAFETY: the shapes agree, and a `Matrix` holds all its rows without overlap. The result is borrowed
            // mutably, so it is apart from the factors, and the caller has this block to itself.
            unsafe {
                gemm::gemm(
                    rows.len(),
                    cols.len(),
                    BLOCK[2].min(depth - first),
                    self.out.wrapping_add(rows.start * self.stride + cols.start),
                    1,
                    self.stride as isize,
                    first > 0 || *update != Update::Set,
                    a.at(rows.start, first),
                    a.steps[1] as isize,
                    a.steps[0] as isize,
                    b.at(first, cols.start),
                    b.steps[1] as isize,
                    b.steps[0] as isize,
                    1.0,
                    if *update == Update::Subtract { -1.0 } else { 1.0 },
                    false,
                    false,
                    false,
                    threads,
                );
            }
        }
    }
}
