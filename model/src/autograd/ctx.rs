//! The context that every op runs in, in the forward and in the backward.

use primus_rt_collectives::{Axis, Group, Mesh};
use primus_rt_kernels::{DType, Device, Tensor};

use crate::error::Result;
use crate::params::ParamId;
use crate::statistics::RunningStats;
use crate::zero::ShardedParams;

/// One rank's device, its mesh of process groups, its parameters and its running statistics.
#[derive(Clone, Copy)]
pub(crate) struct Ctx<'a> {
    pub device: &'a Device,
    pub mesh: &'a Mesh,
    pub params: &'a ShardedParams,
    /// The FP8 amax histories and the experts' loads.
    pub stats: &'a RunningStats,
}

impl<'a> Ctx<'a> {
    /// This rank's process group along `axis`.
    pub fn group(self, axis: Axis) -> &'a Group {
        self.mesh.group(axis)
    }

    /// The gradient buffer of `id`, for a kernel that always writes one beside the input's gradient.
    ///
    /// A frozen parameter has no such buffer and gets a throwaway one, so use this only for small parameters.
    pub fn gradient_or_scratch(self, id: ParamId) -> Result<Tensor> {
        let [rows, columns] = id.shape();
        match self.params.gradient(id)? {
            Some(gradient) => Ok(gradient),
            None => Ok(Tensor::zeros(self.device, DType::F32, rows, columns)?),
        }
    }

    /// [`Self::gradient_or_scratch`], for a parameter that a layer may not have.
    pub fn optional_gradient_or_scratch(self, id: Option<ParamId>) -> Result<Option<Tensor>> {
        id.map(|id| self.gradient_or_scratch(id)).transpose()
    }
}
