//! The SwiGLU MLP.

use primus_rt_kernels::ops::Sequences;

use super::Sublayer;
use crate::error::Result;
use crate::params::{Axis, Declare};
use crate::tape::{Linear, Tape, Var};

/// `down(silu(gate x) ∘ up x)`.
pub(super) struct Mlp {
    inner: Axis,
    gate_up: Linear,
    down: Linear,
}

impl Mlp {
    pub fn new(declare: &mut Declare, hidden_size: usize, size: usize) -> Self {
        let (hidden, inner) = (Axis::padded(hidden_size), Axis::padded(size));
        Self {
            inner,
            gate_up: Linear::new(declare, &[("gate_proj.weight", inner), ("up_proj.weight", inner)], hidden),
            down: Linear::new(declare, &[("down_proj.weight", hidden)], inner),
        }
    }
}

impl Sublayer for Mlp {
    fn forward(&self, t: &mut Tape, x: Var, _: &Sequences) -> Result<Var> {
        let [gate, up] = t.linear(x, self.gate_up)?.split([self.inner.stored(); 2])?;
        let y = t.swiglu(gate, up)?;
        t.linear(y, self.down)
    }
}
