//! The input of a plan: a config's model and batch and a cluster, without any data or weights.

use primus_rt_collectives::{Layout, Links, Mesh};
use primus_rt_data::Batch;
use primus_rt_kernels::{DType, Device, Meta};
use primus_rt_model::{Export, Model, ModelSpec, ParamGroups, Purpose, Recompute};
use primus_rt_runtime::config::{Init, ModelConfig, Parallel, Precision, emulation_note};
use primus_rt_runtime::setup::origin::Origin;
use primus_rt_runtime::setup::{Workload, adapt_spec, open_objective, param_groups};
use primus_rt_runtime::train::memory;
use primus_rt_runtime::{Config, Event, Observer, Result};

use super::Node;

pub(crate) struct PlanInput<'a> {
    pub config: &'a Config,
    pub ranks: usize,
    pub node: &'a Node,
    pub links: Links,
    pub spec: ModelSpec,
    pub model: Model,
    export: Export,
    pub groups: ParamGroups,
    precision: Precision,
}

impl<'a> PlanInput<'a> {
    pub fn open(config: &'a Config, ranks: usize, node: &'a Node, observer: &mut dyn Observer) -> Result<Self> {
        let spec = match &config.model {
            ModelConfig::Sizes(sizes) => {
                let mut options = config.data.clone();
                options.vocab_size = sizes.vocab_size;
                sizes.clone().spec(options.vocabulary()?)?
            }
            ModelConfig::From { place, .. } => Origin::open(place, Init::Random, Mesh::single().world(), observer)
                .map_err(|error| error.about("model.from"))?
                .spec()
                .clone(),
        };
        let spec = adapt_spec(config, spec)?;
        config.moe.check(&spec)?;

        let device = Device::Meta(Meta::of(node.card));
        let precision = config.precision(&device).unwrap_or_else(|_| {
            observer.observe(Event::Note("f32 runs only on the CPU, so the figures are for bf16"));
            Precision::Bf16
        });
        if let Some(note) = precision.fp8().and_then(|mode| emulation_note(mode, &device)) {
            observer.observe(Event::Note(&format!("on {}, {note}", node.name)));
        }
        let (objective, _) = open_objective(config, Init::Random, Mesh::single().world(), observer)?;
        let model = Model::new(&spec)?.with_objective(objective)?;
        let mut export = Export::new(&spec, config.family.as_deref())?;
        let groups = param_groups(config, &model, &mut export)?;
        let node_size = config.parallel.ranks_per_node.unwrap_or(node.links.node_size);
        let links = Links { node_size, nodes: ranks.div_ceil(node_size), ..node.links };
        Ok(Self { config, ranks, node, links, spec, model, export, groups, precision })
    }

    /// The number of sequences that a data-parallel rank takes in each step.
    pub fn sequences(&self, parallel: &Parallel) -> usize {
        self.config.data.global_batch / (self.ranks / parallel.ranks_per_sequence())
    }

    /// The bytes that tensors may take of each GPU in this layout.
    pub fn room(&self, layout: Layout) -> u64 {
        let communicators = memory::communicator_bytes(&self.spec, &self.config.optimizer.options, layout, self.ranks);
        memory::gpu_budget(self.node.card.memory, communicators)
    }

    /// The workload of the rank of `mesh`, with this many `sequences` in a step.
    pub fn workload(
        &self,
        meta: Meta,
        mesh: &Mesh,
        parallel: Parallel,
        recompute: Recompute,
        sequences: usize,
    ) -> Result<Workload<'_>> {
        let config = self.config;
        let data = &self.config.data;
        Ok(Workload {
            spec: &self.spec,
            model: &self.model,
            export: &self.export,
            groups: &self.groups,
            device: Device::Meta(meta),
            mesh: parallel.arrange(mesh)?,
            parallel,
            recompute,
            dtype: DType::Bf16,
            fp8: self.precision.fp8(),
            kept_in_bf16: config.train.kept_in_bf16,
            moe: config.moe,
            purpose: Purpose::Train,
            optimizer: config.optimizer.options,
            evaluates: !data.valid.is_empty() || data.split.as_ref().is_some_and(|shares| shares[1] > 0.0),
            seq_len: data.seq_len,
            sequences,
            micro_batch: config.train.micro_batch,
        })
    }
}

/// A batch of zeros, which take no memory until they are read. No size in a dry run depends on their values.
pub(super) fn blank_batch(tokens: usize) -> Batch {
    let mut batch = Batch::default();
    batch.tokens = vec![0; tokens];
    batch.targets = vec![0; tokens];
    batch.positions = vec![0; tokens];
    batch
}
