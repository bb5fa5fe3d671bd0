use crate::quantize::{Element, Quantizer, Scaling};
use crate::testing::{Heads, Trial, grid, run_cases};
use crate::{DType, Device, Result, Tensor};

/// Rows and their width.
const CASES: [(&str, [usize; 2]); 3] =
    [("half a block", [1, 16]), ("odd sizes", [37, 171]), ("more than a warp takes at once", [5, 1040])];

#[test]
fn cpu_bf16() {
    run_cases(&Device::cpu(), DType::Bf16, &CASES, rows_decode_to_what_the_quantize_kernel_rounds_them_to);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_bf16() {
    run_cases(&Device::gpu(0).unwrap(), DType::Bf16, &CASES, rows_decode_to_what_the_quantize_kernel_rounds_them_to);
}

fn rows_decode_to_what_the_quantize_kernel_rounds_them_to(t: &mut Trial, &[rows, width]: &[usize; 2]) -> Result<()> {
    let heads = Heads::padded(1, width);
    // These reach from below the subnormals to above the delayed scale.
    let values = grid(rows, width, |_, _| 3.0 * t.random.uniform(&(-1.0..1.0)).powi(9));
    let x = t.activation(&values, heads)?.tensor;
    let amax = x.to_f32()?.iter().fold(0.0, |amax: f32, x| amax.max(x.abs()));
    let delayed = Scaling::Delayed(Tensor::from_f32(&t.device, DType::F32, 1, 1, &[1.0])?);
    for (element, scaling) in
        [(Element::E4M3, Scaling::Mx), (Element::E4M3, delayed), (Element::E5M2, Scaling::Current)]
    {
        let seen = Tensor::zeros(&t.device, DType::F32, 1, 1)?;
        let quantizer = Quantizer { element, scaling, seen: Some(seen.clone()) };
        let decoded = quantizer.decode_rows(&quantizer.encode_rows(&x)?, heads.stored())?;
        t.report.expect(seen.to_f32()? == [amax], || format!("the amax of {element:?} is not {amax}"));
        let want = quantizer.round_rowwise(&x.clone().into())?.to_f32()?;
        t.report.expect(decoded.to_f32()? == want, || format!("{element:?} decodes to other values"));
        let again = quantizer.round_rowwise(&decoded.into())?.to_f32()?;
        t.report.expect(again == want, || format!("{element:?} changes when it is quantized again"));
    }
    Ok(())
}
