//! Every layout gives the one-rank result. The ranks are in strict mode, so an order that could deadlock is an error.

use std::collections::BTreeMap;

use primus_rt_collectives::{Axis, Layout, run_threads_strict};

use super::*;

/// Document lengths that put a boundary at the edge of a run, documents shorter than the convolution, and one document
/// across three of four ranks.
const PACKED: &[usize] = &[31, 1, 2, 70, 24];
const SEQUENCES: usize = 4;

/// Every mixer with 12 heads that share 4, 1, 2 or 6 key heads. The vocabulary and the MLP's width are prime.
pub(super) fn twelve_heads(tied: bool) -> Model {
    model(json!({
        "hidden_size": 20, "layers": 5, "mlp_size": 37, "init_std": 0.2, "norm_eps": 0.01, "tie_embeddings": tied,
        "pattern": ["gdn", "mla", "kda", "mamba2", "attention"], "learned_positions": 128,
        "gdn": {"key_heads": 4, "value_heads": 12, "key_dim": 5, "value_dim": 3},
        "kda": {"key_heads": 6, "value_heads": 12, "key_dim": 3, "value_dim": 4, "conv_size": 2},
        "mla": {"heads": 12, "q_rank": 6, "kv_rank": 5, "plain_dim": 3, "rope_dim": 4, "value_dim": 5},
        "mamba2": {"heads": 12, "head_dim": 3, "state_size": 5, "groups": 2},
        "attention": {
            "heads": 12, "kv_heads": if tied { 1 } else { 4 }, "head_dim": 6, "window": 23, "qk_norm": "all",
            "output_gate": true, "norm_after": tied, "bias": true,
        },
    }))
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Setting {
    pub dp: usize,
    pub layout: Layout,
    pub ranks_per_node: Option<usize>,
    pub zero: Zero,
    pub recompute: Recompute,
    pub precision: DType,
    pub fp8: Option<Fp8Recipe>,
    pub gathers_fp8: bool,
    pub balancing: Balancing,
    pub groups: fn(&Model) -> ParamGroups,
    pub optimizer: OptimizerOptions,
    pub postpones: bool,
    pub overlap: bool,
    pub documents: &'static [usize],
}

/// Parses a setting from words such as `tp=2 ring=3 zero=3`.
pub(super) fn setting(words: &str) -> Setting {
    let keys: BTreeMap<_, usize> = words
        .split_whitespace()
        .map(|word| word.split_once('=').unwrap())
        .map(|(key, value)| (key, value.parse().unwrap()))
        .collect();
    let degree = |key| keys.get(key).copied().unwrap_or(1);
    let mut layout = Layout::default();
    [layout.tp, layout.pp, layout.ring, layout.ulysses, layout.replicas, layout.ep] =
        ["tp", "pp", "ring", "ulysses", "replicas", "ep"].map(degree);
    let zero = [Zero::One, Zero::Two, Zero::Three][degree("zero") - 1];
    let recompute = Recompute::None;
    let precision = DType::F32;
    Setting {
        dp: degree("dp"),
        layout,
        ranks_per_node: keys.get("ranks_per_node").copied(),
        zero,
        recompute,
        precision,
        fp8: None,
        gathers_fp8: true,
        balancing: Balancing::default(),
        groups: |_| ParamGroups::default(),
        optimizer: OPTIMIZER,
        postpones: false,
        overlap: true,
        documents: PACKED,
    }
}

/// The results of two training steps, gathered from all ranks.
#[derive(Debug, PartialEq)]
pub(super) struct Outcome {
    pub losses: Vec<f32>,
    norms: Vec<f32>,
    pub first_gradients: Tensors,
    pub weights: Tensors,
    pub loads: Option<ExpertLoad>,
}

impl Setting {
    pub fn ranks(self) -> usize {
        self.dp * self.layout.tp * self.layout.pp * self.layout.ring * self.layout.ulysses
    }

    pub fn rank(self, model: &Model, device: &Device, world: &Mesh) -> Result<(Rank, Mesh)> {
        let mesh = world.with_layout(self.layout)?.with_ranks_per_node(self.ranks_per_node.unwrap_or(usize::MAX));
        let mut options = StageOptions::new(self.precision, Purpose::Train);
        let mesh = if self.overlap { mesh } else { mesh.without_overlap() };
        options.zero = self.zero;
        options.recompute = self.recompute;
        options.fp8 = self.fp8;
        options.gathers_fp8 = self.gathers_fp8;
        options.balancing = self.balancing;
        options.groups = (self.groups)(model);
        let mut rank = Rank::new(model, device, &mesh, options)?;
        drop(rank.optimizer.take()); // so that the peak of memory does not count two
        rank.optimizer = Some(Optimizer::new(&rank.stage.shards, &self.optimizer)?);
        rank.documents = self.documents;
        rank.postpones = self.postpones;
        Ok((rank, mesh))
    }

    /// Trains for two steps. A rank with several sequences runs them as two micro-batches.
    pub fn train(self, model: &Model) -> Outcome {
        let ranks = run_threads_strict(self.ranks(), |world| {
            let (mut rank, mesh) = self.rank(model, &Device::cpu(), &world)?;
            let share = SEQUENCES / self.dp;
            let mut steps = Vec::new();
            for step in 0..2 {
                let first = step * SEQUENCES + mesh.group(Axis::Dp).rank() * share;
                (share > 1).then(|| rank.pass(first + 1..first + share, false)).transpose()?;
                rank.pass(first..first + 1, true)?;
                let grad_norm = rank.stage.reduce_gradients()?;
                steps.push((
                    rank.loss.to_f32()?[0],
                    grad_norm.squared().to_f32()?[0].sqrt(),
                    rank.state(State::Gradient)?,
                ));
                rank.apply(step as u64 + 1, &grad_norm)?;
            }
            Ok((steps, rank.state(State::Weights)?, rank.stage.shards.held_weights()?, rank.end.experts))
        });
        let ranks = ranks.unwrap_or_else(|failure| panic!("{self:?}: {failure}"));
        let weights = assemble(ranks.iter().flat_map(|rank| rank.1.clone()).collect());
        for (region, values) in ranks.iter().flat_map(|rank| &rank.2) {
            let owned = indices(region).map(|index| &weights[&region.name][index]);
            assert!(owned.eq(values), "{self:?}: a copy of {region:?} has drifted");
        }
        assert!(ranks.iter().all(|rank| rank.0[1].1 == ranks[0].0[1].1), "{self:?}: the ranks clip differently");
        Outcome {
            losses: (0..2).map(|step| ranks.iter().map(|rank| rank.0[step].0).sum()).collect(),
            norms: ranks[0].0.iter().map(|step| step.1).collect(),
            first_gradients: assemble(ranks.iter().flat_map(|rank| rank.0[0].2.clone()).collect()),
            weights,
            loads: ranks[0].3,
        }
    }
}

fn check(model: &Model, documents: &'static [usize], layouts: &[&str]) {
    check_balanced(model, documents, Balancing::default(), layouts);
}

pub(super) fn check_balanced(model: &Model, documents: &'static [usize], balancing: Balancing, layouts: &[&str]) {
    check_varied(model, |setting| Setting { documents, balancing, ..setting }, layouts);
}

/// Compares each of the `layouts` with one rank, after applying `vary` to both.
pub(super) fn check_varied(model: &Model, vary: impl Fn(Setting) -> Setting, layouts: &[&str]) {
    let want = vary(setting("")).train(model);
    for layout in layouts {
        let varied = vary(setting(layout));
        println!("{layout}, on documents of {:?}", varied.documents);
        let got = varied.train(model);
        assert_close(&got.first_gradients, &want.first_gradients, 1e-4);
        assert_close(&got.weights, &want.weights, 1e-3);
        for (got, want) in got.losses.iter().chain(&got.norms).zip(want.losses.iter().chain(&want.norms)) {
            assert!((got / want - 1.0).abs() < 1e-4, "{got} against {want}");
        }
        if let Some((got, want)) = got.loads.zip(want.loads) {
            assert_eq!((got.busiest, got.idle), (want.busiest, want.idle));
            let [got, want] = [got, want].map(|load| load.aux_loss.unwrap_or(1.0));
            assert!((got / want - 1.0).abs() < 1e-4, "a balancing loss of {got} against {want}");
        }
    }
}

#[test]
fn tensor_parallelism_matches_whether_or_not_it_divides_the_shared_heads() {
    check(&twelve_heads(false), PACKED, &["tp=2", "tp=3", "tp=4", "tp=6", "tp=12"]);
    check(&twelve_heads(true), &[9, 4], &["tp=2", "tp=3"]);
}

#[test]
fn context_parallelism_matches_with_documents_across_its_cuts() {
    check(
        &twelve_heads(false),
        PACKED,
        &["ulysses=4", "ring=4", "ulysses=2 ring=2", "ulysses=3", "ring=3", "ulysses=6"],
    );
    check(&twelve_heads(true), &[128], &["ulysses=4", "ring=4", "ulysses=3 ring=2"]);
}

#[test]
fn a_sequence_may_be_shorter_than_its_ranks_are_many() {
    check(&twelve_heads(true), &[4, 1], &["ring=4", "ulysses=3 tp=2", "tp=6"]);
}

#[test]
fn sharded_state_matches() {
    let layouts = [
        "dp=2",
        "dp=2 zero=2",
        "dp=4 zero=3",
        "dp=4 replicas=2",
        "dp=2 ring=2 replicas=2 zero=3",
        "dp=2 replicas=2 zero=2",
    ];
    for tied in [false, true] {
        check(&twelve_heads(tied), &[9, 4], &layouts);
    }
}

#[test]
fn mixes_match_with_tied_embeddings_across_stages() {
    let layouts = [
        "pp=2 dp=2",
        "pp=3 ulysses=2 zero=2",
        "pp=2 tp=3 ring=2 zero=3",
        "pp=2 tp=2 ulysses=2 ring=2 replicas=2 zero=3",
    ];
    check(&twelve_heads(true), &[20, 1, 9], &layouts);
    check(&twelve_heads(false), &[20, 1, 9], &["tp=3 ulysses=2 dp=2 zero=2", "tp=2 ulysses=3 pp=2"]);
}

#[test]
fn recompute_overlap_and_late_weight_gradients_change_no_bit() {
    for (tied, layout, precision) in
        [(false, "", DType::Bf16), (true, "", DType::F32), (true, "tp=2 ring=2 pp=2 zero=3", DType::Bf16)]
    {
        let model = twelve_heads(tied);
        let plain = Setting { precision, documents: &[20, 1, 9], ..setting(layout) };
        let want = plain.train(&model);
        for (recompute, postpones) in [Recompute::Selective, Recompute::Full].map(|r| [(r, false), (r, true)]).concat()
        {
            let changed = Setting { recompute, postpones, overlap: !postpones, ..plain };
            assert!(changed.train(&model) == want, "{changed:?}");
        }
    }
}

#[test]
fn rounding_errors_do_not_grow_with_the_ring() {
    let model = model(
        json!({"hidden_size": 32, "layers": 1, "pattern": ["attention"], "init_std": 0.3, "attention": {"heads": 2}}),
    );
    let gradients =
        |layout, precision| Setting { precision, documents: &[256], ..setting(layout) }.train(&model).first_gradients;
    let want = gradients("", DType::F32);
    let one = gradients("", DType::Bf16);
    for ring in ["ring=2", "ring=4", "ring=8"] {
        for (name, got) in gradients(ring, DType::Bf16) {
            let error = |values: &[f32]| norm(values.iter().zip(&want[&name]).map(|(a, b)| a - b));
            assert!(error(&got) <= 2.0 * error(&one[&name]), "{ring}: {name}");
        }
    }
}

#[test]
fn activations_come_as_regions_of_the_one_rank_tensors() {
    let model = twelve_heads(false);
    let observe = |layout: Setting| {
        let pieces = run_threads_strict(layout.ranks(), |world| {
            let mut stage = layout.rank(&model, &Device::cpu(), &world)?.0.stage;
            let mut found = Vec::new();
            let _ = with_batch(&[20, 1, 9], 0..2, |batch| stage.forward(0..7, batch, None, Goal::Observe(&mut found)))?;
            Ok(found)
        });
        assemble(pieces.unwrap().concat())
    };
    assert_close(&observe(setting("tp=3 ulysses=2 ring=2")), &observe(setting("")), 1e-5);
}

#[test]
fn what_cannot_be_cut_is_named() {
    let faults =
        |layout| twelve_heads(false).faults(&setting(layout).layout).iter().map(Fault::to_string).collect::<Vec<_>>();
    assert!(faults("tp=4 ulysses=3 ring=7").is_empty());
    assert_eq!(faults("tp=5")[0], "parallel.tp = 5: it does not divide GDN's value heads, which are 12");
    assert!(faults("tp=4 ulysses=2").iter().map(|fault| fault.starts_with("parallel.ulysses = 2")).eq([true; 2]));
    assert_eq!(faults("tp=24").last().unwrap(), "parallel.tp = 24: the vocabulary is only 19");
}
