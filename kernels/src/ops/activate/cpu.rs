use super::{Activate, Activation};
use crate::device::cpu::{Lanes, fill_rows, lanes_mut, read, scalar};
use crate::{Result, Tensor};

pub(super) fn forward(op: &Activate) -> Result<Tensor> {
    let y = op.z.empty_like()?;
    activate(op, &y)?;
    Ok(y)
}

/// The backward, in one pass for each gradient: the two usually share a buffer, and a second sigmoid costs less than a
/// copy.
pub(super) fn backward(op: &Activate, dy: &Tensor, dz: &Tensor, dfactor: Option<&Tensor>) -> Result<()> {
    dfactor.map(|dfactor| activate(&Activate { factor: Some(dy), ..*op }, dfactor)).transpose()?;
    let z = read(op.z)?;
    let factor = op.factor.map(read).transpose()?;
    let dy = read(dy)?;
    fill_rows(
        [dz],
        #[inline(always)]
        |token, [dz]| {
            for ((dz, &z), &dy) in lanes_mut(dz).iter_mut().zip(z.lanes(token)).zip(dy.lanes(token)) {
                *dz = dy * op.activation.with_slope(z).1;
            }
            let Some(factor) = &factor else { return };
            dz.iter_mut().zip(factor.row(token)).for_each(|(dz, factor)| *dz *= factor);
        },
    )
}

fn activate(op: &Activate, y: &Tensor) -> Result<()> {
    let z = read(op.z)?;
    let factor = op.factor.map(read).transpose()?;
    fill_rows(
        [y],
        #[inline(always)]
        |token, [y]| {
            for (y, &z) in lanes_mut(y).iter_mut().zip(z.lanes(token)) {
                *y = op.activation.with_slope(z).0;
            }
            let Some(factor) = &factor else { return };
            y.iter_mut().zip(factor.row(token)).for_each(|(y, factor)| *y *= factor);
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
