//! How a layer declares its parameters.

use primus_rt_kernels::ops::Element;

use super::layout::UnitLayout;
use super::{AmaxDecl, AmaxId, BufferLayout, Dim, Init, Kind, ParamId, ParamLayout, Parameter, RouterDecl, RouterId};
use crate::options::Fp8Recipe;
use crate::partition::Partition;

impl ParamLayout {
    /// Starts the next unit. Its matrices and filters start normal, with the deviation `init_std`.
    pub fn unit(&mut self, init_std: f64) -> Declare<'_> {
        let unit = self.units.len();
        self.units.push(UnitLayout::default());
        let (buffers, amaxes, routers) = (&mut self.units[unit], &mut self.amaxes, &mut self.routers);
        Declare {
            tp: self.tp,
            ep: self.ep,
            fp8: None,
            buffers,
            amaxes,
            routers,
            unit,
            prefix: String::new(),
            std: init_std,
        }
    }
}

/// Declares parameters of one unit under one prefix.
pub(crate) struct Declare<'a> {
    /// Whose pieces they are. A parameter with no axis cut by it is whole on each of those ranks.
    pub tp: Partition,
    /// Which of the experts it holds.
    pub ep: Partition,
    /// How the products of its linear layers are quantized, if they are.
    pub fp8: Option<Fp8Recipe>,
    buffers: &'a mut UnitLayout,
    amaxes: &'a mut Vec<AmaxDecl>,
    routers: &'a mut Vec<RouterDecl>,
    unit: usize,
    prefix: String,
    /// The deviation with which its matrices and filters start.
    pub std: f64,
}

/// The name and the size of each module in a stack of them.
pub(crate) type Parts<'a> = &'a [(&'a str, Dim)];

impl Declare<'_> {
    /// Names declared through the result start with `name` and a dot.
    pub fn within(&mut self, name: &str) -> Declare<'_> {
        Declare { prefix: format!("{}{name}.", self.prefix), ..self.with_std(self.std) }
    }

    /// Matrices and filters declared through the result start with this deviation.
    pub fn with_std(&mut self, std: f64) -> Declare<'_> {
        Declare {
            std,
            prefix: self.prefix.clone(),
            buffers: self.buffers,
            amaxes: self.amaxes,
            routers: self.routers,
            ..*self
        }
    }

    /// Each part's `weight` `[rows, columns]`, stacked so that one product gives all their outputs side by side.
    pub fn matrix(&mut self, parts: Parts, columns: Dim) -> ParamId {
        self.weights(Kind::Matrix, parts, columns, &[columns.whole()])
    }

    /// The same, for quantized products alone.
    pub fn quantized_matrix(&mut self, parts: Parts, columns: Dim) -> ParamId {
        let id = self.weights(Kind::Quantized, parts, columns, &[columns.whole()]);
        self.buffer(Kind::Quantized).quantized.push(id);
        id
    }

    /// The same, for grouped products, which are quantized if the unit's others are.
    pub fn experts(&mut self, parts: Parts, columns: Dim) -> ParamId {
        let (id, fp8) = (self.weights(Kind::Experts, parts, columns, &[columns.whole()]), self.fp8);
        self.buffer(Kind::Experts).quantized.extend(fp8.map(|_| id));
        id
    }

    /// Each part's depthwise `weight` `[channels, 1, taps]`, stacked likewise.
    pub fn filter(&mut self, parts: Parts, taps: usize) -> ParamId {
        self.weights(Kind::Small, parts, Dim::exact(taps), &[1, taps])
    }

    /// Each part's `bias`, side by side.
    pub fn bias(&mut self, parts: Parts) -> ParamId {
        let mut id = self.start(Kind::Small, 1, 0);
        for &(name, axis) in parts {
            self.push_vector(&format!("{name}.bias"), axis, Init::Constant(0.0), id.offset + id.columns);
            id.columns += axis.stored();
        }
        id
    }

    /// A gain or rate, stored as one row.
    pub fn vector(&mut self, name: &str, axis: Dim, init: Init) -> ParamId {
        let id = self.start(Kind::Small, 1, axis.stored());
        self.push_vector(name, axis, init, id.offset);
        id
    }

    /// The history of the largest magnitude of a tensor that is quantized to `element`.
    pub fn amax(&mut self, name: &str, element: Element) -> AmaxId {
        self.amaxes.push(AmaxDecl { name: format!("{}{name}_amax", self.prefix), element });
        AmaxId(self.amaxes.len() - 1)
    }

    /// The count of a router's choices in a step, which steers its `bias`.
    pub fn router(&mut self, experts: usize, bias: Option<ParamId>) -> RouterId {
        self.routers.push(RouterDecl { experts, bias });
        RouterId(self.routers.len() - 1)
    }

    fn weights(&mut self, kind: Kind, parts: Parts, columns: Dim, row_shape: &[usize]) -> ParamId {
        let (mut id, init) = (self.start(kind, 0, columns.stored()), Init::Normal(self.std as f32));
        for &(name, rows) in parts {
            let (name, shape) = (format!("{}{name}.weight", self.prefix), [&[rows.whole()], row_shape].concat());
            let offset = id.offset + id.rows * id.columns;
            self.buffer(kind).parameters.push(Parameter { name, shape, init, decays: true, rows, columns, offset });
            id.rows += rows.stored();
        }
        id
    }

    fn push_vector(&mut self, name: &str, columns: Dim, init: Init, offset: usize) {
        let (name, shape, rows) = (format!("{}{name}", self.prefix), vec![columns.whole()], Dim::exact(1));
        self.buffer(Kind::Small).parameters.push(Parameter { name, shape, init, decays: false, rows, columns, offset });
    }

    fn start(&mut self, kind: Kind, rows: usize, columns: usize) -> ParamId {
        ParamId { unit: self.unit, kind, offset: self.buffer(kind).elements(), rows, columns }
    }

    fn buffer(&mut self, kind: Kind) -> &mut BufferLayout {
        self.buffers.entry(kind).or_default()
    }
}
