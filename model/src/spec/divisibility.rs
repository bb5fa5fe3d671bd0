//! Which degrees of parallelism can shard a model. All that is not checked here is padded or replicated.

use super::mixers::MixerSpec;
use super::mlp::MlpSpec;
use super::model::ModelSpec;
use crate::error::Fault;

impl ModelSpec {
    pub(crate) fn layout_faults(&self, tp: usize, ulysses: usize, ep: usize) -> Vec<Fault> {
        let widths = self.mlps().filter_map(|mlp| match mlp {
            MlpSpec::Dense(mlp) => Some(("the MLP's width", mlp.size)),
            MlpSpec::Moe(moe) => moe.shared.map(|shared| ("the shared expert's width", shared.size)),
            MlpSpec::Custom { .. } => None,
        });
        let channels = self.mixers().find_map(MixerSpec::conv).map(|_| ("the convolution's width", self.hidden_size));
        let narrow =
            widths.chain(channels).chain([("the vocabulary", self.vocab_size)]).filter(|&(_, width)| width < tp);
        let narrow = narrow.map(|(what, width)| Fault::new("parallel.tp", tp, format!("{what} is only {width}")));

        let mut faults = Vec::new();
        for fault in
            self.mixers().filter_map(|mixer| mixer.head_fault(tp, ulysses)).chain(narrow).chain(self.expert_fault(ep))
        {
            if !faults.contains(&fault) {
                faults.push(fault);
            }
        }
        faults
    }

    fn expert_fault(&self, ep: usize) -> Option<Fault> {
        if ep > 1 && !self.has_experts() {
            return Some(Fault::new("parallel.ep", ep, "this model has no experts; remove the key"));
        }
        let experts = self.moes().map(|moe| moe.experts).find(|experts| !experts.is_multiple_of(ep))?;
        Some(Fault::new("parallel.ep", ep, format!("it does not divide the experts, which are {experts}")))
    }

    /// The number of earlier tokens that the model's widest convolution reads.
    pub(crate) fn halo(&self) -> usize {
        let taps = self.mixers().filter_map(|mixer| match mixer {
            MixerSpec::Gdn(spec) | MixerSpec::Kda(spec) => spec.conv_size,
            MixerSpec::Mamba2(spec) => Some(spec.conv_size),
            MixerSpec::Conv(spec) => Some(spec.size),
            MixerSpec::Attention(_) | MixerSpec::Mla(_) | MixerSpec::Custom { .. } => None,
        });
        taps.max().map_or(0, |taps| taps - 1)
    }
}

impl MixerSpec {
    /// The fault if `tp` and `ulysses` cannot shard this mixer's heads. Recurrent mixers have no Ulysses all-to-all, so
    /// only `tp` matters to them.
    fn head_fault(&self, tp: usize, ulysses: usize) -> Option<Fault> {
        let (what, heads, uses_ulysses) = match self {
            Self::Gdn(spec) => ("GDN's value heads", spec.value_heads, false),
            Self::Kda(spec) => ("KDA's value heads", spec.value_heads, false),
            Self::Mamba2(spec) => ("Mamba2's heads", spec.heads, false),
            Self::Attention(spec) => ("attention's heads", spec.heads, true),
            Self::Mla(spec) => ("MLA's heads", spec.heads, true),
            Self::Conv(_) | Self::Custom { .. } => return None,
        };
        if !heads.is_multiple_of(tp) {
            return Some(Fault::new("parallel.tp", tp, format!("it does not divide {what}, which are {heads}")));
        }
        let problem =
            format!("tp * ulysses does not divide {what}, which are {heads}; parallel.ring has no such limit");
        (uses_ulysses && !(heads / tp).is_multiple_of(ulysses))
            .then(|| Fault::new("parallel.ulysses", ulysses, problem))
    }
}
