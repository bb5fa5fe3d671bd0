use gemm::Parallelism;

use super::Product;
use crate::Result;
use crate::cpu::{Update, edit, multiply, read};

pub(super) fn product(product: &Product) -> Result<()> {
    let (a, b) = (read(product.a)?, read(product.b)?);
    let (a, b) = (a.matrix().operand(product.transpose_a), b.matrix().operand(product.transpose_b));
    let update = if product.accumulate { Update::Add } else { Update::Set };
    edit([product.out], |[out]| multiply(out, update, a, b, Parallelism::Rayon(0)))
}
