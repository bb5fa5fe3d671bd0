//! How a layer declares its parameters.

use primus_rt_kernels::padded;
use primus_rt_kernels::quantize::Element;

use super::{
    Adapters, AmaxDecl, AmaxId, BufferKey, BufferLayout, DOWN, Dim, Init, Kind, ParamId, ParamLayout, Parameter,
    RouterDecl, RouterId, UP, WEIGHT,
};
use crate::options::Fp8Recipe;
use crate::partition::Partition;

impl ParamLayout {
    /// Starts the next unit. Its matrices and filters are initialized from a normal with the deviation `init_std`.
    pub fn unit(&mut self, init_std: f64) -> Declare<'_> {
        self.units.push(Default::default());
        Declare {
            tp: self.tp,
            ep: self.ep,
            fp8: None,
            std: init_std,
            has_projections: false,
            unit: self.units.len() - 1,
            prefix: String::new(),
            layout: self,
        }
    }
}

/// Declares parameters of one unit (the embedding, a layer or the LM head), under one prefix of their names.
pub(crate) struct Declare<'a> {
    /// The tensor-parallel rank whose pieces are declared. A parameter with no dimension split by it is replicated.
    pub tp: Partition,
    /// The expert-parallel rank whose experts are declared.
    pub ep: Partition,
    /// How the GEMMs of the unit's linear layers are quantized, if they are.
    pub fp8: Option<Fp8Recipe>,
    /// The standard deviation of the initial matrices and filters.
    pub std: f64,
    /// Whether the matrices are projections inside a layer, unlike an embedding's, a head's or a router's.
    pub has_projections: bool,
    layout: &'a mut ParamLayout,
    unit: usize,
    prefix: String,
}

