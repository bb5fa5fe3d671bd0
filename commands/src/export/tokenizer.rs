//! Finding the tokenizer that an export gets.

use primus_rt_data::Codec;
use primus_rt_runtime::checkpoint::Checkpoint;
use primus_rt_runtime::{Event, Observer};

use super::base::{Base, open_codec};

/// The tokenizer that the run was trained with, from the checkpoint or else the base. It warns of what an export
/// will lack.
pub(super) fn find(checkpoint: &Checkpoint, base: Option<&Base>, observer: &mut dyn Observer) -> Option<Codec> {
    let mut warn = |warning: String| observer.observe(Event::Warning(&warning));
    let run = checkpoint.run();
    if let Some(Base { folder, has_other_tokenizer: true }) = base {
        warn(format!("the tokenizer of {} is not the run's, so its files are left out", folder.display()));
    }
    let codec = open_codec(checkpoint.folder(), run);
    let codec = match base {
        // Nothing speaks against the base's files, which are copied as they are.
        Some(_) if !run.data.knows_tokenizer() => codec.ok(),
        _ => codec
            .or_else(|cause| base.and_then(|base| open_codec(&base.folder, run).ok()).ok_or(cause))
            .inspect_err(|cause| warn(format!("the export gets no tokenizer: {cause}")))
            .ok(),
    };
    codec.iter().filter(|_| run.data.has_conversations()).filter_map(Codec::reply_end_warning).for_each(warn);
    codec
}
