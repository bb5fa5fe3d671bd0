//! How a teacher's layers line up with its student's.

use std::ops::Range;

use super::layer::{LayerSpec, OpSpec};
use super::model::ModelSpec;

impl ModelSpec {
    /// The teacher's layers that run with these `layers` of its `student`: the same share of the model's depth.
    pub(crate) fn layers_beside(&self, student: &Self, layers: Range<usize>) -> Range<usize> {
        let edge = |layer: usize| layer * self.layers() / student.layers();
        edge(layers.start)..edge(layers.end)
    }

    /// The teacher's units that run with these `units` of its `student`.
    pub(crate) fn units_beside(&self, student: &Self, units: &Range<usize>) -> Range<usize> {
        let edge = |unit: usize| match unit.checked_sub(1) {
            None => 0,
            Some(layer) if layer > student.layers() => self.layers() + 2,
            Some(layer) => 1 + self.layers_beside(student, 0..layer).end,
        };
        edge(units.start)..edge(units.end)
    }

    /// The teacher as it runs: with its `student`'s vocabulary, so that tensor parallelism shards both heads alike.
    pub(crate) fn with_vocabulary_of(&self, student: &Self) -> Self {
        Self { vocab_size: student.vocab_size, pad_token: None, ..self.clone() }
    }

    /// The layer and the sublayer of each of the student's mixers that the `teacher` has another mixer in place of.
    pub(crate) fn changed_mixers(&self, teacher: &Self) -> Vec<[usize; 2]> {
        let mut changed = Vec::new();
        for (layer, (own, other)) in self.function().layers.iter().zip(&teacher.function().layers).enumerate() {
            for (index, ops) in own.ops().zip(other.ops()).enumerate() {
                if matches!(ops, (OpSpec::Mixer(own), OpSpec::Mixer(other)) if own != other) {
                    changed.push([layer, index]);
                }
            }
        }
        changed
    }

    /// What the names of a sublayer's own tensors start with. Its norms' names do not.
    pub(crate) fn prefix_of(&self, [layer, index]: [usize; 2]) -> String {
        let op = self.layers[layer].names().nth(index).map(|names| names.op).unwrap_or_default();
        format!("model.layers.{layer}.{op}.")
    }

    /// Why the student cannot learn from `teacher` layer by layer, if it cannot.
    pub(crate) fn layerwise_problem(&self, teacher: &Self) -> Option<String> {
        let shape = |spec: &Self| format!("{} layers of width {}", spec.layers(), spec.hidden_size);
        let mixer_places = |spec: &Self| Vec::from_iter(spec.ops().map(|op| op.mixer().is_some()));
        if shape(self) != shape(teacher) {
            Some(format!("the student has {}, and the teacher {}", shape(self), shape(teacher)))
        } else if mixer_places(self) != mixer_places(teacher) {
            Some("the student's mixers are not where the teacher's are".into())
        } else {
            self.changed_mixers(teacher).is_empty().then(|| "no mixer differs from the teacher's".into())
        }
    }

    /// The teacher, shrunk in the proportions in which `smaller` is a shrunk `student`.
    pub(crate) fn shrunk_with(&self, student: &Self, smaller: &Self) -> Self {
        let layers = (self.layers() * smaller.layers()).div_ceil(student.layers());
        let hidden_size = (self.hidden_size * smaller.hidden_size).div_ceil(student.hidden_size);
        Self { layers: self.layers[..layers].to_vec(), hidden_size, ..self.clone() }
    }

    /// The teacher of a `student` that is reduced to one `layer`, or without one to its first sublayer.
    pub(crate) fn beside_single_layer(&self, student: &Self, layer: Option<usize>) -> Self {
        let layers = layer.map(|layer| self.layers_beside(student, layer..layer + 1));
        let first_sublayer = || vec![LayerSpec { sublayers: self.layers[0].sublayers[..1].to_vec() }];
        let layers = layers.filter(|layers| !layers.is_empty()).map(|layers| self.layers[layers].to_vec());
        Self { layers: layers.unwrap_or_else(first_sublayer), ..self.clone() }
    }
}
