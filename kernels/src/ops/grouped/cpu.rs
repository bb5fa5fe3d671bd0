use rayon::prelude::*;

use super::{Groups, Pass};
use crate::cpu::{Update, edit, multiply_in_parallel, read};
use crate::{Result, Tensor};

pub(super) fn product(groups: &Groups, pass: Pass, a: &Tensor, b: &Tensor, out: &Tensor) -> Result<()> {
    let outputs = if pass == Pass::Forward { out.width() } else { a.width() };
    let (offsets, a, b) = (groups.offsets.to_i32()?, read(a)?, read(b)?);
    edit([out], |[mut out]| {
        let job = |(expert, ends): (usize, &[i32])| {
            let rows = ends[0] as usize..ends[1] as usize;
            let out = out.split_off(if pass == Pass::WeightGrad { outputs } else { rows.len() });
            (!rows.is_empty()).then_some((rows, expert * outputs..(expert + 1) * outputs, out))
        };
        let jobs: Vec<_> = offsets.windows(2).enumerate().filter_map(job).collect();
        jobs.into_par_iter().for_each(|(rows, own, out)| {
            let (a, b) = (a.matrix().rows(rows.clone()), b.matrix());
            let (update, a, b) = match pass {
                Pass::Forward => (Update::Set, a.plain(), b.rows(own).transposed()),
                Pass::InputGrad { add } => {
                    (if add { Update::Add } else { Update::Set }, a.plain(), b.rows(own).plain())
                }
                Pass::WeightGrad => (Update::Add, a.transposed(), b.rows(rows).plain()),
            };
            multiply_in_parallel(out, update, a, b);
        });
    })
}
