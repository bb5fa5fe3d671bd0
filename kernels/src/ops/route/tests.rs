use super::{Balance, Router, Scoring, update_expert_bias};
use crate::testing::{Grid, Heads, Tolerance, Trial, column_sums, dot, grid, on_every_device, sigmoid, slope};
use crate::{DType, Device, Result, Tensor};

const SOFTMAX: Router =
    Router { experts: 8, top_k: 2, scoring: Scoring::Softmax, groups: 1, top_groups: 1, normalize: true, scale: 1.0 };
const SIGMOID: Router = Router { scoring: Scoring::Sigmoid, groups: 4, top_groups: 2, scale: 2.5, ..SOFTMAX };

/// The router, its tokens, and whether logits have only three values and no bias.
type Case = (Router, usize, bool);

const CASES: [(&str, Case); 12] = [
    ("softmax", (SOFTMAX, 300, false)),
    ("one token and one choice", (Router { top_k: 1, normalize: false, ..SOFTMAX }, 1, false)),
    ("every expert", (Router { experts: 5, top_k: 5, ..SOFTMAX }, 9, false)),
    ("Qwen3-Next", (Router { experts: 512, top_k: 10, ..SOFTMAX }, 5, false)),
    ("sigmoid", (SIGMOID, 131, false)),
    ("odd groups", (Router { experts: 35, groups: 5, top_k: 3, normalize: false, ..SIGMOID }, 37, false)),
    ("groups of one", (Router { experts: 40, groups: 40, top_groups: 3, ..SIGMOID }, 9, false)),
    ("DeepSeek-V3", (Router { experts: 256, groups: 8, top_groups: 4, top_k: 8, ..SIGMOID }, 9, false)),
    ("the limits", (Router { experts: 1024, groups: 64, top_k: 32, ..SIGMOID }, 2, false)),
    ("softmax in groups", (Router { scoring: Scoring::Softmax, ..SIGMOID }, 37, false)),
    ("tied experts", (Router { experts: 70, top_k: 30, ..SOFTMAX }, 9, true)),
    ("tied groups", (Router { top_k: 3, ..SIGMOID }, 70, true)),
];

/// The number of sequences, of which the last has no token.
const SEQUENCES: usize = 4;

on_every_device!(CASES, matches_twin);

fn scores(router: &Router, logits: &[f64]) -> Vec<f64> {
    let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
    logits.iter().map(|&x| if router.scoring == Scoring::Sigmoid { sigmoid(x) } else { x.exp() / total }).collect()
}

/// The indices of the `count` largest values, by a stable sort.
fn top(values: &[f64], count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    order.into_iter().take(count).collect()
}

fn choose(router: &Router, logits: &[f64], bias: &[f64]) -> Vec<usize> {
    let keys: Vec<_> = scores(router, logits).iter().zip(bias).map(|(score, bias)| score + bias).collect();
    let size = router.experts / router.groups;
    let merits: Vec<f64> = keys.chunks(size).map(|group| top(group, 2).iter().map(|&e| group[e]).sum()).collect();
    let kept = top(&merits, router.top_groups);
    top(&keys, keys.len()).into_iter().filter(|expert| kept.contains(&(expert / size))).take(router.top_k).collect()
}

/// A token's weights and shares.
fn weigh(router: &Router, logits: &[f64], chosen: &[usize]) -> (Vec<f64>, Vec<f64>) {
    let scores = scores(router, logits);
    let divisor = if router.normalize { chosen.iter().map(|&e| scores[e]).sum() } else { 1.0 };
    let total: f64 = scores.iter().sum();
    let weights = chosen.iter().map(|&e| scores[e] / divisor * f64::from(router.scale)).collect();
    (weights, scores.iter().map(|score| score / total).collect())
}

