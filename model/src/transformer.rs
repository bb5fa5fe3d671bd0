//! The whole model as one tensor-parallel rank runs it: an embedding, layers and a head.
//!
//! Each of those is a *unit*: what a pipeline stage is assigned, and what FSDP all-gathers at once. Unit 0 is the
//! embedding, unit n + 1 is layer n, and the last unit is the final norm with the LM head.

use std::sync::Arc;

use crate::autograd::{Residual, Tape};
use crate::error::{Error, Result};
use crate::layer::Layer;
use crate::nn::{Embedding, Head, Norm};
use crate::options::{Fp8Recipe, KeptInBf16};
use crate::params::{Dim, ParamGroups, ParamLayout};
use crate::partition::Partition;
use crate::spec::ModelSpec;
use crate::tokens::LocalBatch;

/// The model's ops and the layout of their parameters. The weights themselves are in `ShardedParams`.
pub(crate) struct Transformer {
    pub layout: ParamLayout,
    embedding: Embedding,
    positions: Option<Embedding>,
    pub layers: Vec<Arc<Layer>>,
    norm: Norm,
    /// The factor on the logits, which the final norm applies to the head's input.
    logit_scale: f32,
    /// What the residual stream is [stored divided by](ModelSpec::stream_unit).
    pub stream_unit: f32,
    pub head: Head,
}

impl Transformer {
    /// Declares the parameters of one `tp` and `ep` rank. `spec` must be valid, and shardable by those groups.
    pub fn new(
        spec: &ModelSpec,
        [tp, ep]: [Partition; 2],
        fp8: Option<Fp8Recipe>,
        kept: KeptInBf16,
        groups: &ParamGroups,
    ) -> Result<Self> {
        let vocab = Dim::part(spec.vocab_size, tp);
        let hidden = Dim::padded(spec.hidden_size);
        let mut layout = ParamLayout::new(tp, ep).with_groups(groups);
        let mut first = layout.unit(spec.init_std);
        let stream_unit = spec.stream_unit();
        let embedding = Embedding::new(&mut first, "model.embeddings", vocab, hidden, spec.pad_token)
            .times(spec.embedding_scale.unwrap_or(1.0) / stream_unit);
        let positions = spec.learned_positions.map(|rows| {
            Embedding::new(&mut first, "model.positions", Dim::padded(rows), hidden, None).times(stream_unit.recip())
        });
        let layers = spec.layers.iter().enumerate().map(|(layer, layer_spec)| {
            let mut declare = layout.unit(spec.init_std);
            declare.has_projections = true;
            declare.fp8 = fp8.filter(|_| !kept.has_layer(layer, spec.layers()));
            Layer::new(&mut declare.within(&format!("model.layers.{layer}")), spec, layer_spec).map(Arc::new)
        });
        let layers = layers.collect::<Result<_>>()?;
        let mut last = layout.unit(spec.init_std);
        let norm = Norm::new(&mut last, "model.norm", spec.norm, hidden, spec.stream_norm_eps());
        last.fp8 = fp8.filter(|_| !kept.head);
        let head = Head::new(&mut last, spec.tie_embeddings.then_some(embedding.table), vocab, hidden);
        let logit_scale = spec.logit_scale.unwrap_or(1.0) as f32;
        Ok(Self { layout, embedding, positions, layers, norm, logit_scale, stream_unit: stream_unit as f32, head })
    }

    /// The unit of the final norm and the head.
    pub fn last_unit(&self) -> usize {
        self.layers.len() + 1
    }

    /// The units whose weights `unit` reads: its own, and for a tied head the embedding's.
    pub fn weights_of(&self, unit: usize) -> Vec<usize> {
        if unit == self.last_unit() { vec![unit, self.head.unit] } else { vec![unit] }
    }

    /// Runs one `unit`. Only the embedding takes no `input`. The last unit stops after its norm, and leaves the head to
    /// the caller.
    ///
    /// If only the next unit will read the output, and with no checkpoint in between, this one may `start_next`'s norm.
    pub fn forward(
        &self,
        t: &mut Tape,
        unit: usize,
        input: Option<Residual>,
        batch: &LocalBatch,
        start_next: bool,
    ) -> Result<Residual> {
        match (unit.checked_sub(1), input) {
            (None, None) => Ok(Residual {
                residual: t.embed(&batch.ids, self.embedding)?,
                update: self.positions.map(|table| t.embed_replicated(&batch.positions, table)).transpose()?,
            }),
            (Some(layer), Some(stream)) if layer < self.layers.len() => {
                let next = self.layers.get(layer + 1).filter(|_| start_next).cloned();
                let layer = Arc::clone(&self.layers[layer]);
                let tokens = batch.info.clone();
                t.checkpoint(stream, move |t, stream| layer.forward(t, stream, &tokens, next.as_deref()))
            }
            (Some(_), Some(stream)) => Ok(t.final_norm(stream, self.logit_scale, self.norm)?.into()),
            _ => Err(Error::Misuse(format!("every unit but the first takes an input; unit {unit} was run otherwise"))),
        }
    }
}
