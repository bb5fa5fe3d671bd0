use super::*;
use crate::Device;
use crate::gemm::Gemm;
use crate::testing::Random;

const SHAPE: [usize; 2] = [80, 112];
/// Where one rank's shard ends and the next begins: inside rows, and inside blocks of both kinds.
const EDGES: [usize; 5] = [0, 128, 3712, 8064, 80 * 112];

fn packed_by_several_owners(packing: Packing, weight: &Tensor) -> Result<QuantizedTensor> {
    let device = weight.device();
    // As master weights are, the values are not yet rounded to bf16.
    let unrounded: Vec<_> = weight.to_f32()?.iter().map(|x| x * 1.001).collect();
    let flat = Tensor::from_f32(device, DType::F32, 1, weight.len(), &unrounded)?;
    let zeros = || Tensor::zeros(device, packing.sharing.scale_type(), 1, packing.scales());
    let scales = zeros()?;
    let elements = Tensor::empty(device, DType::U8, 1, flat.len())?;
    let shards = || EDGES.windows(2).map(|edges| edges[0]..edges[1]);
    if packing.sharing == Sharing::Whole {
        let shard = Fp8Shard::new(&elements)?;
        shard.write(&flat)?;
        shard.measure(&[0, flat.len()], &scales)?;
        shard.rescale(&flat, &[0, flat.len()], &scales)?;
        return packing.operand(&elements.reshape(SHAPE[0], SHAPE[1])?, &scales);
    }
    for range in shards() {
        let own = zeros()?;
        packing.measure(MatrixShard { first: range.start, values: &flat.columns(range)? }, &own)?;
        let pairs = scales.read_raw::<u8>()?.into_iter().zip(own.read_raw()?);
        scales.write_raw(&pairs.map(|(a, b)| a.max(b)).collect::<Vec<_>>())?;
    }
    for range in shards() {
        let own = MatrixShard { first: range.start, values: &flat.columns(range.clone())? };
        packing.encode(own, &scales, &elements.columns(range)?)?;
    }
    packing.operand(&elements.reshape(SHAPE[0], SHAPE[1])?, &scales)
}

fn gemms_keep_their_bits(device: &Device) -> Result<()> {
    let mut random = Random::default();
    let mut matrix = |[rows, cols]: [usize; 2]| {
        // Sizes vary so widely that a wrong scale changes the rounding.
        let mut value = || (random.uniform(&(-1.0..1.0)) * random.uniform(&(-24.0..0.0)).exp2()) as f32;
        Tensor::from_f32(device, DType::Bf16, rows, cols, &(0..rows * cols).map(|_| value()).collect::<Vec<_>>())
    };
    let weight = matrix(SHAPE)?;
    let x = matrix([200, SHAPE[1]])?;
    let dy = matrix([200, SHAPE[0]])?;
    let whole = Sharing::Whole;
    let rows = Sharing::RowBlocks;
    let columns = Sharing::ColumnBlocks;
    for (sharing, forward) in [(whole, true), (whole, false), (rows, true), (columns, false)] {
        let scaling = if sharing == whole { Scaling::Current } else { Scaling::Mx };
        let operand = |x: &Tensor| {
            QuantizedTensor::new(x.clone(), Quantizer { element: ELEMENT, scaling: scaling.clone(), seen: None })
        };
        let multiply = |weight: &QuantizedTensor| {
            let (input, out) = if forward { (&x, dy.empty_like()?) } else { (&dy, x.empty_like()?) };
            let input = operand(input);
            let gemm = if forward { Gemm::forward(&input, weight) } else { Gemm::input_grad(&input, weight) };
            gemm.store(&out).and_then(|()| out.to_f32())
        };
        let packed = packed_by_several_owners(Packing { shape: SHAPE, sharing }, &weight)?;
        assert!(multiply(&packed)? == multiply(&operand(&weight))?, "{sharing:?}, forward: {forward}");
    }
    Ok(())
}

#[test]
fn cpu_gemms_keep_their_bits() -> Result<()> {
    gemms_keep_their_bits(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gemms_keep_their_bits() -> Result<()> {
    gemms_keep_their_bits(&Device::gpu(0)?)
}

crate::testing::waves::on_wide_waves!(gemms_keep_their_bits);
