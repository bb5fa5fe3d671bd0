use rayon::prelude::*;

use super::{Pass, Product};
use crate::Result;
use crate::device::cpu::{Update, edit, matmul_in_parallel, read};

pub(super) fn run(product: &Product) -> Result<()> {
    let (&Product { groups, pass, a, b, out }, pitch) = (product, product.pitch());
    let outputs = if pass == Pass::Forward { out.width() } else { a.width() };
    let (runs, a, b) = (groups.runs()?, read(a)?, read(b)?);
    edit([out], |[mut out]| {
        let job = |(expert, rows): (usize, std::ops::Range<usize>)| {
            let mut own = out.split_off(if pass == Pass::WeightGrad { pitch } else { rows.len() });
            let own = if pass == Pass::WeightGrad { own.split_off(outputs) } else { own };
            (!rows.is_empty()).then_some((rows, expert * pitch..expert * pitch + outputs, own))
        };
        let jobs: Vec<_> = runs.into_iter().enumerate().filter_map(job).collect();
        jobs.into_par_iter().for_each(|(rows, own, out)| {
            let (a, b) = (a.matrix().rows(rows.clone()), b.matrix());
            let (update, a, b) = match pass {
                Pass::Forward => (Update::Set, a.plain(), b.rows(own).transposed()),
                Pass::InputGrad => (Update::Set, a.plain(), b.rows(own).plain()),
                Pass::WeightGrad => (Update::Add, a.transposed(), b.rows(rows).plain()),
            };
            matmul_in_parallel(out, update, a, b);
        });
    })
}
