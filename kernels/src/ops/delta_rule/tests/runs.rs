//! Sequences cut into runs, as context parallelism cuts them.

use super::{Case, Checked, Keys, LONG, Layer, MAMBA2, MIXED, NONE, SLIGHT, USUAL};
use crate::ops::{DeltaInputs, DeltaRule, Sequences};
use crate::testing::{Trial, on_every_device, stretch};
use crate::{DType, Device, Result, Tensor, ops};

const PACKED: Case = Case { sequences: 2, documents: &[64, 70, 16, 1, 2, 147], ..USUAL };
const KDA: Case = Case { layer: Layer::Kda, ..PACKED };
const WIDE: Case = Case { heads: [1, 1], documents: &[100], ..USUAL };

/// The cases, each with the tokens at which its sequences are cut.
const CASES: [(&str, (Case, &[usize])); 21] = [
    ("one run", (USUAL, &[])),
    ("two runs", (USUAL, &[50])),
    ("runs of one token", (Case { documents: &[5], ..USUAL }, &[1, 2, 3, 4])),
    ("documents that start on a cut, or span three runs", (PACKED, &[1, 64, 70, 100, 135])),
    ("grouped heads, beta up to 2", (Case { heads: [2, 4], dims: [32, 64], beta: 0.0..2.0, ..PACKED }, &[30, 95])),
    ("no decay", (Case { g: NONE, ..USUAL }, &[10, 20, 90])),
    ("mixed decay", (Case { g: MIXED, ..PACKED }, &[3, 6, 75])),
    ("one key", (Case { keys: Keys::Repeated, g: SLIGHT, beta: 1.9..2.0, ..USUAL }, &[33, 66])),
    ("KDA with distinct slow gates", (KDA, &[1, 64, 70, 100, 135])),
    ("KDA with beta up to 2", (Case { dims: [32, 64], beta: 0.0..2.0, ..KDA }, &[40, 110])),
    ("KDA with mixed decay", (Case { g: MIXED, ..KDA }, &[3, 6, 75])),
    ("Mamba2", (Case { sequences: 2, documents: PACKED.documents, ..MAMBA2 }, &[1, 64, 70, 100, 135])),
    ("heads of 20", (Case { dims: [20, 20], ..KDA }, &[50, 100])),
    ("heads of 80 and 48", (Case { dims: [80, 48], ..WIDE }, &[20, 90])),
    ("heads of 128", (Case { dims: [128, 128], ..WIDE }, &[20, 90])),
    ("heads of 256", (Case { dims: [256, 256], documents: &[30], ..WIDE }, &[10, 20])),
    ("KDA with heads of 256", (Case { layer: Layer::Kda, dims: [256, 256], documents: &[30], ..WIDE }, &[10, 20])),
    ("runs that a GPU cuts again", (LONG, &[20, 850, 1650])),
    ("KDA runs that a GPU cuts again", (Case { layer: Layer::Kda, documents: &[1500, 200], ..LONG }, &[20, 850, 1650])),
    ("wider runs that a GPU cuts again", (Case { dims: [64, 64], documents: &[900], ..LONG }, &[20, 850])),
    ("Mamba2 runs that a GPU cuts again", (Case { layer: Layer::Mamba2, ..LONG }, &[20, 850, 1650])),
];

on_every_device!(CASES, runs_match_the_whole);

