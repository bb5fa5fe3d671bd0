use super::LowRank;
use crate::Result;
use crate::testing::{Heads, Trial, grid, on_every_device};

/// Outputs, inputs and the rank.
const CASES: [(&str, [usize; 3]); 3] =
    [("one tile", [16, 16, 16]), ("odd sizes", [77, 301, 5]), ("several steps of rank", [64, 256, 48])];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &[outputs, inputs, rank]: &[usize; 3]) -> Result<()> {
    let columns = Heads::padded(1, inputs);
    let terms = Heads::padded(1, rank);
    let weight = t.input(outputs, columns, -1.0..1.0)?;
    let up = t.input(outputs, terms, -1.0..1.0)?;
    let down = t.input(terms.stored(), columns, -1.0..1.0)?;
    let product = |i: usize, c: usize| (0..rank).map(|term| up[i][term] * down[term][c]).sum::<f64>();
    let update = |scale| LowRank { up: up.tensor.clone(), down: down.tensor.clone(), scale };

    let want = grid(outputs, inputs, |i, c| weight[i][c] + 0.75 * product(i, c));
    t.check("sum", &update(0.75).added_to(&weight.tensor)?, columns, &want)?;
    let [scaled_up, scaled_down] = update(0.75).scaled_factors()?;
    t.check("up", &scaled_up, terms, &grid(outputs, rank, |i, term| 0.75 * up[i][term]))?;
    t.check("down", &scaled_down, columns, &grid(terms.stored(), inputs, |term, c| 0.75 * down[term][c]))?;
    if weight.tensor.device().is_meta() {
        return Ok(());
    }
    assert_eq!(update(0.0).added_to(&weight.tensor)?.to_f32()?, weight.tensor.to_f32()?);

    // An update that is far below most weights' last place must survive on average.
    let tiny = 1e-3 / (rank as f64).sqrt();
    let sum = t.download("small update", &update(tiny as f32).added_to(&weight.tensor)?, columns)?;
    let over_all = |term: &dyn Fn(usize, usize) -> f64| grid(outputs, inputs, term).concat().iter().sum::<f64>();
    let kept = over_all(&|i, c| (sum[i][c] - weight[i][c]) * product(i, c));
    let share = kept / over_all(&|i, c| tiny * product(i, c).powi(2));
    assert!((share - 1.0).abs() < 15.0 / ((outputs * inputs) as f64).sqrt(), "{share} of the update is left");
    Ok(())
}
