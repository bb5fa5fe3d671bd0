//! `[[optimizer.groups]]`.

use primus_rt_model::Export;
use primus_rt_runtime::Result;
use serde::Serialize;

use super::Translator;

/// A vocabulary that no other size of a model equals, by which its embedding and head are recognized.
const ODD_VOCAB_SIZE: usize = 1_000_003;

#[derive(Serialize)]
struct Group {
    #[serde(rename = "match")]
    pattern: String,
    lr_scale: f64,
}

impl Translator {
    /// Gives the embedding and the head the rate of `--decoupled-lr`. The rest of the config must be written.
    pub(super) fn decoupled_rate(&mut self) -> Result<()> {
        let Some(lr) = self.config.get::<f64>("optimizer.lr").filter(|&lr| lr > 0.0) else { return Ok(()) };
        let Some(lr_scale) = self.flags.real("decoupled-lr")?.map(|decoupled| decoupled / lr) else { return Ok(()) };
        let Some(names) = self.embedding_and_head() else {
            self.flags.leave("decoupled-lr", "the tensors have no names until training takes the model");
            return Ok(());
        };
        self.config
            .set("optimizer.groups", Vec::from_iter(names.into_iter().map(|pattern| Group { pattern, lr_scale })));
        let least = lr_scale * self.config.get::<f64>("optimizer.min_lr").unwrap_or(0.0);
        let why = "a group's rate is a fixed multiple of the schedule's";
        match self.flags.real("decoupled-min-lr")? {
            Some(given) if (given - least).abs() > 1e-6 * least => self.flags.leave("decoupled-min-lr", why),
            None if least > 0.0 => self.flags.note("no --decoupled-min-lr", why),
            _ => {}
        }
        Ok(())
    }

    /// The names of those tensors in the model's family.
    fn embedding_and_head(&self) -> Option<Vec<String>> {
        let export = Export::new(&self.spec(ODD_VOCAB_SIZE)?, None).ok()?;
        let of_vocabulary = export.with_gradients().filter(|tensor| tensor.shape.contains(&ODD_VOCAB_SIZE));
        Some(of_vocabulary.map(|tensor| tensor.name.clone()).collect())
    }
}
