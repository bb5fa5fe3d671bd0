//! The config's `[parallel]` table, and `train.recompute`.

use std::time::Duration;

use primus_rt_collectives::{Layout, Mesh};
use primus_rt_kernels::Device;
use primus_rt_model::{Exchange, Named, Recompute, Zero};

use super::reader::{Kind, Reader, flag, number, whole};
use super::{MAX_SECONDS, custom};
use crate::Result;
use crate::pipeline::{Pipeline, ResolvedSchedule, Schedule, ScheduleKind, checked_placement};

/// The limit on a degree of parallelism: more ranks than any job has.
const MAX_DEGREE: usize = 1 << 20;
const ONE_CHUNK_EACH: [ScheduleKind; 2] = [ScheduleKind::OneForwardOneBackward, ScheduleKind::ZeroBubble];
/// The values of `parallel.zero`, from 1 to 3.
pub const ZERO_LEVELS: [Zero; 3] = [Zero::One, Zero::Two, Zero::Three];
/// The values of `train.recompute`, each with its name.
pub const RECOMPUTE: [(&str, Recompute); 3] =
    [("none", Recompute::None), ("selective", Recompute::Selective), ("full", Recompute::Full)];
/// Keys that other trainers have, which are spelled too much like ours for a guess to help.
const FOREIGN_KEYS: [(&str, &str); 4] = [
    ("parallel.dp", "--ranks or the launcher: data parallelism takes the ranks that the other keys leave"),
    ("parallel.cp", "parallel.ulysses or parallel.ring"),
    ("parallel.sp", "parallel.tp, which implies sequence parallelism"),
    ("parallel.vp", "parallel.virtual_stages"),
];

