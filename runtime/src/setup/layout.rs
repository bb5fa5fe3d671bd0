//! Whether a parallel layout can run, and the nearest layouts that can.

use primus_rt_collectives::Layout;
use primus_rt_model::{Model, read_spec};

use crate::config::{BYTES_VOCAB_SIZE, ModelConfig, ModelLocation, Parallel};
use crate::{Config, Error, Result};

const SUGGESTIONS: usize = 3;

/// The job, batch and model that a parallel layout has to suit.
pub struct LayoutConstraints<'a> {
    /// The number of ranks in the job.
    pub ranks: usize,
    /// The number of sequences per step, over all ranks.
    pub global_batch: usize,
    /// The model, or `None` while it is not known.
    pub model: Option<&'a Model>,
}

impl Config {
    /// Refuses a number of ranks that this config cannot run on.
    pub fn check_ranks(&self, ranks: usize) -> Result<()> {
        // Only a model that is at hand counts here. Whatever keeps it from opening is reported when the run opens it.
        let spec = match &self.model {
            ModelConfig::Sizes(sizes) => sizes.clone().spec(BYTES_VOCAB_SIZE).ok(),
            ModelConfig::From { place: ModelLocation::Folder(folder), .. } => read_spec(folder).ok(),
            ModelConfig::From { .. } => None,
        };
        let model = spec.and_then(|spec| Model::new(&spec).ok());
        LayoutConstraints { ranks, global_batch: self.data.global_batch, model: model.as_ref() }.check(&self.parallel)
    }
}

impl LayoutConstraints<'_> {
    /// Refuses a layout that cannot run. The error lists every fault, and then the nearest layouts that have none.
    pub fn check(&self, parallel: &Parallel) -> Result<()> {
        let faults = self.faults(parallel);
        if faults.is_empty() {
            return Ok(());
        }
        let nearest = self.nearest(parallel).map(|other| format!("\n  {}", changes(parallel, &other, self.ranks)));
        let ranks = count(self.ranks, "rank");
        let nearest = Some(nearest.collect::<String>()).filter(|lines| !lines.is_empty());
        let nearest = nearest.map(|lines| format!("\nThe nearest that can run on {ranks}:{lines}"));
        Err(Error::refused(faults.join("\n") + &nearest.unwrap_or_default()))
    }

    /// Every reason why the layout cannot run.
    pub fn faults(&self, parallel: &Parallel) -> Vec<String> {
        let mut faults = self.grid_faults(parallel);
        if let Some(model) = self.model {
            faults.extend(model.faults(&parallel.layout).iter().map(ToString::to_string));
            faults.extend(parallel.faults(self.ranks, model.units()));
        }
        faults
    }

    fn grid_faults(&self, parallel: &Parallel) -> Vec<String> {
        let ranks = self.ranks;
        let batch = self.global_batch;
        let per_sequence = parallel.ranks_per_sequence();
        if ranks == 0 || !ranks.is_multiple_of(per_sequence) {
            let degrees = parallel.degrees().into_iter().filter(|&(_, degree)| degree > 1);
            let keys: Vec<_> = degrees.map(|(name, degree)| format!("parallel.{name} = {degree}")).collect();
            return vec![format!(
                "{}: the job has {}, and this layout takes a multiple of {per_sequence}; change the layout, \
                 or the number of ranks (--ranks, or the launcher's)",
                keys.join(", "),
                count(ranks, "rank")
            )];
        }
        let dp = ranks / per_sequence;
        let Layout { ring, ulysses, replicas, ep, .. } = parallel.layout;
        let mut faults = Vec::new();
        let holders = dp * ring * ulysses;
        if !holders.is_multiple_of(replicas) {
            faults.push(format!("parallel.replicas = {replicas}: use a divisor of dp x ring x ulysses = {holders}"));
        } else if !(holders / replicas).is_multiple_of(ep) {
            let shards = holders / replicas;
            faults.push(format!("parallel.ep = {ep}: use a divisor of dp x ring x ulysses / replicas = {shards}"));
        }
        if !batch.is_multiple_of(dp) {
            let above = batch.next_multiple_of(dp);
            let nearest = if above > dp { format!("{} or {above}", above - dp) } else { above.to_string() };
            let kind = if dp == ranks { "" } else { " data-parallel" };
            faults.push(format!(
                "train.global_batch = {batch}: {dp}{kind} ranks cannot share it equally; \
                 use a multiple of {dp}, such as {nearest}, or a number of{kind} ranks that divides {batch}"
            ));
        }
        faults
    }

    /// The layouts nearest to `wanted` that can run. Ring attention takes any number of ranks, so there is always one,
    /// unless a program's own parts refuse it.
    fn nearest(&self, wanted: &Parallel) -> impl Iterator<Item = Parallel> {
        let mut layouts: Vec<_> = grids(self.ranks).map(|grid| self.adapt(wanted, grid)).collect();
        layouts.sort_by_cached_key(|other| distance(wanted, other));
        layouts.into_iter().filter(|other| self.faults(other).is_empty()).take(SUGGESTIONS)
    }

    /// `wanted` with these degrees, and as much of its replicas, ep and virtual stages as they allow.
    fn adapt(&self, wanted: &Parallel, [tp, pp, ulysses, ring]: [usize; 4]) -> Parallel {
        let mut other = wanted.clone();
        let replicas = divisors(self.ranks / tp / pp).filter(|&replicas| replicas <= wanted.layout.replicas).last();
        other.layout.tp = tp;
        other.layout.pp = pp;
        other.layout.ulysses = ulysses;
        other.layout.ring = ring;
        other.layout.replicas = replicas.unwrap_or(1);
        let cuts_experts = |&ep: &usize| {
            let mut layout = Layout::default();
            layout.ep = ep;
            ep <= wanted.layout.ep && self.model.is_none_or(|model| model.faults(&layout).is_empty())
        };
        other.layout.ep =
            divisors(self.ranks / tp / pp / other.layout.replicas).filter(cuts_experts).last().unwrap_or(1);
        other.virtual_stages =
            self.model.map_or(usize::MAX, |model| model.units() / pp).clamp(1, wanted.virtual_stages);
        other
    }
}

