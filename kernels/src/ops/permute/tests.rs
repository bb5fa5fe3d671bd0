use std::ops::Range;

use super::{Destinations, Permutation};
use crate::testing::{Data, Heads, Tolerance, Trial, grid, on_every_device};
use crate::{DType, Device, Result, Tensor, ops};

/// Tokens, their choices, the experts, how many of those are ever chosen, and the width.
const CASES: [(&str, [usize; 5]); 7] = [
    ("one token", [1, 1, 1, 1, 16]),
    ("one expert", [300, 1, 1, 1, 16]),
    ("odd sizes", [37, 3, 7, 7, 100]),
    ("one busy expert", [300, 1, 4, 1, 16]),
    ("more experts than rows", [9, 13, 1024, 1000, 48]),
    ("wide rows", [5, 2, 4, 3, 2064]),
    ("more chunks than a block has threads", [8300, 8, 5, 5, 1]),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &[tokens, top_k, experts, used, width]: &[usize; 5]) -> Result<()> {
    let len = tokens * top_k;
    let choices: Vec<_> = (0..len).map(|_| t.random.uniform(&(0.0..used as f64)) as i32).collect();
    let mut sources: Vec<_> = (0..len).collect();
    sources.sort_by_key(|&choice| choices[choice]);

    let sorted = Permutation::sort(&Tensor::from_i32(&t.device, &choices)?.reshape(tokens, top_k)?, experts)?;
    let counts = (0..experts).map(|expert| choices.iter().filter(|&&choice| choice == expert as i32).count());
    let is_counted = sorted.groups().ranges()?.iter().map(Range::len).eq(counts);
    t.report.expect(is_counted, || "the experts have other numbers of rows".into());
    check_moves(t, &sorted, &sources, width)?;

    // Ranks of three experts, of which the second is left out.
    let ranks = experts.div_ceil(3);
    let rank_of = |expert: usize| Some(expert / 3).filter(|&rank| rank != 1);
    let destinations = Destinations::new(&t.device, ranks, (0..experts).map(rank_of))?;
    let rank = |choice: usize| rank_of(choices[choice] as usize);
    let is_first = |choice: usize| (choice / top_k * top_k..choice).all(|earlier| rank(earlier) != rank(choice));
    let mut firsts: Vec<_> = (0..len).filter(|&choice| rank(choice).is_some() && is_first(choice)).collect();
    firsts.sort_by_key(|&choice| rank(choice));
    let count = |all: &[usize], own| all.iter().filter(|&&choice| rank(choice) == Some(own)).count() as i32;
    let want: Vec<_> = [&firsts, &sources].iter().flat_map(|all| (0..ranks).map(|own| count(all, own))).collect();
    let choices = Tensor::from_i32(&t.device, &choices)?.reshape(tokens, top_k)?;
    let counts = Tensor::empty(&t.device, DType::I32, 2, ranks)?;
    destinations.count(&choices, &counts.rows(0..1)?, Some(&counts.rows(1..2)?))?;
    t.report.expect(counts.download_i32()?.wait()? == want, || "the ranks' counts differ".into());
    let sorted = destinations.sort(&choices, destinations.most_rows(&choices))?.truncated(firsts.len())?;
    check_moves(t, &sorted, &firsts, width)?;

    let rows = len * 2 / 3;
    let made_up = destinations.sort_made_up(&choices, rows)?.groups().ranges()?;
    let is_even = made_up.iter().all(|own| own.len().abs_diff(rows / ranks) <= 1) && made_up[ranks - 1].end == rows;
    t.report.expect(is_even, || format!("{made_up:?} are no even shares of {rows} rows"));
    Ok(())
}

