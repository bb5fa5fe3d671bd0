//! transformers' tokenizer classes. A model's class takes the vocabulary and merges from the files, and puts its own
//! normalizer, pre-tokenizer and default special tokens around them.

use serde_json::{Value, json};

use super::definition::{END_OF_TEXT, byte_level, split_into_bytes};

/// The class that takes `tokenizer.json` as it stands, by the name that transformers 4 and 5 both know.
pub(super) const PLAIN: &str = "PreTrainedTokenizerFast";

const QWEN2_PATTERN: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN3_5_PATTERN: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// The model types whose `tokenizer.json` transformers takes as it stands, whichever class is named.
const PLAIN_MODEL_TYPES: [&str; 17] = [
    "gpt_bigcode",
    "granite",
    "granitemoe",
    "granitemoehybrid",
    "jamba",
    "ministral",
    "ministral3",
    "mistral",
    "mistral3",
    "mixtral",
    "nemotron",
    "olmo2",
    "olmo3",
    "olmo_hybrid",
    "phi3",
    "phimoe",
    "stablelm",
];

/// The classes of language models whose rules are known here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Gpt2,
    GptNeoX,
    Qwen2,
    Qwen3_5,
    Cohere,
    Llama,
    CodeLlama,
    Gemma,
}

/// The steps of a tokenizer that a class replaces, as `tokenizer.json` spells them.
pub(super) struct Pipeline {
    pub normalizer: Value,
    pub pre_tokenizer: Value,
    pub decoder: Value,
}

/// The name of the class that `AutoTokenizer` uses, from the `tokenizer_class` and `model_type` in a folder.
pub(super) fn choose<'a>(named: Option<&'a str>, model_type: Option<&str>) -> Option<&'a str> {
    let of_model = match model_type.unwrap_or_default() {
        plain if PLAIN_MODEL_TYPES.contains(&plain) && named.and_then(Class::named).is_some() => return Some(PLAIN),
        "gpt2" | "gpt_neo" | "gptj" | "opt" | "phi" | "starcoder2" => Some(Class::Gpt2),
        "gpt_neox" | "mamba" | "mamba2" | "falcon_mamba" | "mpt" | "olmo" | "olmoe" => Some(Class::GptNeoX),
        "qwen2" | "qwen2_moe" | "qwen3" | "qwen3_moe" | "qwen3_next" => Some(Class::Qwen2),
        "qwen3_5" | "qwen3_5_moe" | "qwen3_5_text" => Some(Class::Qwen3_5),
        "cohere" | "cohere2" | "aya_vision" => Some(Class::Cohere),
        "gemma" | "gemma2" | "gemma3" | "gemma3_text" => Some(Class::Gemma),
        _ => None,
    };
    named.or(of_model.map(Class::name))
}

/// The steps of `definition` under the settings that a class such as RoBERTa's or BERT's lets override it, if they do.
pub(super) fn overridden_pipeline(name: &str, definition: &Value, config: &Value) -> Option<Pipeline> {
    let (step, key, setting) = match name.trim_end_matches("Fast").strip_suffix("Tokenizer")? {
        "Bart" | "CodeGen" | "Roberta" => ("pre_tokenizer", "add_prefix_space", "add_prefix_space"),
        "Bert" | "DistilBert" => ("normalizer", "lowercase", "do_lower_case"),
        _ => return None,
    };
    let in_file = definition[step][key].as_bool()?;
    let value = config[setting].as_bool().filter(|&value| value != in_file)?;
    let [normalizer, pre_tokenizer, decoder] = ["normalizer", "pre_tokenizer", "decoder"].map(|name| {
        let mut json = definition[name].clone();
        if name == step {
            json[key] = json!(value);
        }
        json
    });
    Some(Pipeline { normalizer, pre_tokenizer, decoder })
}