/// The name and the output dimension of each module in a stack, such as `q_proj`, `k_proj` and `v_proj`.
pub(crate) type Parts<'a> = &'a [(&'a str, Dim)];

/// The factors of the LoRA adapters of one stack of projections.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AdapterIds {
    /// Each adapter's A, stacked.
    pub down: ParamId,
    /// Each projection's B, in that projection's rows and in the columns of its A. All else is zero.
    pub up: ParamId,
    pub scale: f32,
}

impl Declare<'_> {
    /// Names declared through the result start with `name` and a dot.
    pub fn within(&mut self, name: &str) -> Declare<'_> {
        Declare { prefix: format!("{}{name}.", self.prefix), ..self.with_std(self.std) }
    }

    /// Matrices and filters declared through the result are initialized with this standard deviation.
    pub fn with_std(&mut self, std: f64) -> Declare<'_> {
        Declare { std, prefix: self.prefix.clone(), layout: self.layout, ..*self }
    }

    /// Declares each part's `weight` `[rows, columns]`, stacked so that one GEMM gives all their outputs side by side.
    pub fn matrix(&mut self, parts: Parts, columns: Dim) -> ParamId {
        self.weights(Kind::Matrix, parts, columns, &[columns.whole()])
    }

    /// Declares the `weight` of a router: a [matrix](Self::matrix) that is no projection.
    pub fn router_matrix(&mut self, name: &str, experts: Dim, columns: Dim) -> ParamId {
        Declare { has_projections: false, ..self.with_std(self.std) }.matrix(&[(name, experts)], columns)
    }

    /// Declares a stacked [matrix](Self::matrix) that only FP8 GEMMs read.
    pub fn quantized_matrix(&mut self, parts: Parts, columns: Dim) -> ParamId {
        let id = self.weights(Kind::Quantized, parts, columns, &[columns.whole()]);
        self.buffer(id.buffer).quantized.push(id);
        id
    }

    /// Declares the stacked matrices of routed experts, for a grouped GEMM. It is in FP8 if the unit's other GEMMs are.
    pub fn experts(&mut self, parts: Parts, columns: Dim) -> ParamId {
        let id = self.weights(Kind::Experts, parts, columns, &[columns.whole()]);
        if self.fp8.is_some() {
            self.buffer(id.buffer).quantized.push(id);
        }
        id
    }

    /// Notes that the `parts` are linear layers, and declares the LoRA adapters of those that have one.
    pub fn adapter(&mut self, parts: Parts, columns: Dim) -> Option<AdapterIds> {
        let modules = Vec::from_iter(parts.iter().map(|(name, _)| format!("{}{name}", self.prefix)));
        self.layout.adaptable.extend(modules.iter().cloned());
        let adapters = self.layout.groups.adapters.as_ref()?;
        let rank = adapters.rank;
        let scale = adapters.scale();
        let owner_of = |module| modules.iter().position(|other| adapters.modules.get(module) == Some(other));
        let owner_of_part = Vec::from_iter(modules.iter().map(owner_of));
        let owners = Vec::from_iter((0..parts.len()).filter(|&part| owner_of_part[part] == Some(part)));
        if owners.is_empty() {
            return None;
        }
        let ranks = owners.len() * padded(rank);
        let factor = |part: usize, ending: &str, rows, columns: Dim| {
            let name = format!("{}{}", parts[part].0, ending.trim_end_matches(WEIGHT));
            let factor = self.stack(Kind::Matrix, &[(&name, rows)], columns, &[columns.whole()]).remove(0);
            Parameter { init: Adapters::init(&factor.name, &factor.shape).unwrap_or(factor.init), ..factor }
        };
        let downs = owners.iter().map(|&owner| factor(owner, DOWN, Dim::padded(rank), columns)).collect();
        let mut ups = Vec::new();
        let mut rows = 0;
        for (part, owner) in owner_of_part.into_iter().enumerate() {
            if let Some(index) = owners.iter().position(|&other| Some(other) == owner) {
                let up = factor(part, UP, parts[part].1, Dim::block(rank, index * padded(rank), ranks));
                ups.push(Parameter { offset: rows * ranks, ..up });
            }
            rows += parts[part].1.stored();
        }
        let down = self.append(Kind::Matrix, downs, [ranks, columns.stored()]);
        Some(AdapterIds { down, up: self.place(Kind::Matrix, ups, [rows, ranks]), scale })
    }

    /// If only some `parts` of a [matrix](Self::matrix) train, declares it as two: the whole stack with zeros for those
    /// parts, which is frozen, and a stack of those parts alone.
    pub fn partly_frozen_matrix(&mut self, parts: Parts, columns: Dim) -> Option<[ParamId; 2]> {
        let stack = back_to_back(self.stack(Kind::Matrix, parts, columns, &[columns.whole()]));
        let shape = |stack: &[Parameter]| [stack.iter().map(|part| part.rows.stored()).sum(), columns.stored()];
        let whole = shape(&stack);
        let (trained, frozen): (Vec<_>, Vec<_>) = stack.into_iter().partition(Parameter::is_trainable);
        let part = shape(&trained);
        (!trained.is_empty() && !frozen.is_empty())
            .then(|| [self.place(Kind::Matrix, frozen, whole), self.append(Kind::Matrix, trained, part)])
    }

    /// Declares each part's depthwise convolution `weight` `[channels, 1, taps]`, stacked by channel.
    pub fn filter(&mut self, parts: Parts, taps: usize) -> ParamId {
        self.weights(Kind::Small, parts, Dim::exact(taps), &[1, taps])
    }

    /// Declares each part's `bias`, side by side in one row.
    pub fn bias(&mut self, parts: Parts) -> ParamId {
        let bias = |&(name, dim): &(&str, Dim)| self.new_vector(&format!("{name}.bias"), dim, Init::Constant(0.0));
        let columns = parts.iter().map(|(_, dim)| dim.stored()).sum();
        self.append(Kind::Small, parts.iter().map(bias).collect(), [1, columns])
    }

    /// Declares a vector, such as a norm's gain, stored as one row.
    pub fn vector(&mut self, name: &str, dim: Dim, init: Init) -> ParamId {
        self.append(Kind::Small, vec![self.new_vector(name, dim, init)], [1, dim.stored()])
    }

    /// Declares the amax history of a tensor that is quantized to `element`.
    pub fn amax(&mut self, name: &str, element: Element) -> AmaxId {
        self.layout.amaxes.push(AmaxDecl { name: format!("{}{name}{}", self.prefix, AmaxDecl::SUFFIX), element });
        AmaxId(self.layout.amaxes.len() - 1)
    }

    /// Declares a router whose tokens per expert are counted. The counts move its `bias`.
    pub fn router(&mut self, experts: usize, bias: Option<ParamId>) -> RouterId {
        self.layout.routers.push(RouterDecl { experts, bias });
        RouterId(self.layout.routers.len() - 1)
    }

    fn weights(&mut self, kind: Kind, parts: Parts, columns: Dim, row_shape: &[usize]) -> ParamId {
        let rows = parts.iter().map(|(_, rows)| rows.stored()).sum();
        self.append(kind, self.stack(kind, parts, columns, row_shape), [rows, columns.stored()])
    }

    /// Each part's `weight`, not yet placed in a buffer.
    fn stack(&self, kind: Kind, parts: Parts, columns: Dim, row_shape: &[usize]) -> Vec<Parameter> {
        let weight = |&(name, rows): &(&str, Dim)| {
            let name = format!("{}{name}.weight", self.prefix);
            Parameter {
                shape: [&[rows.whole()], row_shape].concat(),
                init: Init::Normal(self.std as f32),
                training: self.layout.groups.training(&name, true),
                is_projection: self.has_projections && kind != Kind::Small,
                name,
                rows,
                columns,
                offset: 0,
            }
        };
        parts.iter().map(weight).collect()
    }

    fn new_vector(&self, name: &str, columns: Dim, init: Init) -> Parameter {
        let name = format!("{}{name}", self.prefix);
        let training = self.layout.groups.training(&name, false);
        Parameter {
            name,
            shape: vec![columns.whole()],
            init,
            training,
            is_projection: false,
            rows: Dim::exact(1),
            columns,
            offset: 0,
        }
    }

    /// Places the parameters of one stored tensor at the end of their buffer, back to back.
    fn append(&mut self, kind: Kind, stack: Vec<Parameter>, shape: [usize; 2]) -> ParamId {
        self.place(kind, back_to_back(stack), shape)
    }

    /// Places a stored tensor at the end of its buffer. The offsets of its parameters count from its start.
    fn place(&mut self, kind: Kind, stack: Vec<Parameter>, [rows, columns]: [usize; 2]) -> ParamId {
        // One op reads the whole stack, so it cannot be split between a frozen buffer and a trainable one.
        let key = BufferKey { kind, frozen: !stack.iter().any(Parameter::is_trainable) };
        let id = ParamId { unit: self.unit, buffer: key, offset: self.buffer(key).elements(), rows, columns };
        let buffer = self.buffer(key);
        buffer.parameters.extend(stack.into_iter().map(|it| Parameter { offset: id.offset + it.offset, ..it }));
        buffer.end = id.span().end;
        id
    }

    fn buffer(&mut self, key: BufferKey) -> &mut BufferLayout {
        self.layout.units[self.unit].entry(key).or_default()
    }
}

/// Gives each parameter the offset at which the one before it ends.
fn back_to_back(mut stack: Vec<Parameter>) -> Vec<Parameter> {
    let mut offset = 0;
    for parameter in &mut stack {
        parameter.offset = offset;
        offset = parameter.span().end;
    }
    stack
}
