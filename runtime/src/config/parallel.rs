//! `[parallel]`, and `train.recompute`.

use std::time::Duration;

use primus_rt_collectives::{Layout, Mesh};
use primus_rt_model::{Recompute, Zero};

use super::MAX_SECONDS;
use super::reader::{Kind, Reader, flag, number, whole, word};
use crate::Result;
use crate::schedule::ScheduleKind;

/// More ranks than any job has.
const MAX_DEGREE: usize = 1 << 20;
const ZERO_LEVELS: [Zero; 3] = [Zero::One, Zero::Two, Zero::Three];
const RECOMPUTE: [(&str, Recompute); 3] =
    [("none", Recompute::None), ("selective", Recompute::Selective), ("full", Recompute::Full)];
/// Keys that other trainers have, which are spelled too much like ours for a guess to help.
const FOREIGN_KEYS: [(&str, &str); 4] = [
    ("parallel.dp", "--ranks or the launcher: data parallelism takes the ranks that the other keys leave"),
    ("parallel.cp", "parallel.ulysses or parallel.ring"),
    ("parallel.sp", "parallel.tp, which implies sequence parallelism"),
    ("parallel.vp", "parallel.virtual_stages"),
];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Parallel {
    pub layout: Layout,
    pub schedule: ScheduleKind,
    pub virtual_stages: usize,
    pub zero: Zero,
    pub overlap: bool,
    pub(super) timeout: Duration,
}

impl Parallel {
    pub(super) fn read(reader: &mut Reader) -> Self {
        for (key, instead) in FOREIGN_KEYS {
            if reader.has(key) {
                reader.take::<()>(key, Kind::new(instead, |_| None));
            }
        }
        let degree = |reader: &mut Reader, name| reader.or(&format!("parallel.{name}"), whole(1..=MAX_DEGREE), 1);
        let mut layout = Layout::default();
        (layout.tp, layout.pp) = (degree(reader, "tp"), degree(reader, "pp"));
        let schedules = word("\"1f1b\", \"interleaved\" or \"zero-bubble\"");
        let schedule = reader.or("parallel.schedule", schedules, ScheduleKind::OneForwardOneBackward);
        let virtual_stages = degree(reader, "virtual_stages");
        if virtual_stages > 1 && schedule != ScheduleKind::Interleaved {
            reader
                .refuse("parallel.virtual_stages", "it needs parallel.schedule = \"interleaved\"; set that, or use 1");
        }
        (layout.ulysses, layout.ring) = (degree(reader, "ulysses"), degree(reader, "ring"));
        layout.ep = degree(reader, "ep");
        layout.replicas = degree(reader, "replicas");
        Self {
            layout,
            schedule,
            virtual_stages,
            zero: ZERO_LEVELS[reader.or("parallel.zero", whole(1..=ZERO_LEVELS.len()), 1) - 1],
            overlap: reader.or("parallel.overlap", flag(), true),
            timeout: Duration::from_secs_f64(reader.or("parallel.timeout_s", number(0.001..=MAX_SECONDS), 600.0)),
        }
    }

    /// No parallelism of any kind.
    pub fn on_one_rank(self) -> Self {
        let schedule = ScheduleKind::OneForwardOneBackward;
        Self { layout: Layout::default(), schedule, virtual_stages: 1, zero: Zero::One, ..self }
    }

    /// The ranks of `mesh`, in this layout. Every rank must call it.
    pub fn arrange(&self, mesh: &Mesh) -> Result<Mesh> {
        let mesh = mesh.with_layout(self.layout)?;
        Ok(if self.overlap { mesh } else { mesh.without_overlap() })
    }

    /// The degrees that cut one sequence's work, by their keys' names.
    pub fn degrees(&self) -> [(&'static str, usize); 4] {
        let Layout { tp, pp, ulysses, ring, .. } = self.layout;
        [("tp", tp), ("pp", pp), ("ulysses", ulysses), ("ring", ring)]
    }

    /// How many ranks work on each sequence.
    pub fn ranks_per_sequence(&self) -> usize {
        self.degrees().iter().fold(1, |ranks, &(_, degree)| ranks.saturating_mul(degree))
    }

    /// The layout of `ranks` ranks, such as "dp 2 x tp 2 x pp 4, 1f1b, ZeRO 3 in 2 replicas".
    pub fn describe(&self, ranks: usize) -> String {
        let mut text = format!("dp {}", ranks / self.ranks_per_sequence());
        let degrees = self.degrees().into_iter().filter(|&(_, degree)| degree > 1);
        text.extend(degrees.map(|(name, degree)| format!(" x {name} {degree}")));
        text.extend((self.layout.ep > 1).then(|| format!(", ep {}", self.layout.ep)));
        text.extend((self.layout.pp > 1).then(|| format!(", {}", self.schedule.name())));
        text.extend((self.virtual_stages > 1).then(|| format!(" in {} virtual stages", self.virtual_stages)));
        text.extend(ZERO_LEVELS.iter().position(|&zero| zero == self.zero).map(|at| format!(", ZeRO {}", at + 1)));
        text.extend((self.layout.replicas > 1).then(|| format!(" in {} replicas", self.layout.replicas)));
        text
    }
}

/// The degrees of parallelism that `config` asks for.
pub fn layout_of(config: &super::Config) -> Layout {
    config.parallel.layout
}

pub(super) fn recompute(reader: &mut Reader) -> Recompute {
    let named = |value: &toml::Value| {
        RECOMPUTE.into_iter().find(|(name, _)| value.as_str().is_some_and(|text| text.eq_ignore_ascii_case(name)))
    };
    let kind = Kind::new("\"none\", \"selective\" or \"full\"", named);
    let (name, recompute) = reader.take("train.recompute", kind).unwrap_or(RECOMPUTE[0]);
    reader.resolved.set("train.recompute", name);
    recompute
}
