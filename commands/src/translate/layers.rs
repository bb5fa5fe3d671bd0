//! Which sublayers a model has, in order: `model.pattern`, `model.layers`, and where the experts are.
//!
//! Megatron's GPT has a mixer and an MLP in each layer. Its hybrid stack, and Primus's, have one sublayer in each.

use primus_rt_runtime::{Error, Result};

use super::Translator;
use super::frequency::{Frequency, MOST_LAYERS};

const PATTERN: &str = "hybrid-layer-pattern|hybrid-override-pattern";
const VARIANT: &str = "experimental-attention-variant|linear-attention-type";
const VARIANTS: [(&str, &str); 4] =
    [("gated_delta_net", "gdn"), ("gdn", "gdn"), ("kimi_delta_attention", "kda"), ("kda", "kda")];

/// A sublayer, by its name in `model.pattern`.
pub(super) type Sublayer = &'static str;

/// The classes that `--spec` gives a hybrid's symbols.
#[derive(Clone, Copy)]
pub(super) struct Stack {
    /// The mixer that `M` stands for.
    recurrent: Sublayer,
    /// The width of Mamba's heads together, as a multiple of the hidden size.
    pub expand: i64,
    /// Whether it is one of AMD Primus's stacks, in which `*` is MLA.
    pub is_of_primus: bool,
}

impl Stack {
    const MEGATRON: Self = Self { recurrent: "mamba2", expand: 2, is_of_primus: false };

    fn named(module: &str, name: &str) -> Option<Self> {
        let of_primus = |recurrent, expand| Some(Self { recurrent, expand, is_of_primus: true });
        match (module.ends_with("hybrid_mamba_mla_layer_specs"), name.trim_end_matches("_no_te")) {
            (true, "hybrid_stack_spec") => of_primus("mamba2", 1),
            (true, "mamba_hybrid_stack_spec") => of_primus("mamba2", 2),
            (true, "gdn_hybrid_stack_spec") => of_primus("gdn", 2),
            (true, "kda_hybrid_stack_spec") => of_primus("kda", 2),
            (false, "mamba_stack_spec" | "hybrid_stack_spec") => Some(Self::MEGATRON),
            _ => None,
        }
    }
}

impl Translator {
    /// The hybrid stack that the flags ask for; `None` for Megatron's GPT.
    pub(super) fn stack(&mut self) -> Result<Option<Stack>> {
        let flags = &mut self.flags;
        let spec = flags.list("spec", "a module and a name", |words| Some(words.to_vec()))?;
        let named = match spec.as_deref() {
            Some([module, name]) => Stack::named(module, name),
            _ => None,
        };
        if named.is_none() && spec.is_some_and(|spec| spec != ["local"]) {
            flags.block("spec", "the layers of that Python code are not known");
        }
        let kinds = [("gpt", false), ("mamba", true), ("hybrid", true)];
        let is_mamba = flags.architecture("model-type", &kinds)?;
        let is_script = |script| flags.iter().any(|flag| flag.name.is_empty() && flag.shown.contains(script));
        let is_gpt = is_mamba == Some(false) || is_script("pretrain_gpt.py") || flags.has(VARIANT);
        let is_hybrid = is_mamba == Some(true) || is_script("pretrain_mamba.py") || is_script("pretrain_hybrid.py");
        let has_layout = flags.has(PATTERN) || flags.has("hybrid-attention-ratio|hybrid-mlp-ratio");
        let stack = named.or((is_hybrid || has_layout).then_some(Stack::MEGATRON));
        // In Megatron the script chooses the layers, so this flag only hints at which script it was.
        if flags.switch("is-hybrid-model")? && stack.is_none() {
            if is_gpt {
                flags.leave(
                    "is-hybrid-model",
                    "Megatron's GPT has the same layers with it, but larger initial output weights",
                );
            } else {
                flags.block("is-hybrid-model", "it does not say which layers there are; add --hybrid-layer-pattern");
            }
        }
        Ok(stack)
    }

