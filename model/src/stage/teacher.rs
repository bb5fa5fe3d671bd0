//! Distillation: a frozen teacher, sharded like its student, whose forward runs before the student's in each pass.
//!
//! A pipeline stage holds the same share of both models' depth. Their residual streams travel between stages side by
//! side, as one tensor, and only the student's has a gradient.

use std::ops::Range;

use primus_rt_collectives::Mesh;
use primus_rt_kernels::{Device, Tensor, ops, padded};

use super::{Pass, Stage};
use crate::autograd::Tape;
use crate::contiguous::dense_copy;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::nn::{Targets, TokenInfo};
use crate::objective::Distillation;
use crate::options::{Purpose, StageOptions};
use crate::params::{Region, State};
use crate::tokens::LocalBatch;

/// The tensors that have a row for each id of the vocabulary.
const BY_VOCABULARY: [&str; 2] = ["model.embeddings.weight", "lm_head.weight"];

/// One rank's share of a teacher.
pub(super) struct Teacher {
    /// The teacher's units. They never run in FP8, so that the student learns the teacher and not its rounding.
    pub stage: Stage,
    settings: Distillation,
    /// The layer and the sublayer of each mixer that layerwise distillation trains.
    pub taught_mixers: Vec<[usize; 2]>,
}

impl Teacher {
    /// Allocates the teacher of `student`, if it has one. `options` are those of the student's stage.
    pub fn of(student: &Model, device: &Device, mesh: &Mesh, options: &StageOptions) -> Result<Option<Box<Self>>> {
        let Some((model, settings)) = student.teacher.as_ref().zip(student.objective().distillation.clone()) else {
            return Ok(None);
        };
        let holders =
            options.holders.iter().enumerate().flat_map(|(unit, &holder)| {
                model.spec.units_beside(&student.spec, &(unit..unit + 1)).map(move |_| holder)
            });
        let frozen = StageOptions::new(options.precision, Purpose::Evaluate);
        let options = StageOptions { zero: options.zero, holders: holders.collect(), ..frozen };
        let stage = Stage::allocate(model, device, mesh, &options)?;
        Ok(Some(Box::new(Self { stage, settings, taught_mixers: student.taught_mixers() })))
    }

    /// The padded width of the teacher's residual stream.
    pub fn width(&self) -> usize {
        padded(self.stage.spec.hidden_size)
    }

    /// The student's `batch` as the teacher sees it: its routers' loads are neither counted nor balanced.
    fn batch(&self, batch: &LocalBatch) -> Result<LocalBatch> {
        let vocab_size = self.settings.teacher.vocab_size();
        if let Some(id) = batch.ids.iter().find(|&&id| id as usize >= vocab_size) {
            return Err(Error::refused(format!(
                "distill.teacher has {vocab_size} ids, but the data has the id {id}; use a teacher with the tokenizer \
                 that made the data"
            )));
        }
        let info = TokenInfo { router_tokens: None, ..batch.info.clone() };
        Ok(LocalBatch { info, ..batch.clone() })
    }
}

impl Stage {
    /// [Fills](crate::ShardedParams::fill_with_noise) the weights for a rehearsal, and the teacher's if there is one.
    pub fn fill_with_noise(&mut self) -> Result<()> {
        self.teacher.iter_mut().try_for_each(|teacher| teacher.stage.fill_with_noise())?;
        self.shards.fill_with_noise()
    }

    /// Sets the weights of the teacher, if there is one, asking `values` for each region of the teacher's own tensors.
    pub fn load_teacher<E: From<Error>>(
        &mut self,
        mut values: impl FnMut(&Region) -> Result<Vec<f32>, E>,
    ) -> Result<(), E> {
        let Some(teacher) = &mut self.teacher else { return Ok(()) };
        let vocab_size = teacher.settings.teacher.vocab_size();
        teacher.stage.shards.load(State::Weights, |region| {
            if !BY_VOCABULARY.contains(&&*region.name) {
                return values(region);
            }
            // The rows of ids that only the student has are zeros.
            let rows = region.rows.start..region.rows.end.min(vocab_size);
            let own = Region { shape: vec![vocab_size, region.shape[1]], rows, ..region.clone() };
            let mut found = if own.rows.is_empty() { Vec::new() } else { values(&own)? };
            found.resize(region.elements(), 0.0);
            Ok(found)
        })
    }

    /// Gives the teacher, if there is one, random weights.
    pub fn initialize_teacher(&mut self, seed: u64) -> Result<()> {
        self.teacher.iter_mut().try_for_each(|teacher| teacher.stage.shards.initialize(seed))
    }

    /// A training forward with a `teacher`. Its `input` and output hold both models' streams.
    pub(super) fn distill(
        &mut self,
        teacher: &mut Teacher,
        units: Range<usize>,
        batch: &LocalBatch,
        input: Option<Tensor>,
        targets: Targets,
    ) -> Result<(Option<Tensor>, Pass)> {
        let width = padded(self.spec.hidden_size);
        let (input, teacher_input) = input.map(|both| split(&both, width)).transpose()?.unzip();
        let teacher_units = teacher.stage.spec.units_beside(&self.spec, &units);
        let teacher_batch = &teacher.batch(batch)?;
        let has_head = units.contains(&self.transformer.last_unit());
        let mut targets = Targets { teacher: None, ..targets };
        let mut teacher_output = if teacher.settings.layerwise {
            let stream = self.train_mixers(teacher, teacher_units, teacher_batch, teacher_input, &targets)?;
            targets.gradient_scale = None;
            stream
        } else {
            teacher.stage.run(teacher_units, teacher_batch, teacher_input, false, |_, _, stream| Ok(Some(stream)))?.0
        };
        if let Some(hidden) = teacher_output.take_if(|_| has_head && !teacher.settings.layerwise) {
            let t = Tape::new(teacher.stage.ctx(), None);
            targets.teacher = Some(teacher.stage.transformer.head.as_teacher(&t, hidden, &teacher.settings)?);
        }
        teacher.stage.shards.release()?;
        let (output, pass) = self.run_to_loss(units, batch, input, targets)?;
        let both = output.zip(teacher_output).map(|(student, teacher)| side_by_side(&student, &teacher));
        Ok((both.transpose()?, pass))
    }
}

/// Copies of the first `width` columns of `both`, and of the others.
fn split(both: &Tensor, width: usize) -> Result<(Tensor, Tensor)> {
    Ok((dense_copy(&both.columns(0..width)?)?, dense_copy(&both.columns(width..both.width())?)?))
}

fn side_by_side(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let both = Tensor::empty(left.device(), left.dtype(), left.height(), left.width() + right.width())?;
    ops::copy(left, &both.columns(0..left.width())?)?;
    ops::copy(right, &both.columns(left.width()..both.width())?)?;
    Ok(both)
}
