//! FP8 delayed scaling: a tensor's scale comes from its largest magnitude (amax) in recent steps.

use std::collections::BTreeMap;

use primus_rt_collectives::{Group, Reduce};
use primus_rt_kernels::quantize::{Element, Quantizer, Scaling};
use primus_rt_kernels::{DType, Device, Tensor};

use crate::error::Result;
use crate::params::{AmaxDecl, AmaxId};

/// The length of an amax history, in steps.
const STEPS: usize = 16;

/// Running statistics by name, as a checkpoint stores them.
pub type Statistics = BTreeMap<String, Vec<f32>>;

/// The tensors that outgrew their FP8 scales in one step, and were clipped.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Saturation {
    /// Their number.
    pub tensors: u64,
    /// The name of the one that did so by the largest factor.
    pub worst: Option<String>,
}

/// The amax histories of all quantized activations and gradients of a model.
pub(super) struct DelayedScaling {
    histories: Vec<AmaxHistory>,
    /// The amax that this step's scales are chosen for: one row, with an entry for each history.
    expected: Tensor,
    /// The amax that this step has seen so far, in the same layout.
    seen: Tensor,
}

struct AmaxHistory {
    tensor: AmaxDecl,
    /// The amax of each remembered step, oldest first.
    steps: Vec<f32>,
}

impl DelayedScaling {
    /// Empty histories, or `None` if the model declares none.
    pub fn new(amaxes: &[AmaxDecl], device: &Device) -> Result<Option<Self>> {
        if amaxes.is_empty() {
            return Ok(None);
        }
        let histories = amaxes.iter().map(|tensor| AmaxHistory { tensor: tensor.clone(), steps: Vec::new() }).collect();
        let zeros = || Tensor::zeros(device, DType::F32, 1, amaxes.len());
        Ok(Some(Self { histories, expected: zeros()?, seen: zeros()? }))
    }

    /// A tensor's quantizer, which records the amax only in `training`. Recomputing the tensor changes nothing.
    pub fn quantizer(&self, AmaxId(index): AmaxId, training: bool) -> Result<Quantizer> {
        let history = &self.histories[index];
        let entry = |row: &Tensor| row.columns(index..index + 1);
        let scaling =
            if history.expected() > 0.0 { Scaling::Delayed(entry(&self.expected)?) } else { Scaling::Current };
        Ok(Quantizer {
            element: history.tensor.element,
            scaling,
            seen: training.then(|| entry(&self.seen)).transpose()?,
        })
    }

    /// Takes the maximum of this step's amax over all ranks.
    pub fn reduce(&self, world: &Group) -> Result<()> {
        Ok(world.all_reduce(self.seen.clone(), Reduce::Max)?.wait().map(drop)?)
    }

    /// Appends the step's amax to each history if its update was `applied`.
    pub fn end_step(&mut self, applied: bool) -> Result<Saturation> {
        let mut saturation = Saturation::default();
        let mut largest_factor = 0.0;
        for (history, seen) in self.histories.iter_mut().zip(self.seen.to_f32()?) {
            let expected = history.expected();
            let reach = history.tensor.element.on(self.seen.device()).reach(expected);
            if expected > 0.0 && seen > reach {
                saturation.tensors += 1;
                if seen / reach > largest_factor {
                    largest_factor = seen / reach;
                    saturation.worst = Some(history.tensor.name.trim_end_matches(AmaxDecl::SUFFIX).into());
                }
            }
            if applied && seen.is_finite() {
                history.steps.push(seen);
                history.steps.drain(..history.steps.len().saturating_sub(STEPS));
            }
        }
        self.seen.zero()?;
        self.upload().map(|()| saturation)
    }

    pub fn histories(&self) -> Statistics {
        self.histories.iter().map(|history| (history.tensor.name.clone(), history.steps.clone())).collect()
    }

    pub fn restore(&mut self, statistics: &Statistics) -> Result<()> {
        for history in &mut self.histories {
            history.steps = statistics.get(&history.tensor.name).cloned().unwrap_or_default();
        }
        self.upload()
    }

    fn upload(&self) -> Result<()> {
        Ok(self.expected.write_f32(&self.histories.iter().map(AmaxHistory::expected).collect::<Vec<_>>())?)
    }
}

impl AmaxHistory {
    /// The amax to scale for, or zero if the history is empty. Gradients get more headroom: they jump further than
    /// activations, and E5M2 has the range to spare.
    fn expected(&self) -> f32 {
        let headroom = if self.tensor.element == Element::E5M2 { 16.0 } else { 4.0 };
        (headroom * self.steps.iter().copied().fold(0.0, f32::max)).min(f32::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_history_holds_the_last_applied_steps_and_counts_what_it_did_not_expect() -> Result<()> {
        let amaxes = [AmaxDecl { name: "x".into(), element: Element::E4M3 }];
        let mut amax = DelayedScaling::new(&amaxes, &Device::cpu())?.unwrap();
        let mut step = |seen: f32, applied| {
            amax.quantizer(AmaxId(0), true)?.seen.unwrap().write_f32(&[seen])?;
            amax.end_step(applied).map(|saturation| (saturation.tensors, amax.histories()["x"].clone()))
        };
        assert_eq!(step(1.0, true)?, (0, vec![1.0]));
        assert_eq!(step(7.5, false)?, (1, vec![1.0]));
        assert_eq!(step(f32::INFINITY, true)?, (1, vec![1.0]));
        assert_eq!(step(7.0, true)?, (0, vec![1.0, 7.0]));
        (1..STEPS).try_for_each(|_| step(0.5, true).map(drop))?;
        assert_eq!(step(0.5, true)?, (0, vec![0.5; STEPS]));
        Ok(())
    }

    #[test]
    fn the_worst_tensor_is_the_one_furthest_beyond_its_own_scale() -> Result<()> {
        let amaxes = ["a", "b", "c"].map(|name| AmaxDecl { name: format!("{name}_amax"), element: Element::E4M3 });
        let mut amax = DelayedScaling::new(&amaxes, &Device::cpu())?.unwrap();
        let mut step = |seen: [f32; 3]| amax.seen.write_f32(&seen).map(|()| amax.end_step(true).unwrap());
        assert_eq!(step([64.0, 1.0, 1.0])?, Saturation::default());
        assert_eq!(step([640.0, 30.0, 20.0])?, Saturation { tensors: 3, worst: Some("b".into()) });
        Ok(())
    }
}
