//! The whole model: an embedding, blocks and a head.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::Sequences;

use crate::error::{Error, Result};
use crate::params::{Axis, Declare, Kind, Layout, Region, Shards};
use crate::spec::{BlockSpec, ModelSpec};
use crate::sublayer::{self, Sublayer};
use crate::tape::{Context, Embedding, Head, Norm, Pass, Stream, Tape, Targets, Var};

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
    pub(crate) spec: ModelSpec,
    pub(crate) layout: Layout,
    embedding: Embedding,
    positions: Option<Embedding>,
    blocks: Vec<Block>,
    norm: Norm,
    pub(crate) head: Head,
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
        let mut first = layout.block(spec.init_std);
        let table = first.matrix(&[("model.embeddings", vocab)], hidden);
        let positions =
            spec.learned_positions.map(|rows| first.matrix(&[("model.positions", Axis::padded(rows))], hidden));
        let positions = positions.map(|table| Embedding { table, frozen: None });
        let blocks = spec.blocks.iter().enumerate().map(|(layer, block)| {
            Block::new(&mut layout.block(spec.init_std).within(&format!("model.layers.{layer}")), spec, block)
        });
        let blocks = blocks.collect();
        let mut last = layout.block(spec.init_std);
        let norm = Norm::new(&mut last, "model.norm", spec.norm, hidden, spec.norm_eps);
        let weight = if spec.tie_embeddings { table } else { last.matrix(&[("lm_head", vocab)], hidden) };
        let embedding = Embedding { table, frozen: spec.pad_token.map(|token| token as i32) };
        let head = Head { weight, vocab: spec.vocab_size };
        Ok(Self { spec: spec.clone(), layout, embedding, positions, blocks, norm, head })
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
    pub fn flops_per_token(&self, seq_len: usize) -> u64 {
        let layers = self.layout.blocks[1..=self.blocks.len()].iter().filter_map(|block| block.get(&Kind::Matrix));
        let matrices: usize = layers.flat_map(|buffer| &buffer.parameters).map(|matrix| matrix.elements()).sum();
        let head = self.spec.vocab_size * self.spec.hidden_size;
        let sublayers = self.blocks.iter().flat_map(|block| &block.sublayers);
        let mixing: f64 = sublayers.map(|(_, sublayer)| sublayer.mixing_cost(seq_len)).sum();
        (6.0 * ((matrices + head) as f64 + mixing)).round() as u64
    }

    /// Runs a micro-batch, and adds its cross-entropy, summed over the counted targets, to the one f32 in `loss`.
    ///
    /// The gradients will be those of that sum over `step_targets`, the count of the whole step on all ranks.
    pub fn forward(&self, shards: &mut Shards, batch: &MicroBatch, loss: &Tensor, step_targets: u64) -> Result<Pass> {
        let gradient_scale = (step_targets.max(1) as f64).recip() as f32;
        self.loss(shards, batch, Targets { ids: batch.targets, loss, gradient_scale: Some(gradient_scale) })
    }

    /// Adds to `loss` as [`forward`](Self::forward) does, but saves nothing and leaves the gradients alone.
    pub fn evaluate(&self, shards: &mut Shards, batch: &MicroBatch, loss: &Tensor) -> Result<()> {
        self.loss(shards, batch, Targets { ids: batch.targets, loss, gradient_scale: None }).map(drop)
    }

    /// The stream after the `embedding` and after each `block.N`, as `[sequences, seq_len, hidden_size]`, and then the
    /// first sequence's `logits`. It waits for the device, and leaves the gradients alone.
    pub fn activations(&self, shards: &mut Shards, batch: &MicroBatch) -> Result<Vec<(Region, Vec<f32>)>> {
        let (sequences, hidden_size) = (&batch.sequences(shards)?, self.spec.hidden_size);
        let (context, mut found) = (Context { sequences, cache: None }, Vec::new());
        let watch = |stream: &Stream| {
            let name = found.len().checked_sub(1).map_or("embedding".into(), |block| format!("block.{block}"));
            let region = Region::whole(&name, &[sequences.count(), batch.seq_len, hidden_size]);
            stream.to_host(hidden_size).map(|values| found.push((region, values)))
        };
        let (pass, logits) = (&mut Pass::new(false), |t: &mut Tape, x| t.logits(&x, 0..batch.seq_len, self.head));
        let logits = self.run(pass, shards, [batch.tokens, batch.positions], context, watch, logits)?;
        found.push((Region::whole("logits", &[batch.seq_len, self.spec.vocab_size]), logits));
        Ok(found)
    }

    fn loss(&self, shards: &mut Shards, batch: &MicroBatch, targets: Targets) -> Result<Pass> {
        let context = Context { sequences: &batch.sequences(shards)?, cache: None };
        let mut pass = Pass::new(targets.gradient_scale.is_some());
        let loss = |t: &mut Tape, x| t.head_loss(x, self.head, targets);
        self.run(&mut pass, shards, [batch.tokens, batch.positions], context, |_| Ok(()), loss).map(|()| pass)
    }

    /// The one forward. `watch` sees the stream between blocks, and `head` gets the final norm's output.
    pub(crate) fn run<T>(
        &self,
        pass: &mut Pass,
        shards: &mut Shards,
        [tokens, positions]: [&[i32]; 2],
        context: Context,
        mut watch: impl FnMut(&Stream) -> Result<()>,
        head: impl FnOnce(&mut Tape, Var) -> Result<T>,
    ) -> Result<T> {
        let mut stream = pass.block(shards, |t| {
            let residual = t.embed(tokens, self.embedding)?;
            Ok(Stream { residual, update: self.positions.map(|table| t.embed(positions, table)).transpose()? })
        })?;
        watch(&stream)?;
        for block in &self.blocks {
            stream = pass.block(shards, |t| block.forward(t, stream, context))?;
            watch(&stream)?;
        }
        pass.block(shards, |t| {
            let (_, x) = t.add_norm(stream, self.norm)?;
            head(t, x)
        })
    }
}

