use super::Product;
use crate::Result;
use crate::cpu::{Operand, Update, edit, multiply_in_parallel, read};

pub(super) fn product(product: &Product) -> Result<()> {
    let (a, b) = (read(product.a)?, read(product.b)?);
    let (a, b) = (Operand::new(a.matrix(), product.transpose_a), Operand::new(b.matrix(), product.transpose_b));
    let update = if product.accumulate { Update::Add } else { Update::Set };
    edit([product.out], |[out]| multiply_in_parallel(out, update, a, b))
}
