//! The step to compare: the config's own if one rank can take it, or else a smaller one in the same layout.

use std::ops::Range;

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_data::Batch;
use primus_rt_model::{Export, Model, ModelSpec, Recompute};
use primus_rt_runtime::setup::{Session, Workload};
use primus_rt_runtime::train::memory;
use primus_rt_runtime::{Consensus, Error, Result, host};
use serde::{Deserialize, Serialize};

/// The most FLOPs in the one-rank step: about ten seconds, which the other ranks have to wait several times over.
const MOST_GPU_FLOPS: f64 = 4e15;
const MOST_CPU_FLOPS: f64 = 5e11;
/// Sequences are not cut to fewer tokens than this, nor to less than a chunk of the delta rule for each rank of the
/// context.
const SHORT_SEQUENCE: usize = 256;
const SHORT_RUN: usize = 64;
/// The host memory that rank 0 needs for each parameter: two gradients and a weight, in f32.
const HOST_BYTES_PER_PARAMETER: u64 = 12;

/// The sizes of the step to compare.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Trial {
    pub spec: ModelSpec,
    seq_len: usize,
    /// The number of sequences of each data-parallel rank.
    pub sequences: usize,
}

/// A trial's model, and the names of its gradients.
pub(super) struct TrialModel {
    model: Model,
    export: Export,
}

impl Trial {
    /// The largest trial of `spec`, or of a smaller model, that one rank can take. All ranks get rank 0's choice.
    pub fn choose(session: &Session, spec: ModelSpec) -> Result<Self> {
        let mut chosen = session.world().on_rank_0(|| {
            let mut trial = Self { spec, ..Self::configured(session) };
            while let Some(smaller) = trial.next(session)? {
                trial = smaller;
            }
            Ok(trial)
        })?;
        chosen.spec = chosen.spec.bind(&session.config.registry.sublayers);
        Ok(chosen)
    }

    /// How the trial differs from the config's step, in words, if it does.
    pub fn changes(&self, session: &Session) -> Result<Option<String>> {
        let dp = session.mesh.group(Axis::Dp).size();
        let sizes = |trial: &Self| -> Result<_> {
            let spec = &trial.spec;
            let parameters = Model::new(spec)?.parameter_count() as usize;
            Ok([parameters, spec.layers(), spec.hidden_size(), spec.vocab_size(), trial.seq_len, dp * trial.sequences])
        };
        let names = ["parameters", "layers", "hidden size", "vocabulary", "data.seq_len", "train.global_batch"];
        let changes = names.into_iter().zip(sizes(&Self::configured(session))?).zip(sizes(self)?);
        let changes = changes.filter(|((_, from), to)| from != to);
        let changes: Vec<_> = changes.map(|((name, from), to)| format!("{name} from {from} to {to}")).collect();
        let list = changes.join(", ");
        Ok((!changes.is_empty()).then(|| {
            if self.spec == session.inputs.spec {
                format!("shrunk the step, and kept the layout: {list}")
            } else {
                format!("shrunk the model, and kept the layout: {list}; its weights are random")
            }
        }))
    }

    /// These rows of the run's first batch, cut to the trial's length and vocabulary.
    pub fn batch(&self, session: &Session, rows: Range<usize>) -> Result<Batch> {
        let data = &session.inputs.data;
        let vocab_size = self.spec.vocab_size() as i32;
        let first = data.train_batches(&data.start(), rows)?.next();
        let (mut batch, _) = first.ok_or_else(|| Error::failed("the training data has ended"))??;
        for values in [&mut batch.tokens, &mut batch.targets, &mut batch.positions] {
            *values =
                values.chunks(session.config.data.seq_len).flat_map(|row| &row[..self.seq_len]).copied().collect();
        }
        batch.tokens.iter_mut().chain(&mut batch.targets).filter(|id| **id > 0).for_each(|id| *id %= vocab_size);
        Ok(batch)
    }

    fn configured(session: &Session) -> Self {
        Self {
            spec: session.inputs.spec.clone(),
            seq_len: session.config.data.seq_len,
            sequences: session.rows().len(),
        }
    }

