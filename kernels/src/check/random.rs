//! Seeded inputs for the benchmarks and the self-check.

use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::ops::{Attention, AttentionInputs, DeltaInputs, DeltaRule, Recurrence};
use crate::{DType, Device, Result, Tensor, padded};

/// A series of tensors of standard normal values, the same on every device.
pub(crate) struct Random<'a> {
    device: &'a Device,
    drawn: u64,
}

impl<'a> Random<'a> {
    pub fn new(device: &'a Device) -> Self {
        Self { device, drawn: 0 }
    }

    pub fn bf16(&mut self, rows: usize, cols: usize) -> Result<Tensor> {
        self.tensor(DType::Bf16, rows, cols, |x, _| x)
    }

    /// A bf16 weight matrix, scaled so that a linear layer with it keeps the variance of its input.
    pub fn weight(&mut self, rows: usize, cols: usize) -> Result<Tensor> {
        self.tensor(DType::Bf16, rows, cols, |x, _| x / (cols as f32).sqrt())
    }

    /// An f32 tensor, with `shape` applied to each value.
    pub fn f32(&mut self, rows: usize, cols: usize, shape: impl Fn(f32) -> f32 + Sync) -> Result<Tensor> {
        self.tensor(DType::F32, rows, cols, |x, _| shape(x))
    }

    pub fn attention_inputs(&mut self, op: &Attention, tokens: usize) -> Result<AttentionInputs> {
        Ok(AttentionInputs {
            q: self.bf16(tokens, op.heads * padded(op.key_dim))?,
            k: self.bf16(tokens, op.kv_heads * padded(op.key_dim))?,
            v: self.bf16(tokens, op.kv_heads * padded(op.value_dim))?,
        })
    }

    /// The delta rule's inputs. Decay rates run from 1e-4 to 1 per token across the heads, so that some heads remember
    /// for long.
    pub fn delta_inputs(&mut self, rule: &DeltaRule, tokens: usize, per_channel: bool) -> Result<DeltaInputs> {
        let heads = rule.value_heads;
        let key_dim = padded(rule.key_dim);
        let gates = if per_channel { key_dim } else { 1 };
        let most_beta = if rule.recurrence == Recurrence::DeltaUpToTwo { 2.0 } else { 1.0 };
        let rates: Vec<_> =
            (0..heads).map(|head| 1e-4 * 1e4f32.powf(head as f32 / (heads - 1).max(1) as f32)).collect();
        Ok(DeltaInputs {
            q: self.bf16(tokens, rule.key_heads * key_dim)?,
            k: self.bf16(tokens, rule.key_heads * key_dim)?,
            v: self.bf16(tokens, heads * padded(rule.value_dim))?,
            g: self.tensor(DType::F32, tokens, heads * gates, |x, col| -rates[col / gates] * x.exp().ln_1p())?,
            beta: self.f32(tokens, heads, |x| most_beta / (1.0 + (-x).exp()))?,
            skip: (rule.recurrence == Recurrence::Mamba2).then(|| self.f32(1, heads, |x| x)).transpose()?,
        })
    }

    fn tensor(
        &mut self,
        dtype: DType,
        rows: usize,
        cols: usize,
        shape: impl Fn(f32, usize) -> f32 + Sync,
    ) -> Result<Tensor> {
        self.drawn += 1;
        if self.device.is_meta() {
            return Tensor::empty(self.device, dtype, rows, cols);
        }
        let values: Vec<_> = (0..rows * cols).into_par_iter().map(|i| shape(normal(self.drawn, i), i % cols)).collect();
        Tensor::from_f32(self.device, dtype, rows, cols, &values)
    }
}

/// A standard normal value, by the Box-Muller transform.
fn normal(seed: u64, index: usize) -> f32 {
    let bits = xxh3_64_with_seed(&(index as u64).to_le_bytes(), seed);
    let [radius, angle] = [bits >> 40, bits & 0xff_ffff].map(|bits| (bits + 1) as f32 / (1 << 24) as f32);
    (-2.0 * radius.ln()).sqrt() * (std::f32::consts::TAU * angle).cos()
}
