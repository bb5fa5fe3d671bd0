//! A LoRA run's adapters as a folder that PEFT and vLLM load.

use primus_rt_collectives::Mesh;
use primus_rt_data::Codec;
use primus_rt_model::{Export, Model, PeftExport, read_settings, read_spec};
use primus_rt_runtime::checkpoint::{BaseSource, Checkpoint};
use primus_rt_runtime::setup::open_base;
use primus_rt_runtime::setup::origin::{GENERATION, text_setting};
use primus_rt_runtime::{Error, Event, Observer, Result};
use serde_json::Value;

use super::folder::{ADAPTER_CONFIG, CONFIG, Folder};
use super::weights::{self, ExportType};

const WEIGHTS: &str = "adapter_model.safetensors";

/// The config and tensors of the adapters of `checkpoint`, and the family that names them.
pub(super) fn describe(
    checkpoint: &Checkpoint,
    family: Option<&str>,
    observer: &mut dyn Observer,
) -> Result<(PeftExport, &'static str)> {
    let run = checkpoint.run();
    let Some(adapters) = &run.adapters else {
        return Err(Error::refused("--adapter: the run has no [lora] table; export it without this option"));
    };
    let export = Export::new(&run.model, family.or(run.family.as_deref()))?;
    let mut warn = |warning: &str| observer.observe(Event::Warning(warning));
    let model = Model::new(&run.model)?;
    if let Some(BaseSource::Pretrained { folder, hub_id: None, .. }) = checkpoint.base().map(|base| base.source)
        && !folder.join(CONFIG).exists()
        && open_base(checkpoint, &model, None, Mesh::single().world()).is_err()
    {
        warn(&format!("the adapter names its base {}, which is gone; give its new place as --base", folder.display()));
    }
    let (name, stored) = match checkpoint.base().map(|base| base.source) {
        Some(BaseSource::Pretrained { folder, hub_id, .. }) => {
            if read_spec(&folder).is_ok_and(|base| !base.same_function(&run.model)) {
                warn("the run overrides its base's RoPE; load the base with that override");
            }
            // The adapters need nothing of a base that is gone.
            let stored = Export::like(&run.model, &folder).ok();
            (hub_id.or_else(|| folder.to_str().map(String::from)), stored)
        }
        Some(BaseSource::Checkpoint { folder, .. }) => {
            let way_out = "export it too, and give that model to PeftModel.from_pretrained";
            warn(&format!("the adapter names no base, since PEFT cannot load {}; {way_out}", folder.display()));
            (None, None)
        }
        _ => {
            warn("the adapter names no base, since the run started from random weights; a merged export has them");
            (None, None)
        }
    };
    let adapter = export.peft(&model, adapters, name.as_deref(), stored.as_ref())?;
    adapter.refusal.iter().for_each(|refusal| warn(refusal));
    Ok((adapter, export.family))
}

/// Warns if the base does not stop at the tokens that end the run's replies, since an adapter cannot add any.
pub(super) fn check_reply_ends(checkpoint: &Checkpoint, observer: &mut dyn Observer) {
    let paths = [Some(checkpoint.folder().join(GENERATION)), checkpoint.source_config()];
    let of_base = paths.iter().flatten().find_map(|path| text_setting(&read_settings(path)?, "eos_token_id").cloned());
    let of_base = match of_base {
        Some(Value::Array(ends)) => ends,
        end => Vec::from_iter(end),
    };
    let reply_ends = checkpoint.run().data.reply_ends().iter().map(|&id| Value::from(id));
    let added = Vec::from_iter(reply_ends.filter(|id| !of_base.contains(id)));
    if !added.is_empty() {
        observer.observe(Event::Warning(&format!(
            "the base does not stop at the end of a reply, and an adapter cannot change that; generate with \
             eos_token_id={} (stop_token_ids in vLLM), or export without --adapter",
            Value::from([of_base, added].concat())
        )));
    }
}

pub(super) fn write(
    folder: &Folder,
    checkpoint: &Checkpoint,
    adapter: &PeftExport,
    codec: Option<&Codec>,
    dtype: ExportType,
) -> Result<()> {
    weights::write_tensors(folder, WEIGHTS, checkpoint, &adapter.tensors, dtype)?;
    for (name, contents) in codec.map(Codec::files).transpose()?.into_iter().flatten() {
        folder.write(name, &contents)?;
    }
    folder.write_json(ADAPTER_CONFIG, &adapter.config)
}
