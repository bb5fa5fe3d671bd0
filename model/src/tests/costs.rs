//! The bytes that a rank of each layout sends and holds, counted in dry runs.

use primus_rt_collectives::{Axis, Links, Traffic};
use primus_rt_kernels::{Card, Meta};

use super::layouts::{Setting, setting};
use super::*;

fn sized(pattern: &[&str], layers: usize) -> Model {
    let mut sizes = json!({"vocab_size": 32_000, "hidden_size": 1024, "layers": layers, "pattern": pattern});
    for &mixer in pattern {
        sizes[mixer] = match mixer {
            "gdn" | "kda" => json!({"key_heads": 8, "value_heads": 16}),
            "attention" => json!({"heads": 16, "kv_heads": 8}),
            _ => json!({}),
        };
    }
    model(sizes)
}

struct Costs {
    mesh: Mesh,
    /// The bytes that are held between steps, and the most that a step adds to them.
    state: f64,
    step: f64,
}

impl Costs {
    /// Measures rank 0's costs over one step.
    fn of(model: &Model, setting: Setting, micro_batches: usize) -> Self {
        let device = Device::meta();
        let setting = Setting { precision: DType::Bf16, ..setting };
        let (mut rank, mesh) = setting.rank(model, &device, &Mesh::meta(setting.ranks(), 0).unwrap()).unwrap();
        let state = device.peak_memory() as f64;
        (1..=micro_batches).for_each(|count| rank.pass(0..1, count == micro_batches).unwrap());
        rank.update(1).unwrap();
        Self { mesh, state, step: device.peak_memory() as f64 - state }
    }

    fn traffic(&self, axis: Axis) -> Traffic {
        self.mesh.group(axis).traffic()
    }
}

#[test]
fn a_recurrent_layer_sends_the_same_at_any_length() {
    for (mixer, layout) in [("gdn", "ring=4"), ("kda", "ring=2 ulysses=2"), ("mamba2", "ulysses=4")] {
        let [short, long] = [&[1024], &[65_536]].map(|documents| {
            let costs = Costs::of(&sized(&[mixer], 1), Setting { documents, ..setting(layout) }, 1);
            [Axis::Context, Axis::Ring, Axis::Ulysses].map(|axis| costs.traffic(axis).bytes)
        });
        assert!(short == long && short[0] > 0 && short[1..] == [0, 0], "{mixer}: {short:?} and {long:?}");
    }
}

/// The activation memory of eight layers, as a difference, so that the head's fixed chunk of logits drops out.
fn activations(setting: Setting) -> f64 {
    let setting = Setting { documents: &[32_768], ..setting };
    let [shallow, deep] = [4, 12].map(|layers| Costs::of(&sized(&["gdn", "attention"], layers), setting, 1).step);
    deep - shallow
}

#[test]
fn activations_fall_in_step_with_tensor_and_context_parallelism() {
    let whole = activations(setting(""));
    for layout in ["tp=2", "tp=8", "ring=4", "ulysses=4", "tp=2 ulysses=2 ring=4"].map(setting) {
        let share = activations(layout) * layout.ranks() as f64 / whole;
        println!("{:?}: {share:.3} of an even share", layout.layout);
        assert!((0.9..1.15).contains(&share), "{layout:?}: {share} of an even share");
    }
}

#[test]
fn recompute_keeps_less() {
    let [none, selective, full] = [Recompute::None, Recompute::Selective, Recompute::Full]
        .map(|recompute| activations(Setting { recompute, ..setting("") }));
    println!("selective keeps {:.3} and full {:.3}", selective / none, full / none);
    assert!(selective < 0.75 * none, "{selective} of {none}");
    // Each layer's input, and each attention's output and LSE. The allocator rounds the small LSEs up.
    let kept = f64::from(32_768 * (8 * 1024 * 2 + 4 * (1024 * 2 + 16 * 4)));
    assert!((kept..1.04 * kept).contains(&full), "{full} bytes, where {kept} are kept");
}

