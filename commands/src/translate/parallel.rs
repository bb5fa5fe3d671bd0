//! `[parallel]`.

use primus_rt_runtime::{Error, Result};

use super::Type::{Minutes, Whole};
use super::flags::whole;
use super::{Row, Translator};

const DEGREES: &[Row] = &[
    ("tensor-model-parallel-size", "parallel.tp", Whole(None)),
    ("pipeline-model-parallel-size", "parallel.pp", Whole(None)),
    ("expert-model-parallel-size|moe-expert-parallel-size", "parallel.ep", Whole(None)),
    ("num-distributed-optimizer-instances", "parallel.replicas", Whole(None)),
    ("distributed-timeout-minutes", "parallel.timeout_s", Minutes),
];
const STRATEGIES: &[(&str, i64)] = &[("optim", 1), ("optim_grads", 2), ("optim_grads_params", 3)];
const ALWAYS_SHARDED: &str = "the optimizer's state is always sharded, which changes no result";

impl Translator {
    pub(super) fn parallel(&mut self) -> Result<()> {
        self.carry(DEGREES)?;
        // `tp` implies it.
        self.flags.switch("sequence-parallel")?;
        self.pipeline()?;
        let (ulysses, ring) = self.context()?;
        self.config.set("parallel.ulysses", (ulysses > 1).then_some(ulysses));
        self.config.set("parallel.ring", (ring > 1).then_some(ring));
        let zero = self.zero()?;
        self.config.set("parallel.zero", zero);
        Ok(())
    }

    fn pipeline(&mut self) -> Result<()> {
        let Self { flags, config } = self;
        let mut stages = flags.count("num-virtual-stages-per-pipeline-rank")?;
        if let (None, Some(layers)) = (stages, config.get::<i64>("model.layers"))
            && let Some(each) = flags.count("num-layers-per-virtual-pipeline-stage")?
        {
            let pp = config.get::<i64>("parallel.pp").unwrap_or(1).max(1);
            let whole = format!("--num-layers {layers} over {pp} pipeline stages");
            let part = format!("--num-layers-per-virtual-pipeline-stage {each}");
            stages = Some(quotient((layers, &whole), (pp.saturating_mul(each), &part))?);
        }
        if let Some(stages @ 2..) = stages {
            config.set("parallel.schedule", "interleaved");
            config.set("parallel.virtual_stages", stages);
        } else if flags.switch("enable-zbh1-pipeline")? {
            config.set("parallel.schedule", "zero-bubble");
        }
        Ok(())
    }

    /// The degrees of Ulysses and of the ring.
    fn context(&mut self) -> Result<(i64, i64)> {
        let flags = &mut self.flags;
        let all = flags.count("ds-sequence-parallel-size")?.unwrap_or(1);
        let ring = flags.count("ds-ring-sequence-parallel-size")?.unwrap_or(1);
        if all > 1 || ring > 1 {
            let whole = format!("--ds-sequence-parallel-size {all}");
            return Ok((quotient((all, &whole), (ring, &format!("--ds-ring-sequence-parallel-size {ring}")))?, ring));
        }
        let all = flags.count("context-parallel-size")?.unwrap_or(1);
        let kinds =
            flags.list("cp-comm-type", "a kind, such as p2p", |kinds| Some(kinds.to_vec()))?.unwrap_or_default();
        let is = |kind: &str| kinds.iter().all(|given| given.eq_ignore_ascii_case(kind));
        if is("p2p") {
            Ok((1, all))
        } else if is("a2a") {
            Ok((all, 1))
        } else if is("a2a+p2p") {
            let expected = format!("two sizes whose product is --context-parallel-size {all}");
            let sizes = flags.list("hierarchical-context-parallel-sizes", &expected, |sizes| {
                let [ulysses, ring] = sizes else { return None };
                whole(ulysses).zip(whole(ring)).filter(|&(ulysses, ring)| ulysses.checked_mul(ring) == Some(all))
            })?;
            let missing = format!("--cp-comm-type a2a+p2p: give --hierarchical-context-parallel-sizes {expected}");
            sizes.ok_or(Error::refused(missing))
        } else {
            flags.leave("cp-comm-type", "every block uses the ring");
            Ok((1, all))
        }
    }

    fn zero(&mut self) -> Result<i64> {
        let flags = &mut self.flags;
        let names = "zero_optimization.stage|zero-stage";
        flags.switch("use-distributed-optimizer")?;
        let stage = |text: &str| (0..=3).find(|&stage| text.parse() == Ok(stage as f64));
        if let Some(stage) = flags.one(names, "0, 1, 2 or 3", stage)? {
            if stage == 0 {
                flags.leave(names, ALWAYS_SHARDED);
            }
            Ok(stage.max(1))
        } else if flags.switch("use-megatron-fsdp|use-custom-fsdp")? {
            let is_given = flags.text("data-parallel-sharding-strategy")?.is_some();
            let named = flags.choice("data-parallel-sharding-strategy", STRATEGIES, ALWAYS_SHARDED)?;
            Ok(named.unwrap_or(if is_given { 1 } else { 3 }))
        } else {
            Ok(if flags.switch("use-torch-fsdp2")? { 3 } else { 1 })
        }
    }
}

/// Divides two numbers exactly. Each comes with the flags that gave it, for the error.
fn quotient((whole, of_whole): (i64, &str), (part, of_part): (i64, &str)) -> Result<i64> {
    let refusal = || Error::refused(format!("{of_part} does not divide {of_whole}; change one of them"));
    (whole % part == 0).then(|| whole / part).ok_or_else(refusal)
}