/// Checks each way of moving rows with a permutation whose rows belong to the choices `sources`.
fn check_moves(t: &mut Trial, sorted: &Permutation, sources: &[usize], width: usize) -> Result<()> {
    let [tokens, top_k] = sorted.slots.shape();
    let heads = Heads::padded(1, width);
    let exact = Tolerance::relative(0.0);
    let len = sources.len();
    let mut slots = vec![None; tokens * top_k];
    sources.iter().enumerate().for_each(|(slot, &choice)| slots[choice] = Some(slot));

    let x = t.input(tokens, heads, -1.0..1.0)?;
    t.poison_results(t.dtype, len, heads)?;
    let permuted = grid(len, width, |slot, c| x[sources[slot] / top_k][c]);
    t.check_within(exact, "rows", &sorted.permute(&x.tensor)?, heads, &permuted)?;
    for words in [3, 4] {
        let bytes = Tensor::empty(&t.device, DType::U8, tokens, 4 * words)?;
        bytes.write_raw(&Vec::from_iter((0..tokens * words).map(|word| !(word as u32))))?;
        let want = sources.iter().flat_map(|choice| (0..words).map(move |c| !((choice / top_k * words + c) as u32)));
        let is_same = sorted.permute(&bytes)?.read_raw::<u32>()?.into_iter().eq(want);
        t.report.expect(is_same, || format!("rows of {words} words differ"));
    }

    let sums = |rows: &Data, width| {
        grid(tokens, width, |i, c| slots[i * top_k..][..top_k].iter().flatten().map(|&slot| rows[slot][c]).sum())
    };
    let rows = t.input(len, heads, -1.0..1.0)?;
    let [y, with_addend] = t.outputs(tokens, [heads; 2])?;
    sorted.unpermute(&rows.tensor, None, &y)?;
    t.check("y", &y, heads, &sums(&rows, width))?;
    sorted.unpermute(&rows.tensor, Some(&x.tensor), &with_addend)?;
    let is_same = with_addend.to_f32()? == ops::sum(&y, &x.tensor)?.to_f32()?;
    t.report.expect(is_same, || "the addend is not added as by a separate op".into());

    let per_choice = Heads::exact(top_k);
    let weights = t.parameter(tokens, per_choice, 0.0..1.0)?;
    let of_rows = sorted.permute_weights(&weights.tensor)?;
    let want = grid(len, 1, |slot, _| weights[sources[slot] / top_k][sources[slot] % top_k]);
    t.check_within(exact, "the rows' weights", &of_rows, Heads::exact(1), &want)?;
    let back = t.dense_output(DType::F32, [tokens, top_k], 1)?;
    sorted.unpermute_weights(&of_rows, &back)?;
    let want = grid(tokens, top_k, |i, k| slots[i * top_k + k].map_or(0.0, |_| weights[i][k]));
    t.check_within(exact, "the choices' weights", &back, per_choice, &want)?;
    let rows = t.parameter(len, per_choice, -1.0..1.0)?;
    sorted.unpermute(&rows.tensor, None, &back)?;
    t.check("sums in f32", &back, per_choice, &sums(&rows, top_k))
}

fn tokens_without_rows_get_zeros(device: &Device) -> Result<()> {
    let elsewhere = Destinations::new(device, 1, [None, Some(0)])?;
    for tokens in [0, 3] {
        let sorted = elsewhere.sort(&Tensor::zeros(device, DType::I32, tokens, 1)?, 0)?;
        let x = Tensor::from_f32(device, DType::Bf16, tokens, 16, &vec![f32::NAN; tokens * 16])?;
        sorted.unpermute(&sorted.permute(&x)?, None, &x)?;
        assert_eq!(x.to_f32()?, vec![0.0; tokens * 16]);
    }
    Ok(())
}

#[test]
fn no_tokens_or_no_rows() -> Result<()> {
    tokens_without_rows_get_zeros(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_no_tokens_or_no_rows() -> Result<()> {
    tokens_without_rows_get_zeros(&Device::gpu(0)?)
}

crate::testing::waves::on_wide_waves!(tokens_without_rows_get_zeros);
