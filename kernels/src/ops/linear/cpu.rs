use super::Product;
use crate::Result;
use crate::device::cpu::{Update, edit, matmul_in_parallel, read};

pub(super) fn product(product: &Product) -> Result<()> {
    let (a, b) = (read(product.a)?, read(product.b)?);
    let [a, b] = [(a.matrix(), product.transpose_a), (b.matrix(), product.transpose_b)]
        .map(|(matrix, transpose)| if transpose { matrix.transposed() } else { matrix.plain() });
    let update = if product.accumulate { Update::Add } else { Update::Set };
    edit([product.out], |[out]| matmul_in_parallel(out, update, a, b))
}
