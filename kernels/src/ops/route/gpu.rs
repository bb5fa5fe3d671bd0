//! Launches `route.cu` and `expert_bias.cu`.

use super::{Balance, Load, Router, Routes, Scoring};
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::add_column_sums;
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("route.cu");
const BIAS: Source = source!("expert_bias.cu");
/// The number of tokens for each thread block. Each token has a warp.
const BLOCK_TOKENS: usize = 4;
/// The number of tokens that one thread of `expert_load` adds up.
const RUN: usize = 128;

fn program(router: &Router) -> Program {
    let defines = [
        ("EXPERTS", router.experts),
        ("TOP_K", router.top_k),
        ("SIGMOID", (router.scoring == Scoring::Sigmoid).into()),
        ("GROUPS", router.groups),
        ("TOP_GROUPS", router.top_groups),
        ("NORMALIZE", router.normalize.into()),
        ("BLOCK_TOKENS", BLOCK_TOKENS),
        ("RUN", RUN),
    ];
    Program::new(&SOURCE, &defines)
}

fn warp_per_token(logits: &Tensor, tokens: usize) -> Grid {
    Grid::new(tokens.div_ceil(BLOCK_TOKENS), BLOCK_TOKENS * logits.device().limits().arch.warp())
}

pub(super) fn forward(router: &Router, logits: &Tensor, bias: Option<&Tensor>, routes: &Routes) -> Result<()> {
    let Routes { choices, weights, shares } = routes;
    let tokens = logits.height();
    let bias_stride = if bias.is_some_and(|bias| bias.len() > router.experts) { router.experts } else { 0 };
    let arguments = arguments![logits, bias, bias_stride, router.scale, choices, weights, shares, tokens];
    program(router).launch(logits.device(), "route", warp_per_token(logits, tokens), arguments)
}

pub(super) fn backward(
    router: &Router,
    logits: &Tensor,
    choices: &Tensor,
    dweights: &Tensor,
    balance: Option<&Balance>,
    dlogits: &Tensor,
) -> Result<()> {
    let owners = balance.map(|b| b.owners);
    let counts = balance.map(|b| b.counts);
    let factors = balance.map(|b| b.factors);
    let tokens = logits.height();
    let sequences = balance.map_or(0, Balance::sequences);
    let arguments =
        arguments![logits, choices, dweights, router.scale, owners, counts, factors, sequences, dlogits, tokens];
    program(router).launch(logits.device(), "route_backward", warp_per_token(logits, tokens), arguments)
}

pub(super) fn add_load(router: &Router, routes: &Routes, owners: &Tensor, load: &Load) -> Result<()> {
    let device = owners.device();
    let tokens = owners.len();
    let cols = load.counts.len();
    let counts = Tensor::empty(device, DType::F32, tokens.div_ceil(RUN), cols)?;
    let shares = counts.empty_like()?;
    let arguments = arguments![&routes.choices, &routes.shares, owners, tokens, &counts, &shares, cols];
    program(router).launch(device, "expert_load", Grid::covering(counts.len()), arguments)?;
    add_column_sums(&counts, &load.counts)?;
    add_column_sums(&shares, &load.shares)
}

pub(super) fn add_balance_loss(router: &Router, balance: &Balance, shares: &Tensor, total: &Tensor) -> Result<()> {
    let arguments = arguments![balance.counts, balance.factors, shares, balance.sequences(), total];
    program(router).launch(total.device(), "balance_loss", Grid::new(1, total.device().limits().arch.warp()), arguments)
}

pub(super) fn update_bias(bias: &Tensor, totals: &Tensor, rate: f32) -> Result<()> {
    let arguments = arguments![bias, totals, bias.len(), rate];
    Program::new(&BIAS, &[]).launch(bias.device(), "update_expert_bias", Grid::covering(bias.len()), arguments)
}
