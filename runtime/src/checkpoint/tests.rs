mod retention;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use primus_rt_collectives::Mesh;
use primus_rt_data::{Data, DataOptions, Source};
use primus_rt_model::{AdamW, Model, Region, Sizes, State};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::file::Checksum;
use super::manifest::{FILE, FORMAT, Manifest};
use super::*;
use crate::Result;
use crate::config::{LrDecay, LrSchedule};

const STATES: [State; 3] = [State::Weights, AdamW::STATES[0], AdamW::STATES[1]];
const SHAPE: [usize; 3] = [3, 7, 11];
const TENSOR: &str = "/tensors/weights~1w";

/// A value that tells which element of which state it is.
fn values(state: State, region: &Region) -> Vec<f32> {
    let width = region.shape.last().unwrap();
    let sign = STATES.iter().position(|&other| other == state).unwrap();
    let indices = region.rows.clone().flat_map(|row| region.columns.clone().map(move |column| row * width + column));
    indices.map(|index| (index * 3 + sign) as f32).collect()
}

fn mock_data() -> Data {
    Data::open(&DataOptions::new(vec![Source::new("mock", Path::new(""), None)], 4, 1)).unwrap()
}

fn run_at(step: u64) -> RunState {
    let learning_rate =
        LrSchedule { schedule: LrDecay::Wsd, lr: 0.1, min_lr: 0.0, warmup_steps: 1, decay_steps: 9, cooldown_steps: 2 };
    let model = Sizes::new(7, 1).spec(21).unwrap();
    let data = mock_data().start();
    let config = String::new();
    let (family, statistics) = Default::default();
    RunState {
        step,
        updates: 2,
        skipped_in_a_row: 1,
        tokens: 12,
        model,
        family,
        data,
        token_files: Default::default(),
        config_source: Default::default(),
        learning_rate,
        schedule_step_tokens: None,
        config,
        statistics,
        base: None,
        adapters: None,
        teacher: None,
    }
}

/// Cuts `region` into at most `pieces` boxes of uneven sizes, along either axis by turns.
fn cut(region: Region, pieces: usize) -> Vec<Region> {
    let mut first = region.clone();
    let mut second = region.clone();
    let middle = |range: &std::ops::Range<usize>| range.start + (range.len() * 2 / 5).max(1);
    match (region.rows.len(), region.columns.len()) {
        (2.., _) if pieces > 1 && !pieces.is_multiple_of(3) => {
            (first.rows.end, second.rows.start) = [middle(&region.rows); 2].into()
        }
        (_, 2..) if pieces > 1 => (first.columns.end, second.columns.start) = [middle(&region.columns); 2].into(),
        _ => return vec![region],
    }
    [cut(first, pieces / 2), cut(second, pieces.div_ceil(2))].concat()
}

const WATCHDOG: IoWatchdog = IoWatchdog { rank: 0, timeout: Duration::from_secs(600) };

type Values = fn(State, &Region) -> Vec<f32>;

/// Saves each rank's regions, with these values.
fn save(folder: &Path, step: u64, ranks: &[Vec<Region>], values: Values) -> Result<()> {
    save_run(folder, run_at(step), ranks.to_vec(), values)
}

fn save_run(folder: &Path, run: RunState, ranks: Vec<Vec<Region>>, values: Values) -> Result<()> {
    let folder = folder.to_owned();
    WATCHDOG.run(Path::new(""), move |progress| {
        let write = |(rank, regions): (usize, &Vec<Region>)| {
            if regions.is_empty() {
                return Ok(None);
            }
            let mut all = regions.iter().flat_map(|region| STATES.map(|state| (state, region.clone())));
            let mut shard = ShardWriter::create(&folder, rank, all.clone(), progress)?;
            all.try_for_each(|(state, region)| shard.write(state, region.clone(), &values(state, &region)))?;
            shard.finish().map(Some)
        };
        let shards = ranks.iter().enumerate().map(write).collect::<Result<_>>();
        let committed = shards.and_then(|shards| commit(&folder, run, shards, |_| Ok(()), progress));
        committed.inspect_err(|_| discard(&folder, progress).unwrap())
    })?
}

/// A checkpoint in `saved/`, of one tensor whose boxes are dealt to `ranks`.
fn saved(pieces: usize, ranks: usize) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let boxes = cut(Region::whole("w", &SHAPE), pieces);
    let ranks: Vec<_> = (0..ranks).map(|rank| boxes.iter().skip(rank).step_by(ranks).cloned().collect()).collect();
    save(&dir.path().join("saved"), 3, &ranks, values).unwrap();
    dir
}

fn open(dir: &TempDir) -> Result<Checkpoint> {
    Checkpoint::open(&dir.path().join("saved"), Mesh::single().world())
}

