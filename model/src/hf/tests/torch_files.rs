//! Weights that `torch.save` wrote, from `tests/fixtures/pytorch-bin`.

use super::*;

const FIXTURE: &str = "../tests/fixtures/pytorch-bin";
const FILE: &str = "pytorch_model.bin";

fn fixture() -> (TempDir, Vec<u8>) {
    let folder = with_config(&fs::read_to_string(Path::new(FIXTURE).join("config.json")).unwrap());
    (folder, fs::read(Path::new(FIXTURE).join(FILE)).unwrap())
}

fn assert_counts_up(folder: &TempDir) -> Result<()> {
    let model = model(folder);
    assert!(model.spec.tie_embeddings);
    let pretrained = Pretrained::open(folder.path(), &model)?;
    for tensor in model.tensors() {
        let expected = Vec::from_iter((0..tensor.elements()).map(|index| index as f32));
        assert_eq!(pretrained.read(&tensor)?, expected, "{}", tensor.name);
    }
    Ok(())
}

#[test]
fn a_state_dict_is_read_whatever_its_types_strides_and_shared_storages() -> Result<()> {
    let (folder, bytes) = fixture();
    fs::write(folder.path().join("shard.bin"), &bytes).unwrap();
    let index = json!({"weight_map": {HEAD: "shard.bin"}});
    fs::write(folder.path().join("pytorch_model.bin.index.json"), index.to_string()).unwrap();
    assert_counts_up(&folder)?;
    fs::rename(folder.path().join("shard.bin"), folder.path().join(FILE)).unwrap();
    assert_counts_up(&folder)
}

#[test]
fn another_head_is_not_trained_and_is_exported_in_row_major_order() -> Result<()> {
    let (folder, bytes) = fixture();
    fs::write(folder.path().join(FILE), bytes).unwrap();
    let spec = read_spec(folder.path())?;
    assert_eq!(spec.untrained(), ["v_head.*"]);
    let export = Export::like(&spec, folder.path())?;
    let copied = Vec::from_iter(export.copied());
    let [CopiedTensor { name: "v_head.weight", contents: Contents::Values(values), .. }] = &copied[..] else {
        panic!()
    };
    assert_eq!(values(), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    Ok(())
}

#[test]
fn a_damaged_file_is_refused_or_gives_tensors_that_lie_inside_it() {
    let (folder, mut bytes) = fixture();
    fs::write(folder.path().join(FILE), &bytes[..bytes.len() / 2]).unwrap();
    assert_refused(Pretrained::open(folder.path(), &model(&folder)), &[FILE, "truncated"]);
    for position in 0..bytes.len() {
        bytes[position] ^= 0x41;
        for tensor in torch_file::tensors(&bytes, 0).unwrap_or_default() {
            assert!(tensor.bytes.end <= bytes.len(), "{position}");
        }
        bytes[position] ^= 0x41;
    }
}
