//! A sublayer's parameters, and how tensor parallelism cuts them.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::de::DeserializeOwned;

use super::watched::Watched;
use super::{Error, Options, Result, Sublayer, bridge};
use crate::nn;
use crate::params::{self, Dim, ParamId};
use crate::spec::{CustomSpec, ModelSpec, NormKind};

/// The most channels of a [`Width`]. Within it no product of sizes overflows.
const MAX_WIDTH: usize = 1 << 22;

/// Declares the parameters of one layer's [`Sublayer`], for one rank.
///
/// Their starting values, sharding, reductions, optimizer state and checkpoints all follow from that. Every rank must
/// declare the same ones in the same order. The ranks that hold the same piece of a parameter *sum* its gradients, so
/// each must use it for its own tokens or its own channels.
pub struct Declare<'a> {
    inner: params::Declare<'a>,
    model: &'a ModelSpec,
    options: Options,
    asked: BTreeSet<String>,
    names: Vec<String>,
}

/// The channels along one axis of a parameter or an activation, as this rank holds them.
///
/// They are stored padded with zeros to a multiple of 16, head by head. Ops keep the padding and its gradient zero.
#[derive(Clone, Copy, Debug)]
pub struct Width(Dim);

impl Width {
    /// Which of the whole model's channels these are.
    pub fn channels(self) -> Range<usize> {
        self.0.entries()
    }

    /// The columns of a tensor of this width, padding included. All ranks have as many.
    pub fn stored(self) -> usize {
        self.0.stored()
    }
}

/// How a vector starts. Values depend on the seed, the name and the index, so every layout starts alike.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// All this value.
    Constant(f32),
    /// Normal around zero, with this deviation.
    Normal(f32),
}

/// A matrix for the tape's own products, which are in eight bits if the run is.
#[derive(Clone, Copy)]
pub struct Linear(pub(super) nn::Linear);

/// The gain of an RMS norm.
#[derive(Clone, Copy)]
pub struct Norm(pub(super) nn::Norm);

/// A parameter for an op of one's own. It names the weights, and holds none.
#[derive(Clone, Copy, Debug)]
pub struct Parameter {
    pub(super) id: ParamId,
    /// Among its sublayer's.
    pub(super) index: usize,
}

impl Declare<'_> {
    /// ZigzagLayout the program's code for `spec`.
    pub(crate) fn build(
        declare: &mut params::Declare,
        model: &ModelSpec,
        spec: &CustomSpec,
    ) -> crate::Result<Box<dyn Sublayer>> {
        let code = spec.code.as_ref().ok_or_else(|| {
            let way_out = "open it with the program that registers that sublayer, such as the one that trained it";
            crate::Error::refused(format!(
                "the model has the sublayer {:?}, which this program lacks; {way_out}",
                spec.name
            ))
        })?;
        let (inner, options) = (declare.with_std(model.init_std), bridge::options(&spec.key(), spec.options.clone()));
        let mut declare = Declare { inner, model, options, asked: BTreeSet::new(), names: Vec::new() };
        let sublayer = (code.value)(&mut declare).map_err(bridge::cause)?;
        match spec.options.iter().find(|(key, _)| !declare.asked.contains(*key)) {
            Some((key, value)) => Err(crate::Error::refused(format!(
                "{}.{key} = {value}: unknown key; this sublayer reads {:?}",
                spec.key(),
                Vec::from_iter(declare.asked)
            ))),
            None => {
                Ok(Box::new(Watched { name: spec.name.as_str().into(), sublayer, parameters: declare.names.into() }))
            }
        }
    }

    /// A key of the sublayer's table, `[model.custom.NAME]`, as [`Options::get`] reads it. Checkpoints keep that table.
    ///
    /// A key that is never asked for is refused as unknown.
    pub fn option<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.asked.extend(key.split('.').next().map(String::from));
        self.options.get(key)
    }

    /// The width of the stream, which every rank has whole.
    pub fn hidden(&self) -> Width {
        Width(Dim::padded(self.model.hidden_size))
    }

    /// So many channels, which every rank has.
    pub fn whole(&self, channels: usize) -> Result<Width> {
        self.check_size(channels).map(|()| Width(Dim::padded(channels)))
    }

    /// This tensor-parallel rank's part of so many channels. The ranks need not divide them.
    pub fn cut(&self, channels: usize) -> Result<Width> {
        self.check_size(channels)?;
        self.check_cut(channels >= self.inner.tp.of, format!("has only {channels} channels to cut"))?;
        Ok(Width(Dim::part(channels, self.inner.tp)))
    }

    /// Its equal share of so many `heads`, each of `channels`.
    pub fn cut_heads(&self, heads: usize, channels: usize) -> Result<Width> {
        self.check_size(heads.saturating_mul(channels))?;
        self.check_cut(heads.is_multiple_of(self.inner.tp.of), format!("has {heads} heads to share equally"))?;
        Ok(Width(Dim::heads(heads, channels).cut(self.inner.tp)))
    }

    /// Sets the deviation with which the matrices declared from now on start. It is `model.init_std` at first.
    pub fn set_init_std(&mut self, deviation: f64) {
        self.inner.std = deviation;
    }

    /// The matrix `NAME.weight`, from `input` to `output`, with `NAME.bias` if asked for. At most one width is cut.
    pub fn linear(&mut self, name: &str, input: Width, output: Width, bias: bool) -> Result<Linear> {
        self.claim_matrix(name, input, output)?;
        bias.then(|| self.claim(format!("{name}.bias"))).transpose()?;
        Ok(Linear(nn::Linear::new(&mut self.inner, &[(name, output.0)], input.0, bias)))
    }

    /// The gain `NAME.weight` of a norm over each stretch of so many `channels`: a whole width, or a head.
    pub fn norm(&mut self, name: &str, channels: usize) -> Result<Norm> {
        let span = self.whole(channels)?.0;
        self.claim(format!("{name}.weight"))?;
        Ok(Norm(nn::Norm::new(&mut self.inner, name, NormKind::Rms, span, self.model.norm_eps)))
    }

    /// The matrix `NAME.weight`, in the activations' dtype and with weight decay. At most one width is cut.
    pub fn matrix(&mut self, name: &str, rows: Width, columns: Width) -> Result<Parameter> {
        let index = self.claim_matrix(name, rows, columns)?;
        Ok(Parameter { id: self.inner.matrix(&[(name, rows.0)], columns.0), index })
    }

    /// The vector `NAME`: one row of f32, without weight decay.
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
        Err(Error::refused(format!("{}: it asks for {channels} channels; use 1 to {MAX_WIDTH}", self.options.key)))
    }

    fn check_start(&self, name: &str, value: f64) -> Result<()> {
        let refusal =
            || Error::refused(format!("{}: {name:?} starts from {value}; use a finite number", self.options.key));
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
                self.options.key
            )));
        }
        self.check_start(name, self.inner.std)?;
        self.claim(format!("{name}.weight"))
    }

    /// Returns its place among the names.
    fn claim(&mut self, name: String) -> Result<usize> {
        if self.names.contains(&name) {
            return Err(Error::refused(format!("{}: it declares {name:?} twice; rename one", self.options.key)));
        }
        self.names.push(name);
        Ok(self.names.len() - 1)
    }
}
