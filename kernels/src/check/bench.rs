//! Timing the delta rule, attention and a layer of experts alone.

use std::time::Instant;

use crate::check::cases::experts::{Mixture, Mlp};
use crate::check::random::Random;
use crate::ops::{Attention, DeltaRule, Recurrence, Sequences, Span};
use crate::{Device, KernelTime, Result};

/// A benchmark of one op. The delta rule's cases include the L2 norms, and take the log decay and β as given.
#[derive(Clone, Copy, Debug)]
pub struct KernelCase {
    /// The case's name on the command line.
    pub name: &'static str,
    kind: Kind,
    /// The number of sequences, their length, the heads of q and of v, and the channels of a key and of a value.
    /// For an MLP, the last four are the number of experts, top-k, the hidden size and an expert's width.
    sizes: [usize; 6],
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Gdn,
    Kda,
    Attention,
    Experts,
    /// One dense MLP, as wide as a token's experts together.
    Dense,
}

const EXPERT_LAYER: [usize; 6] = [4, 4096, 64, 8, 2048, 1024];

/// The rough length of a short case's bursts. Small launches reach the GPU in batches, so it idles while the host
/// collects a burst's first batch.
const BURST_MS: f64 = 20.0;

/// Every benchmark case.
pub const KERNEL_CASES: [KernelCase; 14] = [
    KernelCase { name: "gdn-seed", kind: Kind::Gdn, sizes: [32, 2048, 4, 8, 64, 64] },
    KernelCase { name: "gdn-128", kind: Kind::Gdn, sizes: [4, 4096, 16, 32, 128, 128] },
    KernelCase { name: "gdn-long", kind: Kind::Gdn, sizes: [1, 65536, 4, 8, 128, 128] },
    KernelCase { name: "kda-seed", kind: Kind::Kda, sizes: [32, 2048, 8, 8, 32, 64] },
    KernelCase { name: "kda-128", kind: Kind::Kda, sizes: [4, 4096, 32, 32, 128, 128] },
    KernelCase { name: "kda-long", kind: Kind::Kda, sizes: [1, 65536, 8, 8, 128, 128] },
    KernelCase { name: "attn-2k", kind: Kind::Attention, sizes: [16, 2048, 16, 16, 64, 64] },
    KernelCase { name: "attn-8k", kind: Kind::Attention, sizes: [2, 8192, 32, 8, 128, 128] },
    KernelCase { name: "attn-256", kind: Kind::Attention, sizes: [1, 32768, 16, 4, 256, 256] },
    KernelCase { name: "attn-mla", kind: Kind::Attention, sizes: [1, 32768, 16, 16, 192, 128] },
    KernelCase { name: "attn-gqa2", kind: Kind::Attention, sizes: [2, 8192, 16, 2, 256, 256] },
    KernelCase { name: "attn-small", kind: Kind::Attention, sizes: [2, 1024, 9, 3, 64, 64] },
    KernelCase { name: "moe", kind: Kind::Experts, sizes: EXPERT_LAYER },
    KernelCase { name: "moe-dense", kind: Kind::Dense, sizes: EXPERT_LAYER },
];

/// The times that one case took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTiming {
    /// The time of the forward, which saves what the backward needs.
    pub forward_ms: f64,
    /// The time of the forward and the backward together.
    pub forward_backward_ms: f64,
    /// The time of each GPU kernel in one forward and backward.
    pub profile: Vec<KernelTime>,
}

impl KernelCase {
    /// Times the case in bf16, on random inputs.
    pub fn run(&self, device: &Device) -> Result<KernelTiming> {
        if matches!(self.kind, Kind::Experts | Kind::Dense) { self.run_mlp(device) } else { self.run_mixer(device) }
    }

    fn run_mlp(&self, device: &Device) -> Result<KernelTiming> {
        let [count, length, experts, top_k, hidden, width] = self.sizes;
        let mut random = Random::new(device);
        let x = random.bf16(count * length, hidden)?;
        let dy = random.bf16(count * length, hidden)?;
        if self.kind == Kind::Experts {
            let layer = Mixture::new(&mut random, [experts, top_k], hidden, width)?;
            time(device, || layer.forward(&x), |mixed| layer.backward(&x, &mixed, &dy).map(drop))
        } else {
            let layer = Mlp::new(&mut random, 1, hidden, top_k * width)?;
            time(device, || layer.forward(&x, None), |(_, saved)| layer.backward(&saved, &dy, None).map(drop))
        }
    }

    fn run_mixer(&self, device: &Device) -> Result<KernelTiming> {
        let [count, length, heads, value_heads, key_dim, value_dim] = self.sizes;
        let mut random = Random::new(device);
        let tokens = count * length;
        let positions: Vec<_> = (0..tokens).map(|token| (token % length) as i32).collect();
        let sequences = Sequences::new(device, length, &positions)?;
        let d_o = random.bf16(tokens, heads.max(value_heads) * value_dim)?;

        if self.kind == Kind::Attention {
            let scale = (key_dim as f32).sqrt().recip();
            let op = Attention { heads, kv_heads: value_heads, key_dim, value_dim, scale, window: None };
            let inputs = random.attention_inputs(&op, tokens)?;
            let span = Span { queries: &sequences, offset: 0 };
            let grads = inputs.empty_like()?;
            time(device, || op.forward(&inputs, span), |out| op.backward(&inputs, span, &out, &d_o, &grads))
        } else {
            let op = DeltaRule { key_heads: heads, value_heads, key_dim, value_dim, recurrence: Recurrence::Delta };
            let inputs = random.delta_inputs(&op, tokens, self.kind == Kind::Kda)?;
            let grads = inputs.empty_like()?;
            let backward = |(_, saved)| op.backward(&inputs, &sequences, &saved, &d_o, &grads);
            time(device, || op.forward(&inputs, &sequences), backward)
        }
    }
}

fn time<T>(
    device: &Device,
    forward: impl Fn() -> Result<T>,
    backward: impl Fn(T) -> Result<()>,
) -> Result<KernelTiming> {
    let both = || backward(forward()?);
    let forward_ms = median_ms(device, || forward().map(drop))?;
    let forward_backward_ms = median_ms(device, both)?;
    Ok(KernelTiming { forward_ms, forward_backward_ms, profile: device.profile(both)? })
}

/// The median time of `work`, by the host's clock, over bursts of calls long enough to hide the wait at their end.
/// A meta device is timed by its own clock.
fn median_ms(device: &Device, work: impl Fn() -> Result<()>) -> Result<f64> {
    if let Device::Meta(meta) = device {
        let start = meta.now();
        return work().map(|()| (meta.now() - start) * 1e3);
    }
    let burst = |calls: u32| -> Result<f64> {
        device.synchronize()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| work())?;
        device.synchronize()?;
        Ok(start.elapsed().as_secs_f64() * 1e3 / f64::from(calls))
    };
    work()?;
    let (bursts, calls) = if device.is_cpu() { (3, 1) } else { (5, ((BURST_MS / burst(10)?) as u32).max(10)) };
    let mut times = (0..bursts).map(|_| burst(calls)).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[bursts / 2])
}
