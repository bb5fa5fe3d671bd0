//! A mesh that loses one sum, for `verify` to notice.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use primus_rt_collectives::{Backend, Group, InFlight, Label, Mesh, Result, Work};

/// The ranks of `mesh`, which leave out their `nth` all-reduce or reduce-scatter, counted from 0 over all groups.
pub fn dropping_reduction(mesh: &Mesh, nth: usize) -> Mesh {
    let world = mesh.world();
    Mesh::new(world.rank(), world.size(), Arc::new(Dropping { group: world.clone(), nth, seen: Arc::default() }))
}

struct Dropping {
    /// The group that carries the other collectives.
    group: Group,
    nth: usize,
    seen: Arc<AtomicUsize>,
}

impl Backend for Dropping {
    fn start(&self, _: Label, work: Work) -> Result<Option<Arc<dyn InFlight>>> {
        let reduces = matches!(work, Work::AllReduce(..) | Work::ReduceScatter(_));
        if reduces && self.seen.fetch_add(1, Ordering::Relaxed) == self.nth {
            return Ok(None);
        }
        match work {
            Work::AllReduce(whole, reduce) => drop(self.group.all_reduce(whole.clone(), reduce)?.wait()?),
            Work::ReduceScatter(whole) => drop(self.group.reduce_scatter(whole.clone())?.wait()?),
            Work::AllGather(whole) => drop(self.group.all_gather(whole.clone())?.wait()?),
            Work::Exchange { sends, receives } => drop(self.group.exchange(sends.to_vec(), receives.to_vec())?.wait()?),
        }
        Ok(None)
    }

    fn split(&self, members: &[usize], _: usize) -> Result<Arc<dyn Backend>> {
        let first_members = self.group.all_gather_values(&members[0])?;
        let group = self.group.split(|rank| first_members[rank])?;
        Ok(Arc::new(Self { group, nth: self.nth, seen: self.seen.clone() }))
    }
}