    /// The sublayers of Megatron's GPT. `attention` is its softmax mixer.
    pub(super) fn gpt_sublayers(&mut self, attention: Sublayer) -> Result<Vec<Sublayer>> {
        let layers = self.layer_count();
        let mut mixers = vec![attention; layers];
        if let Some(variant) = self.flags.architecture(VARIANT, &VARIANTS)? {
            let missing =
                || Error::refused("--linear-attention-freq is missing: say which layers have linear attention");
            let is_linear = self.by_layer("linear-attention-freq", |layer, period| (layer + 1) % period != 0)?;
            let is_linear = is_linear.ok_or_else(missing)?;
            mixers = is_linear.into_iter().map(|is_linear| if is_linear { variant } else { attention }).collect();
        }
        let mut has_experts = vec![self.has_experts()?; layers];
        if has_experts[0] {
            has_experts = self.by_layer("moe-layer-freq", |layer, period| layer % period == 0)?.unwrap_or(has_experts);
        }
        let mlps = has_experts.into_iter().map(|has_experts| if has_experts { "moe" } else { "mlp" });
        Ok(mixers.into_iter().zip(mlps).flat_map(<[Sublayer; 2]>::from).collect())
    }

    /// The sublayers of a hybrid stack, from its pattern or else its ratios.
    pub(super) fn stack_sublayers(&mut self, stack: Stack, attention: Sublayer) -> Result<Vec<Sublayer>> {
        let share = |text: &str| super::flags::real(text).filter(|&share| share <= 1.0);
        let attention_ratio = self.flags.one("hybrid-attention-ratio", "a number from 0 to 1", share)?.unwrap_or(0.0);
        let mlp_ratio = self.flags.one("hybrid-mlp-ratio", "a number from 0 to 1", share)?.unwrap_or(0.0);
        let pattern = match self.flags.text(PATTERN)? {
            Some(pattern) => pattern,
            None if self.config.get::<i64>("model.layers").is_none_or(|layers| layers > MOST_LAYERS as i64) => {
                return Err(Error::refused(format!("--num-layers: give a hybrid up to {MOST_LAYERS}, or its pattern")));
            }
            None if stack.is_of_primus => primus_pattern(self.layer_count(), attention_ratio),
            None => megatron_pattern(self.layer_count(), attention_ratio, mlp_ratio),
        };
        if pattern.contains('|') {
            self.flags.leave(PATTERN, "its layers are carried over, but pipeline stages are balanced by their FLOPs");
        }
        let sublayer = |symbol| match symbol {
            'M' => Some(stack.recurrent),
            'G' => Some("gdn"),
            'K' => Some("kda"),
            '*' => Some(attention),
            '+' => Some("mla"),
            '-' => Some("mlp"),
            'E' => Some("moe"),
            _ => None,
        };
        let symbols = pattern.trim_matches(['"', '\'']).chars().filter(|&symbol| symbol != '|');
        let sublayers: Vec<_> = symbols.map(sublayer).collect::<Option<_>>().unwrap_or_default();
        if sublayers.is_empty() {
            self.flags
                .block(PATTERN, "only the layers M, G, K, *, +, - and E exist here, and no multi-token prediction");
        } else if sublayers.contains(&"moe") && !self.has_experts()? {
            self.flags.block(PATTERN, "its E layers need --num-experts");
        }
        if self.config.get::<usize>("model.layers").is_some_and(|layers| layers != sublayers.len()) {
            self.flags.leave("num-layers", "the pattern has another number of layers, and overrides it");
        }
        Ok(sublayers)
    }

