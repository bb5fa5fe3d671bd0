use safetensors::SafeTensors;

use super::*;

/// Inputs `[12, 128]` and the results of torchao's quantiser.
const TORCHAO: &[u8] = include_bytes!("mxfp8.safetensors");
const ELEMENTS: [(&str, Element); 2] = [("e4m3", Element::E4M3), ("e5m2", Element::E5M2)];

/// In tests, every copy starts as NaNs.
pub(super) fn poison(factor: &Factor) -> Result<()> {
    let mut tensors = [&factor.values].into_iter().chain(factor.code.iter().map(|code| &code.scales));
    tensors.try_for_each(|tensor| tensor.write_raw(&vec![u8::MAX; tensor.len() * tensor.dtype().size()]))
}

fn by_blocks(element: Element, rule: Rule) -> Quantiser {
    Quantiser { element, scaling: Scaling::Blocks(rule), seen: None }
}

/// The elements and the scales.
fn bytes(factor: &Factor) -> Result<[Vec<u8>; 2]> {
    Ok([factor.values.read_raw()?, factor.code.as_ref().unwrap().scales.read_raw()?])
}

fn gives_torchaos_bytes(device: &Device) -> Result<()> {
    let file = SafeTensors::deserialize(TORCHAO).unwrap();
    let stored = |name: String| file.tensor(&name).unwrap().data();
    for (source, dtype) in [("f32", DType::F32), ("bf16", DType::Bf16)] {
        let x = Tensor::empty(device, dtype, 12, 128)?;
        x.write_raw(stored(format!("{source}.input")))?;
        let values = x.to_f32()?;
        let turned: Vec<_> = (0..128 * 16).map(|i| values.get(i % 16 * 128 + i / 16).copied().unwrap_or(0.0)).collect();
        let turned = Tensor::from_f32(device, dtype, 128, 16, &turned)?;
        let rules = [("rceil", Rule::RoundUp), ("floor", Rule::Floor)];
        for ((name, element), (rule_name, rule)) in ELEMENTS.into_iter().flat_map(|e| rules.map(|rule| (e, rule))) {
            let (case, quantiser) = (format!("{source}.{name}.{rule_name}"), by_blocks(element, rule));
            let [want, want_scales] = ["elements", "scales"].map(|part| stored(format!("{case}.{part}")));
            for [copy] in [quantiser.copies(&x, [false], true)?, quantiser.copies(&turned, [true], true)?] {
                let [got, scales] = bytes(&copy)?;
                assert_eq!(&scales[..want_scales.len()], want_scales, "{case}");
                // Under the least scale torchao divides by another, and only the last row shows it.
                let is_exempt = |index: usize| index / 128 == 11 && scales[index / BLOCK] == 0;
                let wrong: Vec<_> = (0..want.len()).filter(|&i| got[i] != want[i] && !is_exempt(i)).collect();
                assert!(wrong.is_empty(), "{case}: elements {wrong:?}");
            }
        }
    }
    Ok(())
}

fn special_blocks_have_fixed_bytes(device: &Device) -> Result<()> {
    let (tiny, largest) = (f32::MIN_POSITIVE / 2.0, f32::MAX);
    // A block's first value and its others; then, for each element, its scale and the bytes of those two.
    let cases = [
        ([0.0, -0.0], [[0, 0, 0x80], [0, 0, 0x80]]),
        ([tiny, -tiny / 4.0], [[0, 0x38, 0xa8], [0, 0x3c, 0xb4]]),
        ([f32::NAN, 1.0], [[255, 0x7f, 0x7f]; 2]),
        ([f32::NEG_INFINITY, 1.0], [[255, 0x7f, 0x7f]; 2]),
        ([largest, 1.0], [[247, 0x78, 0], [240, 0x78, 0]]),
    ];
    for ([first, rest], wants) in cases {
        let x = Tensor::from_f32(device, DType::F32, 1, BLOCK, &[&[first][..], &[rest; BLOCK - 1]].concat())?;
        for ((name, element), [scale, head, tail]) in ELEMENTS.into_iter().zip(wants) {
            let quantiser = by_blocks(element, Rule::RoundUp);
            let ([coded], [decoded]) = (quantiser.copies(&x, [false], true)?, quantiser.copies(&x, [false], false)?);
            assert_eq!(bytes(&coded)?, [[&[head][..], &[tail; BLOCK - 1]].concat(), vec![scale]], "{name}, {first}");
            assert!(decoded.values.to_f32()?.iter().all(|x| x.is_nan() == (scale == 255)), "{name}, {first}");
        }
    }
    Ok(())
}

fn an_expected_scale_clips_numbers_but_not_infinity(device: &Device) -> Result<()> {
    let row = |values: &[f32]| Tensor::from_f32(device, DType::F32, 1, values.len(), values);
    let (seen, scaling) = (row(&[5.0])?, Scaling::Expected(row(&[3.0])?));
    let quantiser = Quantiser { element: Element::E4M3, scaling, seen: Some(seen.clone()) };
    assert_eq!(Element::E4M3.reach(3.0), 3.5);
    for (value, byte, amax) in [(1.0, 0x70, 5.0), (-9.0, 0xfe, 9.0), (f32::INFINITY, 0x7f, f32::INFINITY)] {
        let [copy] = quantiser.copies(&row(&[value; 16])?, [false], true)?;
        assert_eq!(bytes(&copy)?, [vec![byte; 16], (1.0f32 / 128.0).to_ne_bytes().into()], "{value}");
        assert_eq!(seen.to_f32()?, [amax]);
    }
    Ok(())
}

fn check_all(device: &Device) -> Result<()> {
    gives_torchaos_bytes(device)?;
    special_blocks_have_fixed_bytes(device)?;
    an_expected_scale_clips_numbers_but_not_infinity(device)
}

#[test]
fn cpu_bytes() -> Result<()> {
    check_all(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_bytes() -> Result<()> {
    check_all(&Device::gpu(0)?)
}