    /// A smaller trial, if this one is too large and there is one. The model is shrunk last.
    fn next(&self, session: &Session) -> Result<Option<Self>> {
        let parallel = &session.config.parallel;
        let built = TrialModel::new(self, session)?;
        let halved = |size: usize, least: usize| (size > least).then(|| size.div_ceil(2).max(least));
        let shortest = SHORT_SEQUENCE.max(SHORT_RUN * parallel.layout.ring * parallel.layout.ulysses).min(self.seq_len);
        let shorter = halved(self.seq_len, shortest).map(|seq_len| Self { seq_len, ..self.clone() });
        let fewer = halved(self.sequences, least_micro_batches(session));
        let fewer = fewer.map(|sequences| Self { sequences, ..self.clone() });
        let smaller = self.spec.smaller(parallel.holders().len());
        let smaller = smaller.map(|spec| Self { spec, ..self.clone() });

        let tokens = session.mesh.group(Axis::Dp).size() * self.sequences * self.seq_len;
        let most_flops = if session.device.is_cpu() { MOST_CPU_FLOPS } else { MOST_GPU_FLOPS };
        Ok(if !(Self { seq_len: shortest, ..self.clone() }).fits(&built, session)? {
            smaller
        } else if built.model.flops_per_token(self.seq_len) as f64 * tokens as f64 > most_flops {
            fewer.or(shorter).or(smaller)
        } else if !self.fits(&built, session)? {
            shorter
        } else {
            None
        })
    }

    /// Whether there is memory for the trial, a sequence at a time.
    fn fits(&self, built: &TrialModel, session: &Session) -> Result<bool> {
        let in_layout = built.workload(self, session);
        let one_rank = Workload { sequences: 1, ..on_one_rank(&in_layout) };
        let half_the_host = host::memory().unwrap_or(u64::MAX) / 2;
        let Some(room) = half_the_host.checked_sub(HOST_BYTES_PER_PARAMETER * built.model.parameter_count()) else {
            return Ok(false);
        };
        let batch = self.batch(session, 0..self.sequences)?;
        if let Some(card) = session.device.total_memory() {
            let needed = memory::dry_run(&one_rank, &batch, 1)?.peak_memory();
            return Ok(needed <= memory::gpu_budget(card, 0));
        }
        let rank_0 = memory::cpu_memory(&in_layout, &batch, in_layout.micro_batch.unwrap_or(1).min(self.sequences))?;
        let all_ranks = rank_0.saturating_mul(session.world().size() as u64);
        Ok(all_ranks.max(memory::cpu_memory(&one_rank, &batch, 1)?) <= room)
    }
}

impl TrialModel {
    pub fn new(trial: &Trial, session: &Session) -> Result<Self> {
        let family = session.config.family.as_deref().filter(|_| trial.spec == session.inputs.spec);
        let model = session.inputs.model.shrunk_to(&trial.spec)?;
        let mut export = Export::new(&trial.spec, family)?;
        export.train_only(&model, session.workload().groups)?;
        Ok(Self { model, export })
    }

    /// This rank's part of the trial, in the config's layout.
    pub fn workload<'a>(&'a self, trial: &'a Trial, session: &'a Session) -> Workload<'a> {
        let &Trial { ref spec, seq_len, sequences } = trial;
        let configured = Workload { evaluates: false, ..session.workload() };
        let is_cut = sequences < configured.sequences;
        let micro_batch = if is_cut {
            Some(configured.micro_batch.unwrap_or(1).min(sequences / least_micro_batches(session)))
        } else {
            configured.micro_batch
        };
        Workload { spec, model: &self.model, export: &self.export, seq_len, sequences, micro_batch, ..configured }
    }
}

/// All of a workload on one rank, with nothing recomputed.
pub(super) fn on_one_rank<'a>(workload: &Workload<'a>) -> Workload<'a> {
    Workload {
        mesh: Mesh::single(),
        parallel: workload.parallel.on_one_rank(),
        recompute: Recompute::None,
        sequences: workload.sequences * workload.mesh.group(Axis::Dp).size(),
        micro_batch: None,
        ..workload.clone()
    }
}

/// The fewest micro-batches to add up gradients, and to take a pipeline through its steady state.
fn least_micro_batches(session: &Session) -> usize {
    2 * session.config.parallel.layout.pp
}