impl Class {
    pub fn named(name: &str) -> Option<Self> {
        let all = [
            Self::Gpt2,
            Self::GptNeoX,
            Self::Qwen2,
            Self::Qwen3_5,
            Self::Cohere,
            Self::Llama,
            Self::CodeLlama,
            Self::Gemma,
        ];
        all.into_iter().find(|class| class.name() == name.trim_end_matches("Fast"))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gpt2 => "GPT2Tokenizer",
            Self::GptNeoX => "GPTNeoXTokenizer",
            Self::Qwen2 => "Qwen2Tokenizer",
            Self::Qwen3_5 => "Qwen3_5Tokenizer",
            Self::Cohere => "CohereTokenizer",
            Self::Llama => "LlamaTokenizer",
            Self::CodeLlama => "CodeLlamaTokenizer",
            Self::Gemma => "GemmaTokenizer",
        }
    }

    /// Whether `definition` has this class's kind of vocabulary. DeepSeek names Llama's class for a byte-level one,
    /// from which that class would drop every space.
    pub fn fits(self, definition: &Value) -> bool {
        let is_byte_level = definition["pre_tokenizer"].to_string().contains("\"ByteLevel\"");
        definition["model"]["merges"].is_array()
            && is_byte_level != matches!(self, Self::Llama | Self::CodeLlama | Self::Gemma)
    }

    /// The special tokens that apply where the settings do not mention them.
    pub fn default_tokens(self) -> Value {
        let end = END_OF_TEXT;
        match self {
            Self::Gpt2 => json!({"bos_token": end, "eos_token": end, "unk_token": end}),
            Self::GptNeoX => json!({"bos_token": end, "eos_token": end, "unk_token": end, "pad_token": "<|padding|>"}),
            Self::Qwen2 | Self::Qwen3_5 => json!({"eos_token": end, "unk_token": end, "pad_token": end}),
            Self::Cohere => json!({"bos_token": "<BOS_TOKEN>", "eos_token": "<|END_OF_TURN_TOKEN|>",
                                   "unk_token": "<UNK>", "pad_token": "<PAD>", "cls_token": "<CLS>",
                                   "sep_token": "<SEP>", "mask_token": "<MASK_TOKEN>"}),
            Self::CodeLlama => json!({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>",
                                      "prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>",
                                      "eot_token": "▁<EOT>"}),
            Self::Llama => json!({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}),
            Self::Gemma => json!({"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>",
                                  "pad_token": "<pad>", "mask_token": "<mask>"}),
        }
    }

    /// The class's steps under the settings in `config`, or `None` if `definition` splits text by another pattern. Such
    /// a pattern is what the model was trained with: Qwen3.5 has its own, under the name of Qwen2's class.
    pub fn pipeline(self, definition: &Value, config: &Value) -> Option<Pipeline> {
        let pipeline = self.own_pipeline(config);
        let in_file = split_patterns(&definition["pre_tokenizer"]);
        (in_file.is_empty() || in_file == split_patterns(&pipeline.pre_tokenizer)).then_some(pipeline)
    }

    fn own_pipeline(self, config: &Value) -> Pipeline {
        let add_prefix_space =
            config["add_prefix_space"].as_bool().unwrap_or(matches!(self, Self::Llama | Self::CodeLlama));
        let nfc = json!({"type": "NFC"});
        let of_bytes = |normalizer, pre_tokenizer| Pipeline { normalizer, pre_tokenizer, decoder: byte_level(false) };
        let replace = |old, new| json!({"type": "Replace", "pattern": {"String": old}, "content": new});
        let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        match self {
            Self::Gpt2 => of_bytes(Value::Null, byte_level(add_prefix_space)),
            Self::GptNeoX => of_bytes(nfc, byte_level(add_prefix_space)),
            Self::Qwen2 => of_bytes(nfc, split_into_bytes(QWEN2_PATTERN, add_prefix_space)),
            Self::Qwen3_5 => of_bytes(nfc, split_into_bytes(QWEN3_5_PATTERN, add_prefix_space)),
            Self::Cohere => {
                let steps = [json!({"type": "Digits", "individual_digits": true}), byte_level(add_prefix_space)];
                of_bytes(nfc, json!({"type": "Sequence", "pretokenizers": steps}))
            }
            Self::Llama | Self::CodeLlama => {
                let scheme = match (add_prefix_space, self == Self::Llama && config["legacy"] == true) {
                    (false, _) => "never",
                    (true, true) => "always",
                    (true, false) => "first",
                };
                decoders
                    .extend(add_prefix_space.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})));
                Pipeline {
                    normalizer: Value::Null,
                    pre_tokenizer: json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme,
                                          "split": false}),
                    decoder: json!({"type": "Sequence", "decoders": decoders}),
                }
            }
            Self::Gemma => Pipeline {
                normalizer: replace(" ", "▁"),
                pre_tokenizer: Value::Null,
                decoder: json!({"type": "Sequence", "decoders": decoders}),
            },
        }
    }
}

/// The regular expressions by which a pre-tokenizer splits text.
fn split_patterns(pre_tokenizer: &Value) -> Vec<&str> {
    match pre_tokenizer["pretokenizers"].as_array() {
        Some(steps) => steps.iter().flat_map(split_patterns).collect(),
        None => pre_tokenizer["pattern"]["Regex"].as_str().into_iter().collect(),
    }
}
