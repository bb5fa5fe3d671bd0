//! A weight matrix and its three products, each partly in eight bits and partly in the run's own type.

use primus_rt_kernels::ops::{self, Element, Operand, Quantizer, Scaling, Source};
use primus_rt_kernels::{DType, Tensor};

use crate::error::Result;
use crate::options::Fp8Recipe;
use crate::params::{AmaxId, Declare, Dim, ParamId, Parts};
use crate::zero::{ShardedParams, WeightUse};

/// Its quantized rows come first. It has at least one of the two kinds.
#[derive(Clone, Copy)]
pub(crate) struct Weight {
    quantized: Option<Quantized>,
    plain: Option<ParamId>,
}

#[derive(Clone, Copy)]
pub(crate) struct Quantized {
    matrix: ParamId,
    pub mode: Fp8Recipe,
    /// Present if scales come from earlier steps.
    pub input: Option<AmaxId>,
    pub gradient: Option<AmaxId>,
}

/// An input, a weight or an output's gradient, as each kind of rows reads it.
#[derive(Clone)]
pub(crate) struct Operands {
    quantized: Option<Operand>,
    plain: Option<Tensor>,
}

impl Weight {
    /// The last `gates` of the `outputs` are never quantized.
    pub fn new(declare: &mut Declare, outputs: Parts, gates: usize, input: Dim) -> Self {
        let (first, rest) = outputs.split_at(if declare.fp8.is_some() { outputs.len() - gates } else { 0 });
        let quantized = declare.fp8.zip(first.first()).map(|(mode, &(name, _))| {
            let matrix = declare.quantized_matrix(first, input);
            Quantized::new(declare, name, matrix, mode)
        });
        Self { quantized, plain: (!rest.is_empty()).then(|| declare.matrix(rest, input)) }
    }

    /// A use, under `name`, of a matrix that is declared already, and that ranks gather as it is. Its output's gradient is
    /// [bounded](Self::bounded_gradient).
    pub fn sharing(declare: &mut Declare, name: &str, matrix: ParamId) -> Self {
        let quantized = declare.fp8.map(|mode| Quantized::without_gradient(declare, name, matrix, mode));
        Self { quantized, plain: quantized.is_none().then_some(matrix) }
    }

    pub(crate) fn mode(self) -> Option<Fp8Recipe> {
        self.quantized.map(|quantized| quantized.mode)
    }

    /// The stored width of an input.
    pub(crate) fn inputs(self) -> usize {
        self.quantized.map(|part| part.matrix).or(self.plain).map_or(0, |matrix| matrix.shape()[1])
    }

    /// Whether its products read only quantized factors, so that those need never be stored as they are.
    pub(crate) fn takes_produced(self) -> bool {
        self.plain.is_none()
    }

    /// The whole matrix, if none of it is quantized.
    pub(crate) fn all_plain(self) -> Option<ParamId> {
        self.plain.filter(|_| self.quantized.is_none())
    }

    pub(crate) fn matrix(self, shards: &ShardedParams, reading: WeightUse) -> Result<Operands> {
        let quantized = self.quantized.map(|Quantized { matrix, mode, .. }| shards.operand(matrix, mode, reading));
        Ok(Operands { quantized: quantized.transpose()?, plain: shards.optional_weight(self.plain)? })
    }

    pub(crate) fn input(self, shards: &ShardedParams, x: Tensor, training: bool) -> Result<Operands> {
        Ok(Operands { plain: self.plain.map(|_| x.clone()), ..self.produced_input(shards, x.into(), training)? })
    }

    pub(crate) fn output_gradient(self, shards: &ShardedParams, dy: Tensor) -> Result<Operands> {
        let [first, rest] = self.split(&dy)?;
        Ok(Operands { plain: self.plain.map(|_| rest), ..self.produced_gradient(shards, first.into())? })
    }

    /// For the quantized rows alone.
    pub(crate) fn produced_input(self, shards: &ShardedParams, x: Source, training: bool) -> Result<Operands> {
        let quantizer = self.quantized.map(|part| part.quantizer(shards, part.input, training)).transpose()?;
        Ok(Operands::quantized(x, quantizer))
    }

    /// For the quantized rows alone.
    pub(crate) fn produced_gradient(self, shards: &ShardedParams, dy: Source) -> Result<Operands> {
        let quantizer = self.quantized.map(|part| part.quantizer(shards, part.gradient, true)).transpose()?;
        Operands::quantized(dy, quantizer).written_if_free()
    }

    /// The same for a gradient that never exceeds the one f32 in `bound`, and so needs no history.
    pub(crate) fn bounded_gradient(self, dy: Source, bound: &Tensor) -> Result<Operands> {
        let quantizer = self.mode().map(|mode| match mode {
            Fp8Recipe::Delayed => {
                Quantizer { element: Element::E5M2, scaling: Scaling::Expected(bound.clone()), seen: None }
            }
            Fp8Recipe::Mx => mode.quantizer(),
        });
        Operands::quantized(dy, quantizer).written_if_free()
    }

