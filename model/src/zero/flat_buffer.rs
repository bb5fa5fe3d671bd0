//! One flat buffer of parameters: its weights, its gradients, and this rank's shard of the f32 master weights.

use std::cell::OnceCell;
use std::sync::Arc;

use primus_rt_collectives::{Axis, Group, Mesh};
use primus_rt_kernels::optim::WeightCopy;
use primus_rt_kernels::quantize::QuantizedTensor;
use primus_rt_kernels::{DType, Device, Tensor, ops};

use super::all_gather::Weights;
use super::block_scaled::BlockScaled;
use super::fp8_all_gather::{Fp8Weights, WeightUse};
use super::ownership::Ownership;
use super::reduce_scatter::Gradients;
use super::replicated::{self, ReplicatedGrad};
use super::tensor_scaled::TensorScaled;
use crate::error::{Error, Result};
use crate::options::{Fp8Recipe, Purpose, StageOptions, Zero};
use crate::params::{ALIGNMENT, BufferKey, BufferLayout, Kind, ParamId, Parameter, State};
use crate::partition::Partition;

/// The memory of one flat buffer. All its tensors are one row.
pub(super) struct FlatBuffer {
    pub ownership: Ownership,
    pub weights: Weights,
    /// The weights in FP8, if ranks all-gather those. `weights` is then only a shard, which is never gathered.
    pub fp8: Option<Box<dyn Fp8Weights>>,
    /// The FP8 copies of one matrix of `weights`, from when an op leaves them here until the weights change.
    pub kept_operand: OnceCell<(ParamId, QuantizedTensor)>,
    /// The most precise copy of the shard. It is the shard of `weights` itself, unless that is bf16 and is saved.
    master: Tensor,
    /// The gradients. Absent if the buffer is frozen, or the stage only evaluates.
    gradients: Option<Gradients>,
}

/// The tensors that an optimizer reads and writes in this rank's shard of a flat buffer.
pub(crate) struct ShardUpdate {
    /// The reduced gradient, in f32.
    pub gradient: Tensor,
    /// The f32 master weights.
    pub master: Tensor,
    /// The copy of `master` that the forward and backward read, if the update must write one.
    pub rounded: Option<WeightCopy>,
}

impl FlatBuffer {
    /// Allocates a buffer that is sharded among `group`.
    pub fn new(
        (key, layout): (BufferKey, &BufferLayout),
        group: &Group,
        is_owning_replica: bool,
        device: &Device,
        mesh: &Mesh,
        options: &StageOptions,
    ) -> Result<Self> {
        let BufferKey { kind, frozen } = key;
        // Small parameters take too little memory to be worth a collective in every pass.
        let zero = if kind != Kind::Small && group.size() > 1 { options.zero } else { Zero::One };
        let trains = options.purpose == Purpose::Train && !frozen;
        // With nothing to gather, it still pays to quantize once for each update where GEMMs read the bytes.
        let reads_bytes = options.fp8.is_some_and(|recipe| recipe.has_hopper_kernels(device));
        let gathers_fp8 = !layout.quantized.is_empty() && (group.size() > 1 || ((trains || frozen) && reads_bytes));
        #[cfg(test)]
        let gathers_fp8 = gathers_fp8 && options.gathers_fp8;
        // Nothing reads a bf16 copy of what is gathered in FP8, so a trainable shard is its own master.
        let dtype = if kind == Kind::Small || (gathers_fp8 && !frozen) { DType::F32 } else { options.precision };
        let len = layout.elements().div_ceil(group.size()).next_multiple_of(ALIGNMENT);
        let range = group.rank() * len..(group.rank() + 1) * len;
        // For experts, the tensor-parallel ranks are shards rather than replicas.
        let tp = if kind == Kind::Experts { Partition::WHOLE } else { Partition::in_group(mesh.group(Axis::Tp)) };

        let keeps_whole = zero != Zero::Three;
        let weights = Weights::new(device, group, dtype, len, keeps_whole && !gathers_fp8)?;
        // Both copies together take the memory of bf16 weights. Only Hopper's grouped GEMM reads the transposed one.
        let keeps_transposed =
            trains && keeps_whole && (reads_bytes || (device.multiplies_fp8() && kind != Kind::Experts));
        let in_fp8 = |recipe| -> Result<Box<dyn Fp8Weights>> {
            if recipe == Fp8Recipe::Mx {
                return Ok(Box::new(BlockScaled::new(&layout.quantized, weights.shard(), group, keeps_whole)?));
            }
            let fp8 = TensorScaled::new(&layout.quantized, weights.shard(), group, keeps_whole)?;
            Ok(Box::new(if keeps_transposed { fp8.keeping_transposed()? } else { fp8 }))
        };
        let fp8 = options.fp8.filter(|_| gathers_fp8).map(in_fp8).transpose()?;
        let gradients = trains.then(|| Gradients::new(device, mesh, group, len, zero == Zero::One)).transpose()?;
        let master = if (trains || options.saves_frozen) && dtype != DType::F32 {
            Tensor::zeros(device, DType::F32, 1, len)?
        } else {
            weights.shard().clone()
        };
        let ownership = Ownership { layout: Arc::new(layout.clone()), range, tp, is_owning_replica };
        Ok(Self { ownership, weights, fp8, kept_operand: OnceCell::new(), master, gradients })
    }

