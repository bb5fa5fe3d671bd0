//! `output.dump`: a step's whole, unclipped gradients.

use std::fs;
use std::path::Path;

use primus_rt_collectives::Group;
use primus_rt_model::{Model, Shards};

use crate::error::OnFile;
use crate::tensor_file::TensorFile;
use crate::together::Together;
use crate::{Result, files};

pub(super) const CONTENT: &str = "primus-rt gradients";

/// Every rank must call it. The lead writes, a block at a time.
pub(crate) fn write(path: &Path, model: &Model, shards: &mut Shards, world: &Group) -> Result<()> {
    let (partial, tensors) = (files::partial(path), model.tensors().map(|tensor| (tensor.name, tensor.shape)));
    let mut file = world.is_lead().then(|| TensorFile::create(&partial, CONTENT, tensors)).transpose()?;
    for block in 0..shards.blocks() {
        for (region, values) in shards.whole_gradients(block)? {
            file.as_mut().map(|file| file.write(&region.name, &values)).transpose()?;
        }
    }
    file.map_or(Ok(()), |file| file.finish().and_then(|()| fs::rename(&partial, path).writing(path)))
}
