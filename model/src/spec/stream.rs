//! The scale at which the residual stream is stored.

use super::model::ModelSpec;

impl ModelSpec {
    /// The number that the residual stream is stored divided by.
    ///
    /// A stream that only norms read can be stored at any scale. Where all sublayers have one residual scale, dividing
    /// by it turns `x += scale × y` into a plain sum, which saves a pass over y and another over its gradient.
    pub(crate) fn stream_unit(&self) -> f64 {
        let sublayers = || self.layers.iter().flat_map(|layer| &layer.sublayers);
        let scale = sublayers().next().map_or(1.0, |first| first.residual_scale);
        if sublayers().all(|sublayer| sublayer.pre_norm && sublayer.residual_scale == scale) { scale } else { 1.0 }
    }

    /// The epsilon with which a norm of the stored stream gives the norm of the true one.
    pub(crate) fn stream_norm_eps(&self) -> f64 {
        self.norm_eps / self.stream_unit().powi(2)
    }
}
