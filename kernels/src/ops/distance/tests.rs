use super::distance;
use crate::testing::{Heads, Tolerance, Trial, grid, on_every_device};
use crate::{Result, Tensor};

/// Tokens and channels.
const CASES: [(&str, [usize; 2]); 2] = [("narrow rows", [3, 16]), ("odd sizes", [301, 1031])];

on_every_device!(CASES, matches_twin);

/// Row 1 is not counted, and row 2 is at a distance of zero.
fn matches_twin(t: &mut Trial, &[tokens, width]: &[usize; 2]) -> Result<()> {
    let heads = Heads::padded(1, width);
    let one = Heads::exact(1);
    let y = t.input(tokens, heads, -1.0..1.0)?;
    let wanted = grid(tokens, width, |i, c| if i == 2 { y[i][c] } else { t.random.uniform(&(-1.0..1.0)) });
    let wanted = t.activation(&wanted, heads)?;
    let targets: Vec<_> = (0..tokens).map(|i| if i == 1 { -1 } else { 7 }).collect();
    let total = t.parameter(1, one, 1.0..2.0)?;
    let dy = distance(&y.tensor, &wanted.tensor, &Tensor::from_i32(&t.device, &targets)?, 0.5, &total.tensor)?;

    let error = grid(tokens, width, |i, c| if i == 1 { 0.0 } else { y[i][c] - wanted[i][c] });
    let lengths: Vec<f64> = error.iter().map(|row| row.iter().map(|x| x * x).sum::<f64>().sqrt()).collect();
    let want = vec![vec![total[0][0] + lengths.iter().sum::<f64>()]];
    t.check_within(Tolerance::relative(1e-5), "loss", &total.tensor, one, &want)?;
    t.check("dy", &dy, heads, &grid(tokens, width, |i, c| 0.5 * error[i][c] / lengths[i].max(f64::MIN_POSITIVE)))
}
