//! Mamba2, on the delta rule's kernels.

use primus_rt_kernels::ops::{DeltaRule, Recurrence};

use super::{Sublayer, output};
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::nn::{Conv, Decay, Linear, LinearInput, TokenInfo, WideNorm};
use crate::parallel::SharedHeads;
use crate::params::{Declare, Dim, Init, ParamId};
use crate::spec::{Mamba2Spec, ModelSpec, NormKind};

/// Per head, `S ← exp(−exp(A_log) Δ) S + Δ B xᵀ` and `y = SᵀC + D x`; then `o_proj(norm(y ∘ silu(z)))`.
pub(super) struct Mamba2 {
    /// The fused projection to `x | B | C | z | dt`.
    input: Linear,
    /// The padded widths of `x | B | C`, z and dt.
    input_widths: [usize; 3],
    xbc_widths: [usize; 3],
    conv: Conv,
    groups: SharedHeads,
    decay: Decay,
    step_limits: [f32; 2],
    rule: DeltaRule,
    skip: ParamId,
    norm: WideNorm,
    output: Linear,
}

impl Sublayer for Mamba2 {
    fn forward(&self, t: &mut Tape, x: LinearInput, tokens: &TokenInfo) -> Result<Var> {
        let [xbc, z, dt] = t.column_linear(x, self.input)?.split(self.input_widths)?;
        let [x, b, c] = t.conv_silu(xbc, self.conv, tokens)?.split(self.xbc_widths)?;
        let b = t.repeat_heads(b, &self.groups)?;
        let c = t.repeat_heads(c, &self.groups)?;
        let [g, step] = t.time_step(dt, self.decay, self.step_limits)?; // [T, H]
        let y = t.delta_rule([c, b, x, g, step], self.rule, Some(self.skip), tokens)?; // [T, H, V]
        let y = t.gated_wide_norm(y, z, &self.norm, self.output)?; // group by group
        t.row_linear(y, self.output)
    }

    fn input_projection(&self) -> Option<Linear> {
        Some(self.input)
    }

    /// Two matrix-vector multiplications with each head's state: the update and SᵀC.
    fn mixing_cost(&self, _: usize) -> f64 {
        (2 * self.rule.value_heads * self.rule.key_dim * self.rule.value_dim) as f64
    }
}

impl Mamba2 {
    pub fn new(declare: &mut Declare, model: &ModelSpec, spec: &Mamba2Spec) -> Self {
        let &Mamba2Spec { heads, head_dim, state_size, groups, conv_size, .. } = spec;
        let tp = declare.tp;
        let shared = SharedHeads::new(groups, tp);
        let inner = Dim::heads(heads, head_dim).cut(tp);
        let state = Dim::heads(groups, state_size).cut(tp);
        let steps = Dim::part(heads, tp);
        let inputs = [("x_proj", inner), ("b_proj", state), ("c_proj", state), ("z_proj", inner), ("dt_proj", steps)];
        let filters = [("x_conv1d", inner), ("b_conv1d", state), ("c_conv1d", state)];
        let xbc_widths = [inner, state, state].map(Dim::stored);
        // Nothing normalizes B and C, so their filters start as large as PyTorch's own default.
        let filter_std = (3.0 * conv_size as f64).sqrt().recip();
        let recurrence = Recurrence::Mamba2;
        Self {
            // dt and z stay out of FP8: the output is nearly x times z, so their errors would add up in every layer.
            input: Linear::with_gates(declare, &inputs, 2, Dim::padded(model.hidden_size), spec.bias),
            input_widths: [xbc_widths.iter().sum(), inner.stored(), steps.stored()],
            xbc_widths,
            conv: Conv {
                filter: Some(declare.with_std(filter_std).filter(&filters, conv_size)),
                bias: spec.conv_bias.then(|| declare.bias(&filters)),
            },
            decay: Decay::new(declare, heads, Dim::exact(heads), [1.0, 16.0]),
            step_limits: [spec.min_time_step as f32, spec.max_time_step.unwrap_or(f64::INFINITY) as f32],
            rule: DeltaRule {
                key_heads: shared.count(),
                value_heads: steps.size(),
                key_dim: state_size,
                value_dim: head_dim,
                recurrence,
            },
            groups: shared,
            skip: declare.vector("D", Dim::exact(heads).cut(tp), Init::Constant(1.0)),
            norm: WideNorm::new(
                declare,
                "o_norm",
                NormKind::Rms,
                [heads, head_dim],
                spec.norm_groups(),
                model.norm_eps,
            ),
            output: output(declare, model, "o_proj", inner, spec.bias),
        }
    }
}
