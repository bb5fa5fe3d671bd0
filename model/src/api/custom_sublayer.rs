//! Adapts a user's sublayer to the trait that layers call, and checks it for mistakes that would pass unnoticed.

use std::sync::Arc;

use primus_rt_collectives as collectives;
use primus_rt_kernels as kernels;

use super::{Declare, Error, Result, Sublayer, Tape, Var};
use crate::nn::{LinearInput, TokenInfo};
use crate::spec::{CustomSpec, ModelSpec};
use crate::{autograd, params, sublayer};

/// One layer's instance of a user's sublayer.
pub(super) struct CustomSublayer<S> {
    name: Arc<str>,
    sublayer: S,
    /// The names of the sublayer's parameters, in the order of their declaration.
    parameters: Arc<[String]>,
}

impl<S: Sublayer> CustomSublayer<S> {
    /// Runs the user's `build` function for `spec`.
    pub fn new(
        build: impl Fn(&mut Declare) -> Result<S>,
        declare: &mut params::Declare,
        model: &ModelSpec,
        spec: &CustomSpec,
    ) -> crate::Result<Self> {
        let mut declare = Declare::new(declare, model, spec);
        let sublayer = build(&mut declare).map_err(|error| error.0)?;
        Ok(Self { name: spec.name.as_str().into(), sublayer, parameters: declare.finish(spec)?.into() })
    }

    /// Runs the forward, and checks the shape of its output and that its backward gives every gradient.
    fn checked_forward(&self, t: &mut Tape, x: Var) -> Result<Var> {
        let shape = x.0.value.shape();
        let y = self.sublayer.forward(t, x).and_then(|y| y.expect_shape(shape, "it"));
        let y = y.map_err(|error| Error(blame(&self.name, error.0)))?;

        let name = self.name.clone();
        let parameters = self.parameters.clone();
        let missing_gradients = t.missing_gradients.clone();
        t.inner.review_backward(move |result| {
            let forgotten = missing_gradients.borrow().first().map(|&index| {
                let way_out = "call `Backward::add_gradient`, with zeros if it has none";
                crate::Error::failed(format!("it reads {:?} but gives it no gradient; {way_out}", parameters[index]))
            });
            result.and(forgotten.map_or(Ok(()), Err)).map_err(|error| blame(&name, error))
        });
        Ok(y)
    }
}

impl<S: Sublayer> sublayer::Sublayer for CustomSublayer<S> {
    fn forward(&self, t: &mut autograd::Tape, x: LinearInput, tokens: &TokenInfo) -> crate::Result<autograd::Var> {
        let x = x.into_var(t.ctx)?;
        Tape::run(t, tokens, x.value.dtype(), |t| self.checked_forward(t, Var(x)))
    }

    fn check_layout(&self, layout: collectives::Layout) -> crate::Result<()> {
        self.sublayer.check_layout(layout).map_err(|error| error.0)
    }

    fn mixing_cost(&self, seq_len: usize) -> f64 {
        self.sublayer.mixing_cost(seq_len)
    }
}

/// Adds the sublayer's name to an error that its code has caused. Other errors, such as running out of memory, pass
/// unchanged.
fn blame(name: &str, error: crate::Error) -> crate::Error {
    use crate::Error::{Collective, Kernel, Misuse, Program};
    let (message, is_refusal) = match error {
        Program { message, is_refusal } => (message, is_refusal),
        Misuse(message) | Collective(collectives::Error::Misuse(message)) => (message, false),
        Kernel(error @ kernels::Error::Argument { .. }) => (error.to_string(), false),
        other => return other,
    };
    Program { message: format!("the sublayer {name:?}: {message}"), is_refusal }
}
