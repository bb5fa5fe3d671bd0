//! Finding the base of a checkpoint that holds only what trains, and refusing any other.

use std::path::Path;

use primus_rt_collectives::Group;
use primus_rt_model::{Model, Pretrained, State};

use super::origin::{download, is_hugging_face};
use crate::checkpoint::{BaseSource, Checkpoint, Checksum, Store};
use crate::config::Init;
use crate::consensus::Consensus;
use crate::{Error, Result};

const WAY_OUT: &str = "name the model that the run started from, as model.from to resume or as --base to export";

/// Lets `checkpoint` read its frozen tensors, if it has any. Every rank must call it.
///
/// The base is looked for in `moved_to`, and then where it was. `model` has the code of any custom sublayers.
pub fn open_base(checkpoint: &Checkpoint, model: &Model, moved_to: Option<&Path>, world: &Group) -> Result<()> {
    let run = checkpoint.run();
    let Some(base) = &run.base else { return Ok(()) };
    let refuse = |problem: String| {
        let folder = checkpoint.folder().display();
        Error::refused(format!("{folder} holds only the tensors that train, and {problem}; {WAY_OUT}"))
    };
    let gone = |folder: &Path| refuse(format!("its base {} is gone", folder.display()));
    let other = |folder: &Path| refuse(format!("{} has other weights than its base", folder.display()));
    match &base.source {
        &BaseSource::Random { seed } => {
            let random = model.random_weights(&run.model, seed)?;
            let lacking = |name: &str| Error::failed(format!("internal error: the model has no tensor {name}"));
            checkpoint
                .set_base(base.source.clone(), move |region| random.read(region).ok_or_else(|| lacking(&region.name)));
        }
        BaseSource::Pretrained { folder, hub_id, checksum } => {
            let found = match (moved_to.into_iter().chain([&**folder]).find(|it| is_hugging_face(it)), hub_id) {
                (Some(folder), _) => Ok(folder.to_owned()),
                (None, Some(id)) => download(id, Init::Pretrained).map_err(|cause| refuse(format!("{id}: {cause}"))),
                (None, None) => Err(gone(folder)),
            };
            let (folder, weights) = world.agree(found.and_then(|folder| {
                let weights = Pretrained::open(&folder, &Model::new(&run.model)?);
                Ok((folder, weights.map_err(|cause| refuse(format!("its base does not open: {cause}")))?))
            }))?;
            if checksum_of(&weights, world)? != *checksum {
                return Err(other(&folder));
            }
            let found = BaseSource::Pretrained { folder, hub_id: hub_id.clone(), checksum: *checksum };
            checkpoint.set_base(found, move |region| Ok(weights.read(region)?));
        }
        BaseSource::Checkpoint { folder, checksum } => {
            let step = folder.file_name().unwrap_or_default();
            let moved = moved_to.into_iter().flat_map(|to| [to.join(Store::NAME).join(step), to.to_owned()]);
            let found = moved.chain([folder.clone()]).find(|folder| Checkpoint::is_at(folder));
            let folder = &world.agree(found.ok_or_else(|| gone(folder)))?;
            let parent =
                Checkpoint::open(folder, world).map_err(|cause| refuse(format!("its base does not open: {cause}")))?;
            // The checksum covers the parent's own base, so the chain of bases cannot loop.
            if parent.weights_checksum() != *checksum {
                return Err(other(folder));
            }
            open_base(&parent, model, moved_to, world)?;
            let found = BaseSource::Checkpoint { folder: folder.clone(), checksum: *checksum };
            checkpoint.set_base(found, move |region| parent.read(State::Weights, region));
        }
    }
    Ok(())
}

/// The checksum of a Hugging Face folder's tensors. The ranks share the work, and every one must call it.
pub(crate) fn checksum_of(weights: &Pretrained, world: &Group) -> Result<Checksum> {
    let shares = world.all_gather_values(&weights.fingerprint(world.rank(), world.size()))?;
    Ok(Checksum(shares.into_iter().fold(0, u64::wrapping_add)))
}
