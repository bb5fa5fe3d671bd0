//! A model's tensors and FLOPs, which are known before any rank allocates it.

mod teacher;

use primus_rt_collectives::Layout;

use crate::error::{Error, Fault, Result};
use crate::objective::Objective;
use crate::options::KeptInBf16;
use crate::params::{Kind, ParamGroups, ParamLayout, Region};
use crate::partition::Partition;
use crate::spec::ModelSpec;
use crate::sublayer;
use crate::transformer::Transformer;

/// The tensors and the costs that follow from a [`ModelSpec`]. A [`Stage`](crate::Stage) runs it.
pub struct Model {
    pub(crate) spec: ModelSpec,
    whole: Transformer,
    objective: Objective,
    /// The objective's teacher, with this model's vocabulary.
    pub(crate) teacher: Option<Box<Model>>,
}

impl Model {
    /// Checks `spec` and declares its parameters. No memory is taken for them.
    pub fn new(spec: &ModelSpec) -> Result<Self> {
        let faults = spec.faults();
        if !faults.is_empty() {
            return Err(Error::Invalid(faults));
        }
        Ok(Self {
            spec: spec.clone(),
            objective: Objective::default(),
            teacher: None,
            whole: Transformer::new(spec, [Partition::WHOLE; 2], None, KeptInBf16::default(), &ParamGroups::default())?,
        })
    }

    /// The number of units: the embedding, each layer, and the final norm with the head.
    pub fn units(&self) -> usize {
        self.whole.last_unit() + 1
    }

    /// Every parameter tensor, unsharded, unit by unit.
    pub fn tensors(&self) -> impl Iterator<Item = Region> {
        self.whole.layout.parameters().map(|parameter| Region::whole(&parameter.name, &parameter.shape))
    }

    /// The number of parameters, without padding and with a tied embedding counted once. As in transformers, it leaves
    /// out the routers' selection biases, which no gradient trains.
    pub fn parameter_count(&self) -> u64 {
        let layout = &self.whole.layout;
        let biases: usize =
            layout.routers.iter().filter(|router| router.bias.is_some()).map(|router| router.experts).sum();
        layout.parameters().map(|parameter| parameter.elements() as u64).sum::<u64>() - biases as u64
    }

    /// The number of parameters that belong to routed experts.
    pub fn expert_parameter_count(&self) -> u64 {
        (0..self.units()).map(|unit| self.whole.layout.count(unit, Kind::Experts) as u64).sum()
    }

    /// Each unit's mean multiply-adds per token in the forward. Only the experts that a token is routed to count.
    ///
    /// A step does three times as many. So a teacher's forward counts for a third.
    pub fn unit_costs(&self, seq_len: usize) -> Vec<f64> {
        self.with_teacher_costs(self.own_costs(seq_len), seq_len)
    }

    /// As [`Self::unit_costs`], without a teacher.
    pub(crate) fn own_costs(&self, seq_len: usize) -> Vec<f64> {
        let layers = self
            .whole
            .layers
            .iter()
            .zip(1..)
            .map(|(layer, unit)| self.whole.layout.count(unit, Kind::Matrix) as f64 + layer.mixing_cost(seq_len));
        [0.0].into_iter().chain(layers).chain([(self.spec.vocab_size * self.spec.hidden_size) as f64]).collect()
    }

    /// The FLOPs that training needs per token: six for each multiply-add of the forward.
    pub fn flops_per_token(&self, seq_len: usize) -> u64 {
        (6.0 * self.unit_costs(seq_len).iter().sum::<f64>()).round() as u64
    }

    /// The parameters of the whole model, on one rank and with none frozen.
    pub(crate) fn layout(&self) -> &ParamLayout {
        &self.whole.layout
    }

    /// The reasons why `layout` cannot shard this model, if there are any.
    pub fn faults(&self, layout: &Layout) -> Vec<Fault> {
        let custom = self.spec.custom.iter().filter_map(|spec| sublayer::layout_fault(&self.spec, spec, *layout));
        self.spec
            .layout_faults(layout.tp, layout.ulysses, layout.ep)
            .into_iter()
            .chain(custom)
            .chain(self.teacher_faults(layout))
            .collect()
    }
}
