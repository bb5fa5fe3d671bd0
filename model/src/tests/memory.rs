//! The GPU memory of a step of the 300M recipes, from dry runs.

use primus_rt_kernels::ops::{DeltaInputs, DeltaRule, Recurrence, Sequences};

use super::*;

const LENGTH: usize = 2048;
const TOKENS: usize = 32 * LENGTH;

fn recipe(kind: &str, layers: usize) -> Model {
    let table = match kind {
        "gdn" => json!({"key_heads": 4, "value_heads": 8}),
        _ => json!({"key_heads": 8, "key_dim": 32, "value_dim": 64}),
    };
    model(json!({"vocab_size": 128_256, "hidden_size": 1024, "layers": layers, "pattern": [kind], kind: table}))
}

fn positions() -> Vec<i32> {
    (0..TOKENS).map(|token| (token % LENGTH) as i32).collect()
}

/// The bytes of the parameters' state, and those that two steps or evaluations take on top of it.
fn bytes(model: &Model, purpose: Purpose) -> Result<[u64; 2]> {
    let device = Device::meta();
    let ids = positions();
    let batch = MicroBatch { seq_len: LENGTH, tokens: &ids, targets: &ids, positions: &ids };
    let mut rank = Rank::new(model, &device, &Mesh::single(), StageOptions::new(DType::Bf16, purpose))?;
    let state = device.peak_memory();
    for step in 1..=2 {
        if purpose == Purpose::Train {
            rank.run(&batch, true)?;
            rank.update(step)?;
        } else {
            let _ = rank.stage.forward(0..model.units(), &batch, None, Goal::Evaluate { loss: &rank.loss })?;
        }
    }
    Ok([state, device.peak_memory() - state])
}

/// The bytes of the GDN kernels' output and of the tensors that they save for their backward.
fn delta_rule_bytes() -> Result<u64> {
    let device = Device::meta();
    let [qk, v] = [256, 512].map(|width| Tensor::empty(&device, DType::Bf16, TOKENS, width).unwrap());
    let gates = Tensor::empty(&device, DType::F32, TOKENS, 8)?;
    let inputs = DeltaInputs { q: qk.clone(), k: qk, v, g: gates.clone(), beta: gates, skip: None };
    let sequences = Sequences::new(&device, LENGTH, &positions())?;
    let before = device.peak_memory();
    DeltaRule { key_heads: 4, value_heads: 8, key_dim: 64, value_dim: 64, recurrence: Recurrence::Delta }
        .forward(&inputs, &sequences)?;
    Ok(device.peak_memory() - before)
}

#[test]
fn a_layer_keeps_only_what_its_backward_reads() -> Result<()> {
    let per_token = |bytes: u64| bytes / TOKENS as u64;
    let [shallow, deep] = [4, 12].map(|layers| bytes(&recipe("gdn", layers), Purpose::Train).unwrap()[1]);
    let kept = per_token(deep - shallow) / 8;
    let delta_rule = per_token(delta_rule_bytes()?);
    println!("{kept} bytes per token and layer, {delta_rule} of them the delta rule's");

    // Both norms' input and output; the projections; the convolution; the gated norm; gate, up and the activation.
    let channels = 4 * 1024 + 1568 + 1024 + 512 + 3 * 4096;
    let needed = 2 * channels + 2 * 8 * size_of::<f32>() as u64 + delta_rule;
    // The pool may hand out larger blocks than were asked for, but one more tensor would add 512 bytes at least.
    assert!(kept.abs_diff(needed) < 512, "{kept} bytes are kept and {needed} needed");
    Ok(())
}

#[test]
fn evaluation_keeps_nothing() -> Result<()> {
    assert_eq!(bytes(&recipe("gdn", 12), Purpose::Evaluate)?[1], bytes(&recipe("gdn", 4), Purpose::Evaluate)?[1]);
    Ok(())
}

#[test]
fn a_step_takes_less_than_in_fla() -> Result<()> {
    for (kind, fla_gib) in [("gdn", 45.6), ("kda", 46.9)] {
        let gib = bytes(&recipe(kind, 12), Purpose::Train)?.iter().sum::<u64>() as f64 / f64::from(1 << 30);
        println!("{kind}: {gib:.1} GiB");
        assert!(gib < fla_gib, "{kind}: {gib} GiB");
    }
    Ok(())
}
