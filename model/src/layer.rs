//! A transformer layer: its sublayers, each with a norm and a residual connection.

use crate::autograd::{Residual, Tape};
use crate::error::Result;
use crate::nn::{Norm, TokenInfo};
use crate::params::{Declare, Dim};
use crate::spec::{BlockSpec, ModelSpec};
use crate::sublayer::{self, Sublayer};

/// For each sublayer in turn, `x += sublayer(norm(x))`, or `x += norm(sublayer(x))` with `norm_after`.
pub(crate) struct Layer {
    sublayers: Vec<(Norm, Box<dyn Sublayer>)>,
    norm_after: bool,
}

impl Layer {
    pub fn new(declare: &mut Declare, model: &ModelSpec, spec: &BlockSpec) -> Result<Self> {
        let mixer = ("attn_norm", sublayer::mixer(&mut declare.within("attn"), model, &spec.mixer)?);
        let mlp = spec.mlp.map(|mlp| sublayer::mlp(&mut declare.within("mlp"), model, &mlp)).transpose()?;
        let mlp = mlp.map(|mlp| ("mlp_norm", mlp));
        let mut norm = |name| Norm::new(declare, name, model.norm, Dim::padded(model.hidden_size), model.norm_eps);
        let sublayers = [mixer].into_iter().chain(mlp).map(|(name, sublayer)| (norm(name), sublayer)).collect();
        Ok(Self { sublayers, norm_after: spec.norm_after })
    }

    pub fn forward(&self, t: &mut Tape, mut stream: Residual, tokens: &TokenInfo) -> Result<Residual> {
        for (norm, sublayer) in &self.sublayers {
            stream = if self.norm_after {
                let (residual, x) = t.add_and_fork(stream)?;
                let y = sublayer.forward(t, x.into(), tokens)?;
                Residual { residual, update: Some(t.norm(y, None, *norm)?) }
            } else {
                let (residual, x) = t.add_norm_for(stream, *norm, sublayer.input_projection())?;
                Residual { residual, update: Some(sublayer.forward(t, x, tokens)?) }
            };
        }
        Ok(stream)
    }

    /// The sum of the sublayers' [`Sublayer::mixing_cost`].
    pub fn mixing_cost(&self, seq_len: usize) -> f64 {
        self.sublayers.iter().map(|(_, sublayer)| sublayer.mixing_cost(seq_len)).sum()
    }
}
