//! Declarations of what training measures rather than learns: FP8 amax histories and expert loads.

use primus_rt_kernels::ops::Element;

use super::ParamId;

/// The declaration of a tensor whose magnitude is followed.
#[derive(Clone, Debug)]
pub(crate) struct AmaxDecl {
    pub name: String,
    pub element: Element,
}

/// Its place among the declarations.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AmaxId(pub(crate) usize);

/// The declaration of a router whose choices are counted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RouterDecl {
    pub experts: usize,
    pub bias: Option<ParamId>,
}

/// Its place among the declarations.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RouterId(pub(crate) usize);
