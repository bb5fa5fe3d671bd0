use std::time::Duration;

use super::Transfer;
use crate::{DType, Device, Result, Tensor};

/// Rows that hold their own number, from `first` on.
fn numbered(device: &Device, first: usize, rows: usize, width: usize) -> Result<Tensor> {
    let values: Vec<_> = (0..rows * width).map(|index| (first + index / width) as f32).collect();
    Tensor::from_f32(device, DType::Bf16, rows, width, &values)
}

fn receives_what_was_sent(device: &Device) -> Result<()> {
    // Whole vectors in several pieces, and single bytes.
    for (width, is_paced) in [(4104, true), (4104, false), (5, true)] {
        let sent = numbered(device, 1, 6, width)?;
        let received = numbered(device, 100, 40, width)?;
        let unmatched = Tensor::zeros(device, DType::F32, 3, 7)?;
        let sends = [sent.rows(0..1)?, sent.rows(1..3)?, sent.rows(4..6)?];
        let receives = [received.rows(0..20)?, unmatched.clone(), received.rows(20..35)?, received.rows(39..40)?];
        let transfer = Transfer::new(&sends, &receives)?;
        if is_paced { transfer.run(Duration::from_micros(20), 4, None) } else { transfer.fill() }?;

        let rows = (0..35).map(|row| 1 + row % 3).chain(135..139).chain([5]);
        assert_eq!(received.to_f32()?, Vec::from_iter(rows.flat_map(|row| vec![row as f32; width])));
        assert_eq!(sent.to_f32()?, numbered(device, 1, 6, width)?.to_f32()?);
        let noise = unmatched.to_f32()?;
        assert!(noise.iter().all(|value| (0.007..0.032).contains(&value.abs())), "{noise:?}");
        assert!(noise.iter().any(|&value| value < 0.0) && noise.iter().any(|&value| value > 0.0));
    }

    // More messages than one launch takes.
    let sends: Vec<_> = (0..15).map(|number| numbered(device, number, 1, 8)).collect::<Result<_>>()?;
    let receives: Vec<_> = (0..15).map(|_| numbered(device, 99, 1, 8)).collect::<Result<_>>()?;
    Transfer::new(&sends, &receives)?.run(Duration::ZERO, 16, None)?;
    for (sent, received) in sends.iter().zip(&receives) {
        assert_eq!(sent.to_f32()?, received.to_f32()?);
    }
    Ok(())
}

#[test]
fn the_cpu_receives_what_was_sent() -> Result<()> {
    receives_what_was_sent(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_receives_what_was_sent() -> Result<()> {
    receives_what_was_sent(&Device::gpu(0)?)
}
