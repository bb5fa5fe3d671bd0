//! Finding the base of a checkpoint that holds only what trains, and refusing any other.

use std::path::{Component, Path, PathBuf};

use primus_rt_collectives::Group;
use primus_rt_model::{Model, Pretrained, State};

use super::origin::{download, is_hugging_face};
use crate::checkpoint::{BaseSource, Checkpoint, Checksum, Store};
use crate::config::{Init, Resolved};
use crate::consensus::Consensus;
use crate::{Error, Result};

const WAY_OUT: &str = "name the model that the run started from, as model.from to resume or as --base to export";

/// Lets `checkpoint` read its frozen tensors, if it has any. Every rank must call it.
///
/// The base is looked for in `moved_to`, then where it was, and then where it would be had it moved with the run.
/// `model` has the code of any custom sublayers.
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
            let open = |found: Result<PathBuf>| {
                let (folder, weights) = world.agree(found.and_then(|folder| {
                    let weights = Pretrained::open(&folder, &Model::new(&run.model)?);
                    Ok((folder, weights.map_err(|cause| refuse(format!("its base does not open: {cause}")))?))
                }))?;
                if checksum_of(&weights, world)? == *checksum { Ok((folder, weights)) } else { Err(other(&folder)) }
            };
            let named = moved_to.filter(|folder| is_hugging_face(folder));
            let places = named.map_or_else(|| usual_places(checkpoint, folder), |named| vec![absolute(named)]);
            let mut places = places.into_iter().filter(|folder| is_hugging_face(folder));
            let first = match (places.next(), hub_id) {
                (Some(folder), _) => Ok(folder),
                (None, Some(id)) => download(id, Init::Pretrained).map_err(|cause| refuse(format!("{id}: {cause}"))),
                (None, None) => Err(gone(folder)),
            };
            // Every rank tries twice or none does, since they agree on each outcome.
            let (folder, weights) = open(first).or_else(|refusal| open(places.next().ok_or(refusal)))?;
            let found = BaseSource::Pretrained { folder, hub_id: hub_id.clone(), checksum: *checksum };
            checkpoint.set_base(found, move |region| Ok(weights.read(region)?));
        }
        BaseSource::Checkpoint { folder, checksum } => {
            let named = moved_to.into_iter().flat_map(|to| checkpoint_places(to, folder));
            let places = Vec::from_iter(named.chain(usual_places(checkpoint, folder)));
            // Another run may have taken the base's place, and have a checkpoint of the same step.
            let found = places.iter().find(|place| has_weights(place, *checksum));
            let found = found.or_else(|| places.iter().find(|place| Checkpoint::is_at(place))).cloned();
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

/// Whether [`open_base`], given `moved_to`, either takes the base of `checkpoint` from there or refuses that folder.
pub(super) fn is_checked_as_base(checkpoint: &Checkpoint, moved_to: &Path) -> bool {
    match checkpoint.run().base.as_ref().map(|base| &base.source) {
        Some(BaseSource::Pretrained { .. }) => is_hugging_face(moved_to),
        Some(BaseSource::Checkpoint { folder, checksum }) => {
            checkpoint_places(moved_to, folder).iter().any(|place| has_weights(place, *checksum))
        }
        Some(BaseSource::Random { .. }) | None => false,
    }
}

/// Where the checkpoint that was at `recorded` is if `moved_to` is its run, and if it is the checkpoint itself.
fn checkpoint_places(moved_to: &Path, recorded: &Path) -> [PathBuf; 2] {
    let moved_to = absolute(moved_to);
    [moved_to.join(Store::NAME).join(recorded.file_name().unwrap_or_default()), moved_to]
}

fn has_weights(folder: &Path, checksum: Checksum) -> bool {
    Checkpoint::open_unchecked(folder).is_ok_and(|checkpoint| checkpoint.weights_checksum() == checksum)
}

/// The `recorded` folder of a base and, if the run of `checkpoint` has moved, the same path relative to the run.
fn usual_places(checkpoint: &Checkpoint, recorded: &Path) -> Vec<PathBuf> {
    let base = without_dots(recorded);
    let moved_along = || {
        let run_before = without_dots(Path::new(Resolved::parse(&checkpoint.run().config).text("output.dir")?));
        let (levels, rest) = run_before
            .ancestors()
            .enumerate()
            .find_map(|(levels, above)| Some((levels, base.strip_prefix(above).ok()?)))?;
        // A checkpoint lies two levels below its run.
        Some(without_dots(checkpoint.folder()).ancestors().nth(2 + levels)?.join(rest))
    };
    [recorded.to_owned()].into_iter().chain(moved_along().filter(|moved| *moved != base)).collect()
}

/// Checkpoints and adapters record where a base was found, and are read from other working directories.
fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

/// `path` as an absolute one without `..`. Links are not followed, since a project's `runs` may be one.
fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in absolute(path).components() {
        match part {
            Component::ParentDir => _ = plain.pop(),
            part => plain.push(part),
        }
    }
    plain
}

/// The checksum of a Hugging Face folder's tensors. The ranks share the work, and every one must call it.
pub(crate) fn checksum_of(weights: &Pretrained, world: &Group) -> Result<Checksum> {
    let shares = world.all_gather_values(&weights.fingerprint(world.rank(), world.size()))?;
    Ok(Checksum(shares.into_iter().fold(0, u64::wrapping_add)))
}
