//! SwiGLU and its gradient as epilogues, against their definitions in f64.

use crate::check::random::Random;
use crate::gemm::Gemm;
use crate::ops::MlpActivation;
use crate::testing::{Heads, Trial, dot, grid, on_every_device, round, silu, slope};
use crate::{DType, Device, Gpu, Result, Tensor};

/// Tokens, the hidden size and the MLP's width.
const CASES: [(&str, [usize; 3]); 7] = [
    ("one token", [1, 16, 16]),
    ("padded widths", [37, 100, 171]),
    ("a token short of a tile", [127, 64, 128]),
    ("a token past a cluster's tile", [257, 48, 272]),
    ("many steps", [131, 1100, 40]),
    ("wide rows", [3, 32, 5000]),
    ("more tiles than a GPU runs at once", [18001, 16, 16]),
];

on_every_device!(CASES, matches_twin);

fn linear_swiglu(x: &Tensor, weight: &Tensor) -> Result<[Tensor; 2]> {
    let (z, y) = Gemm::forward(x, weight).activate(None, MlpActivation::SWIGLU, None)?;
    Ok([z, y.into_plain()?])
}

fn swiglu_input_grad(dy: &Tensor, weight: &Tensor, z: &Tensor) -> Result<Tensor> {
    Gemm::input_grad(dy, weight).activation_grad(MlpActivation::SWIGLU, z.clone(), None)?.into_plain()
}

fn matches_twin(t: &mut Trial, &[tokens, hidden, width]: &[usize; 3]) -> Result<()> {
    let narrow = Heads::padded(1, hidden);
    let wide = Heads::padded(1, width);
    let both = Heads::padded(2, width);
    let x = t.input(tokens, narrow, -1.0..1.0)?;
    let dy = t.input(tokens, narrow, -1.0..1.0)?;
    let reach = 4.0 / (hidden as f64).sqrt();
    let stored = wide.stored();
    let first =
        grid(2 * stored, hidden, |o, _| if o % stored < width { t.random.uniform(&(-reach..reach)) } else { 0.0 });
    let second = grid(narrow.stored(), width, |o, _| if o < hidden { t.random.uniform(&(-1.0..1.0)) } else { 0.0 });
    let first = t.activation(&first, narrow)?;
    let second = t.activation(&second, wide)?;

    t.poison_results(t.dtype, tokens, both)?;
    t.poison_results(t.dtype, tokens, wide)?;
    let [z, y] = linear_swiglu(&x.tensor, &first.tensor)?;
    t.check("z", &z, both, &grid(tokens, 2 * width, |i, c| dot(&x[i], &first[c / width * stored + c % width])))?;
    // Selective recompute relies on it.
    let is_same = MlpActivation::SWIGLU.forward(&z)?.to_f32()? == y.to_f32()?;
    t.report.expect(is_same, || "y cannot be made again from z".into());
    let z = t.download("z", &z, both)?;
    t.check("y", &y, wide, &grid(tokens, width, |i, c| silu(z[i][c]) * z[i][width + c]))?;

    let z = t.activation(&z, both)?;
    let dinner = grid(tokens, width, |i, c| round(t.dtype, (0..hidden).map(|o| dy[i][o] * second[o][c]).sum()));
    let want = grid(tokens, 2 * width, |i, c| {
        let gate = z[i][c % width];
        let up = z[i][width + c % width];
        dinner[i][c % width] * if c < width { slope(silu, gate) * up } else { silu(gate) }
    });
    t.poison_results(t.dtype, tokens, both)?;
    t.check("dz", &swiglu_input_grad(&dy.tensor, &second.tensor, &z.tensor)?, both, &want)
}

#[test]
fn halves_that_are_not_padded_are_refused() -> Result<()> {
    let zeros = |rows, cols| Tensor::zeros(&Device::cpu(), DType::F32, rows, cols);
    assert!(linear_swiglu(&zeros(3, 16)?, &zeros(48, 16)?).is_err());
    assert!(swiglu_input_grad(&zeros(3, 16)?, &zeros(16, 32)?, &zeros(3, 32)?).is_err());
    Ok(())
}

/// Each cluster takes many tiles of many steps, and reaches its quota.
#[test]
#[ignore = "needs a GPU"]
fn gpu_tiers_agree_on_a_large_layer() -> Result<()> {
    let results = |device: &Device, [tokens, hidden, width]: [usize; 3]| -> Result<_> {
        let mut random = Random::new(device);
        let x = random.bf16(tokens, hidden)?;
        let [z, y] = linear_swiglu(&x, &random.weight(2 * width, hidden)?)?;
        let dz = swiglu_input_grad(&x, &random.weight(hidden, width)?, &z)?;
        Ok([z, y, dz])
    };
    for sizes in [[5000, 1040, 3088], [4400, 32768, 4112]] {
        let got = results(&Device::gpu(0)?, sizes)?;
        let want = results(&Device::Gpu(Gpu::open_portable(0)?), sizes)?;
        for (name, (got, want)) in ["z", "y", "dz"].into_iter().zip(got.iter().zip(&want)) {
            let is_far = |(got, want): (&f32, f32)| !(0.0..=0.1 * (1.0 + want.abs())).contains(&(got - want).abs());
            assert_eq!(got.to_f32()?.iter().zip(want.to_f32()?).position(is_far), None, "{name} of {sizes:?}");
        }
    }
    Ok(())
}
