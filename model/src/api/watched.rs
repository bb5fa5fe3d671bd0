//! A program's own sublayer, watched for the mistakes that would otherwise pass unseen or unnamed.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use primus_rt_collectives as collectives;
use primus_rt_kernels as kernels;

use super::{Error, Result, Sublayer, Tape, Var};

/// The [`Parameter`](super::Parameter)s that a forward has read, and that its backward has given no gradient yet.
pub(super) type Owed = Rc<RefCell<BTreeSet<usize>>>;

pub(super) struct Watched {
    pub name: Arc<str>,
    pub sublayer: Box<dyn Sublayer>,
    /// Their names, in the order of their declaration.
    pub parameters: Arc<[String]>,
}

impl Sublayer for Watched {
    fn forward(&self, t: &mut Tape, x: Var) -> Result<Var> {
        let shape = x.0.tensor().shape();
        let y = self.sublayer.forward(t, x).and_then(|y| y.returned_as(shape, "it"));
        let y = y.map_err(|error| Error(blame(&self.name, error.0)))?;

        let (name, parameters, owed) = (self.name.clone(), self.parameters.clone(), t.owed.clone());
        t.inner.review_backward(move |result| {
            let forgotten = owed.borrow().first().map(|&index| {
                let way_out = "call `Backward::add_gradient`, with zeros if it has none";
                crate::Error::failed(format!("it reads {:?} but gives it no gradient; {way_out}", parameters[index]))
            });
            result.and(forgotten.map_or(Ok(()), Err)).map_err(|error| blame(&name, error))
        });
        Ok(y)
    }

    fn check_layout(&self, layout: collectives::Layout) -> Result<()> {
        self.sublayer.check_layout(layout)
    }

    fn mixing_cost(&self, seq_len: usize) -> f64 {
        self.sublayer.mixing_cost(seq_len)
    }
}

/// Names the sublayer in an error that its code has caused. Others, such as a full GPU, keep their kind.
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
