//! Experiments of other kinds than the examples, and faulty ones.

use std::fs;

use primus_rt_collectives::{Axis, Failure, Layout, run_threads_strict};
use primus_rt_kernels::Device;
use primus_rt_model::api::{
    Activation, Attention, Block, ContextExchange, DType, Declare, Error, Init, Linear, Norm, Parameter, Result,
    Sublayer, Tape, Tensor, Var,
};
use primus_rt_runtime::{Action, Config, Event, Pipeline, Registry, Schedule, Work};

const CONFIG: &str = r#"
data = { train = "text.jsonl", seq_len = 21, packed = true }
train = { steps = 1, global_batch = 4, micro_batch = 2 }
model = { hidden_size = 16, layers = 4, pattern = ["attention"], init_std = 0.2 }
"#;

/// All forwards and then all backwards, with chunks wherever `custom.holders` says.
struct Anywhere;

impl Schedule for Anywhere {
    fn placement(&self, pipeline: &Pipeline) -> Vec<usize> {
        pipeline.custom.get("holders").unwrap().unwrap()
    }

    fn actions(&self, pipeline: &Pipeline, micro_batches: usize) -> Result<Vec<Action>> {
        let chunks = 0..self.placement(pipeline).len();
        let pass = |work, chunk| (0..micro_batches).rev().map(move |micro| Action::new(work, chunk, micro));
        let forwards = chunks.clone().flat_map(|chunk| pass(Work::Forward, chunk));
        let mut actions = Vec::from_iter(forwards.chain(chunks.rev().flat_map(|chunk| pass(Work::Backward, chunk))));
        if pipeline.custom.get("backwards_in_model_order")? == Some(true) {
            actions.sort_by_key(|action| (action.work == Work::Backward, action.chunk));
        }
        Ok(actions)
    }
}

/// Every rank gathers all the queries, keys and values, and computes them all, one key head at a time.
struct ByHeads;

impl ContextExchange for ByHeads {
    fn attend(&self, t: &mut Tape, qkv: [Var; 3], attention: &Attention) -> Result<Var> {
        let group = t.group(Axis::Context);
        let attention = attention.clone();
        let own = qkv.each_ref().map(Var::value);
        let all = own.each_ref().map(|tensor| group.all_gather(tensor).unwrap().wait().unwrap());
        let ranks = group.size();
        let heads = attention.kv_heads();
        let rows = own[0].shape()[0];
        let rank = group.rank();
        let part = move |tensor: &Tensor, rank: usize, head: usize| {
            let width = tensor.shape()[1] / heads;
            tensor.rows(rank * rows..(rank + 1) * rows).unwrap().columns(head * width..(head + 1) * width).unwrap()
        };
        let runs = (0..ranks).flat_map(|rank| attention.tokens().runs(rank).unwrap());
        let mut places: Vec<_> = runs.flatten().collect();
        places.sort_unstable();
        assert!(places.into_iter().eq(0..ranks * rows / attention.tokens().sequences()));
        let output = attention.begin(&own[0])?.output;
        let mut results = Vec::new();
        for head in 0..heads {
            let q = part(&all[0], rank, head);
            let attended = results.push_mut(attention.begin(&q)?);
            for source in (0..ranks).rev() {
                let [k, v] = [1, 2].map(|input| part(&all[input], source, head));
                attention.forward(Block::new((rank, &q), (source, [&k, &v])), attended)?;
            }
            part(&output, 0, head).copy_from(&attended.output)?;
        }
        t.record(qkv, output, move |_, d_output| {
            let sums = all.each_ref().map(|tensor| tensor.zeros_like(DType::F32).unwrap());
            for (head, source) in (0..heads).flat_map(|head| (0..ranks).map(move |source| (head, source))) {
                let places = [(0, rank), (1, source), (2, source)];
                let [q, k, v] = places.map(|(input, rank)| part(&all[input], rank, head));
                let shares = [&q, &k, &v].map(|tensor| tensor.zeros_like(DType::F32).unwrap());
                let block = Block::new((rank, &q), (source, [&k, &v]));
                attention.backward(block, &results[head], &part(&d_output, 0, head), shares.each_ref())?;
                for ((input, rank), share) in places.into_iter().zip(&shares) {
                    part(&sums[input], rank, head).add_from(share)?;
                }
            }
            Ok(sums.map(|sum| group.reduce_scatter(&sum).unwrap().wait().unwrap()))
        })
    }
}