fn matches_twin(t: &mut Trial, &(router, tokens, tied): &Case) -> Result<()> {
    let Router { experts, top_k, .. } = router;
    let stored = Heads::padded(1, experts);
    let per_expert = Heads::exact(experts);
    let per_choice = Heads::exact(top_k);
    let logits = grid(tokens, experts, |_, _| {
        if tied { t.random.uniform(&(0.0..3.0)).floor() } else { t.random.uniform(&(-3.0..3.0)) }
    });
    let logits = t.dense_f32(&logits, stored)?;
    let bias = t.parameter(1, per_expert, if tied { 0.0..0.0 } else { -0.5..0.1 })?;
    let chosen: Vec<_> = logits.values.iter().map(|logits| choose(&router, logits, &bias[0])).collect();
    let (weights, shares): (Grid, Grid) = (0..tokens).map(|i| weigh(&router, &logits[i], &chosen[i])).unzip();

    let routes = router.forward(&logits.tensor, (!tied).then_some(&bias.tensor))?;
    let agree = routes.choices.to_i32()?.into_iter().eq(chosen.iter().flatten().map(|&expert| expert as i32));
    t.report.expect(agree, || "the choices differ".into());
    t.check("weights", &routes.weights, per_choice, &weights)?;

    let owners: Vec<_> = (0..tokens).map(|i| if i % 7 == 3 { -1 } else { (i * 3 / tokens) as i32 }).collect();
    let by_sequence = |value: &dyn Fn(usize, usize) -> f64| -> Grid {
        let own = |s| column_sums(tokens, experts, |i, e| if owners[i] == s { value(i, e) } else { 0.0 });
        (0..SEQUENCES as i32).flat_map(own).collect()
    };
    let counts = by_sequence(&|i, e| chosen[i].contains(&e).into());
    let sums = by_sequence(&|i, e| shares[i][e]);
    let owners_tensor = Tensor::from_i32(&t.device, &owners)?;
    let load = router.load(&routes, &owners_tensor, SEQUENCES)?;
    t.check_within(Tolerance::relative(0.0), "counts", &load.counts, per_expert, &counts)?;
    t.check("shares", &load.shares, per_expert, &sums)?;

    // The loss of a sequence is the sum of f P over the experts, where f is 1 if even and P is the mean share.
    let factors = t.parameter(1, Heads::exact(SEQUENCES), 10.0..30.0)?;
    let loss = |s: usize, shares: &[f64]| {
        let counted = owners.iter().filter(|&&owner| owner == s as i32).count().max(1) as f64;
        factors[0][s] * experts as f64 / (top_k as f64 * counted) * dot(&counts[s], shares) / counted
    };
    let balance = Balance { owners: &owners_tensor, counts: &load.counts, factors: &factors.tensor };
    let total = t.parameter(1, Heads::exact(1), 0.0..1.0)?;
    router.add_balance_loss(&balance, &load.shares, &total.tensor)?;
    t.check_added("loss", &total, &column_sums(SEQUENCES, 1, |s, _| loss(s, &sums[s])))?;

    let dweights = t.parameter(tokens, per_choice, -1.0..1.0)?;
    for (name, balance) in [("dlogits", None), ("balanced dlogits", Some(&balance))] {
        let nudged = |i: usize, e: usize, nudge| {
            let mut logits = logits[i].to_vec();
            logits[e] += nudge;
            let (weights, shares) = weigh(&router, &logits, &chosen[i]);
            let counted = balance.is_some() && owners[i] >= 0;
            dot(&weights, &dweights[i]) + if counted { loss(owners[i] as usize, &shares) } else { 0.0 }
        };
        let [dlogits] = t.outputs(tokens, [stored])?;
        router.backward(&logits.tensor, &routes.choices, &dweights.tensor, balance, &dlogits)?;
        t.check(name, &dlogits, stored, &grid(tokens, experts, |i, e| slope(|nudge| nudged(i, e, nudge), 0.0)))?;
    }
    Ok(())
}

fn special_values(device: &Device) -> Result<()> {
    let rows = [[f32::NAN; 16], [-200.0; 16], std::array::from_fn(|e| if e == 5 { f32::NAN } else { 1.0 })];
    let routes = SIGMOID.forward(&Tensor::from_f32(device, DType::F32, 3, 16, rows.as_flattened())?, None)?;
    assert_eq!(routes.choices.to_i32()?, [0, 1, 0, 1, 5, 0]);
    assert_eq!(format!("{:?}", routes.weights.to_f32()?), "[NaN, NaN, 0.0, 0.0, NaN, NaN]");

    let leanings: Vec<_> = (0..16).map(|place| if [6, 7, 10, 11].contains(&place) { 9.0 } else { 0.0 }).collect();
    let logits = Tensor::zeros(device, DType::F32, 2, 16)?;
    let biases = Tensor::from_f32(device, DType::F32, 2, 8, &leanings)?;
    assert_eq!(SIGMOID.forward(&logits, Some(&biases))?.choices.to_i32()?, [6, 7, 2, 3], "a bias for each token");

    let none = Tensor::zeros(device, DType::F32, 0, 16)?;
    let routes = SIGMOID.forward(&none, None)?;
    SIGMOID.backward(&none, &routes.choices, &routes.weights, None, &Tensor::zeros(device, DType::Bf16, 0, 16)?)?;
    assert_eq!(SIGMOID.load(&routes, &Tensor::from_i32(device, &[])?, 1)?.counts.to_f32()?, [0.0; 8]);

    // The sum of these is not an f32.
    let row = |values: [f32; 3]| Tensor::from_f32(device, DType::F32, 1, 3, &values);
    let mean = 16_000_001.0;
    let bias = row([1.0; 3])?;
    update_expert_bias(&bias, &row([mean + 1.0, mean, mean - 1.0])?, 0.25)?;
    assert_eq!(bias.to_f32()?, [0.75, 1.0, 1.25]);
    Ok(())
}

#[test]
fn nan_underflow_no_tokens_and_large_counts() -> Result<()> {
    special_values(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_nan_underflow_no_tokens_and_large_counts() -> Result<()> {
    special_values(&Device::gpu(0)?)
}

crate::testing::waves::on_wide_waves!(special_values);

#[test]
fn impossible_routers_are_refused() -> Result<()> {
    let logits = Tensor::zeros(&Device::cpu(), DType::F32, 1, 16)?;
    for (router, fault) in [
        (Router { experts: 0, ..SOFTMAX }, "there are 0 experts"),
        (Router { groups: 0, ..SIGMOID }, "cannot form 0 equal groups"),
        (Router { groups: 3, ..SIGMOID }, "cannot form 3 equal groups"),
        (Router { top_groups: 5, ..SIGMOID }, "limited to 5 groups"),
        (Router { top_k: 5, ..SIGMOID }, "must take from 1 to 4"),
    ] {
        assert!(router.forward(&logits, None).is_err_and(|error| error.to_string().contains(fault)), "{fault}");
    }
    Ok(())
}