#[test]
fn full_recompute_neither_attends_nor_passes_states_again() {
    let model = sized(&["gdn", "attention"], 2);
    let [none, full] = [Recompute::None, Recompute::Full].map(|recompute| {
        let costs = Costs::of(&model, Setting { recompute, documents: &[4096], ..setting("ring=4") }, 1);
        [Axis::Context, Axis::Ring].map(|axis| costs.traffic(axis))
    });
    assert!(none == full && none.iter().all(|traffic| traffic.bytes > 0), "{none:?} and {full:?}");
}

#[test]
fn a_ranks_recurrent_traffic_hardly_grows_with_the_ranks() {
    for (heads, layouts) in [(32, ["ulysses=8 ring=8", "ulysses=8 ring=64"]), (1, ["ring=64", "ring=512"])] {
        let gdn = json!({"key_heads": heads, "key_dim": 128});
        let model = model(json!({"hidden_size": 64, "layers": 1, "pattern": ["gdn"], "gdn": gdn}));
        let [few, many] = layouts.map(|layout| {
            let setting = Setting { precision: DType::Bf16, documents: &[4096], ..setting(layout) };
            let sent = (0..64).step_by(3).map(|rank| {
                let world = Mesh::meta(setting.ranks(), rank).unwrap();
                let (mut rank, mesh) = setting.rank(&model, &Device::meta(), &world).unwrap();
                rank.pass(0..1, false).unwrap();
                mesh.group(Axis::Context).traffic().bytes
            });
            sent.max().unwrap() as f64
        });
        println!("{heads} heads: {few} bytes on 64 ranks, and {many} on 512");
        assert!(many < 1.6 * few, "{heads} heads: {few} bytes on 64 ranks, and {many} on 512");
    }
}

#[test]
fn ulysses_hides_part_of_its_all_to_alls_behind_attention() {
    let model = sized(&["attention"], 1);
    let [overlapped, blocking] = [true, false].map(|overlap| {
        let setting = Setting { precision: DType::Bf16, documents: &[65_536], overlap, ..setting("ulysses=4") };
        let meta = Meta::of(Card::H100);
        let links =
            Links { node_size: 8, nodes: 1, inside: 400e9, is_switched: true, between: 50e9, has_one_queue: false };
        let world = Mesh::meta_timed(4, 0, links, &[Axis::Ulysses]).unwrap();
        setting.rank(&model, &Device::Meta(meta.clone()), &world).unwrap().0.pass(0..1, false).unwrap();
        meta.usage().waiting_s
    });
    assert!(overlapped < 0.6 * blocking, "{overlapped} s against {blocking} s");
}

#[test]
fn state_falls_with_the_number_of_shards() {
    // Per parameter: the bf16 weight, its f32 gradient, and 12 bytes of optimizer state.
    let cases = [
        ("", 18.0),
        ("dp=8", 6.0 + 12.0 / 8.0),
        ("dp=8 zero=2", 2.0 + 16.0 / 8.0),
        ("dp=8 zero=3", 18.0 / 8.0),
        ("ring=2 ulysses=4 zero=3", 18.0 / 8.0),
        ("dp=8 replicas=2 zero=3", 18.0 / 4.0),
        ("dp=4 tp=2 zero=3", 18.0 / 8.0),
    ];
    for (layout, bytes) in cases {
        let [shallow, deep] = [4, 12].map(|layers| sized(&["gdn", "attention"], layers)).map(|model| {
            let costs = Costs::of(&model, Setting { documents: &[16], ..setting(layout) }, 2);
            [costs.state + costs.step, model.parameter_count() as f64]
        });
        let measured = (deep[0] - shallow[0]) / (deep[1] - shallow[1]);
        assert!(
            (measured / bytes - 1.0).abs() < 0.05,
            "{layout}: {measured} bytes per parameter at the peak, not {bytes}"
        );
    }
}

#[test]
fn replicas_are_crossed_once_per_step() {
    let model = sized(&["gdn", "attention"], 2);
    for zero in 1..=3 {
        let layout = setting(&format!("dp=8 replicas=2 zero={zero}"));
        let [one, four] = [1, 4].map(|micro_batches| Costs::of(&model, layout, micro_batches).traffic(Axis::Replicas));
        // An all-reduce between two sends each element once: a quarter of the gradients, in f32.
        let shards = one.bytes as f64 / model.parameter_count() as f64;
        assert!(one == four && (1.0..1.01).contains(&shards), "ZeRO {zero}: {one:?} and {four:?}");
    }
}
