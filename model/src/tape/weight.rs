//! A weight matrix and its three products, each partly in eight bits and partly in the run's own type.

use primus_rt_kernels::ops::{self, Element, Operand, Quantiser, Scaling, Source};
use primus_rt_kernels::{DType, Tensor};

use crate::error::Result;
use crate::options::Fp8;
use crate::params::{AmaxId, Axis, Declare, ParamId, Parts, Reading, Shards};

/// Its quantised rows come first. It has at least one of the two kinds.
#[derive(Clone, Copy)]
pub(crate) struct Weight {
    quantised: Option<Quantised>,
    plain: Option<ParamId>,
}

#[derive(Clone, Copy)]
pub(super) struct Quantised {
    matrix: ParamId,
    pub mode: Fp8,
    /// Present if scales come from earlier steps.
    pub input: Option<AmaxId>,
    pub gradient: Option<AmaxId>,
}

/// An input, a weight or an output's gradient, as each kind of rows reads it.
#[derive(Clone)]
pub(super) struct Operands {
    quantised: Option<Operand>,
    plain: Option<Tensor>,
}

impl Weight {
    /// The last `gates` of the `outputs` are never quantised.
    pub fn new(declare: &mut Declare, outputs: Parts, gates: usize, input: Axis) -> Self {
        let (first, rest) = outputs.split_at(if declare.fp8.is_some() { outputs.len() - gates } else { 0 });
        let quantised = declare.fp8.zip(first.first()).map(|(mode, &(name, _))| {
            let matrix = declare.quantised_matrix(first, input);
            Quantised::new(declare, name, matrix, mode)
        });
        Self { quantised, plain: (!rest.is_empty()).then(|| declare.matrix(rest, input)) }
    }

    /// A use, under `name`, of a matrix that is declared already, and that ranks gather as it is. Its output's gradient is
    /// [bounded](Self::bounded_gradient).
    pub fn sharing(declare: &mut Declare, name: &str, matrix: ParamId) -> Self {
        let quantised = declare.fp8.map(|mode| Quantised::without_gradient(declare, name, matrix, mode));
        Self { quantised, plain: quantised.is_none().then_some(matrix) }
    }

    pub(super) fn mode(self) -> Option<Fp8> {
        self.quantised.map(|quantised| quantised.mode)
    }

    /// The stored width of an input.
    pub(super) fn inputs(self) -> usize {
        self.quantised.map(|part| part.matrix).or(self.plain).map_or(0, |matrix| matrix.shape()[1])
    }

    /// Whether its products read only quantised factors, so that those need never be stored as they are.
    pub(super) fn takes_produced(self) -> bool {
        self.plain.is_none()
    }

    /// The whole matrix, if none of it is quantised.
    pub(super) fn all_plain(self) -> Option<ParamId> {
        self.plain.filter(|_| self.quantised.is_none())
    }

    pub(super) fn matrix(self, shards: &Shards, reading: Reading) -> Result<Operands> {
        let quantised = self.quantised.map(|Quantised { matrix, mode, .. }| shards.operand(matrix, mode, reading));
        Ok(Operands { quantised: quantised.transpose()?, plain: shards.optional_weight(self.plain)? })
    }

    pub(super) fn input(self, shards: &Shards, x: Tensor, training: bool) -> Result<Operands> {
        Ok(Operands { plain: self.plain.map(|_| x.clone()), ..self.produced_input(shards, x.into(), training)? })
    }

    pub(super) fn output_gradient(self, shards: &Shards, dy: Tensor) -> Result<Operands> {
        let [first, rest] = self.split(&dy)?;
        Ok(Operands { plain: self.plain.map(|_| rest), ..self.produced_gradient(shards, first.into())? })
    }

    /// For the quantised rows alone.
    pub(super) fn produced_input(self, shards: &Shards, x: Source, training: bool) -> Result<Operands> {
        let quantiser = self.quantised.map(|part| part.quantiser(shards, part.input, training)).transpose()?;
        Ok(Operands::quantised(x, quantiser))
    }

    /// For the quantised rows alone.
    pub(super) fn produced_gradient(self, shards: &Shards, dy: Source) -> Result<Operands> {
        let quantiser = self.quantised.map(|part| part.quantiser(shards, part.gradient, true)).transpose()?;
        Operands::quantised(dy, quantiser).written_if_free()
    }

    /// The same for a gradient that never exceeds the one f32 in `bound`, and so needs no history.
    pub(super) fn bounded_gradient(self, dy: Source, bound: &Tensor) -> Result<Operands> {
        let quantiser = self.mode().map(|mode| match mode {
            Fp8::PerTensor => {
                Quantiser { element: Element::E5M2, scaling: Scaling::Expected(bound.clone()), seen: None }
            }
            Fp8::PerBlock => mode.quantiser(),
        });
        Operands::quantised(dy, quantiser).written_if_free()
    }

