//! The ops of softmax attention.

use primus_rt_kernels::DType;
use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, Attention, AttentionInputs, JoinHeads, Sequences, Span};

use super::var::Outbox;
use super::{Cache, Context, Tape, Var};
use crate::error::Result;
use crate::spec::RopeSpec;

/// RoPE on the channels from `first` on, of heads that are `stored` wide.
#[derive(Clone, Copy)]
pub(crate) struct Rope {
    pub spec: RopeSpec,
    pub stored: usize,
    pub first: usize,
}

impl Rope {
    fn op<'a>(self, frequencies: &'a Tensor, sequences: &'a Sequences) -> ops::Rope<'a> {
        let Self { spec, stored, first } = self;
        let scale = spec.magnification() as f32;
        ops::Rope { frequencies, stored, first, interleaved: spec.interleaved, scale, sequences }
    }
}

impl Tape<'_> {
    pub fn rope(&mut self, x: Var, rope: Rope, context: Context) -> Result<Var> {
        let frequencies: Vec<_> = rope.spec.frequencies().map(|frequency| frequency as f32).collect();
        let frequencies = Tensor::from_f32(self.shards.device(), DType::F32, 1, frequencies.len(), &frequencies)?;
        let sequences = context.sequences.clone();
        let y = rope.op(&frequencies, &sequences).forward(&x.value)?;
        Ok(self.record(y, move |_, dy| Ok(rope.op(&frequencies, &sequences).backward(&dy, &x.gradient.open()?)?)))
    }

    /// Appends `shared` to each head of `own`.
    pub fn join_heads(&mut self, own: Var, shared: Var, heads: usize) -> Result<Var> {
        let op = JoinHeads { heads };
        let y = op.forward(&own.value, &shared.value)?;
        Ok(self.record(y, move |_, dy| Ok(op.backward(&dy, &own.gradient.open()?, &shared.gradient.open()?)?)))
    }

    /// `inputs` are q, k and v.
    pub fn attention(&mut self, inputs: [Var; 3], op: Attention, context: Context) -> Result<Var> {
        let [q, k, v] = inputs.each_ref().map(|input| input.value.clone());
        let (values, offset) = match context.cache {
            Some(cache) => (AttentionInputs { q, k: append(cache, &k)?, v: append(cache, &v)? }, cache.tokens),
            None => (AttentionInputs { q, k, v }, 0),
        };
        let (sequences, gradients) = (context.sequences.clone(), inputs.map(|input| input.gradient));
        let out = op.forward(&values, Span { queries: &sequences, offset })?;
        Ok(self.record(out.o.clone(), move |_, d_o| {
            let [q, k, v] = gradients.map(Outbox::open);
            let grads = AttentionInputs { q: q?, k: k?, v: v? };
            Ok(op.backward(&values, Span { queries: &sequences, offset }, &out, &d_o, &grads)?)
        }))
    }
}

/// The cached rows, followed by `new` ones.
fn append(cache: &Cache, new: &Tensor) -> Result<Tensor> {
    let all = cache.next(|| Tensor::empty(new.device(), new.dtype(), cache.capacity, new.width()))?;
    let end = cache.tokens + new.height();
    ops::copy(new, &all.rows(cache.tokens..end)?)?;
    Ok(all.rows(0..end)?)
}
