//! The GEMMs around an MLP's activation, with that activation or its gradient as the epilogue.
//!
//! Hopper's kernel rounds to bf16 wherever separate ops would store a value, so both ways give the same results.

use super::inputs::Inputs;
use super::{Gemm, check_bias, hopper, run, store_with_addends};
use crate::ops::{MlpActivation, add_column_sums};
use crate::quantize::{Fp8Matrix, QuantizedTensor, Quantizer, Scaling, Source};
use crate::validate::Check;
use crate::{DType, Error, Result, Tensor};

/// The result of an epilogue, as the next GEMM reads it.
pub enum Activated {
    /// The result in the run's own precision, if the epilogue was given no quantizer.
    Plain(Tensor),
    /// The result in FP8. It is never stored in bf16: either the epilogue has quantized it, or the quantize kernel will
    /// compute it. In a weight-gradient GEMM, the other operand must have a transposed copy.
    Quantized(Box<QuantizedTensor>),
}

impl Activated {
    /// The result of an epilogue that was given no quantizer.
    pub fn into_plain(self) -> Result<Tensor> {
        match self {
            Self::Plain(tensor) => Ok(tensor),
            Self::Quantized(_) => Err(Error::argument("gemm", "the epilogue's result is quantized")),
        }
    }
}

impl Gemm<'_> {
    /// Runs the GEMM, and returns the pre-activation z, which is its result plus any f32 `bias`, and `activation(z)`.
    pub fn activate(
        self,
        bias: Option<&Tensor>,
        activation: MlpActivation,
        quantizer: Option<Quantizer>,
    ) -> Result<(Tensor, Activated)> {
        self.weighted_activate(bias, activation, None, quantizer)
    }

    /// As [`Self::activate`], with each row of the activation times its entry of `weights`, dense f32 `[rows, 1]`.
    pub fn weighted_activate(
        self,
        bias: Option<&Tensor>,
        activation: MlpActivation,
        weights: Option<&Tensor>,
        quantizer: Option<Quantizer>,
    ) -> Result<(Tensor, Activated)> {
        let inputs = self.inputs()?;
        let z = Tensor::empty(inputs.device(), inputs.dtype(), inputs.m, inputs.n)?;
        let shape = [inputs.m, inputs.n / activation.parts()];
        let check = Check::new("activate", &z);
        check.activation("the activation", &activation.split(&z)?.0, shape)?.row_weights(weights, inputs.m)?;
        if !fuses(&inputs, quantizer.as_ref()) || !inputs.b.transposed {
            store_with_addends(&inputs, bias, None, &z)?;
            drop(inputs);
            return Ok((z.clone(), unfused(Source::activation(activation, z).weighted(weights), quantizer)?));
        }
        inputs.check_out(&z, false)?;
        bias.map(|bias| check_bias(bias, &z)).transpose()?;
        let launch = |result: hopper::Output| hopper::activate(&inputs, bias, activation, weights, &z, result);
        let y = fused(&inputs, shape, quantizer, launch)?;
        Ok((z, y))
    }

    /// Runs the GEMM, whose result is the gradient of `activation(z)`, and returns the gradient of `z`.
    pub fn activation_grad(
        self,
        activation: MlpActivation,
        z: Tensor,
        quantizer: Option<Quantizer>,
    ) -> Result<Activated> {
        self.weighted_activation_grad(activation, None, None, z, quantizer).map(|(dz, _)| dz)
    }

    /// The backward of [`Self::weighted_activate`]: returns the gradient of `z`, and that of any `weights`. It adds
    /// to `dbias`, the gradient of a dense layer's bias.
    pub fn weighted_activation_grad(
        self,
        activation: MlpActivation,
        weights: Option<&Tensor>,
        dbias: Option<&Tensor>,
        z: Tensor,
        quantizer: Option<Quantizer>,
    ) -> Result<(Activated, Option<Tensor>)> {
        let inputs = self.inputs()?;
        let check = Check::new("activation_grad", &z);
        check.activation("z", &z, [inputs.m, activation.parts() * inputs.n])?.row_weights(weights, inputs.m)?;
        check.that(dbias.is_none() || inputs.groups.is_none(), || "experts have no bias".into())?;
        inputs.check_out(&activation.split(&z)?.0, false)?;
        if !fuses(&inputs, quantizer.as_ref()) {
            let dy = Tensor::empty(z.device(), z.dtype(), inputs.m, inputs.n)?;
            run(&inputs, &dy, false)?;
            drop(inputs);
            let dweights = weights.map(|_| activation.weights_grad(&z, &dy)).transpose()?;
            let mut dz = Source::activation_grad(activation, z, dy).weighted(weights);
            if let Some(dbias) = dbias {
                let stored = dz.stored()?;
                add_column_sums(&stored, dbias)?;
                dz = stored.into();
            }
            return Ok((unfused(dz, quantizer)?, dweights));
        }
        let weights = weights.map(|weights| hopper::RowWeights::new(&inputs, weights)).transpose()?;
        let sums = dbias.map(|_| hopper::bias_partial_sums(&z)).transpose()?;
        let launch = |result: hopper::Output| {
            hopper::activation_grad(&inputs, activation, weights.as_ref(), sums.as_ref(), &z, result)
        };
        let dz = fused(&inputs, z.shape(), quantizer, launch)?;
        sums.zip(dbias).map(|(sums, dbias)| add_column_sums(&sums, dbias)).transpose()?;
        Ok((dz, weights.map(hopper::RowWeights::gradient).transpose()?))
    }
}

fn fuses(inputs: &Inputs, quantizer: Option<&Quantizer>) -> bool {
    hopper::fuses_epilogue(inputs) && quantizer.is_none_or(|quantizer| quantizer.has_hopper_kernels(inputs.device()))
}

fn unfused(source: Source, quantizer: Option<Quantizer>) -> Result<Activated> {
    Ok(match quantizer {
        Some(quantizer) => Activated::Quantized(QuantizedTensor::new(source, quantizer).without_transpose().into()),
        None => Activated::Plain(source.stored()?),
    })
}

/// Allocates a result of this `shape`, and has `launch` write it.
fn fused(
    inputs: &Inputs,
    shape: [usize; 2],
    quantizer: Option<Quantizer>,
    launch: impl Fn(hopper::Output) -> Result<()>,
) -> Result<Activated> {
    let device = inputs.device();
    let Some(quantizer) = quantizer else {
        let out = Tensor::empty(device, DType::Bf16, shape[0], shape[1])?;
        return launch(hopper::Output::Bf16(&out)).map(|()| Activated::Plain(out));
    };
    let element = quantizer.element;
    let copy = Fp8Matrix::allocate(device, shape, Some(element), None)?;
    quantizer.check(&Check::new("quantize", &copy.values))?;
    let scale = copy.encoding.as_ref().map(|encoding| &encoding.scales);
    let expected = match quantizer.scaling {
        Scaling::Delayed(amax) => amax,
        // With no amax history the GEMM runs twice, so that a first step takes the memory and the kernels of any other.
        // A dry run has no history either, and must not count that time.
        _ => {
            let amax = Tensor::zeros(device, DType::F32, 1, 1)?;
            if device.as_gpu().is_some() {
                launch(hopper::Output::Fp8 { element, bytes: None, expected: &amax, scale, seen: Some(&amax) })?;
            }
            amax
        }
    };
    let seen = quantizer.seen.as_ref();
    launch(hopper::Output::Fp8 { element, bytes: Some(&copy.values), expected: &expected, scale, seen })?;
    Ok(Activated::Quantized(QuantizedTensor::of_rowwise(copy).into()))
}
