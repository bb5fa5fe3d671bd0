//! `output.dump` and `output.dump_activations`. Every rank takes part, and rank 0 writes.

use std::fs;
use std::path::Path;

use primus_rt_collectives::{Axis, Group};
use primus_rt_data::{Batch, Cursor};
use primus_rt_model::{Export, ShardedParams};
use safetensors::Dtype;

use super::gather;
use crate::consensus::Consensus;
use crate::error::OnFile;
use crate::files::TensorFile;
use crate::setup::Session;
use crate::{Result, files};

pub(super) const CONTENT: &str = "primus-rt dump";
const LOGITS: &str = "logits";
const TOKENS: &str = "tokens";

/// Writes a step's whole, unclipped gradients.
pub(crate) fn gradients(path: &Path, export: &Export, shards: &ShardedParams, world: &Group) -> Result<()> {
    let tensors = export.with_gradients().map(|tensor| (tensor.name.clone(), tensor.shape.clone()));
    let mut file =
        world.is_rank_0().then(|| TensorFile::create(&files::partial(path), CONTENT, tensors)).transpose()?;
    gather::gradients(world, shards, export, |tensor, values| write(&mut file, &tensor.name, &values))?;
    publish(file, path)
}

/// Writes the tokens of the global batch at `cursor`, each unit's output, and the first sample's logits. `forward`
/// gives this rank's regions of those for one sample of the batch.
///
/// The samples go through the model one at a time, so the file does not depend on dp or the micro-batch.
pub(crate) fn activations(
    path: &Path,
    session: &Session,
    cursor: &Cursor,
    mut forward: impl FnMut(&Batch, usize) -> Result<gather::Pieces>,
) -> Result<()> {
    let world = session.world();
    let samples = session.config.data.global_batch;
    let mut batches = session.inputs.data.train_batches(cursor, 0..samples)?;
    let batch = batches.next().transpose()?.map(|(batch, _)| batch).unwrap_or_default();
    let mut file = world.is_rank_0().then(|| create_for_activations(path, session)).transpose()?;
    write(&mut file, TOKENS, &batch.tokens)?;
    // All data-parallel ranks run each sample, since they may need each other's weights.
    let reports = session.mesh.group(Axis::Dp).is_rank_0();
    for sample in 0..samples {
        let mut found = forward(&batch, sample)?;
        found.retain(|(region, _)| reports && (sample == 0 || region.name != LOGITS));
        gather::whole(world, found)?.iter().try_for_each(|(region, values)| write(&mut file, &region.name, values))?;
    }
    publish(file, path)
}

fn create_for_activations(path: &Path, session: &Session) -> Result<TensorFile> {
    let spec = &session.inputs.spec;
    let samples = session.config.data.global_batch;
    let seq_len = session.config.data.seq_len;
    let streams = ["embedding".into()].into_iter().chain((0..spec.layers()).map(|layer| format!("block.{layer}")));
    let streams = streams.map(|name| (name, Dtype::F32, vec![samples, seq_len, spec.hidden_size()]));
    let ends = [(LOGITS, Dtype::F32, [seq_len, spec.vocab_size()]), (TOKENS, Dtype::I32, [samples, seq_len])];
    let tensors = streams.chain(ends.map(|(name, dtype, shape)| (name.into(), dtype, shape.into())));
    TensorFile::create_typed(&files::partial(path), ("content", CONTENT), tensors)
}

fn write(file: &mut Option<TensorFile>, name: &str, values: &[impl bytemuck::Pod]) -> Result<()> {
    file.as_mut().map_or(Ok(()), |file| file.write(name, values).map(drop))
}

fn publish(file: Option<TensorFile>, path: &Path) -> Result<()> {
    file.map_or(Ok(()), |file| file.finish().and_then(|()| fs::rename(files::partial(path), path).writing(path)))
}
