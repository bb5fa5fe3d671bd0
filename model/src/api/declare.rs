//! A sublayer's parameters, and how tensor parallelism shards them.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::de::DeserializeOwned;

use super::{Error, Options, Result};
use crate::nn;
use crate::params::{self, Dim, ParamId};
use crate::spec::{CustomSpec, ModelSpec, NormKind};

/// The most channels that a [`Width`] may have, so that the element count of a matrix cannot overflow.
const MAX_WIDTH: usize = 1 << 22;

/// Declares the parameters of one layer's [`Sublayer`](super::Sublayer), for one rank.
///
/// Initialization, sharding, reductions, optimizer state and checkpoints all follow from that. Every rank must
/// declare the same ones in the same order. The ranks that hold the same shard of a parameter *sum* its gradients, so
/// each must use it for its own tokens or its own channels.
pub struct Declare<'a> {
    inner: params::Declare<'a>,
    model: &'a ModelSpec,
    options: Options,
    /// The keys of `options` that the sublayer has read.
    asked: BTreeSet<String>,
    names: Vec<String>,
}

/// The channels along one axis of a parameter or an activation, as this rank holds them.
///
/// They are stored padded with zeros to a multiple of 16, head by head. Ops keep the padding and its gradient zero.
#[derive(Clone, Copy, Debug)]
pub struct Width(Dim);

impl Width {
    /// The range of the unsharded channels that this rank holds.
    pub fn channels(self) -> Range<usize> {
        self.0.entries()
    }

    /// The number of columns in a tensor of this width, padding included. It is the same on all ranks.
    pub fn stored(self) -> usize {
        self.0.stored()
    }
}

/// How a vector is initialized. Values depend only on the seed, the name and the index, and not on the parallel layout.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Every element has this value.
    Constant(f32),
    /// Normally distributed around zero, with this standard deviation.
    Normal(f32),
}

/// A linear layer for the tape's built-in GEMMs, which run in FP8 if the run does.
#[derive(Clone, Copy)]
pub struct Linear(pub(super) nn::Linear);

/// An RMSNorm and its weight.
#[derive(Clone, Copy)]
pub struct Norm(pub(super) nn::Norm);

/// A handle to a parameter for a custom op. [`Tape::weight`](super::Tape::weight) gives its values.
#[derive(Clone, Copy, Debug)]
pub struct Parameter {
    pub(super) id: ParamId,
    /// The parameter's index among those of its sublayer.
    pub(super) index: usize,
}

impl<'a> Declare<'a> {
    pub(super) fn new(declare: &'a mut params::Declare, model: &'a ModelSpec, spec: &CustomSpec) -> Self {
        Self {
            inner: declare.with_std(model.init_std),
            model,
            options: Options::new(&spec.key(), spec.options.clone()),
            asked: BTreeSet::new(),
            names: Vec::new(),
        }
    }

    /// Returns the names of the declared parameters, in order. It refuses an option of `spec` that was never read.
    pub(super) fn finish(self, spec: &CustomSpec) -> crate::Result<Vec<String>> {
        let Some((key, value)) = spec.options.iter().find(|(key, _)| !self.asked.contains(*key)) else {
            return Ok(self.names);
        };
        let known = Vec::from_iter(self.asked);
        Err(crate::Error::refused(format!(
            "{}.{key} = {value}: unknown key; this sublayer reads {known:?}",
            spec.key()
        )))
    }