    /// The tensors that must be all-gathered before the GEMMs of `weight_use`.
    pub fn gathered(&mut self, weight_use: WeightUse) -> impl Iterator<Item = &mut Weights> {
        let plain = self.fp8.is_none().then_some(&mut self.weights);
        plain.into_iter().chain(self.fp8.iter_mut().flat_map(move |fp8| fp8.gathered(weight_use)))
    }

    pub fn gradients(&self) -> Result<&Gradients> {
        self.gradients.as_ref().ok_or_else(cannot_train)
    }

    pub fn gradients_mut(&mut self) -> Result<&mut Gradients> {
        self.gradients.as_mut().ok_or_else(cannot_train)
    }

    /// Sums the reduced gradients of the parameters that are replicated on several ranks of `tp`.
    pub fn sum_tp_replicas(&self, tp: &Group) -> Result<()> {
        let sum = self.gradients()?.sum()?;
        let mut replicated = Vec::new();
        for (range, pieces) in self.ownership.runs(trainable_pieces) {
            if let Some(pieces) = pieces.filter(|&pieces| pieces < self.ownership.tp.of) {
                let ranks = self.ownership.tp_replicas(pieces).collect();
                replicated.push(ReplicatedGrad { gradient: sum.columns(range)?, ranks });
            }
        }
        replicated::sum(tp, &replicated)
    }

    /// Views of the reduced gradients that this rank owns.
    pub fn owned_gradients(&self) -> Result<Vec<Tensor>> {
        let sum = self.gradients()?.sum()?;
        let runs = self.ownership.runs(trainable_pieces);
        let owned = runs.filter(|(_, pieces)| pieces.is_some_and(|pieces| self.ownership.owns(pieces)));
        owned.map(|(range, _)| Ok(sum.columns(range)?)).collect()
    }

    /// The tensors for an update of this rank's shard. The weights must be gathered again after it.
    pub fn open_for_update(&mut self) -> Result<ShardUpdate> {
        let gradient = self.gradients()?.sum()?.clone();
        let master = self.master.clone();
        self.kept_operand.take();
        let plain = self.weights.change(|shard| Ok((!shard.is(&master)).then(|| WeightCopy::Plain(shard.clone()))))?;
        let rounded = self.fp8.as_mut().map_or(Ok(plain), |fp8| fp8.open_for_update())?;
        Ok(ShardUpdate { gradient, master, rounded })
    }

    /// Adds `delta` to the vector `id`. It must be a small parameter, since only those are their own master.
    pub fn add_to_vector(&mut self, id: ParamId, delta: &Tensor) -> Result<()> {
        let vector = id.span();
        let held = &self.ownership.range;
        let overlap = vector.start.max(held.start)..vector.end.min(held.end);
        let part = |tensor: &Tensor, origin: usize| tensor.columns(overlap.start - origin..overlap.end - origin);
        self.weights.change(|shard| {
            if !overlap.is_empty() {
                ops::add(&part(delta, vector.start)?, &part(shard, held.start)?)?;
            }
            Ok(())
        })
    }

    /// This rank's shard of the weights or of the reduced gradient.
    pub fn shard(&self, state: State) -> Result<&Tensor> {
        match state {
            State::Weights => Ok(&self.master),
            State::Gradient => self.gradients()?.sum(),
            State::Optimizer(name) => Err(Error::Misuse(format!("{name} belongs to the optimizer"))),
        }
    }

    /// Overwrites this rank's shard of the weights or of the reduced gradient.
    pub fn write(&mut self, state: State, values: &[f32]) -> Result<()> {
        match state {
            State::Weights => self.set_weights(|master| Ok(master.write_f32(values)?)),
            _ => Ok(self.shard(state)?.write_f32(values)?),
        }
    }

    /// Lets `fill` overwrite this rank's shard of the master weights, and rounds them into every copy.
    pub fn set_weights(&mut self, fill: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
        self.kept_operand.take();
        self.weights.change(|shard| {
            fill(&self.master)?;
            if shard.is(&self.master) { Ok(()) } else { Ok(ops::copy(&self.master, shard)?) }
        })?;
        let fp8 = self.fp8.as_mut().map_or(Ok(None), |fp8| fp8.open_for_update())?;
        Ok(fp8.map_or(Ok(()), |fp8| fp8.write(self.weights.shard()))?)
    }
}

/// The number of pieces that tensor parallelism splits a parameter into, unless the parameter is frozen.
fn trainable_pieces(parameter: &Parameter) -> Option<usize> {
    parameter.is_trainable().then(|| parameter.pieces())
}

fn cannot_train() -> Error {
    Error::Misuse("shards made for evaluation cannot train".into())
}
