//! What the CPU ops share. They compute in f32, and split their work by sizes alone, never by the number of threads.

mod access;
mod lanes;
mod matmul;
mod matrix;
mod rows;
pub(crate) mod scalar;

pub(crate) use access::{Input, add_to, edit, read};
pub(crate) use lanes::{LANES, Lanes, dot, lanes, lanes_mut, largest, sum_by, vectorized};
pub(crate) use matmul::{Operand, Update, matmul, matmul_in_parallel};
pub(crate) use matrix::{Matrix, MatrixMut, Rows};
pub(crate) use rows::{TASK_LEN, fill_rows, sum_rows};
