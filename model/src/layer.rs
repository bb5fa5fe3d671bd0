//! A transformer layer: its sublayers, each with its norms and a residual connection.

use crate::autograd::{Residual, Tape};
use crate::error::Result;
use crate::nn::{Norm, TokenInfo};
use crate::params::{Declare, Dim};
use crate::spec::{LayerSpec, ModelSpec, SublayerSpec};
use crate::sublayer::{self, Sublayer};

/// For each sublayer in turn, `x += residual_scale × post_norm(op(pre_norm(x)))`.
pub(crate) struct Layer {
    sublayers: Vec<ResidualBranch>,
}

/// A sublayer with what surrounds it.
struct ResidualBranch {
    pre_norm: Option<Norm>,
    op: Box<dyn Sublayer>,
    post_norm: Option<Norm>,
    residual_scale: f32,
}

impl Layer {
    pub fn new(declare: &mut Declare, model: &ModelSpec, spec: &LayerSpec) -> Result<Self> {
        // All ops are declared before the norms. That order fixes the flat buffers, and so the order of sums over them.
        let ops = spec.ops().zip(spec.names());
        let ops = ops.map(|(op, names)| sublayer::declare(&mut declare.within(&names.op), model, op));
        let ops = ops.collect::<Result<Vec<_>>>()?;
        let hidden = Dim::padded(model.hidden_size);
        let mut norm = |name: String| Norm::new(declare, &name, model.norm, hidden, model.norm_eps);
        let mut sublayers = Vec::new();
        for ((op, names), &SublayerSpec { residual_scale, .. }) in
            ops.into_iter().zip(spec.names()).zip(&spec.sublayers)
        {
            let pre_norm = names.pre_norm.map(&mut norm);
            let post_norm = names.post_norm.map(&mut norm);
            sublayers.push(ResidualBranch { pre_norm, op, post_norm, residual_scale: residual_scale as f32 });
        }
        Ok(Self { sublayers })
    }

    pub fn forward(&self, t: &mut Tape, mut stream: Residual, tokens: &TokenInfo) -> Result<Residual> {
        for sublayer in &self.sublayers {
            let (residual, x) = match sublayer.pre_norm {
                Some(norm) => t.add_norm_for(stream, norm, sublayer.op.input_projection())?,
                None => t.add_and_fork(stream).map(|(residual, x)| (residual, x.into()))?,
            };
            let mut y = sublayer.op.forward(t, x, tokens)?;
            if let Some(norm) = sublayer.post_norm {
                y = t.norm(y, None, norm)?;
            }
            stream = Residual { residual, update: Some(t.scale(y, sublayer.residual_scale)?) };
        }
        Ok(stream)
    }

    /// The sum of the sublayers' [`Sublayer::mixing_cost`].
    pub fn mixing_cost(&self, seq_len: usize) -> f64 {
        self.sublayers.iter().map(|sublayer| sublayer.op.mixing_cost(seq_len)).sum()
    }
}
