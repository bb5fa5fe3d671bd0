//! The three GEMMs of a dense layer, against sums in f64.

use crate::gemm::Gemm;
use crate::testing::{Heads, Trial, grid, on_every_device};
use crate::{DType, Result};

/// Tokens, inputs and outputs.
const CASES: [(&str, [usize; 3]); 7] = [
    ("one token", [1, 48, 32]),
    ("two tokens", [2, 16, 16]),
    ("odd sizes", [37, 100, 131]),
    ("several tiles", [257, 272, 300]),
    ("many inputs", [5, 5120, 16]),
    ("many outputs", [5, 16, 5120]),
    ("many rows", [9001, 32, 48]),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &[tokens, inputs, outputs]: &[usize; 3]) -> Result<()> {
    let narrow = Heads::padded(1, inputs);
    let wide = Heads::padded(1, outputs);
    let x = t.input(tokens, narrow, -1.0..1.0)?;
    let dy = t.input(tokens, wide, -1.0..1.0)?;
    let weight = grid(wide.stored(), inputs, |o, _| if o < outputs { t.random.uniform(&(-1.0..1.0)) } else { 0.0 });
    let weight = t.activation(&weight, narrow)?;
    let dweight = t.parameter(wide.stored(), narrow, -1.0..1.0)?;

    t.poison_results(t.dtype, tokens, wide)?;
    let want_y = grid(tokens, outputs, |i, o| (0..inputs).map(|c| x[i][c] * weight[o][c]).sum());
    t.check("y", &Gemm::forward(&x.tensor, &weight.tensor).compute(t.dtype)?, wide, &want_y)?;
    t.check("y in f32", &Gemm::forward(&x.tensor, &weight.tensor).compute(DType::F32)?, wide, &want_y)?;
    let sum = Gemm::forward(&x.tensor, &weight.tensor).plus(None, &dy.tensor)?;
    t.check("y plus an addend", &sum, wide, &grid(tokens, outputs, |i, o| want_y[i][o] + dy[i][o]))?;

    let [dx] = t.outputs(tokens, [narrow])?;
    Gemm::input_grad(&dy.tensor, &weight.tensor).store(&dx)?;
    t.check("dx", &dx, narrow, &grid(tokens, inputs, |i, c| (0..outputs).map(|o| dy[i][o] * weight[o][c]).sum()))?;

    Gemm::weight_grad(&dy.tensor, &x.tensor).add_to(&dweight.tensor)?;
    let added = grid(wide.stored(), inputs, |o, c| (0..tokens).map(|i| dy[i].get(o).unwrap_or(&0.0) * x[i][c]).sum());
    t.check_added("dweight", &dweight, &added)?;
    let overwritten = t.dense_output(DType::F32, dweight.tensor.shape(), 0)?;
    Gemm::weight_grad(&dy.tensor, &x.tensor).store(&overwritten)?;
    t.check("dweight, stored", &overwritten, narrow, &added)
}
