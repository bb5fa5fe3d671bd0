//! GEMMs in FP8 and MXFP8, against those of the dequantized operands in f64. Every copy starts as NaNs.

use crate::gemm::Gemm;
use crate::quantize::{Element, QuantizedTensor, Quantizer, Scaling};
use crate::testing::{Data, Grid, Heads, Trial, dot, grid, on_every_device};
use crate::{DType, Device, Result, Tensor};

/// Tokens, inputs and outputs.
const CASES: [(&str, [usize; 3]); 6] = [
    ("1376 tokens", [1376, 33, 160]),
    ("one output", [576, 160, 1]),
    ("576 inputs", [160, 576, 33]),
    ("one input", [33, 1, 1376]),
    ("one token", [1, 1376, 576]),
    ("2880 inputs", [40, 2880, 48]),
];

mod mxfp8 {
    super::on_every_device!(super::CASES, |t, &sizes| super::matches_twin(t, sizes, true));
}

mod fp8 {
    super::on_every_device!(super::CASES, |t, &sizes| super::matches_twin(t, sizes, false));
}

/// What is left of each row, with a scale for each 32 values or with one for all.
fn dequantized(values: &Grid, element: Element, by_blocks: bool) -> Grid {
    let (top, fraction_bits, least_exponent) = match element {
        Element::E4M3 => (448.0, 3.0, -6.0),
        Element::E5M2 => (57344.0, 2.0, -14.0),
        Element::E4M3Fnuz => (240.0, 3.0, -7.0),
        Element::E5M2Fnuz => (57344.0, 2.0, -15.0),
    };
    let amax = |values: &[f64]| values.iter().fold(f64::from(f32::MIN_POSITIVE), |amax, x| x.abs().max(amax));
    let whole = amax(&values.concat());
    let block = |block: &[f64]| {
        let scale = (if by_blocks { amax(block) } else { whole } / top).log2().ceil().exp2();
        let step = |x: f64| scale * ((x / scale).abs().log2().floor().max(least_exponent) - fraction_bits).exp2();
        block.iter().map(|&x| (x / step(x)).round_ties_even() * step(x)).collect::<Vec<_>>()
    };
    values.iter().map(|row| row.chunks(32).flat_map(block).collect()).collect()
}

/// Some rows and columns are so small that one scale for all would round them differently.
fn uneven(t: &mut Trial, rows: usize, used_rows: usize, heads: Heads) -> Result<Data> {
    let size = |index: usize| if index / 32 % 3 == 1 { 1e-4 } else { 1.0 };
    let value = |row, col| if row < used_rows { size(row) * size(col) * t.random.uniform(&(-1.0..1.0)) } else { 0.0 };
    let values = grid(rows, heads.used(), value);
    t.activation(&values, heads)
}

fn matches_twin(t: &mut Trial, [tokens, inputs, outputs]: [usize; 3], by_blocks: bool) -> Result<()> {
    let narrow = Heads::padded(1, inputs);
    let wide = Heads::padded(1, outputs);
    let x = uneven(t, tokens, tokens, narrow)?;
    let dy = uneven(t, tokens, tokens, wide)?;
    let weight = uneven(t, wide.stored(), outputs, narrow)?;
    let (scaling, gradients) = if by_blocks { (Scaling::Mx, Element::E4M3) } else { (Scaling::Current, Element::E5M2) };
    let all = [(&x, Element::E4M3), (&weight, Element::E4M3), (&dy, gradients)];
    let [[x_rows, x_cols], [weight_rows, weight_cols], [dy_rows, dy_cols]] = all.map(|(data, element)| {
        let transposed = grid(data.heads.used(), data.values.len(), |col, row| data[row][col]);
        let element = if by_blocks { element } else { element.on(&t.device) };
        [&data.values, &transposed].map(|values| dequantized(values, element, by_blocks))
    });
    let [x, weight, dy] = all.map(|(data, element)| {
        QuantizedTensor::new(data.tensor.clone(), Quantizer { element, scaling: scaling.clone(), seen: None })
    });
    // Hopper then transposes the wider of the two itself.
    let (x, dy) = if inputs > outputs { (x.without_transpose(), dy) } else { (x, dy.without_transpose()) };
    let (x, dy) = if t.views { (x.written()?, dy.written()?) } else { (x, dy) };

    let [y] = t.outputs(tokens, [wide])?;
    let [dx] = t.outputs(tokens, [narrow])?;
    Gemm::forward(&x, &weight).store(&y)?;
    t.check("y", &y, wide, &grid(tokens, outputs, |i, o| dot(&x_rows[i], &weight_rows[o])))?;
    Gemm::input_grad(&dy, &weight).store(&dx)?;
    t.check("dx", &dx, narrow, &grid(tokens, inputs, |i, c| dot(&dy_rows[i], &weight_cols[c])))?;

    let dweight = t.parameter(wide.stored(), narrow, -1.0..1.0)?;
    let (dy, x) = (dy.for_weight_grad(), x.for_weight_grad());
    Gemm::weight_grad(&dy, &x).add_to(&dweight.tensor)?;
    let added = grid(wide.stored(), inputs, |o, c| dy_cols.get(o).map_or(0.0, |dy| dot(dy, &x_cols[c])));
    t.check_added("dweight", &dweight, &added)?;
    Gemm::weight_grad(&dy, &x).store(&dweight.tensor)?;
    t.check("stored dweight", &dweight.tensor, narrow, &added)
}

#[test]
fn no_tokens_add_nothing() -> Result<()> {
    let device = Device::cpu();
    for scaling in [Scaling::Mx, Scaling::Current] {
        let quantizer = Quantizer { element: Element::E4M3, scaling, seen: None };
        let x = QuantizedTensor::new(Tensor::empty(&device, DType::Bf16, 0, 16)?, quantizer);
        let dweight = Tensor::from_f32(&device, DType::F32, 16, 16, &[1.0; 256])?;
        Gemm::weight_grad(&x, &x).add_to(&dweight)?;
        assert_eq!(dweight.to_f32()?, [1.0; 256]);
    }
    Ok(())
}
