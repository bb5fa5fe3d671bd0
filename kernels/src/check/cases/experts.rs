//! A layer of experts made of the ops that a model runs, and the dense MLP with the same arithmetic.

use super::{LENGTH, TOKENS, gradient_of};
use crate::check::random::Random;
use crate::gemm::Gemm;
use crate::ops::{self, Destinations, Groups, MlpActivation, Permutation, Router, Routes, Scoring};
use crate::quantize::{Element, Quantizer, Scaling};
use crate::{DType, Device, Result, Tensor, padded};

/// A SwiGLU MLP, or one for each expert.
pub(crate) struct Mlp {
    experts: usize,
    /// The gate and up projections in one matrix, and the down projection.
    weights: [Tensor; 2],
    grads: [Tensor; 2],
}

impl Mlp {
    pub fn new(random: &mut Random, experts: usize, hidden: usize, width: usize) -> Result<Self> {
        let weights = [random.weight(experts * 2 * width, hidden)?, random.weight(experts * hidden, width)?];
        Ok(Self { experts, grads: [gradient_of(&weights[0])?, gradient_of(&weights[1])?], weights })
    }

    /// Returns the output and what the backward needs. `experts` are each expert's rows, and the weight of each row.
    pub fn forward(&self, x: &Tensor, experts: Option<(&Groups, &Tensor)>) -> Result<(Tensor, [Tensor; 3])> {
        let [up, down] = &self.weights;
        let (groups, weights) = experts.unzip();
        let gemm = Gemm::forward(x, up).grouped(groups, up.height() / self.experts);
        let (z, inner) = gemm.weighted_activate(None, MlpActivation::SWIGLU, weights, None)?;
        let inner = inner.into_plain()?;
        let y = Gemm::forward(&inner, down).grouped(groups, x.width()).compute(x.dtype())?;
        Ok((y, [x.clone(), z, inner]))
    }

    /// Returns the gradients of the input, and of the rows' weights.
    pub fn backward(
        &self,
        [x, z, inner]: &[Tensor; 3],
        dy: &Tensor,
        experts: Option<(&Groups, &Tensor)>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let [up, down] = &self.weights;
        let (groups, weights) = experts.unzip();
        Gemm::weight_grad(dy, inner).grouped(groups, dy.width()).add_to(&self.grads[1])?;
        let gemm = Gemm::input_grad(dy, down).grouped(groups, dy.width());
        let (dz, dweights) = gemm.weighted_activation_grad(MlpActivation::SWIGLU, weights, None, z.clone(), None)?;
        let dz = dz.into_plain()?;
        Gemm::weight_grad(&dz, x).grouped(groups, dz.width()).add_to(&self.grads[0])?;
        Ok((Gemm::input_grad(&dz, up).grouped(groups, dz.width()).compute(x.dtype())?, dweights))
    }
}

/// A router and its experts.
pub(crate) struct Mixture {
    router: Router,
    weight: Tensor,
    dweight: Tensor,
    counts: Tensor,
    experts: Mlp,
}

/// The result of an MoE layer's forward, and the activations that its backward needs.
pub(crate) struct Mixed {
    y: Tensor,
    logits: Tensor,
    routes: Routes,
    sorted: Permutation,
    /// The weight of each row.
    weights: Tensor,
    saved: [Tensor; 3],
}

