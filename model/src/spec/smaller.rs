//! Smaller likenesses of a model, for checks that must fit one rank.

use std::mem::discriminant;

use super::{BlockSpec, MlpSpec, ModelSpec};

/// No width is halved to less than this.
const NARROW: usize = 128;

impl ModelSpec {
    /// The model with half its layers or, once those are few, half its widths; `None` when neither can shrink.
    ///
    /// It keeps each kind of layer, at least `least_layers` of them, and all heads and experts. So it runs the same
    /// kernels, in the same layouts.
    pub fn smaller(&self, least_layers: usize) -> Option<Self> {
        let mut smaller = self.clone();
        let kind = |block: &BlockSpec| {
            (discriminant(&block.mixer), block.mlp.as_ref().map(discriminant), block.norm_after, block.custom())
        };
        let kinds: Vec<_> = self.blocks.iter().map(kind).collect();
        let with_every_kind = (0..kinds.len()).rfind(|&at| !kinds[..at].contains(&kinds[at])).map_or(1, |at| at + 1);
        smaller.blocks.truncate(self.layers().div_ceil(2).max(least_layers).max(with_every_kind).max(2));
        if smaller.layers() == self.layers() {
            let mlps = smaller.blocks.iter_mut().filter_map(|block| block.mlp.as_mut());
            let mlp_sizes = mlps.flat_map(|mlp| match mlp {
                MlpSpec::SwiGlu(mlp) | MlpSpec::Gelu(mlp) => [Some(&mut mlp.size), None],
                MlpSpec::Moe(moe) => [Some(&mut moe.size), moe.shared.as_mut().map(|shared| &mut shared.size)],
                MlpSpec::Custom { .. } => [None, None],
            });
            for width in mlp_sizes.flatten().chain([&mut smaller.hidden_size, &mut smaller.vocab_size]) {
                *width = width.div_ceil(2).max(NARROW).min(*width);
            }
            smaller.pad_token = self.pad_token.map(|token| token % smaller.vocab_size);
        }
        (smaller != *self).then_some(smaller)
    }
}
