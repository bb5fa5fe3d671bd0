//! Gathers whole tensors on rank 0, from the regions that the ranks hold.

use std::ops::Range;

use primus_rt_collectives::Group;
use primus_rt_model::{Export, FileTensor, Region, ShardedParams, State};

use crate::{Error, Result};

/// Regions of tensors, each with its values.
pub type Pieces = Vec<(Region, Vec<f32>)>;

/// A [`Region`] in the form in which it is sent between ranks.
type Label = (String, Vec<usize>, Range<usize>, Range<usize>);

/// Returns, on rank 0, each whole tensor of which any rank has `pieces`, and nothing on the others. It blocks the host.
pub fn whole(world: &Group, pieces: Pieces) -> Result<Pieces> {
    let (regions, values): (Vec<_>, Vec<_>) = pieces.into_iter().unzip();
    let labels: Vec<Label> = regions.into_iter().map(|r| (r.name, r.shape, r.rows, r.columns)).collect();
    let labels = world.gather_bytes(&serde_json::to_vec(&labels).map_err(Error::failed)?)?;
    let values = world.gather_bytes(bytemuck::cast_slice(&values.concat()))?;

    let mut tensors = Pieces::new();
    for (labels, bytes) in labels.into_iter().zip(values).flat_map(|(labels, values)| labels.into_iter().zip(values)) {
        let mut values = bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        for (name, shape, rows, columns) in serde_json::from_slice::<Vec<Label>>(&labels).map_err(Error::failed)? {
            let index = tensors.iter().position(|(region, _)| region.name == name).unwrap_or_else(|| {
                // What no rank fills must not pass for a value.
                tensors.push((Region::whole(&name, &shape), vec![f32::NAN; shape.iter().product()]));
                tensors.len() - 1
            });
            let (region, tensor) = &mut tensors[index];
            for row in rows {
                let row = &mut tensor[row * region.columns.end..][columns.clone()];
                row.iter_mut().zip(&mut values).for_each(|(place, value)| *place = value);
            }
        }
    }
    Ok(tensors)
}

/// Calls `take` on rank 0 with each of the step's whole, unclipped gradients, named and shaped as in `export`. Only one
/// unit's gradients are held at a time.
pub fn gradients(
    world: &Group,
    shards: &ShardedParams,
    export: &Export,
    mut take: impl FnMut(&FileTensor, Vec<f32>) -> Result<()>,
) -> Result<()> {
    for unit in 0..shards.units() {
        let gradients = whole(world, shards.read(unit, State::Gradient)?)?;
        export.convert(&gradients).into_iter().try_for_each(|(tensor, values)| take(tensor, values))?;
    }
    Ok(())
}
