//! The whole model: an embedding, blocks and a head.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::Sequences;

use crate::error::{Error, Result};
use crate::params::{Axis, Declare, Kind, Layout, Region, Shards};
use crate::spec::{BlockSpec, ModelSpec};
use crate::sublayer::{self, Sublayer};
use crate::tape::{Embedding, Head, Norm, Pass, Stream, Tape, Targets};

pub(crate) const EMBEDDING: &str = "model.embeddings.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// Some sequences of one length, one after another. Each slice has an entry per token.
#[derive(Clone, Copy, Debug)]
pub struct MicroBatch<'a> {
    /// Tokens per sequence.
    pub seq_len: usize,
    /// The input ids.
    pub tokens: &'a [i32],
    /// The ids to predict, or −1 where the prediction is not counted.
    pub targets: &'a [i32],
    /// How many tokens of its own document precede each token in its sequence. Nothing is carried across a zero.
    pub positions: &'a [i32],
}

/// The computation that a [`ModelSpec`] describes. It holds no weights: those are in [`Shards`].
pub struct Model {
    pub(crate) layout: Layout,
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: Norm,
    head: Head,
}

impl Model {
    /// Checks `spec` and declares its parameters. No memory is taken for them.
    pub fn new(spec: &ModelSpec) -> Result<Self> {
        let faults = spec.faults();
        if !faults.is_empty() {
            return Err(Error::Invalid(faults));
        }
        let (vocab, hidden) = (Axis::padded(spec.vocab_size), Axis::padded(spec.hidden_size));
        let mut layout = Layout::default();
        let table = layout.block(spec.init_std).matrix(&[(EMBEDDING, vocab)], hidden);
        let blocks = spec.blocks.iter().enumerate().map(|(layer, block)| {
            Block::new(&mut layout.block(spec.init_std).within(&format!("model.layers.{layer}")), spec, block)
        });
        let blocks = blocks.collect();
        let mut last = layout.block(spec.init_std);
        let norm = Norm::new(&mut last, "model.norm.weight", spec.hidden_size, spec.norm_eps);
        let weight = if spec.tie_embeddings { table } else { last.matrix(&[(HEAD, vocab)], hidden) };
        let embedding = Embedding { table, frozen: spec.pad_token.map(|token| token as i32) };
        Ok(Self { layout, embedding, blocks, norm, head: Head { weight, vocab: spec.vocab_size } })
    }

    /// Every parameter tensor, whole, block by block.
    pub fn tensors(&self) -> impl Iterator<Item = Region> {
        self.layout.parameters().map(|parameter| Region::whole(&parameter.name, &parameter.shape))
    }

    /// The number of parameters, without padding and with a tied embedding counted once.
    pub fn parameter_count(&self) -> u64 {
        self.layout.parameters().map(|parameter| parameter.elements() as u64).sum()
    }

    /// The FLOPs that training needs per token: six for each multiply-add of the forward's products.
    pub fn flops_per_token(&self) -> u64 {
        // A lookup multiplies nothing, so the embedding's table counts only if it is the head's too.
        let tied = self.head.weight.block == self.embedding.table.block;
        let multiplied = self.layout.blocks.iter().skip(if tied { 0 } else { 1 });
        let matrices = multiplied.filter_map(|block| block.get(&Kind::Matrix)).flat_map(|buffer| &buffer.parameters);
        let mixing = self.blocks.iter().flat_map(|block| &block.sublayers).map(|(_, sublayer)| sublayer.mixing_cost());
        matrices.map(|matrix| matrix.elements()).chain(mixing).map(|multiply_adds| 6 * multiply_adds as u64).sum()
    }

    /// Runs a micro-batch, and adds its cross-entropy, summed over the counted targets, to the one f32 in `loss`.
    ///
    /// The gradients will be those of that sum over `step_targets`, the count of the whole step on all ranks.
    pub fn forward(&self, shards: &mut Shards, batch: &MicroBatch, loss: &Tensor, step_targets: u64) -> Result<Pass> {
        let gradient_scale = (step_targets.max(1) as f64).recip() as f32;
        self.run(shards, batch, Targets { ids: batch.targets, loss, gradient_scale: Some(gradient_scale) })
    }

    /// Adds to `loss` as [`forward`](Self::forward) does, but saves nothing and leaves the gradients alone.
    pub fn evaluate(&self, shards: &mut Shards, batch: &MicroBatch, loss: &Tensor) -> Result<()> {
        self.run(shards, batch, Targets { ids: batch.targets, loss, gradient_scale: None }).map(drop)
    }

    fn run(&self, shards: &mut Shards, batch: &MicroBatch, targets: Targets) -> Result<Pass> {
        if batch.targets.len() != batch.tokens.len() || batch.positions.len() != batch.tokens.len() {
            return Err(Error::Misuse("a micro-batch needs one target and one position per token".into()));
        }
        let sequences = Sequences::new(shards.device(), batch.seq_len, batch.positions)?;
        let mut pass = Pass::new(targets.gradient_scale.is_some());
        let residual = pass.block(shards, |t| t.embed(batch.tokens, self.embedding))?;
        let mut stream = Stream { residual, update: None };
        for block in &self.blocks {
            stream = pass.block(shards, |t| block.forward(t, stream, &sequences))?;
        }
        pass.block(shards, |t| {
            let (_, x) = t.add_norm(stream, self.norm)?;
            t.head_loss(x, self.head, targets)
        })?;
        Ok(pass)
    }
}

/// `x += sublayer(norm(x))`, for each sublayer in turn.
struct Block {
    sublayers: Vec<(Norm, Box<dyn Sublayer>)>,
}

impl Block {
    fn new(declare: &mut Declare, model: &ModelSpec, spec: &BlockSpec) -> Self {
        let mixer = sublayer::mixer(&mut declare.within("attn"), model, &spec.mixer);
        let mlp = sublayer::mlp(&mut declare.within("mlp"), model, &spec.mlp);
        let mut norm = |name| Norm::new(declare, name, model.hidden_size, model.norm_eps);
        Self { sublayers: vec![(norm("attn_norm.weight"), mixer), (norm("mlp_norm.weight"), mlp)] }
    }

    fn forward(&self, t: &mut Tape, stream: Stream, sequences: &Sequences) -> Result<Stream> {
        self.sublayers.iter().try_fold(stream, |stream, (norm, sublayer)| {
            let (residual, x) = t.add_norm(stream, *norm)?;
            Ok(Stream { residual, update: Some(sublayer.forward(t, x, sequences)?) })
        })
    }
}
