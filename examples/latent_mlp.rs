//! A new sublayer with its own sharding: an MLP inside a narrow latent space, with an activation that is learned.
//!
//! The usual tensor parallelism gathers and scatters the whole stream. Here each rank first narrows its own tokens,
//! so only the latent crosses ranks. `verify` compares every gradient with one rank's:
//!
//!     cargo run --release --example latent_mlp -- verify --config examples/latent_mlp.toml --ranks 3
//!     cargo run --release --example latent_mlp -- --config examples/latent_mlp.toml --ranks 3

use std::process::ExitCode;

use primus_rt::{Axis, DType, Declare, Init, Linear, Parameter, Program, Result, Sublayer, Tape, Tensor, Var};

fn main() -> ExitCode {
    Program::new().sublayer("latent", LatentMlp::new).main()
}

/// `widen(down(gain ∘ relu(up(narrow x))²))`.
pub(crate) struct LatentMlp {
    narrow: Linear,
    up: Linear,
    gain: Parameter,
    down: Linear,
    widen: Linear,
}

impl LatentMlp {
    /// Starting values, ZeRO, the optimizer and checkpoints all follow from this.
    pub fn new(declare: &mut Declare) -> Result<Self> {
        let latent = declare.option("latent")?.unwrap_or(16);
        let size = declare.option("size")?.unwrap_or(256);
        let hidden = declare.hidden();
        let latent = declare.whole(latent)?;
        let inner = declare.cut(size)?;
        Ok(Self {
            narrow: declare.linear("narrow", hidden, latent, false)?,
            up: declare.linear("up", latent, inner, true)?,
            gain: declare.vector("gain", inner, Init::Constant(1.0))?,
            down: declare.linear("down", inner, latent, false)?,
            widen: declare.linear("widen", latent, hidden, false)?,
        })
    }
}

impl Sublayer for LatentMlp {
    /// There are T tokens and N ranks; D is the hidden, L the latent and F the inner width.
    fn forward(&self, t: &mut Tape, x: Var) -> Result<Var> {
        let x = t.linear(x, self.narrow)?; // from [T / N, D] to [T / N, L]
        let x = gather_tokens(t, x)?; // [T, L]
        let z = t.linear(x, self.up)?; // [T, F / N]
        let y = squared_relu(t, z, self.gain)?;
        let y = t.linear(y, self.down)?; // this rank's term of [T, L]
        let y = sum_and_scatter(t, y)?; // [T / N, L]
        t.linear(y, self.widen)
    }
}

/// A collective is an op like any other, whose backward is its transpose.
fn gather_tokens(t: &mut Tape, x: Var) -> Result<Var> {
    let group = t.group(Axis::Tp);
    let all = group.all_gather(&x.value())?.wait()?;
    t.record([x], all, move |_, dy| Ok([group.reduce_scatter(&dy)?.wait()?]))
}

fn sum_and_scatter(t: &mut Tape, x: Var) -> Result<Var> {
    let group = t.group(Axis::Tp);
    let own = group.reduce_scatter(&x.value())?.wait()?;
    t.record([x], own, move |_, dy| Ok([group.all_gather(&dy)?.wait()?]))
}

/// `gain ∘ relu(z)²`, on the host. That is slow on a GPU, but it needs no kernel. It maps the padding's zeros to zero.
fn squared_relu(t: &mut Tape, z: Var, gain: Parameter) -> Result<Var> {
    let saved = z.value();
    let gains = t.weight(gain)?.to_vec()?;
    let device = saved.device();
    let shape @ [_, width] = saved.shape();
    let y: Vec<_> =
        saved.to_vec()?.iter().zip(gains.iter().cycle()).map(|(z, gain)| gain * z.max(0.0).powi(2)).collect();
    let y = Tensor::from_slice(&device, DType::F32, shape, &y)?;

    t.record([z], y, move |backward, dy| {
        let gains = backward.weight(gain)?.to_vec()?;
        let mut dz = dy.to_vec()?;
        let mut dgains = vec![0.0; width];
        for (index, (d, z)) in dz.iter_mut().zip(saved.to_vec()?).enumerate() {
            dgains[index % width] += *d * z.max(0.0).powi(2);
            *d *= 2.0 * gains[index % width] * z.max(0.0);
        }
        backward.add_gradient(gain, &Tensor::from_slice(&device, DType::F32, [1, width], &dgains)?)?;
        Ok([Tensor::from_slice(&device, DType::F32, shape, &dz)?])
    })
}
