//! An LM head's forward and backward, as the checks and tests of its kernels run them.

use crate::gemm::{Gemm, HeadLoss, LogitsGrad, LogitsValues, QuantizedGrad, TeacherLoss};
use crate::ops::CrossEntropy;
use crate::quantize::{Element, QuantizedTensor, Quantizer, Scaling};
use crate::{DType, Error, Result, Tensor};

/// A linear layer whose output is the logits of a vocabulary, or of a shard of one. `dx` is set, and `dweight` is
/// added to.
#[derive(Clone, Copy)]
pub(crate) struct Head<'a> {
    pub x: &'a Tensor,
    pub weight: &'a Tensor,
    pub dx: &'a Tensor,
    pub dweight: &'a Tensor,
}

impl Head<'_> {
    /// Adds the `loss` to `total`, and runs the layer's backward.
    pub fn cross_entropy(self, loss: CrossEntropy, targets: &Tensor, total: &Tensor) -> Result<()> {
        self.run(loss, targets, total, None)
    }

    /// As [`Self::cross_entropy`], with any `teacher`'s term.
    pub fn run(self, loss: CrossEntropy, targets: &Tensor, total: &Tensor, teacher: Option<TeacherLoss>) -> Result<()> {
        let Self { x, weight, dx, dweight } = self;
        let loss = HeadLoss { cross_entropy: loss, first_class: None, targets, total, teacher, quantized: None };
        let gradient = loss.run(Gemm::forward(x, weight), |lse| Ok::<_, Error>(lse.clone()))?;
        let Some(LogitsGrad { values: LogitsValues::Source(values), factors }) = gradient else { return Ok(()) };
        let values = &values.stored()?;
        Gemm::input_grad(values, weight).store(dx)?;
        factors.scale_input_grad(dx)?;
        Gemm::weight_grad(values, factors.scaled_input(x)?.as_ref().unwrap_or(x)).add_to(dweight)
    }

    /// Runs the `loss` with all three GEMMs in FP8. The backward leaves out the gradient's entries at the targets, which
    /// are returned. No other entry may exceed `bound`.
    pub fn run_in_fp8(
        self,
        loss: HeadLoss,
        bound: f32,
        all_gather: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let device = self.x.device();
        let at_targets = Tensor::empty(device, DType::F32, self.x.height(), 1)?;
        let bound = Tensor::from_f32(device, DType::F32, 1, 1, &[bound])?;
        let quantizer = |element, scaling| Quantizer { element, scaling, seen: None };
        let quantize = |x: &Tensor| QuantizedTensor::new(x.clone(), quantizer(Element::E4M3, Scaling::Current));
        let weight = quantize(self.weight);
        let quantized =
            loss.cross_entropy.gradient_scale.map(|_| QuantizedGrad { at_targets: &at_targets, bound: &bound });
        let loss = HeadLoss { quantized, ..loss };
        let gradient = loss.run(Gemm::forward(&quantize(self.x), &weight), all_gather)?;
        let Some(LogitsGrad { values, factors }) = gradient else { return Ok(at_targets) };
        let values = match values {
            LogitsValues::Source(values) => {
                QuantizedTensor::new(values, quantizer(Element::E5M2, Scaling::Delayed(bound)))
            }
            LogitsValues::Quantized(values) => *values,
        };
        Gemm::input_grad(&values, &weight).store(self.dx)?;
        factors.scale_input_grad(self.dx)?;
        let x = quantize(factors.scaled_input(self.x)?.as_ref().unwrap_or(self.x));
        Gemm::weight_grad(&values, &x).add_to(self.dweight).map(|()| at_targets)
    }
}
