//! One mixer's tensors on the host.

use std::collections::BTreeMap;

use nalgebra::DMatrix;

use crate::params::Region;

/// A tensor with a row for each entry of its first axis. So a vector is one column.
pub(super) type Matrix = DMatrix<f32>;

/// Tensors by their names within a mixer, such as `q_proj.weight`.
#[derive(Default)]
pub(super) struct Tensors(BTreeMap<String, Matrix>);

impl Tensors {
    /// Adds a `whole` tensor, whose name starts with the mixer's `prefix`.
    pub fn insert(&mut self, whole: &Region, prefix: &str, values: &[f32]) {
        let rows = whole.shape[0];
        self.0.insert(whole.name[prefix.len()..].into(), Matrix::from_row_slice(rows, values.len() / rows, values));
    }

    /// The values of the tensor `name`, row by row.
    pub fn values(&self, name: &str) -> Vec<f32> {
        self.0[name].transpose().as_slice().to_vec()
    }

    pub fn are_finite(&self) -> bool {
        self.0.values().flatten().all(|value| value.is_finite())
    }

    pub fn get(&self, name: &str) -> Option<&Matrix> {
        self.0.get(name)
    }

    /// The weight of the projection `module`, which the mixer must have.
    pub fn weight(&self, module: &str) -> &Matrix {
        &self.0[&format!("{module}.weight")]
    }

    /// Lets `change` edit the tensor `name`, if the mixer has one.
    pub fn edit(&mut self, name: &str, change: impl FnOnce(&mut Matrix)) {
        self.0.get_mut(name).map(change);
    }

    /// Sets the tensor `name`, if the mixer has one.
    pub fn set(&mut self, name: &str, values: Matrix) {
        self.edit(name, |tensor| *tensor = values);
    }

    /// Sets every element of the tensor `name`, if the mixer has one.
    pub fn fill(&mut self, name: &str, value: f32) {
        self.edit(name, |tensor| tensor.fill(value));
    }

    /// Overwrites the outputs of the projection `module` with those that `rows` names of the projection `from` of
    /// `source`, biases included where both have them.
    pub fn copy_projection(&mut self, module: &str, source: &Self, from: &str, rows: &[Option<usize>]) {
        for ending in ["weight", "bias"] {
            if let Some(source) = source.get(&format!("{from}.{ending}")) {
                self.edit(&format!("{module}.{ending}"), |tensor| copy_rows(source, rows, tensor));
            }
        }
    }
}

/// The `rows` of `source`, with zeros where there is none.
pub(super) fn select_rows(source: &Matrix, rows: &[Option<usize>]) -> Matrix {
    let mut selected = Matrix::zeros(rows.len(), source.ncols());
    copy_rows(source, rows, &mut selected);
    selected
}

/// Overwrites each row of `target` for which `rows` names one of `source`.
pub(super) fn copy_rows(source: &Matrix, rows: &[Option<usize>], target: &mut Matrix) {
    for (mut target, source) in target.column_iter_mut().zip(source.column_iter()) {
        target.iter_mut().zip(rows).for_each(|(value, row)| *value = row.map_or(*value, |row| source[row]));
    }
}
