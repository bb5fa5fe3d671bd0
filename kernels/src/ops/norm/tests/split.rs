//! The ranks' parts of a split norm, against the twin of the whole one.

use super::{Case, EPS, PLAIN, twin};
use crate::ops::{self, SplitNorm};
use crate::testing::{Data, Grid, Heads, Trial, grid, on_every_device};
use crate::{DType, Result, Tensor};

/// A head is one group of channels, and each of its parts is on another rank.
const SPLIT: Case = Case { parts: 2, weight_per_head: true, ..PLAIN };

const CASES: [(&str, Case); 8] = [
    ("one group", SPLIT),
    ("one rank", Case { parts: 1, ..SPLIT }),
    ("one token", Case { tokens: 1, heads: 2, ..SPLIT }),
    ("narrow groups on three ranks", Case { heads: 3, parts: 3, width: 5, ..SPLIT }),
    ("weights around zero", Case { heads: 2, weight_offset: 1.0, ..SPLIT }),
    ("eps outweighs x", Case { x: -1e-3..1e-3, ..SPLIT }),
    ("wide parts", Case { tokens: 5, heads: 2, width: 2560, ..SPLIT }),
    ("many rows", Case { tokens: 5003, heads: 2, width: 20, ..SPLIT }),
];

on_every_device!(CASES, matches_twin);

/// One rank's channels of `whole`.
fn part_of(case: &Case, whole: &Grid, part: usize) -> Grid {
    let column = |c: usize| (c / case.width * case.parts + part) * case.width + c % case.width;
    grid(whole.len(), case.heads * case.width, |i, c| whole[i][column(c)])
}

fn all_reduce(t: &Trial, case: &Case, sums: impl Fn(usize) -> Result<Tensor>) -> Result<Tensor> {
    let total = Tensor::zeros(&t.device, DType::F32, case.heads, case.tokens)?;
    (0..case.parts).try_for_each(|part| ops::add(&sums(part)?, &total))?;
    Ok(total)
}

fn matches_twin(t: &mut Trial, case: &Case) -> Result<()> {
    let Case { tokens, parts, width, weight_offset, .. } = *case;
    let whole = Heads::padded(case.heads * parts, width);
    let heads = Heads::padded(case.heads, width);
    let x = t.input(tokens, whole, case.x.clone())?;
    let dy = t.input(tokens, whole, -1.0..1.0)?;
    let weight = t.parameter(1, whole, 0.5..1.5)?;
    let [want_y, want_dx, _, want_dweight] = twin(case, &x.values, &weight[0], &x, &dy);

    let rank = |part| -> Result<[Data; 3]> {
        let [x, dy, weight] = [&x, &dy, &weight].map(|whole| part_of(case, &whole.values, part));
        Ok([t.activation(&x, heads)?, t.activation(&dy, heads)?, t.dense_f32(&weight, heads)?])
    };
    let ranks = (0..parts).map(rank).collect::<Result<Vec<_>>>()?;
    let stored = crate::padded(width);
    let op = |part: usize| SplitNorm {
        weight: &ranks[part][2].tensor,
        weight_offset,
        width: parts * width,
        stored,
        eps: EPS,
    };
    let squares = all_reduce(t, case, |part| op(part).squares(&ranks[part][0].tensor))?;
    let products = all_reduce(t, case, |part| op(part).products(&ranks[part][0].tensor, &ranks[part][1].tensor))?;

    for (part, [x, dy, _]) in ranks.iter().enumerate() {
        t.poison_results(t.dtype, tokens, heads)?;
        t.check("y", &op(part).forward(&x.tensor, &squares)?, heads, &part_of(case, &want_y, part))?;
        let [dx] = t.outputs(tokens, [heads])?;
        let dweight = t.parameter(1, heads, -1.0..1.0)?;
        op(part).backward(&x.tensor, &dy.tensor, [&squares, &products], &dx, &dweight.tensor)?;
        t.check("dx", &dx, heads, &part_of(case, &want_dx, part))?;
        t.check_added("dweight", &dweight, &part_of(case, &want_dweight, part))?;
    }
    Ok(())
}
