//! GDN, KDA and Mamba2 from attention. They take its projections, and start as near to linear attention as they can:
//! the convolutions pass the current token alone, and the gates are constant. Only the decay rates are random.

use super::attention::Attention;
use super::tensors::Tensors;
use crate::spec::{DeltaRuleSpec, Mamba2Spec, OutputGate};

/// The root mean square that a convolution gives q and k. Later steps normalize it away, so it only sets how linear the
/// SiLU is.
const KEY_RMS: f32 = 0.5;
/// The same for v. It is smaller, since the SiLU's positive mean does not average out over the tokens.
const VALUE_RMS: f32 = 0.25;
/// The size of attention's output, as a share of that of the values that it averages. It is about that in SmolLM2.
const OUTPUT_SHARE: f32 = 0.2;
/// The argument at which SiLU is 1.
const OPEN_SILU: f32 = 1.278;

pub(super) fn delta_rule(old: &Attention, spec: &DeltaRuleSpec, new: &mut Tensors) {
    let &DeltaRuleSpec { key_heads, value_heads, key_dim, value_dim, output_gate, .. } = spec;
    let keys = &old.leading(key_dim);
    let values = &old.leading(value_dim);
    copy_input(old, "q_proj", &old.query_rows(key_heads, keys), "q", KEY_RMS, new);
    copy_input(old, "k_proj", &old.key_rows(key_heads, keys), "k", KEY_RMS, new);
    copy_input(old, "v_proj", &old.key_rows(value_heads, values), "v", VALUE_RMS, new);
    for gate in ["a_proj.weight", "f_proj.1.weight", "b_proj.weight"] {
        new.fill(gate, 0.0);
    }
    if output_gate == OutputGate::Sigmoid {
        new.fill("g_proj.weight", 0.0);
        new.fill("g_proj.1.weight", 0.0);
        new.copy_projection("g_proj", &old.tensors, "g_proj", &old.query_rows(value_heads, values));
    }
    let gate_of = |is_gated| if is_gated { 0.5 } else { 1.0 };
    new.fill(
        "o_norm.weight",
        output_rms(old) * gate_of(old.spec.output_gate) / gate_of(output_gate != OutputGate::None),
    );
    old.copy_output(value_heads, value_dim, new);
}

/// As in Zebra-Llama, x comes from v, B from k and C from q.
pub(super) fn mamba2(old: &Attention, spec: &Mamba2Spec, new: &mut Tensors) {
    let &Mamba2Spec { heads, head_dim, state_size, groups, .. } = spec;
    let states = &old.leading(state_size);
    copy_input(old, "q_proj", &old.query_rows(groups, states), "c", KEY_RMS, new);
    copy_input(old, "k_proj", &old.key_rows(groups, states), "b", KEY_RMS, new);
    copy_input(old, "v_proj", &old.key_rows(heads, &old.leading(head_dim)), "x", VALUE_RMS, new);
    for zero in ["z_proj.weight", "dt_proj.weight", "D"] {
        new.fill(zero, 0.0);
    }
    new.fill("z_proj.bias", OPEN_SILU);
    new.fill("o_norm.weight", output_rms(old) * if old.spec.output_gate { 0.5 } else { 1.0 });
    old.copy_output(heads, head_dim, new);
}

/// Copies `rows` of the attention's projection `from` to the projection of the input `name`, and makes its convolution
/// a scaling to the size `rms`.
fn copy_input(old: &Attention, from: &str, rows: &[Option<usize>], name: &str, rms: f32, new: &mut Tensors) {
    new.copy_projection(&format!("{name}_proj"), &old.tensors, from, rows);
    let last_tap = rms / old.rms(new.weight(&format!("{name}_proj")));
    new.edit(&format!("{name}_conv1d.weight"), |filter| {
        filter.fill(0.0);
        filter.fill_column(filter.ncols() - 1, last_tap);
    });
}

fn output_rms(old: &Attention) -> f32 {
    OUTPUT_SHARE * old.rms(old.tensors.weight("v_proj"))
}
