use super::Rope;
use crate::ops::{Norm, NormGrads, Sequences};
use crate::quantize::Output;
use crate::testing::{Data, Heads, Tolerance, Trial, grid, on_every_device, positions};
use crate::{Result, padded};

struct Case {
    heads: usize,
    width: usize,
    first: usize,
    pairs: usize,
    interleaved: bool,
    scale: f32,
    documents: &'static [usize],
    /// Tokens of the first document that came before this call.
    earlier: usize,
}

const WHOLE: Case = Case {
    heads: 3,
    width: 64,
    first: 0,
    pairs: 32,
    interleaved: false,
    scale: 1.0,
    documents: &[37, 1, 20],
    earlier: 0,
};

const CASES: [(&str, Case); 12] = [
    ("whole heads", WHOLE),
    ("interleaved", Case { interleaved: true, ..WHOLE }),
    ("a quarter of each head", Case { pairs: 8, ..WHOLE }),
    ("an odd number of pairs", Case { width: 20, pairs: 5, ..WHOLE }),
    ("an odd number, interleaved", Case { width: 20, pairs: 5, interleaved: true, ..WHOLE }),
    ("the last channels, as in MLA", Case { width: 192, first: 128, interleaved: true, ..WHOLE }),
    ("an odd first channel", Case { width: 20, first: 3, pairs: 6, ..WHOLE }),
    ("YaRN's factor", Case { pairs: 16, scale: 1.3, ..WHOLE }),
    ("one token after a cache", Case { documents: &[78], earlier: 77, ..WHOLE }),
    ("far positions", Case { documents: &[1_000_020, 3], earlier: 1_000_000, ..WHOLE }),
    ("wide rows", Case { heads: 40, width: 256, pairs: 128, documents: &[5], ..WHOLE }),
    ("many rows", Case { heads: 1, documents: &[9001], ..WHOLE }),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, case: &Case) -> Result<()> {
    let Case { width, first, pairs, interleaved, scale, .. } = *case;
    let positions = &positions(case.documents)[case.earlier..];
    let tokens = positions.len();
    let heads = Heads::padded(case.heads, width);
    let x = t.input(tokens, heads, -1.0..1.0)?;
    let dy = t.input(tokens, heads, -1.0..1.0)?;
    let frequencies =
        t.dense_f32(&grid(1, pairs, |_, i| 1e4f64.powf(-(i as f64) / pairs as f64)), Heads::exact(pairs))?;
    let twin = |x: &Data, sign: f64| {
        let mut y = x.values.clone();
        for (row, &position) in y.iter_mut().zip(positions) {
            for (i, &frequency) in frequencies[0].iter().enumerate() {
                let (sin, cos) = (sign * f64::from(position as f32 * frequency as f32)).sin_cos();
                let [a, b] = if interleaved { [2 * i, 2 * i + 1] } else { [i, i + pairs] }.map(|c| first + c);
                for head in row.chunks_mut(width) {
                    [head[a], head[b]] =
                        [head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin].map(|y| f64::from(scale) * y);
                }
            }
        }
        y
    };

    let sequences = &Sequences::continuing(&t.device, tokens, positions)?;
    let op = Rope { frequencies: &frequencies.tensor, stored: padded(width), first, interleaved, scale, sequences };
    t.poison_results(t.dtype, tokens, heads)?;
    t.check("y", &op.forward(&x.tensor)?, heads, &twin(&x, 1.0))?;
    let [dx] = t.outputs(tokens, [heads])?;
    op.backward(&dy.tensor, &Output::of(&dx))?;
    t.check("dx", &dx, heads, &twin(&dy, -1.0))?;
    follows_a_norm_as_its_own_kernel_does(t, &op, &x, &dy)
}

fn follows_a_norm_as_its_own_kernel_does(t: &mut Trial, rope: &Rope, x: &Data, dy: &Data) -> Result<()> {
    let heads = x.heads;
    let tokens = x.tensor.height();
    let width = heads.used() / (heads.stored() / rope.stored);
    let one_head = Heads::padded(1, width);
    let weight = &t.parameter(1, one_head, 0.5..1.5)?.tensor;
    let stored = rope.stored;
    let norm = Norm { weight, weight_offset: 0.0, factor: 1.0, width, stored, eps: 1e-6, bias: None, gate: None };
    let want = t.download("y apart", &rope.forward(&norm.forward(&x.tensor)?)?, heads)?;
    t.poison_results(t.dtype, tokens, heads)?;
    t.check("y after a norm", &norm.forward_rotated(&x.tensor, rope)?, heads, &want)?;

    let unrotated = &x.tensor.empty_like()?;
    let [apart, fused] = &t.outputs(tokens, [heads; 2])?;
    let dweight_apart = &t.parameter(1, one_head, 0.0..0.0)?.tensor;
    let dweight = &t.parameter(1, one_head, 0.0..0.0)?.tensor;
    rope.backward(&dy.tensor, &Output::of(unrotated))?;
    let grads = NormGrads {
        dy: unrotated,
        bypass: None,
        dx: &Output::of(apart),
        dz: None,
        dweight: dweight_apart,
        dbias: None,
    };
    norm.backward(&x.tensor, &grads)?;
    norm.backward_rotated(&x.tensor, rope, &NormGrads { dy: &dy.tensor, dx: &Output::of(fused), dweight, ..grads })?;
    let want = t.download("dx apart", apart, heads)?;
    t.check("dx before a norm", fused, heads, &want)?;
    let want = t.download("dweight apart", dweight_apart, one_head)?;
    t.check_within(Tolerance::relative(1e-3), "dweight", dweight, one_head, &want)
}
