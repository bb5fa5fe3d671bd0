//! Timing the delta rule alone.

use std::time::Instant;

use crate::ops::{DeltaRule, Sequences};
use crate::random::Random;
use crate::{Device, KernelTime, Result};

/// A benchmark of the delta rule. It includes the L2 norms, and takes the log decay and β as given.
#[derive(Clone, Copy, Debug)]
pub struct KernelCase {
    /// Its name on the command line.
    pub name: &'static str,
    sequences: usize,
    length: usize,
    rule: DeltaRule,
    per_channel: bool,
}

/// Every case.
pub const KERNEL_CASES: [KernelCase; 6] = [
    KernelCase::new("gdn-seed", false, [32, 2048, 4, 8, 64, 64]),
    KernelCase::new("gdn-128", false, [4, 4096, 16, 32, 128, 128]),
    KernelCase::new("gdn-long", false, [1, 65536, 4, 8, 128, 128]),
    KernelCase::new("kda-seed", true, [32, 2048, 8, 8, 32, 64]),
    KernelCase::new("kda-128", true, [4, 4096, 32, 32, 128, 128]),
    KernelCase::new("kda-long", true, [1, 65536, 8, 8, 128, 128]),
];

/// What a case took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTiming {
    /// The forward, saving what the backward needs.
    pub forward_ms: f64,
    /// The forward and the backward.
    pub forward_backward_ms: f64,
    /// Each GPU kernel of one forward and backward.
    pub profile: Vec<KernelTime>,
}

impl KernelCase {
    const fn new(name: &'static str, per_channel: bool, sizes: [usize; 6]) -> Self {
        let [sequences, length, key_heads, value_heads, key_dim, value_dim] = sizes;
        let rule = DeltaRule { key_heads, value_heads, key_dim, value_dim, beta_above_one: false };
        Self { name, sequences, length, rule, per_channel }
    }

    /// Times the case in bf16, on random inputs.
    pub fn run(&self, device: &Device) -> Result<KernelTiming> {
        let (mut random, tokens) = (Random::new(device), self.sequences * self.length);
        let positions: Vec<_> = (0..tokens).map(|token| (token % self.length) as i32).collect();
        let sequences = Sequences::new(device, self.length, &positions)?;
        let inputs = random.delta_inputs(&self.rule, tokens, self.per_channel)?;
        let (d_o, grads) = (random.bf16(tokens, inputs.v.width())?, inputs.empty_like()?);

        let forward = || self.rule.forward(&inputs, &sequences);
        let both = || self.rule.backward(&inputs, &sequences, &forward()?.1, &d_o, &grads);
        let (forward_ms, forward_backward_ms) = (median_ms(device, || forward().map(drop))?, median_ms(device, both)?);
        let (result, profile) = device.profile(both)?;
        result.map(|()| KernelTiming { forward_ms, forward_backward_ms, profile })
    }
}

/// By the host's clock, over bursts of calls long enough to hide the wait at their end.
fn median_ms(device: &Device, work: impl Fn() -> Result<()>) -> Result<f64> {
    let (bursts, calls) = if device.is_cpu() { (3, 1) } else { (7, 20) };
    work()?;
    let mut times = Vec::new();
    for _ in 0..bursts {
        device.synchronize()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| work())?;
        device.synchronize()?;
        times.push(start.elapsed().as_secs_f64() * 1e3 / f64::from(calls));
    }
    times.sort_by(f64::total_cmp);
    Ok(times[bursts / 2])
}
