//! Splitting a group into arbitrary subgroups, as `MPI_Comm_split` does.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex};

use super::Group;
use crate::backend::Backend;
use crate::{Result, lock};

/// A cache of one group's splits. The key is every member's part, and the value this rank's back end and its splits.
#[derive(Clone, Default)]
pub(super) struct Splits(Arc<Mutex<BTreeMap<Vec<usize>, Part>>>);

type Part = (Option<Arc<dyn Backend>>, Splits);

impl Group {
    /// The ranks to which `part_of` gives the same number as to this one, in order. Every member must call it alike.
    ///
    /// A split that was made before costs nothing. Its traffic counts as this group's.
    pub fn split(&self, part_of: impl Fn(usize) -> usize) -> Result<Self> {
        let parts: Vec<_> = (0..self.size).map(part_of).collect();
        let members: Vec<_> = (0..self.size).filter(|&member| parts[member] == parts[self.rank]).collect();
        let Some(backend) = self.backend.as_ref().filter(|_| members.len() < self.size) else {
            return Ok(self.clone());
        };
        let rank = members.partition_point(|&member| member < self.rank);
        let (backend, splits) = match lock(&self.splits.0).entry(parts) {
            Entry::Occupied(known) => known.get().clone(),
            // A rank that ends up alone takes part too, since the others wait for it.
            Entry::Vacant(place) => place.insert((self.part(&**backend, &members, rank)?, Splits::default())).clone(),
        };
        let backend = backend.filter(|_| members.len() > 1);
        Ok(Self { rank, size: members.len(), backend, reducer: None, splits, ..self.clone() })
    }

    /// Each member's part in every split so far, in an order that all members share.
    pub(crate) fn splits_made(&self) -> Vec<Vec<usize>> {
        lock(&self.splits.0).keys().cloned().collect()
    }

    pub(super) fn part(&self, all: &dyn Backend, members: &[usize], rank: usize) -> Result<Option<Arc<dyn Backend>>> {
        let mut part = None;
        self.monitor.follow(self.label("split"), || {
            part = Some(all.split(members, rank)?);
            Ok(None)
        })?;
        Ok(part)
    }
}
