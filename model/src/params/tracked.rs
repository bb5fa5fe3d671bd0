//! Declarations of what training measures rather than learns: FP8 amax histories and expert loads.

use primus_rt_kernels::quantize::Element;

use super::ParamId;

/// The declaration of a tensor whose largest magnitude (amax) is recorded in each step, for FP8 delayed scaling.
#[derive(Clone, Debug)]
pub(crate) struct AmaxDecl {
    /// The name of the tensor's amax history in checkpoints.
    pub name: String,
    /// The FP8 format that the tensor is quantized to.
    pub element: Element,
}

impl AmaxDecl {
    /// What follows the tensor's name in that of its history.
    pub const SUFFIX: &str = "_amax";
}

/// The index of an [`AmaxDecl`] in the model.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AmaxId(pub usize);

/// The declaration of a router whose tokens per expert are counted in each step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RouterDecl {
    pub experts: usize,
    /// The bias that auxiliary-loss-free balancing moves, if the router has one.
    pub bias: Option<ParamId>,
}

/// The index of a [`RouterDecl`] in the model.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RouterId(pub usize);
