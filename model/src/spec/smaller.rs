//! Smaller likenesses of a model, for checks that must fit one rank.

use super::{MlpSpec, ModelSpec};

/// No width is halved to less than this.
const NARROW: usize = 128;

impl ModelSpec {
    /// The model with half its layers or, once those are few, half its widths; `None` when neither can shrink.
    ///
    /// It keeps each kind of layer, at least `least_layers` of them, and all heads as they are. So it runs the same
    /// kernels, in the same layouts.
    pub fn smaller(&self, least_layers: usize) -> Option<Self> {
        let mut smaller = self.clone();
        let kinds: Vec<_> =
            self.blocks.iter().map(|block| (std::mem::discriminant(&block.mixer), block.norm_after)).collect();
        let with_every_kind = (0..kinds.len()).rfind(|&at| !kinds[..at].contains(&kinds[at])).map_or(1, |at| at + 1);
        smaller.blocks.truncate(self.layers().div_ceil(2).max(least_layers).max(with_every_kind).max(2));
        if smaller.layers() == self.layers() {
            let mlps = smaller.blocks.iter_mut().filter_map(|block| block.mlp.as_mut());
            let mlp_sizes = mlps.map(|(MlpSpec::SwiGlu(mlp) | MlpSpec::Gelu(mlp))| &mut mlp.size);
            for width in mlp_sizes.chain([&mut smaller.hidden_size, &mut smaller.vocab_size]) {
                *width = width.div_ceil(2).max(NARROW).min(*width);
            }
            smaller.pad_token = self.pad_token.map(|token| token % smaller.vocab_size);
        }
        (smaller != *self).then_some(smaller)
    }
}