    /// `x matrixᵀ`, of this `dtype`.
    pub(crate) fn forward(
        self,
        shards: &ShardedParams,
        x: &Operands,
        matrix: &Operands,
        dtype: DType,
    ) -> Result<Tensor> {
        let y = Tensor::empty(shards.device(), dtype, x.height(), matrix.height_of_both())?;
        let [first, rest] = self.split(&y)?;
        if let (Some(x), Some(matrix)) = (&x.quantized, &matrix.quantized) {
            ops::quantized_linear(x, matrix, &first)?;
        }
        if let (Some(x), Some(matrix)) = (&x.plain, &matrix.plain) {
            ops::linear_into(x, matrix, &rest)?;
        }
        Ok(y)
    }

    /// Sets `dx = dy matrix`.
    pub(crate) fn input_grad(self, dy: &Operands, matrix: &Operands, dx: &Tensor) -> Result<()> {
        if let (Some(dy), Some(matrix)) = (&dy.quantized, &matrix.quantized) {
            ops::quantized_input_grad(dy, matrix, dx)?;
        }
        let (Some(dy), Some(matrix)) = (&dy.plain, &matrix.plain) else { return Ok(()) };
        let product = if self.quantized.is_some() { ops::add_linear_input_grad } else { ops::linear_input_grad };
        Ok(product(dy, matrix, dx)?)
    }

    /// Adds `dyᵀ x` to the gradient.
    pub(crate) fn weight_grad(self, shards: &ShardedParams, dy: &Operands, x: &Operands) -> Result<()> {
        if let (Some(part), Some(dy), Some(x)) = (self.quantized, &dy.quantized, &x.quantized) {
            ops::quantized_weight_grad(dy, x, &shards.gradient(part.matrix)?)?;
        }
        if let (Some(part), Some(dy), Some(x)) = (self.plain, &dy.plain, &x.plain) {
            ops::linear_weight_grad(dy, x, &shards.gradient(part)?)?;
        }
        Ok(())
    }

    /// The columns of an output that come from each kind of rows.
    fn split(self, y: &Tensor) -> Result<[Tensor; 2]> {
        let edge = self.quantized.map_or(0, |part| part.matrix.shape()[0]);
        Ok([y.columns(0..edge)?, y.columns(edge..y.width())?])
    }
}

impl Quantized {
    pub fn new(declare: &mut Declare, name: &str, matrix: ParamId, mode: Fp8Recipe) -> Self {
        let tracked = Self::without_gradient(declare, name, matrix, mode);
        Self {
            gradient: tracked.input.map(|_| declare.amax(&format!("{name}.output_gradient"), Element::E5M2)),
            ..tracked
        }
    }

    fn without_gradient(declare: &mut Declare, name: &str, matrix: ParamId, mode: Fp8Recipe) -> Self {
        let input = (mode == Fp8Recipe::Delayed).then(|| declare.amax(&format!("{name}.input"), Element::E4M3));
        Self { matrix, mode, input, gradient: None }
    }

    pub fn quantizer(self, shards: &ShardedParams, amax: Option<AmaxId>, training: bool) -> Result<Quantizer> {
        amax.map_or_else(|| Ok(self.mode.quantizer()), |amax| shards.quantizer(amax, training))
    }
}

impl Operands {
    fn quantized(x: Source, quantizer: Option<Quantizer>) -> Self {
        Self { quantized: quantizer.map(|quantizer| Operand::new(x, quantizer)), plain: None }
    }

    /// Whether, once written, it holds nothing but bytes.
    pub fn is_compact(&self) -> bool {
        self.plain.is_none() && self.quantized.as_ref().is_some_and(Operand::is_compact)
    }

    /// Quantizes for both of its products now.
    pub fn written(self) -> Result<Self> {
        Ok(Self { quantized: self.quantized.map(Operand::written).transpose()?, ..self })
    }

    /// Copies that would take more memory together are made one at a time instead, by the products that read them.
    pub fn written_if_free(self) -> Result<Self> {
        Ok(Self { quantized: self.quantized.map(Operand::written_if_free).transpose()?, ..self })
    }

    pub fn for_weight_grad(self) -> Self {
        Self { quantized: self.quantized.map(Operand::for_weight_grad), ..self }
    }

    fn heights(&self) -> [usize; 2] {
        [self.quantized.as_ref().map_or(0, |part| part.shape()[0]), self.plain.as_ref().map_or(0, Tensor::height)]
    }

    pub fn height(&self) -> usize {
        self.heights().into_iter().fold(0, usize::max)
    }

    fn height_of_both(&self) -> usize {
        self.heights().into_iter().sum()
    }
}
