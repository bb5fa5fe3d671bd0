//! The SwiGLU MLP, with its activation fused into the neighbouring GEMMs or quantize kernels where it can be.

use primus_rt_kernels::ops::{self, Activation, Source};

use super::linear::Linear;
use super::linear_input::LinearInput;
use super::matmul::Matmul;
use super::weight::Weight;
use crate::autograd::{Saved, Tape, Var};
use crate::error::Result;
use crate::parallel::SequenceParallel;
use crate::params::ParamId;

impl Tape<'_> {
    /// `down(silu(gate) ∘ up)`, where the column-parallel `input` computes `gate | up` and `down` is row-parallel.
    pub fn swiglu(&mut self, x: LinearInput, input: Linear, down: Linear) -> Result<Var> {
        if input.bias.is_none() && input.weight.is_all_fp8() && down.weight.is_all_fp8() {
            let y = self.fp8_swiglu(x, input.weight, down.weight)?;
            return self.add_bias(y, down.bias);
        }
        if let (None, Some(first), Some(second)) = (input.bias, input.weight.unquantized(), down.weight.unquantized()) {
            let y = self.epilogue_swiglu(x.into_var(self.ctx)?, (input.weight, first), (down.weight, second))?;
            return self.add_bias(y, down.bias);
        }
        let [gate, up] = self.column_linear(x, input)?.split([down.weight.input_width(); 2])?;
        let inner = self.activate(Activation::Silu, gate, Some(up))?;
        self.row_linear(inner, down)
    }

    /// Fuses SwiGLU and its gradient into the quantize kernels, so that neither result is stored in bf16.
    fn fp8_swiglu(&mut self, x: LinearInput, input: Weight, down: Weight) -> Result<Var> {
        let (z, first, dx) = self.matmul(x, input, self.sequence_parallel())?;
        let (y, second) = self.matmul_of_source(Source::swiglu(z.clone()), down, z.dtype())?;
        let z = Saved::keep(z);
        let partial = self.record(y, move |backward, dy| {
            let ctx = backward.ctx;
            let dinner = second.backward(backward, down.output_gradient(ctx, dy)?)?;
            let dz = input.quantize_gradient(ctx, Source::swiglu_grad(z.take(ctx)?, dinner))?;
            dx.send(first.backward(backward, dz)?)
        });
        self.reduce_scatter_tp(partial)
    }

    /// Fuses SwiGLU and its gradient into GEMM epilogues. Each weight comes with its one unquantized matrix.
    fn epilogue_swiglu(
        &mut self,
        x: Var,
        (input, input_matrix): (Weight, ParamId),
        (down, down_matrix): (Weight, ParamId),
    ) -> Result<Var> {
        let sharding = self.sequence_parallel();
        let [z, inner] =
            ops::linear_swiglu(&sharding.all_gather(&x.value)?.wait()?, &self.ctx.params.weight(input_matrix)?)?;
        let (first, dx) = Matmul::saving_rows(self, x, input, sharding);
        let z = Saved::keep(z);
        let recompute_from = z.clone();
        let inner = self.recomputable(Var::new(inner).0, move |ctx| Ok(ops::swiglu(&recompute_from.get(ctx)?)?));
        let (y, second, _) = self.matmul(inner.into(), down, SequenceParallel::NONE)?;
        let partial = self.record(y, move |backward, dy| {
            let ctx = backward.ctx;
            let dz = second.backward_with(backward, down.output_gradient(ctx, dy.clone())?, move |_| {
                Ok(ops::swiglu_input_grad(&dy, &ctx.params.weight(down_matrix)?, &z.take(ctx)?)?)
            })?;
            dx.send(first.backward(backward, input.output_gradient(ctx, dz)?)?)
        });
        self.reduce_scatter_tp(partial)
    }
}