impl MicroBatch<'_> {
    fn sequences(&self, shards: &Shards) -> Result<Sequences> {
        if self.targets.len() != self.tokens.len() || self.positions.len() != self.tokens.len() {
            return Err(Error::Misuse("a micro-batch needs one target and one position per token".into()));
        }
        Ok(Sequences::new(shards.device(), self.seq_len, self.positions)?)
    }
}

/// `x += sublayer(norm(x))` or `x += norm(sublayer(x))`, for each sublayer in turn.
struct Block {
    sublayers: Vec<(Norm, Box<dyn Sublayer>)>,
    norm_after: bool,
}

impl Block {
    fn new(declare: &mut Declare, model: &ModelSpec, spec: &BlockSpec) -> Self {
        let mixer = ("attn_norm", sublayer::mixer(&mut declare.within("attn"), model, &spec.mixer));
        let mlp = spec.mlp.map(|mlp| ("mlp_norm", sublayer::mlp(&mut declare.within("mlp"), model, &mlp)));
        let mut norm = |name| Norm::new(declare, name, model.norm, Axis::padded(model.hidden_size), model.norm_eps);
        let sublayers = [mixer].into_iter().chain(mlp).map(|(name, sublayer)| (norm(name), sublayer)).collect();
        Self { sublayers, norm_after: spec.norm_after }
    }

    fn forward(&self, t: &mut Tape, stream: Stream, context: Context) -> Result<Stream> {
        self.sublayers.iter().try_fold(stream, |stream, &(norm, ref sublayer)| {
            let (residual, x) = if self.norm_after { t.add_and_fork(stream)? } else { t.add_norm(stream, norm)? };
            let y = sublayer.forward(t, x, context)?;
            Ok(Stream { residual, update: Some(if self.norm_after { t.norm(y, None, norm)? } else { y }) })
        })
    }
}
