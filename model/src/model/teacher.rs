//! A model's objective, and what its teacher adds to its costs and to the limits on its layout.

use std::collections::BTreeSet;

use primus_rt_collectives::Layout;

use super::Model;
use crate::error::{Error, Fault, Result};
use crate::objective::{Distillation, Objective};
use crate::spec::ModelSpec;

impl Model {
    /// This model, trained to minimize `objective` in place of the cross-entropy alone.
    pub fn with_objective(self, objective: Objective) -> Result<Self> {
        let layerwise = objective.distillation.as_ref().filter(|distillation| distillation.layerwise);
        if let Some(problem) = layerwise.and_then(|distillation| self.spec.layerwise_problem(&distillation.teacher)) {
            let way_out = "make the student from the teacher with `primus-rt convert`, or use false";
            return Err(Error::Invalid(vec![Fault::new("distill.layerwise", true, format!("{problem}; {way_out}"))]));
        }
        self.with_unchecked(objective)
    }

    /// What training minimizes.
    pub fn objective(&self) -> &Objective {
        &self.objective
    }

    /// Whether only the mixers that differ from a teacher's train. Their backward then runs within the forward pass.
    pub fn is_layerwise(&self) -> bool {
        self.objective.distillation.as_ref().is_some_and(|distillation| distillation.layerwise)
    }

    /// The tensors that the objective does not train.
    pub fn untrained_by_objective(&self) -> BTreeSet<String> {
        let prefixes = Vec::from_iter(self.taught_mixers().into_iter().map(|mixer| self.spec.prefix_of(mixer)));
        let names = self.tensors().map(|tensor| tensor.name).filter(|_| self.is_layerwise());
        names.filter(|name| !prefixes.iter().any(|prefix| name.starts_with(prefix))).collect()
    }

    /// The model of `spec`, which is this one's or a [smaller](ModelSpec::smaller) one, with the same objective. A
    /// teacher shrinks with it.
    pub fn shrunk_to(&self, spec: &ModelSpec) -> Result<Self> {
        self.stand_in(spec, |teacher| teacher.shrunk_with(&self.spec, spec))
    }

    /// The model of `spec`, which is this one's [single `layer`](ModelSpec::single_layer), with the same objective. A
    /// teacher keeps the layers that run beside that one.
    pub fn reduced_to(&self, spec: &ModelSpec, layer: Option<usize>) -> Result<Self> {
        self.stand_in(spec, |teacher| teacher.beside_single_layer(&self.spec, layer))
    }

    /// The layer and the sublayer of each mixer that layerwise distillation trains.
    pub(crate) fn taught_mixers(&self) -> Vec<[usize; 2]> {
        let teacher = self.teacher.as_ref().filter(|_| self.is_layerwise());
        teacher.map_or(Vec::new(), |teacher| self.spec.changed_mixers(&teacher.spec))
    }

    /// Turns the model's own forward `costs` into a third of each unit's work in a step.
    pub(super) fn with_teacher_costs(&self, mut costs: Vec<f64>, seq_len: usize) -> Vec<f64> {
        let Some(teacher) = &self.teacher else { return costs };
        let mut teacher_costs = teacher.own_costs(seq_len);
        if self.is_layerwise() {
            // The student's own pass only measures the loss, and the teacher's head does not run.
            costs.iter_mut().for_each(|cost| *cost /= 3.0);
            teacher_costs[teacher.units() - 1] = 0.0;
        }
        for mixer in self.taught_mixers() {
            let prefix = self.spec.prefix_of(mixer);
            let tensors = self.whole.layout.parameters().filter(|tensor| tensor.name.starts_with(&prefix));
            costs[mixer[0] + 1] += tensors.map(|tensor| tensor.elements() as f64).sum::<f64>();
        }
        for (unit, cost) in costs.iter_mut().enumerate() {
            *cost += teacher_costs[teacher.spec.units_beside(&self.spec, &(unit..unit + 1))].iter().sum::<f64>() / 3.0;
        }
        costs
    }

    /// The reasons why `layout` cannot shard the teacher. One without experts ignores `ep`.
    pub(super) fn teacher_faults(&self, layout: &Layout) -> Vec<Fault> {
        let Some(teacher) = &self.teacher else { return Vec::new() };
        let mut layout = *layout;
        if !teacher.spec.has_experts() {
            layout.ep = 1;
        }
        let about_teacher = |fault: Fault| Fault { problem: format!("in distill.teacher, {}", fault.problem), ..fault };
        teacher.faults(&layout).into_iter().map(about_teacher).collect()
    }

    fn stand_in(&self, spec: &ModelSpec, change: impl Fn(&ModelSpec) -> ModelSpec) -> Result<Self> {
        let distillation = self.objective.distillation.as_ref();
        let distillation = distillation.map(|own| Distillation { teacher: change(&own.teacher), ..*own });
        Self::new(spec)?.with_unchecked(Objective { distillation, ..self.objective })
    }

    fn with_unchecked(self, objective: Objective) -> Result<Self> {
        let teacher = objective.distillation.as_ref().map(|own| Self::new(&own.teacher.with_vocabulary_of(&self.spec)));
        Ok(Self { teacher: teacher.transpose()?.map(Box::new), objective, ..self })
    }
}