/// How a job's work and state are divided among its ranks.
#[derive(Clone, Debug)]
pub struct Parallel {
    /// The degree of each kind of parallelism.
    pub layout: Layout,
    /// The pipeline schedule.
    pub schedule: Named<dyn Schedule>,
    /// The number of chunks of the model on each pipeline rank.
    pub virtual_stages: usize,
    pub(crate) exchange: Exchange,
    /// The number of consecutive ranks that make a node, unless the ranks' hosts say.
    pub ranks_per_node: Option<usize>,
    /// The ZeRO level. Level 3 is FSDP.
    pub zero: Zero,
    /// Whether collectives overlap with computation.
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
        layout.tp = degree(reader, "tp");
        layout.pp = degree(reader, "pp");
        let schedule = custom::named(reader, "parallel.schedule", reader.registry.schedules.clone());
        let virtual_stages = degree(reader, "virtual_stages");
        if virtual_stages > 1 && ONE_CHUNK_EACH.iter().any(|kind| schedule.is_called(kind.name())) {
            reader
                .refuse("parallel.virtual_stages", "it needs parallel.schedule = \"interleaved\"; set that, or use 1");
        }
        layout.ulysses = degree(reader, "ulysses");
        layout.ring = degree(reader, "ring");
        let code = custom::named(reader, "parallel.context_exchange", reader.registry.exchanges.clone());
        layout.ep = degree(reader, "ep");
        layout.replicas = degree(reader, "replicas");
        Self {
            layout,
            schedule,
            virtual_stages,
            exchange: Exchange { code, custom: custom::options(reader) },
            ranks_per_node: reader.optional("parallel.ranks_per_node", whole(1..=MAX_DEGREE)),
            zero: ZERO_LEVELS[reader.or("parallel.zero", whole(1..=ZERO_LEVELS.len()), 1) - 1],
            overlap: reader.or("parallel.overlap", flag(), true),
            timeout: Duration::from_secs_f64(reader.or("parallel.timeout_s", number(0.001..=MAX_SECONDS), 600.0)),
        }
    }

    /// A copy of these settings with no parallelism of any kind.
    pub fn on_one_rank(&self) -> Self {
        let schedule = ScheduleKind::OneForwardOneBackward.into();
        Self { layout: Layout::default(), schedule, virtual_stages: 1, zero: Zero::One, ..self.clone() }
    }

    pub(crate) fn has_schedule(&self, kind: ScheduleKind) -> bool {
        self.schedule.is_called(kind.name())
    }

    /// The pipeline rank of each chunk of the model. It is valid only if `faults` finds none.
    pub fn holders(&self) -> Vec<usize> {
        self.schedule.value.placement(&self.pipeline())
    }

    /// The pipeline schedule of a step with this many micro-batches.
    pub fn resolve_schedule(&self, micro_batches: usize, recompute: Recompute) -> Result<ResolvedSchedule> {
        ResolvedSchedule::new(&self.schedule, &Pipeline { recompute, ..self.pipeline() }, micro_batches)
    }

    /// The reasons why the schedule cannot place a model of this many `units`, or the context exchange cannot run on
    /// `ranks`. A unit is the embedding, a layer or the LM head.
    pub(crate) fn faults(&self, ranks: usize, units: usize) -> Vec<String> {
        self.placement_fault(units).into_iter().chain(self.exchange_fault(ranks)).collect()
    }

    fn placement_fault(&self, units: usize) -> Option<String> {
        let pp = self.layout.pp;
        let virtual_stages = self.virtual_stages;
        let name = &self.schedule.name;
        let (chunks, also) = if pp * virtual_stages > units {
            let also = (virtual_stages > 1).then(|| format!(", parallel.virtual_stages = {virtual_stages}"));
            (pp * virtual_stages, also.unwrap_or_default())
        } else {
            match checked_placement(&self.schedule, &self.pipeline()) {
                Ok(holders) => (holders.len(), format!(", parallel.schedule = {name:?}")),
                Err(error) => return Some(error.to_string()),
            }
        };
        let layers = format!("{} layer{}", units - 2, if units == 3 { "" } else { "s" });
        let problem = format!("the model's embedding, {layers} and head make at most {units} stages, not {chunks}");
        (chunks > units).then(|| format!("parallel.pp = {pp}{also}: {problem}"))
    }

    /// Why the context exchange cannot run. Degrees that do not divide `ranks` are reported elsewhere.
    fn exchange_fault(&self, ranks: usize) -> Option<String> {
        let name = self.own_exchange()?;
        let mesh = Mesh::meta(ranks, 0).and_then(|mesh| mesh.with_layout(self.layout)).ok()?;
        let problem = self.exchange.open(&mesh, &Device::meta()).err()?;
        Some(format!("parallel.context_exchange = {name:?}: {problem}"))
    }

    /// The name of the context exchange, if one is used and it is not the default.
    fn own_exchange(&self) -> Option<&str> {
        let code = &self.exchange.code;
        let Layout { ring, ulysses, .. } = self.layout;
        (ring * ulysses > 1 && code.name != Exchange::default().code.name).then_some(&code.name)
    }

    fn pipeline(&self) -> Pipeline {
        Pipeline {
            ranks: self.layout.pp,
            virtual_stages: self.virtual_stages,
            custom: self.exchange.custom.clone(),
            recompute: Recompute::None,
        }
    }

    /// Arranges the ranks of `mesh` in this layout. Every rank must call it.
    pub fn arrange(&self, mesh: &Mesh) -> Result<Mesh> {
        let mesh = mesh.with_layout(self.layout)?;
        let mesh = if let Some(count) = self.ranks_per_node { mesh.with_ranks_per_node(count) } else { mesh };
        Ok(if self.overlap { mesh } else { mesh.without_overlap() })
    }

    /// The degrees of parallelism that divide one sequence's work, each with its key's name.
    pub(crate) fn degrees(&self) -> [(&'static str, usize); 4] {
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
        text.extend((self.layout.pp > 1).then(|| format!(", {}", self.schedule.name)));
        text.extend((self.virtual_stages > 1).then(|| format!(" in {} virtual stages", self.virtual_stages)));
        text.extend(self.own_exchange().map(|name| format!(", {name} exchange")));
        text.extend(ZERO_LEVELS.iter().position(|&zero| zero == self.zero).map(|at| format!(", ZeRO {}", at + 1)));
        text.extend((self.layout.replicas > 1).then(|| format!(" in {} replicas", self.layout.replicas)));
        text
    }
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