    /// A key of the sublayer's table, `[model.custom.NAME]`, as [`Options::get`] reads it. Checkpoints keep that table.
    ///
    /// A key that is never asked for is refused as unknown.
    pub fn option<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.asked.extend(key.split('.').next().map(String::from));
        self.options.get(key)
    }

    /// The hidden size: the width of the residual stream, which is not sharded.
    pub fn hidden(&self) -> Width {
        Width(Dim::padded(self.model.hidden_size))
    }

    /// A width of `channels` that every tensor-parallel rank holds whole.
    pub fn whole(&self, channels: usize) -> Result<Width> {
        self.check_size(channels).map(|()| Width(Dim::padded(channels)))
    }

    /// This tensor-parallel rank's shard of `channels`. The number of ranks need not divide them.
    pub fn cut(&self, channels: usize) -> Result<Width> {
        self.check_size(channels)?;
        self.check_cut(channels >= self.inner.tp.of, format!("has only {channels} channels to cut"))?;
        Ok(Width(Dim::part(channels, self.inner.tp)))
    }

    /// This tensor-parallel rank's equal share of `heads`, each of which has `channels`.
    pub fn cut_heads(&self, heads: usize, channels: usize) -> Result<Width> {
        self.check_size(heads.saturating_mul(channels))?;
        self.check_cut(heads.is_multiple_of(self.inner.tp.of), format!("has {heads} heads to share equally"))?;
        Ok(Width(Dim::heads(heads, channels).cut(self.inner.tp)))
    }

    /// Sets the standard deviation that initializes the matrices declared from here on. The default is
    /// `model.init_std`.
    pub fn set_init_std(&mut self, deviation: f64) {
        self.inner.std = deviation;
    }

    /// Declares `NAME.weight`, from `input` to `output`, and `NAME.bias` if asked. At most one width may be sharded.
    pub fn linear(&mut self, name: &str, input: Width, output: Width, bias: bool) -> Result<Linear> {
        self.claim_matrix(name, input, output)?;
        bias.then(|| self.claim(format!("{name}.bias"))).transpose()?;
        Ok(Linear(nn::Linear::new(&mut self.inner, &[(name, output.0)], input.0, bias)))
    }

    /// Declares `NAME.weight` for an RMSNorm over each group of `channels`: a whole width, or a head.
    pub fn norm(&mut self, name: &str, channels: usize) -> Result<Norm> {
        let span = self.whole(channels)?.0;
        self.claim(format!("{name}.weight"))?;
        Ok(Norm(nn::Norm::new(&mut self.inner, name, NormKind::Rms, span, self.model.norm_eps)))
    }

    /// Declares the matrix `NAME.weight`, in the activations' dtype, with weight decay. At most one width may be
    /// sharded.
    pub fn matrix(&mut self, name: &str, rows: Width, columns: Width) -> Result<Parameter> {
        let index = self.claim_matrix(name, rows, columns)?;
        Ok(Parameter { id: self.inner.matrix(&[(name, rows.0)], columns.0), index })
    }

    /// Declares the vector `NAME`: one row of f32, without weight decay.
    pub fn vector(&mut self, name: &str, width: Width, init: Init) -> Result<Parameter> {
        let index = self.claim(name.into())?;
        let (Init::Constant(value) | Init::Normal(value)) = init;
        self.check_start(name, value.into())?;
        let init = match init {
            Init::Constant(value) => params::Init::Constant(value),
            Init::Normal(deviation) => params::Init::Normal(deviation),
        };
        Ok(Parameter { id: self.inner.vector(name, width.0, init), index })
    }

    fn check_size(&self, channels: usize) -> Result<()> {
        if (1..=MAX_WIDTH).contains(&channels) {
            return Ok(());
        }
        Err(Error::refused(format!("{}: it asks for {channels} channels; use 1 to {MAX_WIDTH}", self.options.key())))
    }

    fn check_start(&self, name: &str, value: f64) -> Result<()> {
        let refusal =
            || Error::refused(format!("{}: {name:?} starts from {value}; use a finite number", self.options.key()));
        value.is_finite().then_some(()).ok_or_else(refusal)
    }

    fn check_cut(&self, fits: bool, problem: String) -> Result<()> {
        let refusal = || Error::refused(format!("parallel.tp = {}: the sublayer {problem}", self.inner.tp.of));
        fits.then_some(()).ok_or_else(refusal)
    }

    fn claim_matrix(&mut self, name: &str, a: Width, b: Width) -> Result<usize> {
        if a.0.pieces() > 1 && b.0.pieces() > 1 {
            return Err(Error::refused(format!(
                "{}: both widths of {name:?} are cut; keep one whole",
                self.options.key()
            )));
        }
        self.check_start(name, self.inner.std)?;
        self.claim(format!("{name}.weight"))
    }

    /// Reserves a parameter's `name`, and returns its index.
    fn claim(&mut self, name: String) -> Result<usize> {
        if self.names.contains(&name) {
            return Err(Error::refused(format!("{}: it declares {name:?} twice; rename one", self.options.key())));
        }
        self.names.push(name);
        Ok(self.names.len() - 1)
    }
}
