//! Both copies of a matrix of many tiles, in every form.

use super::*;
use crate::check::random::Random;
use crate::ops::{Activation, CrossEntropy, MlpActivation, Norm, Permutation};

const SWIGLU: MlpActivation = MlpActivation::SWIGLU;
const GELU: MlpActivation = MlpActivation { function: Activation::GeluTanh, gated: false };

/// What the copies of `x` hold, and the magnitude that was seen.
fn results(x: &Source, element: Element, scaling: &Scaling, layout: Option<ScaleLayout>) -> Result<Vec<Vec<u8>>> {
    let seen = Tensor::zeros(x.device(), DType::F32, 1, 1)?;
    let quantizer = Quantizer { element, scaling: scaling.clone(), seen: Some(seen.clone()) };
    let mut results = Vec::new();
    for copy in quantizer.copies_in(layout.unwrap_or(ScaleLayout::Tiles), x, [false, true], layout.is_some())? {
        results.extend(match copy.encoding {
            Some(encoding) => vec![copy.values.read_raw()?, encoding.scales.read_raw()?],
            // The sign of a zero is left open.
            None => vec![copy.values.to_f32()?.iter().flat_map(|x| (x + 0.0).to_ne_bytes()).collect()],
        });
    }
    results.push(seen.read_raw()?);
    Ok(results)
}

fn forms() -> [(Element, Scaling, Option<ScaleLayout>); 5] {
    let blocks = |layout| (Element::E4M3, Scaling::Mx, layout);
    let tiles = Some(ScaleLayout::Tiles);
    let whole = |element, layout| (element, Scaling::Current, layout);
    [
        whole(Element::E5M2, tiles),
        whole(Element::E4M3Fnuz, None),
        blocks(None),
        blocks(tiles),
        blocks(Some(ScaleLayout::Rows)),
    ]
}

fn a_producer_gives_the_bytes_of_its_stored_result(device: &Device) -> Result<()> {
    let mut random = Random::new(device);
    let x = random.bf16(77, 2 * 176)?;
    let dy = random.bf16(77, 176)?;
    let weight = random.f32(1, 176, |w| w)?;
    let norm = Norm {
        weight: &weight,
        weight_offset: 1.0,
        factor: 1.0,
        width: 170,
        stored: 176,
        eps: 0.1,
        bias: None,
        gate: None,
    };
    let addend = x.columns(0..176)?;
    let (sum, normed) = Source::add_norm(&norm, &dy, Some(&addend))?;
    assert_eq!(sum.to_f32()?, norm.add_forward(&dy, &addend)?.0.to_f32()?);
    let whole_blocks = Source::activation_grad(SWIGLU, x.columns(0..2 * 160)?, dy.columns(0..160)?);
    let choices = Tensor::from_i32(device, &Vec::from_iter((0..77 * 3).map(|i| i * i % 5)))?.reshape(77, 3)?;
    let permuted = Source::permuted(Permutation::sort(&choices, 5)?, dy.clone());
    let weights = random.f32(77, 1, |w| w)?;
    let sources = [
        permuted,
        Source::permuted(Permutation::sort(&choices, 5)?, random.bf16(77, 400)?),
        Source::activation(SWIGLU, x.clone()).weighted(Some(&weights)),
        Source::activation_grad(SWIGLU, x.clone(), dy.clone()).weighted(Some(&weights)),
        Source::activation(GELU, x.clone()),
        Source::activation_grad(GELU, addend, dy.clone()),
        Source::activation(SWIGLU, x.clone()),
        Source::activation_grad(SWIGLU, x, dy),
        whole_blocks,
        normed,
    ];
    for (index, source) in sources.iter().enumerate() {
        for (form, (element, scaling, layout)) in forms().into_iter().enumerate() {
            let [got, want] = [source, &source.stored()?.into()].map(|x| results(x, element, &scaling, layout));
            assert!(got? == want?, "source {index}, form {form}");
        }
    }
    copies_over_their_source_are_the_same(device)
}

fn copies_over_their_source_are_the_same(device: &Device) -> Result<()> {
    let gradient = |width: usize| {
        let mut random = Random::new(device);
        Ok(Source::activation_grad(SWIGLU, random.bf16(277, 2 * width)?, random.bf16(277, width)?))
    };
    let softmax = || {
        let op = CrossEntropy::new(170, Some(0.5));
        let mut random = Random::new(device);
        let total = random.f32(1, 1, |x| x)?;
        let at_targets = random.f32(277, 1, |x| x)?;
        Source::cross_entropy_grad(
            op,
            &random.bf16(277, 192)?,
            None,
            &Tensor::from_i32(device, &[7; 277])?,
            &total,
            &at_targets,
        )
    };
    let values = |copies: [Fp8Matrix; 2]| copies.map(|copy| copy.values.to_f32().unwrap());
    for (index, source) in [gradient(160), gradient(176), softmax()].into_iter().enumerate() {
        let source: Source = source?;
        let quantizer = by_blocks(Element::E4M3);
        assert!(!source.clone().is_disposable());
        assert!(source.is_disposable());
        let want = values(quantizer.copies(&source, [false, true], false)?);
        assert!(values(quantizer.copies_over(&source)?) == want, "source {index}");
    }
    Ok(())
}

#[test]
fn cpu_producers() -> Result<()> {
    a_producer_gives_the_bytes_of_its_stored_result(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_producers() -> Result<()> {
    a_producer_gives_the_bytes_of_its_stored_result(&Device::gpu(0)?)
}

crate::testing::waves::on_wide_waves!(a_producer_gives_the_bytes_of_its_stored_result);

#[test]
#[ignore = "needs a GPU"]
fn gpu_copies_are_the_cpus() -> Result<()> {
    let devices = [Device::gpu(0)?, Device::cpu()];
    for [rows, cols] in [[1, 16], [129, 144], [1061, 272]] {
        let values = Random::new(&devices[1]).f32(rows, cols, |x| x.powi(7))?.to_f32()?;
        for (form, (element, scaling, layout)) in forms().into_iter().enumerate() {
            let element = if matches!(scaling, Scaling::Current) { element.on(&devices[0]) } else { element };
            let [got, want] = devices.each_ref().map(|device| {
                results(&Tensor::from_f32(device, DType::Bf16, rows, cols, &values)?.into(), element, &scaling, layout)
            });
            assert!(got? == want?, "[{rows}, {cols}], form {form}");
        }
    }
    Ok(())
}

#[test]
fn scales_by_rows_are_padded_to_whole_products() -> Result<()> {
    let value = |i: usize| 256.0 * element::Scale((100 + i / 48 * 2 + i % 48 / BLOCK) as u8).value();
    let x = Tensor::from_f32(&Device::cpu(), DType::Bf16, 3, 48, &Vec::from_iter((0..3 * 48).map(value)))?;
    let [copy] = by_blocks(Element::E4M3).copies_in(ScaleLayout::Rows, &x.into(), [false], true)?;
    let want = (0..16 * 128).map(|i| if i / 128 < 3 && i % 128 < 48 { 0x78 } else { 0 });
    assert!(copy.values.shape() == [16, 128] && copy.values.read_raw::<u8>()?.into_iter().eq(want));
    let want = [&[100, 101, 0, 0, 102, 103, 0, 0, 104, 105, 0, 0][..], &[0; 13 * 4]].concat();
    assert_eq!(copy.encoding.unwrap().scales.read_raw::<u8>()?, want);
    Ok(())
}
