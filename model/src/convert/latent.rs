//! MLA from attention, as in Zebra-Llama: the latents come from truncated singular value decompositions (SVD), and the
//! rotary key that all heads share is the mean of the attention's.

use super::attention::Attention;
use super::tensors::{Matrix, Tensors, copy_rows, select_rows};
use crate::spec::{AttentionSpec, MlaSpec, RopeSpec};

pub(super) fn mla(old: &Attention, spec: &MlaSpec, new: &mut Tensors) {
    let &MlaSpec { heads, plain_dim, value_dim, rope, .. } = spec;
    let AttentionSpec { kv_heads, head_dim, scale, .. } = old.spec;
    let (plain, rotary) = channels(&old.spec, spec);
    let values = &old.leading(value_dim);
    let weight = |module| old.tensors.weight(module);

    let scale = scale.unwrap_or((head_dim as f64).sqrt().recip()) * ((plain_dim + rope.dim) as f64).sqrt();
    let queries = select_rows(weight("q_proj"), &old.query_rows(heads, &[&plain[..], &rotary].concat())) * scale as f32;
    if spec.q_rank.is_some() {
        let down = factorize(old, &queries, "q_a", new);
        new.set("q_b_proj.weight", queries * down.transpose());
    } else {
        new.set("q_proj.weight", queries);
    }

    // Each key-value head enters the SVD once, however many queries share it.
    let keys = select_rows(weight("k_proj"), &old.key_rows(kv_heads, &plain));
    let mut both = keys.clone().resize_vertically(keys.nrows() + kv_heads * value_dim, 0.0);
    both.rows_mut(keys.nrows(), kv_heads * value_dim)
        .copy_from(&select_rows(weight("v_proj"), &old.key_rows(kv_heads, values)));
    let up = factorize(old, &both, "kv_a", new).transpose();
    new.set("k_b_proj.weight", select_rows(&(weight("k_proj") * &up), &old.key_rows(heads, &plain)));
    new.set("v_b_proj.weight", select_rows(&(weight("v_proj") * &up), &old.key_rows(heads, values)));

    for ending in ["weight", "bias"] {
        let Some(keys) = old.tensors.get(&format!("k_proj.{ending}")) else { continue };
        let sum: Matrix = (0..kv_heads).map(|head| keys.rows(head * head_dim, head_dim).into_owned()).sum();
        let mean = sum / kv_heads as f32;
        // A channel that the attention lacks keeps its random key. Its query is zero.
        new.edit(&format!("k_rope_proj.{ending}"), |shared| copy_rows(&mean, &rotary, shared));
    }
    old.copy_output(heads, value_dim, new);
    // The weights of attention add up to 1, so the values' bias is a constant of the output.
    if let Some(bias) = old.tensors.get("v_proj.bias") {
        let constant = new.weight("o_proj") * select_rows(bias, &old.key_rows(heads, values));
        new.edit("o_proj.bias", |bias| *bias += constant);
    }
}

/// The attention's channel of a head for each of MLA's plain channels, and for each of its rotary ones. The plain ones
/// are those that rotated least.
fn channels(old: &AttentionSpec, spec: &MlaSpec) -> (Vec<Option<usize>>, Vec<Option<usize>>) {
    let pair = |rope: RopeSpec, pair: usize| match rope.interleaved {
        true => [2 * pair, 2 * pair + 1],
        false => [pair, pair + rope.pairs()],
    };
    let old_pairs = Vec::from_iter(old.rope.iter().flat_map(|&rope| (0..rope.pairs()).map(move |at| pair(rope, at))));
    let (kept, slow) = old_pairs.split_at(old_pairs.len().min(spec.rope.dim / 2));
    let mut rotary = vec![None; spec.rope.dim];
    for (at, old) in kept.iter().enumerate() {
        pair(spec.rope, at).into_iter().zip(old).for_each(|(new, &old)| rotary[new] = Some(old));
    }
    let least_rotated = (2 * old_pairs.len()..old.head_dim).chain(slow.iter().rev().flatten().copied());
    (least_rotated.map(Some).chain(std::iter::repeat(None)).take(spec.plain_dim).collect(), rotary)
}

/// Sets the projection to the `latent` to the leading right singular vectors of `weight`, and its norm to the size that
/// the latent is expected to have. Returns those vectors as rows.
///
/// A latent that is wider than `weight` has vectors keeps random rows, for which the result has zeros.
fn factorize(old: &Attention, weight: &Matrix, latent: &str, new: &mut Tensors) -> Matrix {
    let name = format!("{latent}_proj");
    let rank = new.weight(&name).nrows();
    // The left vectors of the transpose are columns, which the library updates much faster than rows.
    let vectors = weight.transpose().svd(true, false).u.expect("the left vectors were asked for").transpose();
    let found = rank.min(vectors.nrows());
    new.edit(&format!("{name}.weight"), |down| down.rows_mut(0, found).copy_from(&vectors.rows(0, found)));
    new.fill(&format!("{latent}_norm.weight"), old.rms(new.weight(&name)));
    vectors.resize_vertically(rank, 0.0)
}
