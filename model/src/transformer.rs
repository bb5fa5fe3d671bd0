//! One tensor-parallel rank's part of the computation: an embedding, layers and a head.

use std::sync::Arc;

use crate::api;
use crate::autograd::{Residual, Tape};
use crate::error::{Error, Result};
use crate::nn::{Context, Embedding, Head, Norm};
use crate::options::{Fp8Recipe, KeptInBf16};
use crate::params::{Declare, Dim, ParamGroups, ParamLayout};
use crate::partition::Partition;
use crate::spec::{BlockSpec, ModelSpec};
use crate::sublayer::{self, Built};
use crate::tokens::Tokens;

/// It declares the parameters, and holds no weights.
pub(crate) struct Transformer {
    pub layout: ParamLayout,
    embedding: Embedding,
    positions: Option<Embedding>,
    pub layers: Vec<Arc<Layer>>,
    norm: Norm,
    pub head: Head,
}

impl Transformer {
    /// `spec` must have no faults, and `tp` and `ep` must be able to cut it.
    pub fn new(
        spec: &ModelSpec,
        [tp, ep]: [Partition; 2],
        fp8: Option<Fp8Recipe>,
        kept: KeptInBf16,
        groups: &ParamGroups,
    ) -> Result<Self> {
        let (vocab, hidden) = (Dim::part(spec.vocab_size, tp), Dim::padded(spec.hidden_size));
        let mut layout = ParamLayout::new(tp, ep).with_groups(groups);
        let mut first = layout.unit(spec.init_std);
        let embedding = Embedding::new(&mut first, "model.embeddings", vocab, hidden, spec.pad_token);
        let positions = spec
            .learned_positions
            .map(|rows| Embedding::new(&mut first, "model.positions", Dim::padded(rows), hidden, None));
        let layers = spec.blocks.iter().enumerate().map(|(layer, block)| {
            let mut declare = layout.unit(spec.init_std);
            declare.fp8 = fp8.filter(|_| !kept.has_layer(layer, spec.blocks.len()));
            Layer::new(&mut declare.within(&format!("model.layers.{layer}")), spec, block).map(Arc::new)
        });
        let layers = layers.collect::<Result<_>>()?;
        let mut last = layout.unit(spec.init_std);
        let norm = Norm::new(&mut last, "model.norm", spec.norm, hidden, spec.norm_eps);
        last.fp8 = fp8.filter(|_| !kept.head);
        let head = Head::new(&mut last, spec.tie_embeddings.then_some(embedding.table), vocab, hidden);
        Ok(Self { layout, embedding, positions, layers, norm, head })
    }

    /// The block of the final norm and the head.
    pub fn last_unit(&self) -> usize {
        self.layers.len() + 1
    }

    /// The blocks whose weights `block` reads.
    pub fn weights_of(&self, block: usize) -> Vec<usize> {
        if block == self.last_unit() { vec![block, self.head.block] } else { vec![block] }
    }

    /// Only block 0 takes no `input`. The last one stops after its norm, and leaves the head to the caller.
    pub fn forward(&self, t: &mut Tape, block: usize, input: Option<Residual>, tokens: &Tokens) -> Result<Residual> {
        match (block.checked_sub(1), input) {
            (None, None) => Ok(Residual {
                residual: t.embed(&tokens.ids, self.embedding)?,
                update: self.positions.map(|table| t.embed_own(&tokens.positions, table)).transpose()?,
            }),
            (Some(layer), Some(stream)) if layer < self.layers.len() => {
                let (layer, context) = (Arc::clone(&self.layers[layer]), tokens.context.clone());
                t.checkpoint(stream, move |t, stream| layer.forward(t, stream, &context))
            }
            (Some(_), Some(stream)) => Ok(t.add_norm(stream, self.norm, None)?.1.into()),
            _ => Err(Error::Misuse(format!("block {block} cannot start so: all but the first take an input"))),
        }
    }
}

/// `x += sublayer(norm(x))` or `x += norm(sublayer(x))`, for each sublayer in turn.
pub(crate) struct Layer {
    sublayers: Vec<(Norm, Built)>,
    norm_after: bool,
}

impl Layer {
    fn new(declare: &mut Declare, model: &ModelSpec, spec: &BlockSpec) -> Result<Self> {
        let mixer = ("attn_norm", sublayer::mixer(&mut declare.within("attn"), model, &spec.mixer)?);
        let mlp = spec.mlp.map(|mlp| sublayer::mlp(&mut declare.within("mlp"), model, &mlp)).transpose()?;
        let mlp = mlp.map(|mlp| ("mlp_norm", mlp));
        let mut norm = |name| Norm::new(declare, name, model.norm, Dim::padded(model.hidden_size), model.norm_eps);
        let sublayers = [mixer].into_iter().chain(mlp).map(|(name, sublayer)| (norm(name), sublayer)).collect();
        Ok(Self { sublayers, norm_after: spec.norm_after })
    }

    pub fn mixing_cost(&self, seq_len: usize) -> f64 {
        self.sublayers.iter().map(|(_, built)| built.sublayer.mixing_cost(seq_len)).sum()
    }

    fn forward(&self, t: &mut Tape, stream: Residual, context: &Context) -> Result<Residual> {
        self.sublayers.iter().try_fold(stream, |stream, &(norm, Built { ref sublayer, sole_reader })| {
            let (residual, x) =
                if self.norm_after { t.add_and_fork(stream)? } else { t.add_norm(stream, norm, sole_reader)? };
            let y = api::Tape::run_sublayer(t, &**sublayer, x, context)?;
            Ok(Residual { residual, update: Some(if self.norm_after { t.norm(y, None, norm)? } else { y }) })
        })
    }
}
