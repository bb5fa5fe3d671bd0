//! A run's objective, and the teacher that it may have.

use primus_rt_collectives::Group;
use primus_rt_model::{Distillation, Model, Objective};

use super::inputs::Inputs;
use super::origin::Origin;
use super::weights::Weights;
use crate::config::{DistillConfig, Init, Resolved};
use crate::consensus::Consensus;
use crate::{Config, Error, Event, Observer, Result};

/// The objective of `config`, and where its teacher is. From the hub it downloads only what `init` needs. Every rank
/// must call it.
pub fn open_objective(
    config: &Config,
    init: Init,
    world: &Group,
    observer: &mut dyn Observer,
) -> Result<(Objective, Option<Origin>)> {
    let z_loss = config.train.z_loss;
    let Some(DistillConfig { teacher: ref place, weight, temperature, layerwise }) = config.distill else {
        return Ok((Objective { z_loss, distillation: None }, None));
    };
    let origin = Origin::open(place, init, world, observer).map_err(|error| error.about("distill.teacher"))?;
    let teacher = origin.spec().clone().bind(&config.registry.sublayers);
    let seq_len = config.data.seq_len;
    if let Some(most) = teacher.max_length().filter(|&most| seq_len > most) {
        let problem = format!("distill.teacher takes {most} tokens at most; use no more than that");
        return Err(Error::refused(format!("data.seq_len = {seq_len}: {problem}")));
    }
    let distillation = Some(Distillation { teacher, weight, temperature, layerwise });
    Ok((Objective { z_loss, distillation }, Some(origin)))
}

impl Inputs {
    /// Gives the model the config's objective, and opens its teacher. Only training needs them. Every rank must call
    /// it.
    pub fn for_training(mut self, config: &Config, world: &Group, observer: &mut dyn Observer) -> Result<Self> {
        self.check_same_tensors_train(config)?;
        let (objective, origin) = open_objective(config, Init::Pretrained, world, observer)?;
        let teacher = origin.zip(objective.distillation.as_ref()).map(|(origin, Distillation { teacher, .. })| {
            let folder = origin.folder().to_owned();
            let open = || {
                self.data.check_teacher(&folder, teacher.vocab_size(), origin.cursor())?;
                let model = Model::new(teacher)?;
                let parameters = model.parameter_count();
                observer.observe(Event::Note(&format!("teacher: {}, with {parameters} parameters", folder.display())));
                Weights::of(origin, &model)
            };
            open().map_err(|error| error.about(&format!("distill.teacher = {folder:?}")))
        });
        let teacher = world.agree(teacher.transpose())?;
        let model = self.model.with_objective(objective)?;
        if model.is_layerwise() {
            let mut trained = self.groups.clone();
            trained.frozen.extend(model.untrained_by_objective());
            self.export.train_only(&model, &trained)?;
        }
        Ok(Self { model, teacher, ..self })
    }

    /// Refuses to carry an optimizer's state between layerwise distillation and anything else.
    fn check_same_tensors_train(&self, config: &Config) -> Result<()> {
        let Some(checkpoint) = self.carried_on() else { return Ok(()) };
        let before = Resolved::parse(&checkpoint.run().config).get("distill.layerwise").unwrap_or(false);
        let now = config.distill.as_ref().is_some_and(|distill| distill.layerwise);
        if now == before {
            return Ok(());
        }
        Err(Error::refused(format!(
            "distill.layerwise = {now}: {} was trained with {before}, and so has the optimizer state of other tensors; \
             start a run with an output.dir of its own, that checkpoint as model.from, and model.init = \"pretrained\"",
            checkpoint.folder().display()
        )))
    }
}
