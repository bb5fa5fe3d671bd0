use half::bf16;

use super::{Fp8Shard, STRIP};
use crate::optim::{AdamW, Moments, Muon, WeightCopy};
use crate::quantize::Element;
use crate::quantize::element::amax;
use crate::testing::Random;
use crate::{DType, Device, Result, Tensor};

/// The strips at which eleven matrices meet: more than one launch takes. One is empty, one needs several blocks, and the
/// shard ends in a strip that none has.
const EDGES: [usize; 12] = [0, 1, 3, 3, 8, 2061, 2062, 2065, 2066, 2068, 2075, 2078];
const LEN: usize = 2079 * STRIP;

/// Settles the scales, and checks them and the bytes against quantizing each matrix of `master` by itself.
fn settle_and_check(shard: &Fp8Shard, master: &Tensor, why: &str) -> Result<()> {
    let element = Element::E4M3.on(master.device());
    let edges = EDGES.map(|strip| strip * STRIP);
    let scales = Tensor::empty(master.device(), DType::F32, 1, (edges.len() - 1) * Fp8Shard::SCALE_PITCH)?;
    shard.measure(&edges, &scales)?;
    shard.rescale(master, &edges, &scales)?;
    let values = Vec::from_iter(master.to_f32()?.into_iter().map(|x| bf16::from_f32(x).to_f32()));
    let bytes = shard.elements.read_raw::<u8>()?;
    for (edges, got) in edges.windows(2).zip(scales.to_f32()?.into_iter().step_by(Fp8Shard::SCALE_PITCH)) {
        let values = &values[edges[0]..edges[1]];
        let scale = element.scale(amax(values.iter().copied()));
        assert_eq!(got, scale.value().min(f32::INFINITY), "{why}: the scale of {edges:?}");
        // NaN has two encodings, so the values are compared.
        let decoded = |byte| element.decode(byte, 1.0).to_bits();
        let want = values.iter().map(|&x| decoded(element.encode(x, scale)));
        assert!(bytes[edges[0]..edges[1]].iter().map(|&byte| decoded(byte)).eq(want), "{why}: the bytes of {edges:?}");
    }
    Ok(())
}

fn bytes_follow_every_change(device: &Device) -> Result<()> {
    let mut random = Random::default();
    // Neighbouring strips differ in size, so that a wrong edge changes a scale.
    let mut row = |dtype| {
        let value = |place: usize| (random.uniform(&(-1.0..1.0)) / f64::from(1 << (place / STRIP % 5))) as f32;
        Tensor::from_f32(device, dtype, 1, LEN, &Vec::from_iter((0..LEN).map(value)))
    };
    let shard = Fp8Shard::new(&Tensor::empty(device, DType::U8, 1, LEN)?)?;
    let frozen = row(DType::Bf16)?;
    let master = row(DType::F32)?;
    for (values, why) in [(&frozen, "from bf16"), (&master, "from f32")] {
        shard.write(values)?;
        settle_and_check(&shard, values, why)?;
    }

    let grad = row(DType::F32)?;
    let copy = WeightCopy::Fp8(shard.clone());
    let first = Tensor::zeros(device, DType::F32, 1, LEN)?;
    let second = Tensor::zeros(device, DType::F32, 1, LEN)?;
    let state = Moments { master: &master, first: &first, second: &second };
    let norm = |squared| Tensor::from_f32(device, DType::F32, 1, 1, &[squared]);
    for (lr, squared, why) in [(1e-3, 1.0, "a small step"), (0.4, 1.0, "a large step"), (0.4, f32::NAN, "no step")] {
        let adamw = AdamW { lr, betas: [0.9, 0.95], eps: 1e-8, weight_decay: 0.1, clip: 0.0, step: 1 };
        adamw.update(&grad, &norm(squared)?, &state, Some(&copy))?;
        settle_and_check(&shard, &master, why)?;
    }

    let part = STRIP..2064 * STRIP;
    let direction = frozen.columns(part.clone())?;
    let muon = Muon { momentum: 0.9, clip: 0.0, norm_squared: &norm(1.0)? };
    muon.apply([0.1, 0.01], &direction, &master.columns(part.clone())?, Some(&copy.columns(part)?))?;
    settle_and_check(&shard, &master, "a part that shrinks")?;

    master.columns(4 * STRIP + 77..4 * STRIP + 78)?.write_f32(&[f32::NAN])?;
    shard.write(&master)?;
    settle_and_check(&shard, &master, "a NaN")
}

#[test]
fn cpu_bytes_follow_every_change() -> Result<()> {
    bytes_follow_every_change(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_bf16_bytes_follow_every_change() -> Result<()> {
    bytes_follow_every_change(&Device::gpu(0)?)
}

crate::testing::waves::on_wide_waves!(bytes_follow_every_change);