fn contents(folder: &Path) -> Value {
    serde_json::from_slice::<Value>(&fs::read(folder.join(FILE)).unwrap()).unwrap()["contents"].take()
}

/// A manifest with these contents, and the right checksum.
fn sealed(contents: &[u8]) -> Vec<u8> {
    let checksum = json!(Checksum::of(contents));
    [format!(r#"{{"format":"{FORMAT}","checksum":{checksum},"contents":"#).as_bytes(), contents, b"}"].concat()
}

fn edit_manifest(dir: &TempDir, edit: impl FnOnce(&mut Value)) {
    let mut contents = contents(&dir.path().join("saved"));
    edit(&mut contents);
    fs::write(dir.path().join("saved").join(FILE), sealed(contents.to_string().as_bytes())).unwrap();
}

#[test]
fn any_region_reads_back_however_the_tensor_was_cut() {
    for (pieces, ranks) in [(1, 1), (1, 3), (5, 2), (6, 7), (100, 3)] {
        let dir = saved(pieces, ranks);
        let checkpoint = open(&dir).unwrap();
        assert_eq!((checkpoint.run().step, checkpoint.run().updates, checkpoint.run().skipped_in_a_row), (3, 2, 1));
        let regions = (1..14).flat_map(|pieces| cut(Region::whole("w", &SHAPE), pieces));
        for (region, state) in regions.zip(STATES.into_iter().cycle()) {
            assert_eq!(checkpoint.read(state, &region).unwrap(), values(state, &region), "{region:?}");
        }
    }
}

#[test]
fn a_box_that_is_written_in_chunks_reads_back() {
    let dir = tempfile::tempdir().unwrap();
    let whole = Region::whole("w", &[601, 1000]);
    save(&dir.path().join("saved"), 3, &[vec![whole.clone()]], values).unwrap();
    assert!(open(&dir).unwrap().read(State::Weights, &whole).unwrap() == values(State::Weights, &whole));
}

#[test]
fn a_file_that_cannot_be_opened_is_refused_and_not_taken_for_damage() {
    for name in [FILE, "shard-00001.safetensors"] {
        // A link to itself fails to open even for root, and a broken one may be an absent mount.
        for target in [name, "unmounted"] {
            let dir = saved(5, 2);
            let path = dir.path().join("saved").join(name);
            fs::remove_file(&path).unwrap();
            std::os::unix::fs::symlink(target, &path).unwrap();
            assert!(open(&dir).is_err_and(|error| error.is_refusal() && error.to_string().contains(name)), "{name}");
        }
    }
}

#[test]
fn shards_are_safetensors_that_hold_each_element_once() {
    let dir = saved(5, 2);
    let elements = [0, 1].map(|rank| {
        let bytes = fs::read(dir.path().join(format!("saved/shard-0000{rank}.safetensors"))).unwrap();
        let shard = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        shard.iter().map(|(_, tensor)| tensor.shape().iter().product::<usize>()).sum::<usize>()
    });
    assert_eq!(elements[0] + elements[1], 3 * SHAPE.iter().product::<usize>());
}

#[test]
fn any_ranks_check_each_box_and_header_once_and_open_few_files() {
    let dir = saved(60, 6);
    let checkpoint = open(&dir).unwrap();
    let manifest = Manifest::read(&dir.path().join("saved")).unwrap();
    let boxes: usize = manifest.tensors.values().map(|tensor| tensor.boxes.len()).sum();
    for ranks in [1, 4, 6, 13, 500] {
        let shares: Vec<_> = (0..ranks).map(|rank| checkpoint.share(rank, ranks)).collect();
        assert!(shares.iter().all(|files| files.len() <= 6usize.div_ceil(ranks)));
        let shares = || shares.iter().flat_map(|files| files.values());
        let mut places: Vec<_> = shares().flat_map(|share| &share.boxes).map(|(_, at)| (at.file, at.offset)).collect();
        places.sort_unstable();
        assert!(places.len() == boxes && places.windows(2).all(|pair| pair[0] != pair[1]), "{ranks}");
        assert_eq!(shares().filter(|share| share.has_header).count(), 6);
    }
}

#[test]
fn a_rank_of_4096_looks_at_its_own_boxes_alone() {
    // In memory, since a disk takes long to sync so many files.
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let whole = Region::whole("w", &[2 * 4096, 3]);
    let own = |rank: usize| {
        let mut region = whole.clone();
        region.rows = 2 * rank..2 * rank + 2;
        vec![region]
    };
    let folder = &dir.path().join("saved");
    save(folder, 3, &(0..4096).map(own).collect::<Vec<_>>(), values).unwrap();
    let checkpoint = open(&dir).unwrap();
    let manifest = Manifest::read(folder).unwrap();
    for rank in [0, 1234, 4095] {
        assert_eq!(manifest.tensors["weights/w"].boxes_near(&own(rank)[0].rows).len(), 1);
        assert!(checkpoint.share(rank, 4096).keys().eq([&rank]));
    }
    assert_eq!(checkpoint.read(State::Weights, &whole).unwrap(), values(State::Weights, &whole));
}

#[test]
fn a_flipped_byte_anywhere_is_damage() {
    let dir = saved(5, 2);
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
    let cases = [
        ("/files/0/name".into(), json!("../saved/shard-00000.safetensors")),
        (format!("{TENSOR}/shape"), json!([u64::MAX, u64::MAX])),
        (format!("{TENSOR}/boxes"), json!([])),
        (format!("{TENSOR}/boxes/0/rows"), json!([0, u64::MAX])),
        // As large as before, but overlapping the other box.
        (format!("{TENSOR}/boxes/0/rows"), json!([1, 9])),
        (format!("{TENSOR}/boxes/0/columns"), json!([11, 0])),
        (format!("{TENSOR}/boxes/0/file"), json!(1)),
        (format!("{TENSOR}/boxes/0/offset"), json!(u64::MAX)),
    ];
    for (pointer, value) in cases {
        let dir = saved(2, 1);
        edit_manifest(&dir, |contents| *contents.pointer_mut(&pointer).unwrap() = value);
        assert!(open(&dir).is_err_and(|error| error.to_string().contains(FILE)), "{pointer}");
    }
}

#[test]
fn a_newer_format_is_refused_and_not_taken_for_damage() {
    let dir = saved(1, 1);
    edit_manifest(&dir, |contents| *contents = json!({ "version": 3 }));
    assert!(open(&dir).is_err_and(|error| error.is_refusal() && error.to_string().contains("format version 3")));
}

#[test]
fn state_that_is_not_finite_or_not_whole_is_not_saved() {
    let dir = tempfile::tempdir().unwrap();
    let boxes = cut(Region::whole("w", &SHAPE), 2);
    let folder = &dir.path().join("saved");
    let overflowed = save(folder, 3, std::slice::from_ref(&boxes), |_, region| vec![f32::INFINITY; region.elements()]);
    assert!(overflowed.unwrap_err().to_string().contains("no checkpoint was saved"));
    assert!(save(folder, 3, &[boxes[1..].to_vec()], values).unwrap_err().to_string().contains("do not make up"));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

/// An input is a whole manifest or, since a checksum would stop every change at the door, its contents.
#[test]
fn fuzzed_manifests_are_refused_or_usable() {
    let sample = |pieces| contents(&saved(pieces, 2).path().join("saved")).to_string().into_bytes();
    let data = mock_data();
    primus_rt_fuzz::run(4000, &[sample(1), sample(4), sealed(&sample(1))], |bytes| {
        let text = if bytes.starts_with(br#"{"format""#) { bytes.to_vec() } else { sealed(bytes) };
        let Manifest { run, files, tensors, .. } = Manifest::parse(&text, Path::new(FILE))?;
        for piece in tensors.values().flat_map(|tensor| tensor.boxes_near(&(1..9))) {
            assert!(piece.offset + piece.bytes() <= files[piece.file].bytes);
        }
        run.learning_rate.at(run.step as f64 + 1.0);
        data.resume(&run.data)?;
        Model::new(&run.model)?;
        Ok::<_, crate::Error>(())
    });
}

/// On NFS, `stat` may give a size from before another host wrote the file. A FIFO shows whether it was opened instead.
#[test]
fn a_commit_opens_each_shard_to_learn_its_size() {
    let dir = tempfile::tempdir().unwrap();
    let folder = dir.path().join("saved");
    let fifo = dir.path().join("saved.partial/shard-00000.safetensors");
    let (opened, was_opened) = mpsc::channel();
    let committed = WATCHDOG.run(Path::new(""), move |progress| {
        let region = Region::whole("w", &[1]);
        let mut shard = ShardWriter::create(&folder, 0, [(State::Weights, region.clone())].into_iter(), progress)?;
        shard.write(State::Weights, region, &[1.0])?;
        let shard = shard.finish()?;
        fs::remove_file(&fifo).unwrap();
        assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
        // This blocks until the FIFO has a reader.
        thread::spawn(move || opened.send(fs::File::options().write(true).open(fifo).is_ok()));
        commit(&folder, run_at(1), vec![Some(shard)], |_| Ok(()), progress)
    });
    assert!(committed.flatten().unwrap_err().to_string().contains("rank 0 cannot see all of"));
    assert_eq!(was_opened.recv_timeout(Duration::from_secs(60)), Ok(true));
}
