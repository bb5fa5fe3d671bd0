//! Turning attention into GDN, KDA, Mamba2 or MLA, with weights that start from the attention's own.

mod attention;
mod latent;
mod recurrent;
mod tensors;

use self::attention::Attention;
use self::tensors::Tensors;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::params::Region;
use crate::spec::{MixerKind, MixerSpec, ModelSpec, NormKind, OpSpec, Sizes};

/// The seed of the weights that the attention has no counterpart for.
const SEED: u64 = 0;

/// What the new mixers' weights start from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MixerStart {
    /// The projections of the attention that each replaces.
    Attention,
    /// Random values, as in a new model.
    Random,
}

/// A model whose weights are computed from those of a source, one mixer at a time.
pub struct Conversion {
    source: Model,
    model: Model,
    start: MixerStart,
    /// The layer and the sublayer of each new mixer, and what its tensors' names start with.
    mixers: Vec<([usize; 2], String)>,
    /// The mixer that was computed last.
    current: Option<([usize; 2], Tensors)>,
}

impl Conversion {
    /// Repeats `pattern` over the attention mixers of `source`. Of `sizes`, only the new mixers' tables count.
    pub fn new(source: &ModelSpec, pattern: &[MixerKind], sizes: &Sizes, start: MixerStart) -> Result<Self> {
        let spec = source.converted(pattern, sizes)?;
        let mixers = spec.changed_mixers(source).into_iter().map(|mixer| (mixer, spec.prefix_of(mixer))).collect();
        Ok(Self { source: Model::new(source)?, model: Model::new(&spec)?, start, mixers, current: None })
    }

    /// The converted architecture.
    pub fn spec(&self) -> &ModelSpec {
        &self.model.spec
    }

    /// The number of mixers that change.
    pub fn changed(&self) -> usize {
        self.mixers.len()
    }

    /// The values of a `whole` tensor of the converted model. `source` gives whole tensors of the source.
    ///
    /// Only the last mixer is kept, so ask for the tensors layer by layer.
    pub fn read<E: From<Error>>(
        &mut self,
        whole: &Region,
        mut source: impl FnMut(&Region) -> Result<Vec<f32>, E>,
    ) -> Result<Vec<f32>, E> {
        let Some((mixer, prefix)) = self.mixers.iter().find(|(_, prefix)| whole.name.starts_with(prefix)) else {
            return source(whole);
        };
        let tensors = match self.current.take().filter(|(current, _)| current == mixer) {
            Some((_, tensors)) => tensors,
            None => self.compute(*mixer, prefix, &mut source)?,
        };
        let values = tensors.values(&whole.name[prefix.len()..]);
        self.current = Some((*mixer, tensors));
        Ok(values)
    }

    fn compute<E: From<Error>>(
        &self,
        [layer, index]: [usize; 2],
        prefix: &str,
        source: &mut impl FnMut(&Region) -> Result<Vec<f32>, E>,
    ) -> Result<Tensors, E> {
        let mut new = Tensors::default();
        for parameter in self.model.layout().parameters().filter(|parameter| parameter.name.starts_with(prefix)) {
            let whole = Region::whole(&parameter.name, &parameter.shape);
            new.insert(&whole, prefix, &parameter.init.values(SEED, &whole));
        }
        let ops = [&self.source, &self.model].map(|model| model.spec.layers[layer].sublayers[index].op);
        let ([OpSpec::Mixer(MixerSpec::Attention(old)), OpSpec::Mixer(mixer)], MixerStart::Attention) =
            (ops, self.start)
        else {
            return Ok(new);
        };
        let mut weights = Tensors::default();
        for whole in self.source.tensors().filter(|tensor| tensor.name.starts_with(prefix)) {
            weights.insert(&whole, prefix, &source(&whole)?);
        }
        let spec = &self.source.spec;
        let offset = f32::from(spec.norm == NormKind::RmsPlusOne);
        let input_gains = match spec.layers[layer].names().nth(index).and_then(|names| names.pre_norm) {
            Some(norm) => source(&Region::whole(&format!("model.layers.{layer}.{norm}.weight"), &[spec.hidden_size]))?,
            None => vec![1.0 - offset; spec.hidden_size],
        };
        if !weights.are_finite() || !input_gains.iter().all(|gain| gain.is_finite()) {
            return Err(Error::refused(format!("{prefix}* of the source is not finite; name an intact model")).into());
        }
        let attention = &Attention::new(old, weights, &input_gains, offset);
        match mixer {
            MixerSpec::Gdn(spec) | MixerSpec::Kda(spec) => recurrent::delta_rule(attention, &spec, &mut new),
            MixerSpec::Mamba2(spec) => recurrent::mamba2(attention, &spec, &mut new),
            MixerSpec::Mla(spec) => latent::mla(attention, &spec, &mut new),
            _ => {}
        }
        Ok(new)
    }
}
