mod copies;
mod elements;
mod outputs;

use safetensors::SafeTensors;

use super::*;

/// Inputs `[12, 128]` and the results of torchao's quantizer.
const TORCHAO: &[u8] = include_bytes!("mxfp8.safetensors");
const ELEMENTS: [(&str, Element); 2] = [("e4m3", Element::E4M3), ("e5m2", Element::E5M2)];

/// In tests, every copy starts as NaNs.
pub(super) fn poison(copy: &Tensor) -> Result<()> {
    copy.write_raw(&vec![u8::MAX; copy.len() * copy.dtype().size()])
}

fn by_blocks(element: Element) -> Quantizer {
    Quantizer { element, scaling: Scaling::Mx, seen: None }
}

fn tiled_copy(quantizer: &Quantizer, x: &Tensor, transposed: bool) -> Result<Fp8Matrix> {
    quantizer.copies_in(ScaleLayout::Tiles, &x.clone().into(), [transposed], true).map(|[copy]| copy)
}

/// The elements and the scales, row by row. Tiles are taken apart as cuBLAS's "1D Block Scaling Factors Layout" says.
fn bytes(copy: &Fp8Matrix) -> Result<[Vec<u8>; 2]> {
    let encoding = copy.encoding.as_ref().unwrap();
    let [rows, cols] = copy.values.shape();
    let stored = encoding.scales.read_raw::<u8>()?;
    let across = cols.div_ceil(128);
    if !encoding.is_by_blocks() {
        return Ok([copy.values.read_raw()?, stored]);
    }
    assert_eq!(stored.len(), rows.div_ceil(128) * across * 512);
    let mut scales = vec![0; rows * cols / BLOCK];
    for (tile, offset) in (0..stored.len()).map(|place| (place / 512, place % 512)) {
        let outer = offset % 16 / 4 * 32 + offset / 16;
        let inner = offset % 4;
        let row = tile / across * 128 + outer;
        let block = tile % across * 4 + inner;
        let scale = stored[tile * 512 + offset];
        if row < rows && block < cols / BLOCK {
            scales[row * cols / BLOCK + block] = scale;
        } else {
            assert_eq!(scale, 0, "the padding at row {row}, block {block}");
        }
    }
    Ok([copy.values.read_raw()?, scales])
}

fn scales_lie_in_tiles(device: &Device) -> Result<()> {
    for [rows, cols] in [[160usize, 576usize], [576, 160], [1, 2880], [130, 48]] {
        let blocks = cols.div_ceil(BLOCK);
        let want: Vec<_> = (0..rows * blocks).map(|index| (index % 199 + 20) as u8).collect();
        let value = |i: usize| 256.0 * element::Scale(want[i / cols * blocks + i % cols / BLOCK]).value();
        let x = Tensor::from_f32(device, DType::Bf16, rows, cols, &Vec::from_iter((0..rows * cols).map(value)))?;
        poison(&Tensor::empty(device, DType::U8, 1, ScaleLayout::Tiles.len([rows, cols]))?)?;
        let [elements, scales] = bytes(&tiled_copy(&by_blocks(Element::E4M3), &x, false)?)?;
        assert!(scales == want, "[{rows}, {cols}]");
        assert!(
            elements.iter().enumerate().all(|(i, &byte)| byte == if i % (blocks * BLOCK) < cols { 0x78 } else { 0 })
        );
    }
    Ok(())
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
        for (name, element) in ELEMENTS {
            let case = format!("{source}.{name}.rceil");
            let quantizer = by_blocks(element);
            let [want, want_scales] = ["elements", "scales"].map(|part| stored(format!("{case}.{part}")));
            for copy in [tiled_copy(&quantizer, &x, false)?, tiled_copy(&quantizer, &turned, true)?] {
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
    let tiny = f32::MIN_POSITIVE / 2.0;
    let largest = f32::MAX;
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
            let quantizer = by_blocks(element);
            let coded = tiled_copy(&quantizer, &x, false)?;
            let [decoded] = quantizer.copies(&x.clone().into(), [false], false)?;
            assert_eq!(bytes(&coded)?, [[&[head][..], &[tail; BLOCK - 1]].concat(), vec![scale]], "{name}, {first}");
            assert!(decoded.values.to_f32()?.iter().all(|x| x.is_nan() == (scale == 255)), "{name}, {first}");
        }
    }
    Ok(())
}

fn an_expected_scale_clips_numbers_but_not_infinity(device: &Device) -> Result<()> {
    let row = |values: &[f32]| Tensor::from_f32(device, DType::F32, 1, values.len(), values);
    let seen = row(&[5.0])?;
    let scaling = Scaling::Delayed(row(&[3.0])?);
    let quantizer = Quantizer { element: Element::E4M3, scaling, seen: Some(seen.clone()) };
    assert_eq!(Element::E4M3.reach(3.0), 3.5);
    let (want, scale) = if device.limits().fnuz { ([0x70, 0xff, 0x80], 64.0f32) } else { ([0x70, 0xfe, 0x7f], 128.0) };
    for ((value, amax), byte) in [(1.0, 5.0), (-9.0, 9.0), (f32::INFINITY, f32::INFINITY)].into_iter().zip(want) {
        let [copy] = quantizer.copies(&row(&[value; 16])?.into(), [false], true)?;
        assert_eq!(bytes(&copy)?, [vec![byte; 16], scale.recip().to_ne_bytes().into()], "{value}");
        assert_eq!(seen.to_f32()?, [amax]);
    }
    Ok(())
}

fn check_all(device: &Device) -> Result<()> {
    gives_torchaos_bytes(device)?;
    special_blocks_have_fixed_bytes(device)?;
    scales_lie_in_tiles(device)?;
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

crate::testing::waves::on_wide_waves!(check_all);
