use super::{Activate, Activation};
use crate::device::cpu::{Input, Lanes, dot, fill_rows, lanes_mut, read, scalar};
use crate::{Result, Tensor};

pub(super) fn forward(op: &Activate, weights: Option<&Tensor>) -> Result<Tensor> {
    let y = op.z.empty_like()?;
    activate(op, weights, &y)?;
    Ok(y)
}

/// The backward, in one pass for each gradient: the two usually share a buffer, and a second sigmoid costs less than a
/// copy.
pub(super) fn backward(
    op: &Activate,
    weights: Option<&Tensor>,
    dy: &Tensor,
    dz: &Tensor,
    dfactor: Option<&Tensor>,
) -> Result<()> {
    dfactor.map(|dfactor| activate(&Activate { factor: Some(dy), ..*op }, weights, dfactor)).transpose()?;
    let z = read(op.z)?;
    let factor = op.factor.map(read).transpose()?;
    let dy = read(dy)?;
    let weights = weights.map(read).transpose()?;
    fill_rows(
        [dz],
        #[inline(always)]
        |token, [dz]| {
            for ((dz, &z), &dy) in lanes_mut(dz).iter_mut().zip(z.lanes(token)).zip(dy.lanes(token)) {
                *dz = dy * op.activation.with_slope(z).1;
            }
            multiply(dz, token, factor.as_ref(), weights.as_ref());
        },
    )
}

pub(super) fn weights_grad(op: &Activate, dy: &Tensor, dweights: &Tensor) -> Result<()> {
    let z = read(op.z)?;
    let factor = op.factor.map(read).transpose()?;
    let dy = read(dy)?;
    fill_rows(
        [dweights],
        #[inline(always)]
        |token, [dweight]| {
            let mut y = z.row(token).to_vec();
            for y in lanes_mut(&mut y) {
                *y = op.activation.with_slope(*y).0;
            }
            multiply(&mut y, token, factor.as_ref(), None);
            dweight[0] = dot(dy.lanes(token), lanes_mut(&mut y));
        },
    )
}

/// Multiplies the `row` of a `token` by its factor and then by its weight, where there are such.
#[inline(always)]
fn multiply(row: &mut [f32], token: usize, factor: Option<&Input>, weights: Option<&Input>) {
    if let Some(factor) = factor {
        row.iter_mut().zip(factor.row(token)).for_each(|(value, factor)| *value *= factor);
    }
    if let Some(weights) = weights {
        let weight = weights.values()[token];
        row.iter_mut().for_each(|value| *value *= weight);
    }
}

fn activate(op: &Activate, weights: Option<&Tensor>, y: &Tensor) -> Result<()> {
    let weights = weights.map(read).transpose()?;
    let z = read(op.z)?;
    let factor = op.factor.map(read).transpose()?;
    fill_rows(
        [y],
        #[inline(always)]
        |token, [y]| {
            for (y, &z) in lanes_mut(y).iter_mut().zip(z.lanes(token)) {
                *y = op.activation.with_slope(z).0;
            }
            multiply(y, token, factor.as_ref(), weights.as_ref());
        },
    )
}

impl Activation {
    /// The function's value and its derivative.
    #[inline(always)]
    pub(in crate::ops) fn with_slope(self, z: Lanes) -> (Lanes, Lanes) {
        match self {
            Self::Silu => z.silu(),
            Self::Sigmoid => z.sigmoid(),
            Self::GeluTanh => {
                // (1 + tanh u) / 2 = σ(2u), and 2u is this cubic.
                const LINEAR: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
                let bend = z * z * (0.044715 * LINEAR);
                let (sigmoid, slope) = (z * (bend + LINEAR)).sigmoid();
                (z * sigmoid, sigmoid + z * slope * (bend * 3.0 + LINEAR))
            }
            Self::Gelu => {
                let below = z.map(scalar::normal_distribution);
                (z * below, below + z * z.map(scalar::normal_density))
            }
            Self::Relu => (z.map(scalar::relu), z.map(|z| if z <= 0.0 { 0.0 } else { 1.0 })),
            Self::ReluSquared => {
                let positive = z.map(scalar::relu);
                (positive * positive, positive * 2.0)
            }
        }
    }
}