/// Gated attention, from the tape's own ops.
struct Gated {
    input: Linear,
    gate: Linear,
    norm: Norm,
    output: Linear,
}

impl Gated {
    fn new(declare: &mut Declare) -> Result<Self> {
        let hidden = declare.hidden();
        let heads = declare.cut_heads(4, 6)?;
        Ok(Self {
            input: declare.linear("input", hidden, heads, true)?,
            gate: declare.linear("gate", hidden, heads, false)?,
            norm: declare.norm("norm", 6)?,
            output: declare.linear("output", heads, hidden, true)?,
        })
    }
}

impl Sublayer for Gated {
    fn forward(&self, t: &mut Tape, x: Var) -> Result<Var> {
        let [x, copy] = t.fork(x)?;
        let x = t.column_linear(x, self.input)?;
        let gate = t.column_linear(copy, self.gate)?;
        let [q, v] = t.fork(x)?;
        let q = t.norm(q, self.norm)?;
        let q = t.rope(q, 6, 100.0)?;
        let [q, k] = t.fork(q)?;
        let o = t.attention([q, k, v], 6)?;
        let o = t.activate(Activation::Sigmoid, gate, Some(o))?;
        t.row_linear(o, self.output)
    }
}

/// Each token gets the one before it in its document, on the host. Its `fault` says how it goes wrong.
struct Shift {
    input: Linear,
    output: Linear,
    fault: String,
}

impl Shift {
    fn new(declare: &mut Declare) -> Result<Self> {
        let hidden = declare.hidden();
        let inner = declare.cut(7)?;
        let fault = declare.option::<String>("fault")?;
        if fault.as_deref() == Some("start") {
            declare.set_init_std(f64::NAN);
        }
        let input =
            declare.linear("input", if fault.as_deref() == Some("cut") { inner } else { hidden }, inner, false)?;
        let name = if fault.as_deref() == Some("name") { "input" } else { "output" };
        Ok(Self { input, output: declare.linear(name, inner, hidden, false)?, fault: fault.unwrap_or_default() })
    }
}

impl Sublayer for Shift {
    fn forward(&self, t: &mut Tape, x: Var) -> Result<Var> {
        let x = t.column_linear(x, self.input)?;
        let x = match &*self.fault {
            "unread" => t.fork(x).map(|[x, _]| x)?,
            "rope" => t.rope(x, 3, 100.0)?,
            "matmul" => x.split([8, 8]).and_then(|[x, _]| t.linear(x, self.output))?,
            _ => x,
        };
        let value = x.value();
        let positions = t.tokens()?.positions(0)?;
        let shifted = move |tensor: &Tensor, is_backward: bool| {
            let values = tensor.to_vec()?;
            let shape @ [rows, width] = tensor.shape();
            let mut moved = vec![0.0; values.len()];
            for row in (0..rows).filter(|&row| positions[row] > 0) {
                let (from, to) = if is_backward { (row, row - 1) } else { (row - 1, row) };
                moved[to * width..][..width].copy_from_slice(&values[from * width..][..width]);
            }
            Tensor::from_slice(&tensor.device(), DType::F32, shape, &moved)
        };
        let y = shifted(&value, false)?;
        let rows = if self.fault == "gradient" { 1 } else { value.shape()[0] };
        let y = t.record([x], y, move |_, dy| Ok([shifted(&dy, true)?.rows(0..rows)?]))?;
        if self.fault == "output" { Ok(y) } else { t.row_linear(y, self.output) }
    }

