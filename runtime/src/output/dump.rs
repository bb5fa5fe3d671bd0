//! `output.dump` and `output.dump_activations`. Every rank takes part, and the lead writes.

use std::fs;
use std::path::Path;

use primus_rt_collectives::Group;
use primus_rt_data::Cursor;
use primus_rt_model::{Export, Region, Shards};
use safetensors::Dtype;

use crate::error::OnFile;
use crate::session::Session;
use crate::tensor_file::TensorFile;
use crate::together::Together;
use crate::trainer::sequences;
use crate::{Result, files};

pub(super) const CONTENT: &str = "primus-rt dump";
const LOGITS: &str = "logits";

/// A step's whole, unclipped gradients, a block at a time.
pub(crate) fn gradients(path: &Path, export: &Export, shards: &mut Shards, world: &Group) -> Result<()> {
    let tensors = export.tensors.iter().map(|tensor| (tensor.name.clone(), tensor.shape.clone()));
    let mut file = world.is_lead().then(|| TensorFile::create(&files::partial(path), CONTENT, tensors)).transpose()?;
    for block in 0..shards.blocks() {
        let gradients = shards.whole_gradients(block)?;
        if let Some(file) = &mut file {
            export
                .convert(&gradients)
                .iter()
                .try_for_each(|(tensor, values)| file.write(&tensor.name, values).map(drop))?;
        }
    }
    publish(file, path)
}

/// The tokens of the global batch at `cursor`, each block's output, and the first sample's logits.
///
/// Every rank runs all the samples, one at a time, so the file is the same in any layout.
pub(crate) fn activations(path: &Path, session: &Session, cursor: &Cursor, shards: &mut Shards) -> Result<()> {
    let (samples, seq_len) = (session.config.data.global_batch, session.config.data.seq_len);
    let mut batches = session.inputs.data.train_batches(cursor, 0..samples)?;
    let batch = batches.next().transpose()?.map(|(batch, _)| batch).unwrap_or_default();
    let mut file = None;
    for sample in 0..samples {
        let mut found = session.inputs.model.activations(shards, &sequences(&batch, seq_len, &(sample..sample + 1)))?;
        if sample == 0 && session.world().is_lead() {
            let stream = vec![samples, seq_len, session.inputs.spec.hidden_size()];
            let shape = |region: &Region| if region.name == LOGITS { region.shape.clone() } else { stream.clone() };
            let tensors = found.iter().map(|(region, _)| (region.name.clone(), Dtype::F32, shape(region)));
            let tensors = tensors.chain([("tokens".into(), Dtype::I32, vec![samples, seq_len])]);
            let created = TensorFile::create_typed(&files::partial(path), ("content", CONTENT), tensors)?;
            file.insert(created).write("tokens", &batch.tokens)?;
        }
        found.retain(|(region, _)| sample == 0 || region.name != LOGITS);
        if let Some(file) = &mut file {
            found.iter().try_for_each(|(region, values)| file.write(&region.name, values).map(drop))?;
        }
    }
    publish(file, path)
}

fn publish(file: Option<TensorFile>, path: &Path) -> Result<()> {
    file.map_or(Ok(()), |file| file.finish().and_then(|()| fs::rename(files::partial(path), path).writing(path)))
}
