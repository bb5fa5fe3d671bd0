//! Smaller versions of a model, for checks that must fit one rank.

use std::mem::discriminant;

use super::layer::{OpSpec, SublayerSpec};
use super::mlp::MlpSpec;
use super::model::ModelSpec;

/// The smallest width that halving may give.
const NARROW: usize = 128;

impl ModelSpec {
    /// The model with half its layers or, once those are few, half its widths; `None` when neither can shrink.
    ///
    /// It keeps each kind of layer, at least `least_layers` of them, and all heads and experts. So it runs the same
    /// kernels, in the same layouts.
    pub fn smaller(&self, least_layers: usize) -> Option<Self> {
        let mut smaller = self.clone();
        let kinds: Vec<Vec<_>> = self.layers.iter().map(|layer| layer.sublayers.iter().map(kind).collect()).collect();
        let with_every_kind = (0..kinds.len()).rfind(|&at| !kinds[..at].contains(&kinds[at])).map_or(1, |at| at + 1);
        smaller.layers.truncate(self.layers().div_ceil(2).max(least_layers).max(with_every_kind).max(2));
        if smaller.layers() == self.layers() {
            let halve = |width: &mut usize| *width = width.div_ceil(2).max(NARROW).min(*width);
            for op in smaller.ops_mut() {
                match op {
                    OpSpec::Mlp(MlpSpec::Dense(mlp)) => halve(&mut mlp.size),
                    OpSpec::Mlp(MlpSpec::Moe(moe)) => {
                        halve(&mut moe.size);
                        moe.latent.iter_mut().for_each(halve);
                        moe.shared.iter_mut().for_each(|shared| halve(&mut shared.size));
                    }
                    OpSpec::Mlp(MlpSpec::Custom { .. }) | OpSpec::Mixer(_) => {}
                }
            }
            halve(&mut smaller.hidden_size);
            halve(&mut smaller.vocab_size);
            smaller.pad_token = self.pad_token.map(|token| token % smaller.vocab_size);
        }
        (smaller != *self).then_some(smaller)
    }
}

/// A value that is equal for sublayers that run the same kernels, whatever their sizes.
fn kind(sublayer: &SublayerSpec) -> impl PartialEq + use<> {
    let SublayerSpec { op, pre_norm, post_norm, residual_scale } = *sublayer;
    let activation = if let OpSpec::Mlp(MlpSpec::Dense(mlp)) = op { Some((mlp.activation, mlp.gated)) } else { None };
    let op_kind = (op.mixer().map(discriminant), op.mlp().map(discriminant), op.custom(), activation);
    (op_kind, pre_norm, post_norm, residual_scale == 1.0)
}