    fn check_layout(&self, layout: Layout) -> Result<()> {
        if layout.ring * layout.ulysses > 1 { Err(Error::refused("it needs whole sequences")) } else { Ok(()) }
    }
}

/// `x + (a + b) matrixᵀ + bias`, where `a | b` is a projection of x. The GEMM is on the host.
struct OnHost {
    input: Linear,
    matrix: Parameter,
    bias: Parameter,
    forgets_bias: bool,
}

impl OnHost {
    fn new(declare: &mut Declare) -> Result<Self> {
        let hidden = declare.hidden();
        let half = declare.whole(16)?;
        let both = declare.whole(32)?;
        declare.set_init_std(0.3);
        let input = declare.linear("input", hidden, both, false)?;
        let matrix = declare.matrix("own", hidden, half)?;
        let forgets_bias = declare.option("forgets_bias")?.unwrap_or(false);
        Ok(Self { input, matrix, bias: declare.vector("bias", hidden, Init::Normal(0.1))?, forgets_bias })
    }
}

/// `a b`, either of which may be transposed first.
fn matmul([a, b]: [&Tensor; 2], transposed: [bool; 2]) -> Result<Tensor> {
    let values = [a.to_vec()?, b.to_vec()?];
    let widths = [a.shape()[1], b.shape()[1]];
    let at =
        |side: usize, i, j| values[side][if transposed[side] { j * widths[side] + i } else { i * widths[side] + j }];
    let [a_turned, b_turned] = transposed.map(usize::from);
    let shape = [a.shape()[a_turned], b.shape()[1 - b_turned]];
    let depth = a.shape()[1 - a_turned];
    let entry = |index: usize| (0..depth).map(|k| at(0, index / shape[1], k) * at(1, k, index % shape[1])).sum();
    Tensor::from_slice(&a.device(), DType::F32, shape, &Vec::from_iter((0..shape[0] * shape[1]).map(entry)))
}

impl Sublayer for OnHost {
    fn forward(&self, t: &mut Tape, x: Var) -> Result<Var> {
        let [x, skip] = t.fork(x)?;
        let [a, b] = t.linear(x, self.input)?.split([16, 16])?;
        let x = t.add(a, b)?;
        let &Self { matrix, bias, forgets_bias, .. } = self;
        let saved = x.value();
        let rows = x.value().shape()[0];
        let ones = Tensor::from_slice(&saved.device(), DType::F32, [rows, 1], &vec![1.0; rows])?;
        let y = matmul([&saved, &t.weight(matrix)?], [false, true])?;
        y.add_from(&matmul([&ones, &t.weight(bias)?], [false; 2])?)?;
        let y = t.record([x], y, move |backward, dy| {
            backward.add_gradient(matrix, &matmul([&dy, &saved], [true, false])?)?;
            if !forgets_bias {
                backward.add_gradient(bias, &matmul([&ones, &dy], [true, false])?)?;
            }
            Ok([matmul([&dy, &backward.weight(matrix)?], [false; 2])?])
        })?;
        t.add(y, skip)
    }
}

/// Whether `verify` passes with these `settings`, which stand apart by spaces.
fn verify(ranks: usize, settings: &str) -> Result<bool, Failure> {
    let mut registry = Registry::default();
    registry.add_schedule("Anywhere", Anywhere);
    registry.add_exchange("by-heads", |_, _| Ok(ByHeads));
    registry.add_sublayer("gated", Gated::new);
    registry.add_sublayer("shift", Shift::new);
    registry.add_sublayer("on-host", OnHost::new);

    let folder = tempfile::tempdir()?;
    let document = |n: u32| format!("{{\"text\": \"{n} and {}\"}}\n", n.pow(n % 4));
    fs::write(folder.path().join("text.jsonl"), (0..40).map(document).collect::<String>())?;
    fs::write(folder.path().join("run.toml"), CONFIG)?;
    let settings: Vec<_> = settings.split_whitespace().map(String::from).collect();
    let config = Config::load_with(&registry, &folder.path().join("run.toml"), &settings)?;
    let passes = |mesh| Ok(crate::verify(&config, &Device::cpu(), &mesh, &mut |_: Event| {})?.ok);
    Ok(run_threads_strict(ranks, passes)?[0])
}