impl Mixture {
    pub fn new(random: &mut Random, [experts, top_k]: [usize; 2], hidden: usize, width: usize) -> Result<Self> {
        let router = softmax_router(experts, top_k);
        let weight = random.weight(padded(experts), hidden)?;
        let counts = Tensor::zeros(weight.device(), DType::F32, 1, experts)?;
        Ok(Self {
            router,
            counts,
            dweight: gradient_of(&weight)?,
            weight,
            experts: Mlp::new(random, experts, hidden, width)?,
        })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Mixed> {
        let logits = Gemm::forward(x, &self.weight).compute(DType::F32)?;
        let routes = self.router.forward(&logits, None)?;
        let sorted = Permutation::sort(&routes.choices, self.router.experts)?;
        // A training pass counts its choices, for the metrics.
        let load = self.router.load(&routes, &Tensor::zeros(x.device(), DType::I32, x.height(), 1)?, 1)?;
        ops::add_column_sums(&load.counts, &self.counts)?;
        let weights = sorted.permute_weights(&routes.weights)?;
        let (rows, saved) = self.experts.forward(&sorted.permute(x)?, Some((sorted.groups(), &weights)))?;
        let y = x.empty_like()?;
        sorted.unpermute(&rows, None, &y)?;
        Ok(Mixed { y, logits, routes, sorted, weights, saved })
    }

    /// Returns the input's gradient.
    pub fn backward(
        &self,
        x: &Tensor,
        Mixed { logits, routes, sorted, weights, saved, .. }: &Mixed,
        dy: &Tensor,
    ) -> Result<Tensor> {
        let dweights = routes.weights.empty_like()?;
        let dx = x.empty_like()?;
        let (drows, of_rows) = self.experts.backward(saved, &sorted.permute(dy)?, Some((sorted.groups(), weights)))?;
        sorted.unpermute(&drows, None, &dx)?;
        of_rows.map(|of_rows| sorted.unpermute_weights(&of_rows, &dweights)).transpose()?;
        let dlogits = Tensor::empty(x.device(), x.dtype(), x.height(), logits.width())?;
        self.router.backward(logits, &routes.choices, &dweights, None, &dlogits)?;
        Gemm::weight_grad(&dlogits, x).add_to(&self.dweight)?;
        Gemm::input_grad(&dlogits, &self.weight).add_to(&dx).map(|()| dx)
    }
}

fn softmax_router(experts: usize, top_k: usize) -> Router {
    Router { experts, top_k, scoring: Scoring::Softmax, groups: 1, top_groups: 1, normalize: true, scale: 1.0 }
}

pub(super) fn mixture(device: &Device) -> Result<Vec<Tensor>> {
    let mut random = Random::new(device);
    let layer = Mixture::new(&mut random, [5, 2], 144, 80)?;
    let x = random.bf16(TOKENS, 144)?;
    let mixed = layer.forward(&x)?;
    let dx = layer.backward(&x, &mixed, &random.bf16(TOKENS, 144)?)?;
    Ok([mixed.y, mixed.logits, dx, layer.dweight].into_iter().chain(layer.experts.grads).collect())
}

pub(super) fn rounded_rows(device: &Device) -> Result<Vec<Tensor>> {
    let quantizer = Quantizer { element: Element::E4M3, scaling: Scaling::Mx, seen: None };
    let x = Random::new(device).bf16(TOKENS, 48)?;
    let sorted = Permutation::of_counts(device, &[37, 0, TOKENS - 37])?;
    Ok(vec![quantizer.round_columnwise(&x.into(), Some(sorted.groups()))?])
}

/// Counts the tokens for three of four ranks, and sends them there and back in FP8.
pub(super) fn dispatch(device: &Device) -> Result<Vec<Tensor>> {
    let choices = Vec::from_iter((0..3 * TOKENS).map(|choice| (choice * choice % 11) as i32));
    let choices = Tensor::from_i32(device, &choices)?.reshape(TOKENS, 3)?;
    let ranks = Destinations::new(device, 3, (0..12).map(|expert| (expert < 9).then_some(expert / 3)))?;
    let counts = Tensor::empty(device, DType::I32, 2, 3)?;
    ranks.count(&choices, &counts.rows(0..1)?, Some(&counts.rows(1..2)?))?;
    let counts = Vec::from_iter(counts.download_i32()?.wait()?.into_iter().map(|count| count as f32));
    let rows = counts[..3].iter().sum::<f32>() as usize;
    let x = Random::new(device).bf16(TOKENS, 48)?;
    let mut results = vec![Tensor::from_f32(device, DType::F32, 2, 3, &counts)?];
    for (order, scaling) in
        [(ranks.sort(&choices, rows)?, Scaling::Mx), (ranks.sort_made_up(&choices, 500)?, Scaling::Current)]
    {
        let quantizer = Quantizer { element: Element::E4M3, scaling, seen: None };
        let arrived = quantizer.decode_rows(&order.permute(&quantizer.encode_rows(&x)?)?, x.width())?;
        let y = x.empty_like()?;
        order.unpermute(&arrived, Some(&x), &y)?;
        results.push(y);
    }
    Ok(results)
}

pub(super) fn balanced_router(device: &Device) -> Result<Vec<Tensor>> {
    let router = Router { scoring: Scoring::Sigmoid, groups: 4, top_groups: 2, ..softmax_router(48, 4) };
    let mut random = Random::new(device);
    let logits = random.f32(TOKENS, 48, |x| x)?;
    let bias = random.f32(1, 48, |x| x / 10.0)?;
    let routes = router.forward(&logits, Some(&bias))?;
    let owners = &Tensor::from_i32(device, &(1..=TOKENS).map(|token| (token / LENGTH) as i32).collect::<Vec<_>>())?;
    let load = router.load(&routes, owners, 2)?;
    let factors = &random.f32(1, 2, |x| 100.0 + x)?;
    let loss = Tensor::zeros(device, DType::F32, 1, 1)?;
    let dlogits = Tensor::empty(device, DType::Bf16, TOKENS, 48)?;
    let balance = ops::Balance { owners, counts: &load.counts, factors };
    router.add_balance_loss(&balance, &load.shares, &loss)?;
    router.backward(&logits, &routes.choices, &random.f32(TOKENS, 4, |x| x)?, Some(&balance), &dlogits)?;
    ops::update_expert_bias(&bias, &load.counts.rows(0..1)?, 0.1)?;
    Ok(vec![routes.weights, load.counts, load.shares, loss, dlogits, bias])
}
