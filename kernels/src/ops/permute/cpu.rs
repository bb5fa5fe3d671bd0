use super::Permutation;
use crate::device::cpu::{dot, fill_rows, read};
use crate::{Result, Tensor};

pub(super) fn sort(choices: &Tensor, sorted: &Permutation) -> Result<()> {
    let experts = sorted.counts.len();
    let choices: Vec<_> = choices.to_i32()?.into_iter().map(|expert| (expert as usize).min(experts - 1)).collect();
    let mut counts = vec![0; experts];
    let mut slots: Vec<i32> = Vec::with_capacity(choices.len());
    for &expert in &choices {
        slots.push(counts[expert]);
        counts[expert] += 1;
    }
    let mut offsets = vec![0];
    for (expert, count) in counts.iter().enumerate() {
        offsets.push(offsets[expert] + count);
    }
    slots.iter_mut().zip(choices).for_each(|(slot, expert)| *slot += offsets[expert]);
    sorted.counts.write_f32(&counts.iter().map(|&count| count as f32).collect::<Vec<_>>())?;
    sorted.groups.offsets.write_raw(&offsets)?;
    sorted.slots.write_raw(&slots)
}

/// For each row, the index of its choice among those of all tokens.
fn sources(slots: &[i32]) -> Vec<usize> {
    let mut sources = vec![0; slots.len()];
    slots.iter().enumerate().for_each(|(choice, &slot)| sources[slot as usize] = choice);
    sources
}

pub(super) fn permute(slots: &Tensor, x: &Tensor, rows: &Tensor) -> Result<()> {
    let top_k = slots.width();
    let sources = sources(&slots.to_i32()?);
    let x = read(x)?;
    fill_rows([rows], |slot, [row]| row.copy_from_slice(x.row(sources[slot] / top_k)))
}

pub(super) fn combine(slots: &Tensor, rows: &Tensor, weights: Option<&Tensor>, y: &Tensor) -> Result<()> {
    let weights = weights.map_or_else(|| Ok(vec![1.0; slots.len()]), Tensor::to_f32)?;
    let top_k = slots.width();
    let slots = slots.to_i32()?;
    let rows = read(rows)?;
    fill_rows(
        [y],
        #[inline(always)]
        |token, [y]| {
            y.fill(0.0);
            for (&slot, weight) in slots[token * top_k..][..top_k].iter().zip(&weights[token * top_k..]) {
                y.iter_mut().zip(rows.row(slot as usize)).for_each(|(sum, value)| *sum += weight * value);
            }
        },
    )
}

pub(super) fn combine_backward(
    slots: &Tensor,
    rows: &Tensor,
    weights: &Tensor,
    dy: &Tensor,
    [drows, dweights]: [&Tensor; 2],
) -> Result<()> {
    let top_k = slots.width();
    let slots = slots.to_i32()?;
    let weights = weights.to_f32()?;
    let sources = sources(&slots);
    let rows = read(rows)?;
    let dy = read(dy)?;
    fill_rows(
        [drows],
        #[inline(always)]
        |slot, [drow]| {
            let weight = weights[sources[slot]];
            let dy = dy.row(sources[slot] / top_k);
            drow.iter_mut().zip(dy).for_each(|(drow, dy)| *drow = weight * dy);
        },
    )?;
    fill_rows(
        [dweights],
        #[inline(always)]
        |token, [dweights]| {
            for (dweight, &slot) in dweights.iter_mut().zip(&slots[token * top_k..]) {
                *dweight = dot(dy.lanes(token), rows.lanes(slot as usize));
            }
        },
    )
}