/// Every `[tp, pp, ulysses, ring]` whose product divides `ranks`.
fn grids(ranks: usize) -> impl Iterator<Item = [usize; 4]> {
    divisors(ranks).flat_map(move |tp| {
        divisors(ranks / tp).flat_map(move |pp| {
            let rest = ranks / tp / pp;
            divisors(rest).flat_map(move |ulysses| divisors(rest / ulysses).map(move |ring| [tp, pp, ulysses, ring]))
        })
    })
}

/// The divisors of `n`, smallest first.
pub fn divisors(n: usize) -> impl Iterator<Item = usize> {
    let small = (1..=n.isqrt()).filter(move |&divisor| n.is_multiple_of(divisor));
    small.clone().chain(small.rev().filter(move |&divisor| divisor * divisor < n).map(move |divisor| n / divisor))
}

fn keys(parallel: &Parallel) -> impl Iterator<Item = (&'static str, usize)> {
    let Layout { replicas, ep, .. } = parallel.layout;
    let rest = [("virtual_stages", parallel.virtual_stages), ("replicas", replicas), ("ep", ep)];
    parallel.degrees().into_iter().chain(rest)
}

/// How far apart two layouts are: the sum of the log ratios of their keys, and of their ranks per sequence, which
/// decide a rank's memory.
fn distance(a: &Parallel, b: &Parallel) -> u64 {
    let pairs = keys(a).zip(keys(b)).map(|((_, a), (_, b))| (a, b));
    let pairs = pairs.chain([(a.ranks_per_sequence(), b.ranks_per_sequence())]);
    pairs.map(|(a, b)| ((a as f64 / b as f64).ln().abs() * 1e3).round() as u64).sum()
}

/// The `--set` options that turn `from` into `to`.
fn changes(from: &Parallel, to: &Parallel, ranks: usize) -> String {
    let changed = keys(from).zip(keys(to)).filter(|(from, to)| from != to);
    let options: String = changed.map(|(_, (name, value))| format!("--set parallel.{name}={value} ")).collect();
    format!("{options}({})", to.describe(ranks))
}

fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}