    /// Writes the order of `sublayers`, as layers of a mixer and an MLP where a config can say it so.
    pub(super) fn arrange(&mut self, sublayers: &[Sublayer], is_stack: bool) {
        let is_mlp = |sublayer: &Sublayer| ["mlp", "moe"].contains(sublayer);
        let (pairs, rest) = sublayers.as_chunks::<2>();
        let is_paired = rest.is_empty() && pairs.iter().all(|[mixer, mlp]| !is_mlp(mixer) && is_mlp(mlp));
        let has_experts: Vec<bool> = pairs.iter().map(|&[_, mlp]| mlp == "moe").collect();
        let dense_layers = has_experts.iter().take_while(|&&has_experts| !has_experts).count();
        let is_periodic = has_experts.iter().enumerate().all(|(at, &has)| has == ((at + 1) % (dense_layers + 1) == 0));
        let ends_in_experts = has_experts[dense_layers..].iter().all(|&has_experts| has_experts);
        let layers = if is_paired && (ends_in_experts || is_periodic) {
            if dense_layers < pairs.len() {
                let dense = self.config.text("model.mlp").filter(|&kind| kind != "swiglu").map(String::from);
                self.config.set("model.moe.mlp", dense);
                self.config.set("model.mlp", "moe");
                self.config.set("model.mlp_bias", false);
                self.config
                    .set("model.moe.dense_layers", (ends_in_experts && dense_layers > 0).then_some(dense_layers));
                self.config.set("model.moe.every", (!ends_in_experts).then_some(dense_layers + 1));
            }
            pairs.iter().map(|&[mixer, _]| mixer).collect()
        } else {
            sublayers.to_vec()
        };
        if is_stack || layers.len() != self.layer_count() {
            self.config.set("model.layers", layers.len());
        }
        let is_period = |&period: &usize| layers.iter().zip(&layers[period..]).all(|(first, later)| first == later);
        let period = (1..layers.len()).filter(|period| layers.len() % period == 0).find(is_period);
        self.config.set("model.pattern", &layers[..period.unwrap_or(layers.len())]);
    }

    /// Reads a flag that has a value for each of Megatron's layers.
    pub(super) fn by_layer(&mut self, name: &str, by_period: fn(usize, usize) -> bool) -> Result<Option<Vec<bool>>> {
        let layers = self.layer_count();
        let expected = format!("a period, or a list such as [0]*1+[1]*3 with an entry for each of {layers} layers");
        self.flags.one(name, &expected, |text| Frequency::parse(text)?.expand(layers, by_period))
    }

    /// The number of Megatron's layers. A missing or huge one stays in the config, for the loader to refuse.
    fn layer_count(&self) -> usize {
        self.config.get("model.layers").unwrap_or(1).clamp(1, MOST_LAYERS)
    }
}

/// Megatron's layers for its two ratios. Attention is spread evenly among Mamba layers, and MLPs among those left.
fn megatron_pattern(layers: usize, attention_ratio: f64, mlp_ratio: f64) -> String {
    let count = |ratio: f64| (layers as f64 * ratio).round_ties_even();
    let mut symbols = vec!['M'; layers];
    let mut spread = |symbol: char, gap: f64| {
        let mut left = gap;
        for slot in symbols.iter_mut().filter(|slot| **slot == 'M') {
            if left < 0.5 {
                *slot = symbol;
                left += gap;
            } else {
                left -= 1.0;
            }
        }
    };
    let others = layers as f64 - count(attention_ratio);
    spread('*', others / (count(attention_ratio) + 1.0));
    if count(mlp_ratio) > 0.0 {
        spread('-', (others - count(mlp_ratio)) / count(mlp_ratio));
    }
    String::from_iter(symbols)
}

/// Primus's layers for a ratio. Each mixer has an MLP after it, and attention leads each group of mixers.
fn primus_pattern(layers: usize, attention_ratio: f64) -> String {
    let attention = ((layers / 2) as f64 * attention_ratio) as usize;
    let recurrent = layers / 2 - attention;
    match recurrent.checked_div(attention) {
        None => "M-".repeat(recurrent),
        Some(each) if attention_ratio <= 0.5 => {
            format!("*-{}", "M-".repeat(each)).repeat(attention) + &"M-".repeat(recurrent % attention)
        }
        Some(_) => "*-".repeat(attention.saturating_sub(recurrent)) + &"*-M-".repeat(recurrent),
    }
}
