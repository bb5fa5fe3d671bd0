//! The attention that a new mixer replaces, and how the new mixer's heads line up with its own.

use super::tensors::{Matrix, Tensors, select_rows};
use crate::spec::{AttentionSpec, QkNorm};

/// The least root mean square that anything is divided by.
const LEAST_RMS: f32 = 1e-6;

/// An attention mixer's weights, with any QK norm folded into its projections.
pub(super) struct Attention {
    pub spec: AttentionSpec,
    pub tensors: Tensors,
    /// The gains of the norm in front, which are all that is known of the input's size.
    input_gains: Vec<f32>,
}

impl Attention {
    /// Each norm's gain is `offset` plus its weight.
    pub fn new(spec: AttentionSpec, tensors: Tensors, input_norm: &[f32], offset: f32) -> Self {
        let mut attention = Self { spec, tensors, input_gains: input_norm.iter().map(|gain| offset + gain).collect() };
        for (module, norm) in [("q_proj", "q_norm.weight"), ("k_proj", "k_norm.weight")] {
            let Some(gains) = attention.tensors.get(norm) else { continue };
            let weight = attention.tensors.weight(module);
            let span = if spec.qk_norm == QkNorm::Head { spec.head_dim } else { weight.nrows() };
            let sizes =
                (0..weight.nrows()).step_by(span).map(|row| attention.rms(&weight.rows(row, span).into_owned()));
            let factors = Vec::from_iter(sizes.flat_map(|rms| gains.iter().map(move |gain| (offset + gain) / rms)));
            for ending in ["weight", "bias"] {
                attention.tensors.edit(&format!("{module}.{ending}"), |tensor| {
                    tensor.row_iter_mut().zip(&factors).for_each(|(mut row, &factor)| row *= factor);
                });
            }
        }
        attention
    }

    /// The expected root mean square of the outputs of `weight`, if the normalized input has uncorrelated channels.
    pub fn rms(&self, weight: &Matrix) -> f32 {
        let squares =
            weight.column_iter().zip(&self.input_gains).map(|(column, gain)| gain * gain * column.norm_squared());
        (squares.sum::<f32>() / weight.nrows() as f32).sqrt().max(LEAST_RMS)
    }

    /// The first `width` channels of a head, and `None` for those that the attention's heads lack.
    pub fn leading(&self, width: usize) -> Vec<Option<usize>> {
        (0..width).map(|channel| (channel < self.spec.head_dim).then_some(channel)).collect()
    }

    /// The row of `q_proj` for each of these `channels` of each of the new mixer's `heads`.
    pub fn query_rows(&self, heads: usize, channels: &[Option<usize>]) -> Vec<Option<usize>> {
        self.rows(heads, channels, 1)
    }

    /// As [`Self::query_rows`], for `k_proj` and `v_proj`, whose heads several queries may share.
    pub fn key_rows(&self, heads: usize, channels: &[Option<usize>]) -> Vec<Option<usize>> {
        self.rows(heads, channels, self.spec.heads / self.spec.kv_heads)
    }

    /// Gives `new` the output projection, for `heads` of `width` channels. New heads that come from one share its
    /// output.
    pub fn copy_output(&self, heads: usize, width: usize, new: &mut Tensors) {
        let rows = self.query_rows(heads, &self.leading(width));
        let mut output = select_rows(&self.tensors.weight("o_proj").transpose(), &rows).transpose();
        for head in 0..heads {
            let copies = (0..heads).filter(|&other| self.source_head(other, heads) == self.source_head(head, heads));
            output.columns_mut(head * width, width).unscale_mut(copies.count() as f32);
        }
        new.set("o_proj.weight", output);
        self.tensors.get("o_proj.bias").inspect(|&bias| new.set("o_proj.bias", bias.clone()));
    }

    /// The query head that a new `head` starts from. Fewer or more `heads` are spread evenly over the attention's.
    fn source_head(&self, head: usize, heads: usize) -> usize {
        head * self.spec.heads / heads
    }

    fn rows(&self, heads: usize, channels: &[Option<usize>], sharing: usize) -> Vec<Option<usize>> {
        let first_rows = (0..heads).map(|head| self.source_head(head, heads) / sharing * self.spec.head_dim);
        first_rows
            .flat_map(|first| channels.iter().map(move |channel| channel.map(|channel| first + channel)))
            .collect()
    }
}
