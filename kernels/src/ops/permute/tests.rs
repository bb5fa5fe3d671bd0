use super::Permutation;
use crate::testing::{Heads, Tolerance, Trial, dot, grid, on_every_device};
use crate::{DType, Device, Result, Tensor};

/// Tokens, their choices, the experts, how many of those are ever chosen, and the width.
const CASES: [(&str, [usize; 5]); 7] = [
    ("one token", [1, 1, 1, 1, 16]),
    ("a gate, which has one expert", [300, 1, 1, 1, 16]),
    ("odd sizes", [37, 3, 7, 7, 100]),
    ("one busy expert", [300, 1, 4, 1, 16]),
    ("more experts than rows", [9, 10, 1024, 1000, 48]),
    ("wide rows", [5, 2, 4, 3, 2064]),
    ("more chunks than a block has threads", [8300, 8, 5, 5, 1]),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &[tokens, top_k, experts, used, width]: &[usize; 5]) -> Result<()> {
    let heads = Heads::padded(1, width);
    let per_choice = Heads::exact(top_k);
    let len = tokens * top_k;
    let choices: Vec<_> = (0..len).map(|_| t.random.uniform(&(0.0..used as f64)) as i32).collect();
    let mut sources: Vec<_> = (0..len).collect();
    let mut slots = vec![0; len];
    sources.sort_by_key(|&choice| choices[choice]);
    sources.iter().enumerate().for_each(|(slot, &choice)| slots[choice] = slot);

    let exact = Tolerance::relative(0.0);
    let sorted = Permutation::sort(&Tensor::from_i32(&t.device, &choices)?.reshape(tokens, top_k)?, experts)?;
    let counts = grid(1, experts, |_, e| choices.iter().filter(|&&choice| choice == e as i32).count() as f64);
    t.check_within(exact, "counts", sorted.counts(), Heads::exact(experts), &counts)?;

    let x = t.input(tokens, heads, -1.0..1.0)?;
    let rows = t.input(len, heads, -1.0..1.0)?;
    t.poison_results(t.dtype, len, heads)?;
    let permuted = grid(len, width, |slot, c| x[sources[slot] / top_k][c]);
    t.check_within(exact, "rows", &sorted.permute(&x.tensor)?, heads, &permuted)?;

    let weights = t.parameter(tokens, per_choice, 0.0..1.0)?;
    let row = |i, k| &rows[slots[i * top_k + k]];
    let [dx] = t.outputs(tokens, [heads])?;
    sorted.unpermute(&rows.tensor, &dx)?;
    t.check("dx", &dx, heads, &grid(tokens, width, |i, c| (0..top_k).map(|k| row(i, k)[c]).sum()))?;
    let y = grid(tokens, width, |i, c| (0..top_k).map(|k| weights[i][k] * row(i, k)[c]).sum());
    t.check("y", &sorted.combine(&rows.tensor, &weights.tensor)?, heads, &y)?;

    let [drows] = t.outputs(len, [heads])?;
    let dweights = t.dense_output(DType::F32, [tokens, top_k], 1)?;
    sorted.combine_backward(&rows.tensor, &weights.tensor, &x.tensor, &drows, &dweights)?;
    let weight = |slot: usize| weights[sources[slot] / top_k][sources[slot] % top_k];
    t.check("drows", &drows, heads, &grid(len, width, |slot, c| weight(slot) * permuted[slot][c]))?;
    t.check("dweights", &dweights, per_choice, &grid(tokens, top_k, |i, k| dot(&x[i], row(i, k))))
}

fn arrivals_are_regrouped(device: &Device) -> Result<()> {
    for (counts, order) in [([2, 0, 1, 1, 0, 2], &[0.0, 1.0, 3.0, 2.0, 4.0, 5.0][..]), ([0; 6], &[])] {
        let values: Vec<_> = (0..order.len() * 16).map(|index| (index / 16) as f32).collect();
        let sorted = Permutation::regroup(device, &counts, 3)?;
        let x = Tensor::from_f32(device, DType::Bf16, order.len(), 16, &values)?;
        let rows = sorted.permute(&x)?;
        let back = x.empty_like()?;
        assert_eq!(rows.to_f32()?.into_iter().step_by(16).collect::<Vec<_>>(), order);
        sorted.unpermute(&rows, &back)?;
        assert_eq!(back.to_f32()?, values);
    }
    Ok(())
}

#[test]
fn rows_from_two_ranks_or_none() -> Result<()> {
    arrivals_are_regrouped(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_rows_from_two_ranks_or_none() -> Result<()> {
    arrivals_are_regrouped(&Device::gpu(0)?)
}

crate::testing::waves::on_wide_waves!(arrivals_are_regrouped);

#[test]
fn impossible_counts_are_refused() {
    for (counts, experts) in [(&[1, 2, 3][..], 2), (&[], 0), (&[usize::MAX, 2], 2)] {
        let result = Permutation::regroup(&Device::cpu(), counts, experts);
        assert!(result.is_err_and(|error| error.to_string().contains("cannot go to")));
    }
}