    /// `x matrixᵀ`, of this `dtype`.
    pub(super) fn forward(self, shards: &Shards, x: &Operands, matrix: &Operands, dtype: DType) -> Result<Tensor> {
        let y = Tensor::empty(shards.device(), dtype, x.height(), matrix.height_of_both())?;
        let [first, rest] = self.split(&y)?;
        if let (Some(x), Some(matrix)) = (&x.quantised, &matrix.quantised) {
            ops::quantised_linear(x, matrix, &first)?;
        }
        if let (Some(x), Some(matrix)) = (&x.plain, &matrix.plain) {
            ops::linear_into(x, matrix, &rest)?;
        }
        Ok(y)
    }

    /// Sets `dx = dy matrix`.
    pub(super) fn input_grad(self, dy: &Operands, matrix: &Operands, dx: &Tensor) -> Result<()> {
        if let (Some(dy), Some(matrix)) = (&dy.quantised, &matrix.quantised) {
            ops::quantised_input_grad(dy, matrix, dx)?;
        }
        let (Some(dy), Some(matrix)) = (&dy.plain, &matrix.plain) else { return Ok(()) };
        let product = if self.quantised.is_some() { ops::add_linear_input_grad } else { ops::linear_input_grad };
        Ok(product(dy, matrix, dx)?)
    }

    /// Adds `dyᵀ x` to the gradient.
    pub(super) fn weight_grad(self, shards: &Shards, dy: &Operands, x: &Operands) -> Result<()> {
        if let (Some(part), Some(dy), Some(x)) = (self.quantised, &dy.quantised, &x.quantised) {
            ops::quantised_weight_grad(dy, x, &shards.gradient(part.matrix)?)?;
        }
        if let (Some(part), Some(dy), Some(x)) = (self.plain, &dy.plain, &x.plain) {
            ops::linear_weight_grad(dy, x, &shards.gradient(part)?)?;
        }
        Ok(())
    }

    /// The columns of an output that come from each kind of rows.
    fn split(self, y: &Tensor) -> Result<[Tensor; 2]> {
        let edge = self.quantised.map_or(0, |part| part.matrix.shape()[0]);
        Ok([y.columns(0..edge)?, y.columns(edge..y.width())?])
    }
}

impl Quantised {
    pub fn new(declare: &mut Declare, name: &str, matrix: ParamId, mode: Fp8) -> Self {
        let tracked = Self::without_gradient(declare, name, matrix, mode);
        Self {
            gradient: tracked.input.map(|_| declare.amax(&format!("{name}.output_gradient"), Element::E5M2)),
            ..tracked
        }
    }

    fn without_gradient(declare: &mut Declare, name: &str, matrix: ParamId, mode: Fp8) -> Self {
        let input = (mode == Fp8::PerTensor).then(|| declare.amax(&format!("{name}.input"), Element::E4M3));
        Self { matrix, mode, input, gradient: None }
    }

    pub fn quantiser(self, shards: &Shards, amax: Option<AmaxId>, training: bool) -> Result<Quantiser> {
        amax.map_or_else(|| Ok(self.mode.quantiser()), |amax| shards.quantiser(amax, training))
    }
}

impl Operands {
    fn quantised(x: Source, quantiser: Option<Quantiser>) -> Self {
        Self { quantised: quantiser.map(|quantiser| Operand::new(x, quantiser)), plain: None }
    }

    /// Whether, once written, it holds nothing but bytes.
    pub fn is_compact(&self) -> bool {
        self.plain.is_none() && self.quantised.as_ref().is_some_and(Operand::is_compact)
    }

    /// Quantises for both of its products now.
    pub fn written(self) -> Result<Self> {
        Ok(Self { quantised: self.quantised.map(Operand::written).transpose()?, ..self })
    }

    /// Copies that would take more memory together are made one at a time instead, by the products that read them.
    pub fn written_if_free(self) -> Result<Self> {
        Ok(Self { quantised: self.quantised.map(Operand::written_if_free).transpose()?, ..self })
    }

    pub fn for_weight_grad(self) -> Self {
        Self { quantised: self.quantised.map(Operand::for_weight_grad), ..self }
    }

    fn heights(&self) -> [usize; 2] {
        [self.quantised.as_ref().map_or(0, |part| part.shape()[0]), self.plain.as_ref().map_or(0, Tensor::height)]
    }

    pub fn height(&self) -> usize {
        self.heights().into_iter().fold(0, usize::max)
    }

    fn height_of_both(&self) -> usize {
        self.heights().into_iter().sum()
    }
}
