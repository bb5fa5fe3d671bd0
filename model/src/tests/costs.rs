//! The bytes that a rank of each layout sends and holds, counted in dry runs.

use primus_rt_collectives::{Axis, Traffic};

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
    assert_eq!(full, f64::from(8 * 32_768 * 1024 * 2), "one input per layer");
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
