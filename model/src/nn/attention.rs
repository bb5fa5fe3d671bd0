//! The ops of softmax attention.

use primus_rt_collectives::Axis;
use primus_rt_kernels::ops::{self, Attention, AttentionInputs, JoinHeads, Sequences, Span};
use primus_rt_kernels::{DType, Tensor};

use super::{Cache, Context, SequenceMode};
use crate::api;
use crate::autograd::GradWriter;
use crate::autograd::{Tape, Var};
use crate::error::{Error, Result};
use crate::parallel::Ring;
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
    pub fn rope(&mut self, x: Var, rope: Rope, context: &Context) -> Result<Var> {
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
    pub fn attention(&mut self, [q, k, v]: [Var; 3], op: Attention, context: &Context) -> Result<Var> {
        match &context.earlier {
            SequenceMode::Local => self.attend([q, k, v], op, context.sequences.clone()),
            SequenceMode::Decode(cache) => {
                let values = AttentionInputs { q: q.value, k: append(cache, &k.value)?, v: append(cache, &v.value)? };
                Ok(Var::new(op.forward(&values, Span { queries: &context.sequences, offset: cache.tokens() })?.o).0)
            }
            SequenceMode::ContextParallel { exchange, .. } => {
                api::Tape::run_exchange(self, &**exchange, ([q, k, v], op), context)
            }
        }
    }

    /// The built-in context exchange.
    pub fn attend_by_heads_in_ring(&mut self, [q, k, v]: [Var; 3], op: Attention, context: &Context) -> Result<Var> {
        let &SequenceMode::ContextParallel { runs, ref segments, .. } = &context.earlier else {
            return Err(Error::Misuse("there is no context to exchange".into()));
        };
        let q = self.trade_tokens_for_heads(q, op.heads, runs)?;
        let k = self.trade_tokens_for_heads(k, op.kv_heads, runs)?;
        let v = self.trade_tokens_for_heads(v, op.kv_heads, runs)?;
        let [heads, kv_heads] = [op.heads, op.kv_heads].map(|heads| runs.ulysses.reads(heads).len());
        let (share, group) = (Attention { heads, kv_heads, ..op }, self.shards.group(Axis::Ring).clone());
        let o = match &segments[..] {
            [whole] => self.attend([q, k, v], share, whole.clone())?,
            _ => self.attend_in_ring([q, k, v], Ring { group, op: share, runs, segments: segments.clone() })?,
        };
        self.trade_heads_for_tokens(o, op.heads, runs)
    }

    fn attend(&mut self, inputs: [Var; 3], op: Attention, sequences: Sequences) -> Result<Var> {
        let (values, open) = take_apart(inputs);
        let out = op.forward(&values, Span { queries: &sequences, offset: 0 })?;
        Ok(self.record(out.o.clone(), move |_, d_o| {
            Ok(op.backward(&values, Span { queries: &sequences, offset: 0 }, &out, &d_o, &open()?)?)
        }))
    }

    fn attend_in_ring(&mut self, inputs: [Var; 3], ring: Ring) -> Result<Var> {
        let (values, open) = take_apart(inputs);
        let out = ring.forward(&values)?;
        Ok(self.record(out.o.clone(), move |_, d_o| ring.backward(&values, &out, &d_o, &open()?)))
    }
}

/// The values, and a function that opens their gradients.
fn take_apart(inputs: [Var; 3]) -> (AttentionInputs, impl FnOnce() -> Result<AttentionInputs>) {
    let ([q, k, v], gradients) =
        (inputs.each_ref().map(|input| input.value.clone()), inputs.map(|input| input.gradient));
    (AttentionInputs { q, k, v }, move || {
        let [q, k, v] = gradients.map(GradWriter::open);
        Ok(AttentionInputs { q: q?, k: k?, v: v? })
    })
}

/// The cached rows, followed by `new` ones.
fn append(cache: &Cache, new: &Tensor) -> Result<Tensor> {
    let all = cache.next(|| Tensor::empty(new.device(), new.dtype(), cache.capacity, new.width()))?;
    let end = cache.tokens() + new.height();
    ops::copy(new, &all.rows(cache.tokens()..end)?)?;
    Ok(all.rows(0..end)?)
}
