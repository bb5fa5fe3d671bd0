//! `[model.mamba2]`, `[model.gdn]` and `[model.kda]`.

use primus_rt_runtime::Result;

use super::Type::Whole;
use super::{Row, Translator};

const MAMBA: &[Row] = &[
    ("mamba-head-dim", "model.mamba2.head_dim", Whole(Some(64))),
    ("mamba-state-dim", "model.mamba2.state_size", Whole(Some(128))),
    ("mamba-num-groups", "model.mamba2.groups", Whole(Some(8))),
    ("mamba-d-conv", "model.mamba2.conv_size", Whole(Some(4))),
];
/// Each flag of GDN and KDA, with its key in their tables and Megatron's default.
const DELTA_RULE: [(&str, &str, i64); 5] = [
    ("linear-num-key-heads", "key_heads", 16),
    ("linear-num-value-heads", "value_heads", 32),
    ("linear-key-head-dim", "key_dim", 128),
    ("linear-value-head-dim", "value_dim", 128),
    ("linear-conv-kernel-dim", "conv_size", 4),
];

impl Translator {
    /// `expand` is the width of all heads together, as a multiple of the hidden size, unless a flag says otherwise.
    pub(super) fn mamba(&mut self, expand: i64) -> Result<()> {
        self.carry(MAMBA)?;
        let Self { flags, config } = self;
        let expand = flags.count("mamba-expand")?.unwrap_or(expand);
        let width = config.get::<i64>("model.hidden_size").map(|hidden| hidden.saturating_mul(expand));
        let by_width = width.and_then(|width| width.checked_div(config.get("model.mamba2.head_dim")?));
        config.set("model.mamba2.heads", flags.count("mamba-num-heads")?.or(by_width));
        Ok(())
    }

    /// `mixer` is `gdn` or `kda`.
    pub(super) fn delta_rule(&mut self, mixer: &str, is_rms: bool) -> Result<()> {
        let Self { flags, config } = self;
        for (name, key, default) in DELTA_RULE {
            config.set(&format!("model.{mixer}.{key}"), flags.count(name)?.unwrap_or(default));
        }
        flags.switch("use-short-conv")?;
        if mixer == "gdn" && flags.switch("no-use-short-conv")? {
            config.set("model.gdn.conv_size", 0);
        }
        if !is_rms {
            flags
                .note(&format!("{} with LayerNorm", mixer.to_uppercase()), "its heads' output always gets an RMS norm");
        }
        Ok(())
    }
}
