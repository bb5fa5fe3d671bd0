//! GEMMs on the CPU.

use std::ops::Range;

use rayon::prelude::*;

use super::Pass;
use super::inputs::{Input, Inputs};
use crate::device::cpu::{Update, edit, matmul_in_parallel, read};
use crate::ops::Groups;
use crate::quantize::Fp8Matrix;
use crate::{Result, Tensor};

pub(super) fn run(inputs: &Inputs, out: &Tensor, accumulate: bool) -> Result<()> {
    let update = if accumulate { Update::Add } else { Update::Set };
    match inputs.groups {
        Some(groups) => grouped(inputs, groups, out, update),
        None => dense(inputs, out, update),
    }
}

fn dense(inputs: &Inputs, out: &Tensor, update: Update) -> Result<()> {
    let decoded = |Input { values, encoding, .. }: &Input| {
        Fp8Matrix { values: values.clone(), encoding: encoding.clone() }.decoded()
    };
    let a = decoded(&inputs.a)?;
    let b = decoded(&inputs.b)?;
    let a = read(&a)?;
    let b = read(&b)?;
    let a = if inputs.a.transposed { a.matrix().transposed() } else { a.matrix().plain() };
    let b = if inputs.b.transposed { b.matrix().transposed() } else { b.matrix().plain() };
    edit([out], |[out]| matmul_in_parallel(out, update, a, b))
}

fn grouped(inputs: &Inputs, groups: &Groups, out: &Tensor, update: Update) -> Result<()> {
    let pass = inputs.pass;
    let (stacked, outputs) = match pass {
        Pass::Forward => (&inputs.b.values, inputs.n),
        Pass::InputGrad => (&inputs.b.values, inputs.k),
        Pass::WeightGrad => (out, inputs.m),
    };
    let pitch = stacked.height() / groups.experts();
    let ranges = groups.ranges()?;
    let a = read(&inputs.a.values)?;
    let b = read(&inputs.b.values)?;
    edit([out], |[mut out]| {
        let task = |(expert, tokens): (usize, Range<usize>)| {
            let mut own = out.split_off(if pass == Pass::WeightGrad { pitch } else { tokens.len() });
            let own = if pass == Pass::WeightGrad { own.split_off(outputs) } else { own };
            (!tokens.is_empty()).then_some((tokens, expert * pitch..expert * pitch + outputs, own))
        };
        let tasks: Vec<_> = ranges.into_iter().enumerate().filter_map(task).collect();
        tasks.into_par_iter().for_each(|(tokens, weight_rows, out)| {
            let a = a.matrix().rows(tokens.clone());
            let (a, b) = match pass {
                Pass::Forward => (a.plain(), b.matrix().rows(weight_rows).transposed()),
                Pass::InputGrad => (a.plain(), b.matrix().rows(weight_rows).plain()),
                Pass::WeightGrad => (a.transposed(), b.matrix().rows(tokens).plain()),
            };
            matmul_in_parallel(out, update, a, b);
        });
    })
}
