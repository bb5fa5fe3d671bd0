use std::fs;
use std::path::Path;

use primus_rt_collectives::{Mesh, run_threads};
use primus_rt_data::{Data, DataOptions, Source};
use primus_rt_kernels::{DType, Device};
use primus_rt_model::{Model, Purpose, Region, Shards, Sizes};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::manifest::{Checksum, FILE};
use super::*;
use crate::learning_rate::{Decay, LearningRate};
use crate::{Error, Result};

/// A value that tells which element of which state it is.
fn values(state: State, region: &Region) -> Vec<f32> {
    let (width, sign) = (region.shape.last().unwrap(), STATES.iter().position(|&other| other == state).unwrap());
    let indices = region.rows.clone().flat_map(|row| region.columns.clone().map(move |column| row * width + column));
    indices.map(|index| (index * 3 + sign + region.name.len()) as f32).collect()
}

/// A checkpoint in `saved/` of a model whose sizes divide by nothing.
fn save_on(ranks: usize, values: fn(State, &Region) -> Vec<f32>) -> (TempDir, Model, Result<()>) {
    let spec = Sizes::new(7, 1).spec(21).unwrap();
    let data = Data::open(&DataOptions::new(vec![Source::new("mock", Path::new(""), None)], 4, 1)).unwrap();
    let learning_rate =
        LearningRate { schedule: Decay::Wsd, lr: 0.1, min_lr: 0.0, warmup_steps: 1, decay_steps: 9, cooldown_steps: 2 };
    let run = RunState {
        step: 3,
        updates: 2,
        tokens: 12,
        model: spec,
        family: None,
        data: data.start(),
        learning_rate,
        config: "".into(),
    };
    let dir = tempfile::tempdir().unwrap();
    let results = run_threads(ranks, |mesh| {
        let mut shards = Shards::new(&Model::new(&run.model)?, &Device::cpu(), &mesh, DType::Bf16, Purpose::Train)?;
        for state in STATES {
            shards.load(state, |region| Ok::<_, Error>(values(state, region)))?;
        }
        Ok(save(&dir.path().join("saved"), &run, &mut shards, mesh.world(), |_| Ok(())))
    });
    (dir, Model::new(&run.model).unwrap(), results.unwrap().remove(0))
}

fn open(dir: &TempDir) -> Result<Checkpoint> {
    Checkpoint::open(&dir.path().join("saved"), Mesh::single().world())
}

/// Changes the manifest's contents, and gives them the right checksum.
fn edit_manifest(dir: &TempDir, edit: impl FnOnce(&mut Value)) {
    let path = dir.path().join("saved").join(FILE);
    let mut envelope: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    edit(&mut envelope["contents"]);
    envelope["checksum"] = json!(Checksum::of(envelope["contents"].to_string().as_bytes()));
    fs::write(path, envelope.to_string()).unwrap();
}

#[test]
fn any_region_reads_back_whatever_ranks_wrote_it() {
    for ranks in [1, 3, 7] {
        let (dir, model, _) = save_on(ranks, values);
        let checkpoint = open(&dir).unwrap();
        assert_eq!((checkpoint.run().step, checkpoint.run().updates), (3, 2));
        for (whole, state) in model.tensors().flat_map(|whole| STATES.map(|state| (whole.clone(), state))) {
            let mut inner = whole.clone();
            (inner.rows.start, inner.columns.start) = (whole.rows.end / 3, whole.columns.end / 2);
            for region in [whole, inner] {
                assert_eq!(checkpoint.read(state, &region).unwrap(), values(state, &region), "{region:?}");
            }
        }
    }
}

#[test]
fn shards_are_safetensors_that_hold_each_element_once() {
    let (dir, model, _) = save_on(2, values);
    let elements = [0, 1].map(|rank| {
        let bytes = fs::read(dir.path().join(format!("saved/shard-0000{rank}.safetensors"))).unwrap();
        let shard = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        shard.iter().map(|(_, tensor)| tensor.shape().iter().product::<usize>()).sum::<usize>()
    });
    assert_eq!((elements[0] + elements[1]) as u64, 3 * model.parameter_count());
}

#[test]
fn a_flipped_byte_anywhere_is_damage() {
    let (dir, ..) = save_on(2, values);
    for entry in fs::read_dir(dir.path().join("saved")).unwrap() {
        let path = entry.unwrap().path();
        let bytes = fs::read(&path).unwrap();
        for place in (0..bytes.len()).step_by(bytes.len() / 53).chain([bytes.len() - 1]) {
            let mut flipped = bytes.clone();
            flipped[place] ^= 1;
            fs::write(&path, flipped).unwrap();
            assert!(open(&dir).is_err_and(|error| !error.is_refusal()), "byte {place} of {path:?}");
        }
        fs::write(&path, bytes).unwrap();
    }
    open(&dir).unwrap();
}

#[test]
fn a_manifest_cannot_point_outside_its_tensors_or_its_folder() {
    let norm = "/tensors/weights~1model.norm.weight";
    let cases = [
        ("/files/0/name".into(), json!("../saved/shard-00000.safetensors")),
        (format!("{norm}/shape"), json!([u64::MAX, u64::MAX])),
        (format!("{norm}/boxes"), json!([])),
        (format!("{norm}/boxes/0/rows"), json!([0, u64::MAX])),
        (format!("{norm}/boxes/0/columns"), json!([7, 0])),
        (format!("{norm}/boxes/0/file"), json!(1)),
        (format!("{norm}/boxes/0/offset"), json!(u64::MAX)),
    ];
    for (pointer, value) in cases {
        let (dir, ..) = save_on(1, values);
        edit_manifest(&dir, |contents| *contents.pointer_mut(&pointer).unwrap() = value);
        assert!(open(&dir).is_err_and(|error| error.to_string().contains(FILE)), "{pointer}");
    }
}

#[test]
fn a_newer_format_is_refused_and_not_taken_for_damage() {
    let (dir, ..) = save_on(1, values);
    edit_manifest(&dir, |contents| *contents = json!({ "version": 2 }));
    assert!(open(&dir).is_err_and(|error| error.is_refusal() && error.to_string().contains("format version 2")));
}

#[test]
fn non_finite_state_is_not_saved() {
    let (dir, _, result) = save_on(2, |_, region| vec![f32::INFINITY; region.elements()]);
    assert!(result.unwrap_err().to_string().contains("no checkpoint was saved"));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}