fn runs_match_the_whole(t: &mut Trial, (case, cuts): &(Case, &[usize])) -> Result<()> {
    if super::sizes::is_duly_refused(&t.device, case) {
        return Ok(());
    }
    let rule = case.rule();
    let whole = Checked::new(t, case)?;
    let device = t.device.clone();
    let count = case.sequences;
    let length = whole.positions.len() / case.sequences;
    let ends = [&[0], *cuts, &[length]].concat();
    let mut runs = Vec::new();
    let mut prepared = Vec::new();
    let mut summaries = Vec::new();
    for run in ends.windows(2).map(|ends| ends[0]..ends[1]) {
        let [q, k, v, g, beta] = tensors(&whole.inputs).map(|tensor| stretch(tensor, length, &run));
        let inputs = DeltaInputs { q: q?, k: k?, v: v?, g: g?, beta: beta?, skip: whole.inputs.skip.clone() };
        let positions: Vec<_> = whole.positions.chunks(length).flat_map(|all| &all[run.clone()]).copied().collect();
        let sequences = Sequences::continuing(&device, run.len(), &positions)?;
        let (summary, own) = rule.summarize(&inputs, &sequences)?;
        runs.push((inputs, sequences, stretch(&whole.d_o, length, &run)?));
        prepared.push(own);
        summaries.push(summary);
    }

    let zero = rule.zero_state(&device, count)?;
    let mut outputs = Vec::new();
    let mut saved = Vec::new();
    let mut d_summaries = Vec::new();
    for (run, ((inputs, sequences, d_o), prepared)) in runs.iter().zip(prepared).enumerate() {
        let states = state_after(rule, summaries[..run].iter(), &zero)?;
        let (o, own) = rule.forward_from(inputs, sequences, prepared, &states)?;
        d_summaries.push(rule.summarize_backward(inputs, sequences, &own, d_o)?);
        outputs.push(o);
        saved.push(own);
    }

    let mut grads = Vec::new();
    let skip = whole.inputs.empty_like()?.skip;
    for (run, ((inputs, sequences, d_o), saved)) in runs.iter().zip(&saved).enumerate() {
        let d_states = state_after(rule, d_summaries[run + 1..].iter().rev(), &zero)?;
        let own = DeltaInputs { skip: skip.clone(), ..inputs.empty_like()? };
        rule.backward_from(inputs, sequences, saved, d_o, &d_states, &own)?;
        grads.push(tensors(&own).map(Tensor::clone));
    }
    let [q, k, v, g, beta] = std::array::from_fn(|n| join(grads.iter().map(|run| &run[n]), count));
    let grads = DeltaInputs { q: q?, k: k?, v: v?, g: g?, beta: beta?, skip };
    whole.check(t, case, &join(outputs.iter(), count)?, &grads)
}

/// The state after the runs with these `summaries`: all but the last are composed, and the result is spread.
fn state_after<'a>(rule: DeltaRule, summaries: impl Iterator<Item = &'a Tensor>, zero: &Tensor) -> Result<Tensor> {
    let mut rows = summaries.map(|summary| summary.reshape(1, summary.len())).collect::<Result<Vec<_>>>()?;
    let Some(last) = rows.pop() else { return Ok(zero.clone()) };
    let composed = (!rows.is_empty()).then(|| rule.compose(&stack(&rows)?)).transpose()?;
    let steps = stack(&Vec::from_iter(composed.into_iter().chain([last.clone(), last])))?;
    let entering = rule.spread(&steps, &zero.reshape(1, zero.len())?)?;
    entering.rows(steps.height() - 1..steps.height())?.reshape(zero.height(), zero.width())
}

#[test]
fn summaries_that_are_not_whole_heads_are_refused() -> Result<()> {
    let rule = USUAL.rule();
    let device = Device::cpu();
    let state = rule.zero_state(&device, 1)?;
    let zeros = |rows, columns| Tensor::zeros(&device, DType::F32, rows, columns);
    rule.spread(&zeros(3, 2 * state.width())?, &state)?;
    assert!(rule.compose(&zeros(3, 2 * state.width() + 8)?).is_err());
    assert!(rule.compose(&zeros(0, 2 * state.width())?).is_err());
    assert!(rule.spread(&zeros(3, 4 * state.width())?, &state).is_err());
    Ok(())
}

fn tensors(inputs: &DeltaInputs) -> [&Tensor; 5] {
    [&inputs.q, &inputs.k, &inputs.v, &inputs.g, &inputs.beta]
}

fn stack(parts: &[Tensor]) -> Result<Tensor> {
    join(parts.iter(), 1)
}

/// Undoes the cuts of this many sequences.
fn join<'a>(runs: impl Iterator<Item = &'a Tensor>, sequences: usize) -> Result<Tensor> {
    let runs: Vec<_> = runs.collect();
    let rows = runs.iter().map(|run| run.height()).sum();
    let whole = Tensor::empty(runs[0].device(), runs[0].dtype(), rows, runs[0].width())?;
    let mut row = 0;
    for sequence in 0..sequences {
        for run in &runs {
            let length = run.height() / sequences;
            ops::copy(&run.rows(sequence * length..(sequence + 1) * length)?, &whole.rows(row..row + length)?)?;
            row += length;
        }
    }
    Ok(whole)
}
