//! The tape's own guarantees: the order of an asynchronous collective, a deferred norm, and what frozen weights save.

use std::cell::RefCell;
use std::rc::Rc;

use super::layouts::{Setting, setting};
use super::*;
use crate::autograd::{Collective, Ctx, Residual, Tape, Var, WaitForGradient, WaitForOutput};
use crate::nn::{Linear, LinearInput, Norm};
use crate::params::{Dim, ParamLayout};
use crate::partition::Partition;
use crate::zero::WeightUse;

const WIDTH: usize = 16;

type Log = Rc<RefCell<Vec<&'static str>>>;

/// A collective that passes tensors through unchanged, and logs its calls.
struct Logged(Log);

impl Collective for Logged {
    fn start(&self, x: &Tensor) -> Result<WaitForOutput> {
        self.0.borrow_mut().push("start");
        let log = self.0.clone();
        let x = x.clone();
        Ok(Box::new(move || {
            log.borrow_mut().push("wait");
            Ok(x)
        }))
    }

    fn start_transpose(&self, dy: &Tensor) -> Result<WaitForGradient> {
        self.0.borrow_mut().push("start transpose");
        let log = self.0.clone();
        let dy = dy.clone();
        Ok(Box::new(move |dx| {
            log.borrow_mut().push("wait for transpose");
            dx.send(dy)
        }))
    }
}

/// Calls `test` with a training tape on one rank, and an RMSNorm and an MXFP8 linear layer to run on it.
fn with_tape<T>(test: impl FnOnce(Tape, Norm, Linear) -> Result<T>) -> Result<T> {
    let mut options = StageOptions::new(DType::Bf16, Purpose::Train);
    options.fp8 = Some(Fp8Recipe::Mx);
    let mut layout = ParamLayout::new(Partition::WHOLE, Partition::WHOLE);
    let mut declare = layout.unit(0.1);
    declare.fp8 = options.fp8;
    let norm = Norm::new(&mut declare, "norm", NormKind::Rms, Dim::padded(WIDTH), 1e-6);
    let linear = Linear::new(&mut declare, &[("linear", Dim::padded(WIDTH))], Dim::padded(WIDTH), false);
    let device = &Device::cpu();
    let mesh = &Mesh::single();
    let mut params = ShardedParams::new(&layout, false, device, mesh, &options)?;
    params.initialize(1)?;
    params.unshard_and_prefetch((&[0], WeightUse::Both), (&[0], WeightUse::Both))?;
    let ctx = Ctx { device, mesh, params: &params, stats: &RunningStats::new(&layout, device, &options)? };
    test(Tape::new(ctx, Some(Recompute::None)), norm, linear)
}

/// One token whose channels count up from `first`.
fn ramp(first: f32) -> Result<Tensor> {
    let values: Vec<_> = (0..WIDTH).map(|channel| first + channel as f32).collect();
    Ok(Tensor::from_f32(&Device::cpu(), DType::Bf16, 1, WIDTH, &values)?)
}

#[test]
fn ops_between_start_and_wait_overlap_the_collective_in_both_passes() -> Result<()> {
    with_tape(|mut t, _, _| {
        let log = Log::default();
        let (x, dx) = Var::new(ramp(0.0)?);
        let pending = t.start(x, Logged(log.clone()))?;
        log.borrow_mut().push("other forward");
        let other_log = log.clone();
        let other = t.record(ramp(0.0)?, move |_, _| {
            other_log.borrow_mut().push("other backward");
            Ok(())
        });
        let y = t.wait(pending)?;
        t.add(y, other)?.gradient.send(ramp(5.0)?)?;
        let ctx = t.ctx;
        t.finish().backward(ctx)?;
        let want = ["start", "other forward", "wait", "start transpose", "other backward", "wait for transpose"];
        assert_eq!(*log.borrow(), want);
        assert_eq!(dx.take()?.to_f32()?, ramp(5.0)?.to_f32()?);
        Ok(())
    })
}

#[test]
fn a_collective_that_is_never_waited_for_fails_the_backward() -> Result<()> {
    with_tape(|mut t, _, _| {
        drop(t.start(Var::new(ramp(0.0)?).0, Logged(Log::default()))?);
        let ctx = t.ctx;
        assert!(matches!(t.finish().backward(ctx), Err(Error::Misuse(_))));
        Ok(())
    })
}

/// The fork stands for an adapter, such as LoRA's, that reads the input beside the projection.
#[test]
fn a_second_reader_of_a_deferred_norm_gets_the_normalized_values_and_sends_back_its_gradient() -> Result<()> {
    let run = |defers: bool| {
        with_tape(|mut t, norm, linear| {
            let (stream, dstream) = Residual::from_input(ramp(1.0)?);
            let (_, x) = t.add_norm_for(stream, norm, defers.then_some(linear))?;
            assert_eq!(matches!(x, LinearInput::Deferred(_)), defers);
            let (x, adapter) = t.fork(x.into_var(t.ctx)?)?;
            let projected = t.column_linear(x, linear)?;
            let y = t.add(projected, adapter)?;
            y.gradient.send(ramp(-8.0)?)?;
            let ctx = t.ctx;
            t.finish().backward(ctx)?;
            Ok([y.value.to_f32()?, dstream.take()?.to_f32()?])
        })
    };
    assert_eq!(run(true)?, run(false)?);
    Ok(())
}

#[test]
fn frozen_matrices_do_not_save_their_inputs() -> Result<()> {
    const TOKENS: usize = 8192;
    let dense = json!({"mlp_size": 4096});
    let sparse = json!({"moe": {"experts": 8, "top_k": 2, "size": 1024}});
    // The channels that only the MLP's weight gradients read: its input and that of `down_proj`. For experts those are
    // the router's input, and two rows of each for every token.
    for (mut sizes, channels) in [(dense, 1024 + 4096), (sparse, 1024 + 2 * (1024 + 1024))] {
        sizes["hidden_size"] = json!(1024);
        sizes["pattern"] = json!(["attention"]);
        let mut bytes_per_token = |groups| -> Result<f64> {
            let [shallow, deep] = [4, 12].map(|layers| -> Result<_> {
                sizes["layers"] = json!(layers);
                let device = Device::meta();
                let setting = Setting { groups, precision: DType::Bf16, documents: &[TOKENS], ..setting("") };
                let (mut rank, _) = setting.rank(&model(sizes.clone()), &device, &Mesh::single())?;
                let state = device.peak_memory();
                rank.pass(0..1, true).map(|()| device.peak_memory() - state)
            });
            Ok((deep? - shallow?) as f64 / (8 * TOKENS) as f64)
        };
        let frozen_mlps = |model: &Model| ParamGroups {
            frozen: model.tensors().map(|tensor| tensor.name).filter(|name| name.contains(".mlp.")).collect(),
            ..ParamGroups::default()
        };
        let saved = bytes_per_token(|_| ParamGroups::default())? - bytes_per_token(frozen_mlps)?;
        assert!((saved / f64::from(2 * channels) - 1.0).abs() < 0.1, "{saved} bytes for {channels} channels");
    }
    Ok(())
}