#[test]
fn other_experiments_give_one_ranks_gradients() {
    let anywhere = "parallel.schedule=anywhere parallel.pp=3";
    let by_heads = "parallel.context_exchange=by-heads";
    let on_host = "model.mlp=on-host parallel={pp=2,zero=3,schedule='zero-bubble'} train.micro_batch=1";
    let cases = [
        ("a matrix of its own is gathered and reduced", 4, on_host.into()),
        ("and in FP8", 4, format!("{on_host} train.precision=fp8 train.recompute=full")),
        ("the embedding is not on the first rank", 3, format!("{anywhere} custom.holders=[2,0,0,1]")),
        ("the ends meet in the middle", 6, format!("{anywhere} custom.holders=[1,0,2,0,1] parallel.zero=3")),
        ("blocks hold some heads", 3, format!("{by_heads} parallel.ring=3 model.attention={{heads=4,kv_heads=2}}")),
        ("a mixer's attention crosses ranks", 8, "model.pattern=['gated'] parallel={tp=2,ulysses=2,ring=2}".into()),
        ("both are a program's own", 2, format!("{by_heads} parallel.ring=2 model.pattern=['gated','gdn']")),
        ("a mixer on the host sees documents", 4, "model.pattern=['shift','gated'] parallel.tp=2".into()),
    ];
    for (why, ranks, settings) in cases {
        assert_eq!(verify(ranks, &settings), Ok(true), "{why}");
    }
}

#[test]
fn faulty_experiments_get_clear_errors() {
    let anywhere = "parallel.schedule=anywhere parallel.pp=2";
    let shift = "model.pattern=['shift'] parallel.tp=2";
    let forgetful = "model.mlp=on-host model.custom.on-host.forgets_bias=true";
    let no_gradient = "the sublayer \"on-host\": it reads \"bias\" but gives it no gradient";
    let cases = [
        (format!("{anywhere} custom.holders=[1,1]"), "\"Anywhere\": it puts chunks on the ranks [1, 1]"),
        (format!("{anywhere} custom={{holders=[0,1,0],backwards_in_model_order=true}}"), "it would deadlock"),
        ("model.pattern=['shift'] parallel.ring=2".into(), "\"shift\": it needs whole sequences"),
        ("model.pattern=['shiftt']".into(), "\"gated\", \"shift\" or \"on-host\"; any other"),
        (format!("{shift} model.custom.shift=3"), "model.custom.shift = 3: use the table"),
        (format!("{shift} model.custom.shift.fault=cut"), "both widths of \"input\" are cut"),
        (format!("{shift} model.custom.shift.fault=name"), "declares \"input.weight\" twice"),
        (format!("{shift} model.custom.shift.fault=output"), "\"shift\": it must return [22, 16], not [44, 16]"),
        (format!("{shift} model.custom.shift.fault=gradient"), "a gradient of [1, 16] for an input of [44, 16]"),
        (format!("{shift} model.custom.shift.fault=start"), "model.custom.shift: \"input\" starts from NaN"),
        (format!("{shift} model.custom.shift.fault=unread"), "the sublayer \"shift\": no op used all of"),
        (format!("{shift} model.custom.shift.fault=rope"), "the sublayer \"shift\": RoPE on heads of 3"),
        (format!("{shift} model.custom.shift.fault=matmul"), "the sublayer \"shift\": linear"),
        (forgetful.into(), no_gradient),
        (format!("{forgetful} train.recompute=full parallel={{pp=2,schedule='zero-bubble'}}"), no_gradient),
    ];
    for (settings, words) in cases {
        let message = verify(2, &settings).unwrap_err().to_string();
        assert!(message.contains(words), "{settings}: {message}");
    }
}
