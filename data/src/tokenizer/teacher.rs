//! Whether a teacher has learned the ids that a run's data has.

use std::path::Path;

use super::{StartingWeights, Tokenizer, TokenizerId};
use crate::Result;
use crate::error::refused;

impl TokenizerId {
    /// Refuses a teacher that has learned other ids than these, which `loaded` gives if the run has loaded it. The
    /// teacher lies in `folder`, has `rows` ids, and may have `recorded` its tokenizer. The student has `student_rows`.
    pub(crate) fn check_teacher(
        &self,
        loaded: Option<&Tokenizer>,
        folder: &Path,
        recorded: Option<&Self>,
        [rows, student_rows]: [usize; 2],
    ) -> Result<()> {
        let found = loaded.is_none().then(|| Tokenizer::find_recorded(self).ok()).flatten();
        let difference = match loaded.or(found.as_ref()) {
            Some(own) => StartingWeights::Pretrained(recorded.cloned()).difference(own, Some(folder), Some(rows))?,
            None => {
                let other = || Tokenizer::of_model(folder, rows, None).ok().map(|other| other.id);
                let other = recorded.cloned().or_else(other).filter(|other| !other.same_ids_as(self));
                other.map(|other| format!("is not {other}"))
            }
        };
        let used = self.vocab_size.min(student_rows);
        let too_many = (used > rows).then(|| format!("gives {used} ids, and the model has {rows}"));
        difference.or(too_many).map_or(Ok(()), |difference| {
            Err(refused!(
                "the run's tokenizer {:?} {difference}, so the teacher would get other ids than it has learned; use a \
                 teacher with the student's tokenizer",
                self.name
            ))
        })
    }
}
