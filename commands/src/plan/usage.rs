//! The time and traffic that a stretch of a dry run took.

use std::ops::{Add, Mul, Sub};

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_kernels::Meta;

/// The process groups whose traffic a plan reports: each one's name in the output, and its mesh axis if it has one.
pub(super) const GROUPS: [(&str, Option<Axis>); 9] = [
    ("tp", Some(Axis::Tp)),
    ("ulysses", Some(Axis::Ulysses)),
    ("ring", Some(Axis::Ring)),
    ("context", Some(Axis::Context)),
    ("ep", Some(Axis::Ep)),
    ("pp", Some(Axis::Pp)),
    ("shard", Some(Axis::Shard)),
    ("expert_shard", None),
    ("replicas", Some(Axis::Replicas)),
];

/// The bytes that a rank has sent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct BytesSent {
    /// Those in each of the [`GROUPS`].
    pub groups: [f64; GROUPS.len()],
    /// Those that left its node.
    pub network: f64,
}

/// The times and kernel launches in a meta device's `Usage`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Time {
    pub busy_s: f64,
    pub waiting_s: f64,
    pub host_s: f64,
    pub launches: f64,
}

impl BytesSent {
    /// The bytes that the rank of `mesh` has sent so far.
    pub fn by(mesh: &Mesh) -> Self {
        Self::in_groups(mesh, |_| true)
    }

    /// As [`Self::by`], but only in the groups whose axis `counts`.
    pub fn in_groups(mesh: &Mesh, counts: impl Fn(Option<Axis>) -> bool) -> Self {
        let traffic = |axis: Option<Axis>| axis.map_or(mesh.expert_shard_traffic(), |axis| mesh.group(axis).traffic());
        let all = GROUPS.map(|(_, axis)| if counts(axis) { traffic(axis) } else { Default::default() });
        Self {
            groups: all.map(|traffic| traffic.bytes as f64),
            network: all.iter().map(|traffic| traffic.network_bytes as f64).sum(),
        }
    }

    /// The bytes sent along `axis`. `None` stands for the group that shards the experts.
    pub fn along(&mut self, axis: Option<Axis>) -> &mut f64 {
        &mut self.groups[GROUPS.iter().take_while(|group| group.1 != axis).count()]
    }

    fn zip(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        let groups = std::array::from_fn(|group| combine(self.groups[group], other.groups[group]));
        Self { groups, network: combine(self.network, other.network) }
    }
}

impl Time {
    /// The time that the device has taken so far.
    pub fn of(meta: &Meta) -> Self {
        let usage = meta.usage();
        Self { busy_s: usage.busy_s, waiting_s: usage.waiting_s, host_s: usage.host_s, launches: usage.launches as f64 }
    }

    /// The wall-clock time: a smooth maximum of the device's and the host's, since the host launches kernels while
    /// earlier ones run. Where both take about as long, each waits for the other at times.
    pub fn seconds(self) -> f64 {
        ((self.busy_s + self.waiting_s).powi(8) + self.host_s.powi(8)).sqrt().sqrt().sqrt()
    }

    fn zip(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            busy_s: combine(self.busy_s, other.busy_s),
            waiting_s: combine(self.waiting_s, other.waiting_s),
            host_s: combine(self.host_s, other.host_s),
            launches: combine(self.launches, other.launches),
        }
    }
}

macro_rules! figure_by_figure {
    ($($tally:ty),*) => {$(
        impl Add for $tally {
            type Output = Self;
            fn add(self, other: Self) -> Self {
                self.zip(other, |a, b| a + b)
            }
        }

        impl Sub for $tally {
            type Output = Self;
            fn sub(self, other: Self) -> Self {
                self.zip(other, |a, b| a - b)
            }
        }

        impl Mul<f64> for $tally {
            type Output = Self;
            fn mul(self, factor: f64) -> Self {
                self.zip(self, |a, _| a * factor)
            }
        }
    )*};
}

figure_by_figure!(BytesSent, Time);
