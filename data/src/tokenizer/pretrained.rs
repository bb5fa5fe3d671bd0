//! A Hugging Face tokenizer: its definition, and the settings that transformers applies on top of that.

use serde_json::{Value, from_value};
use tokenizers::{DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::bytes;
use super::class::{Class, Pipeline, overridden_pipeline};
use super::definition::{END_OF_TEXT, start_with};
use super::folder::{CONFIG, Files, SPECIAL_TOKENS_MAP, TOKENIZER, download_tokenizer};
use super::settings::{Settings, content};
use super::spec::TokenizerSpec;
use crate::error::refused;
use crate::{Result, hub};

/// End-of-text tokens, for a tokenizer whose settings name none.
const USUAL_ENDS: [&str; 5] = [END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]"];

pub(super) struct Pretrained {
    pub inner: tokenizers::Tokenizer,
    pub files: Files,
    /// The class whose pipeline `inner` has.
    pub class: Option<Class>,
    /// The tokens that the tokenizer puts before a text.
    pub start_tokens: Vec<String>,
    pub end_token: Option<String>,
    /// What the user calls the tokenizer.
    name: String,
}

impl Pretrained {
    /// The tokenizer that `spec`'s definition alone gives. [`apply_settings`](Self::apply_settings) completes it.
    pub fn define(spec: &TokenizerSpec) -> Result<Self> {
        let name = spec.to_string();
        let files = match spec {
            TokenizerSpec::Bytes => Files::of_definition(bytes::definition()),
            TokenizerSpec::Path(path) if path.is_dir() => Files::of_folder(path, &name)?,
            TokenizerSpec::Path(path) => Files::of_file(path)?,
            TokenizerSpec::VocabAndMerges { vocab, merges } => Files::of_vocab_and_merges(vocab, merges)?,
            TokenizerSpec::Hub(id) => hub::with_repository(id, |repository| {
                download_tokenizer(repository)?;
                Files::of_folder(&repository.folder(), id)
            })?,
        };
        let mut definition = files.definition.clone();
        // Documents are encoded whole, and always alike.
        for setting in ["/truncation", "/padding", "/model/dropout"] {
            definition.pointer_mut(setting).map(Value::take);
        }
        let inner = tokenizers::Tokenizer::from_bytes(definition.to_string());
        let inner = inner.map_err(|cause| refused!("{name} is no valid tokenizer: {cause}; give a {TOKENIZER}"))?;
        let mut defined = Self { inner, files, class: None, start_tokens: Vec::new(), end_token: None, name };
        defined.check_size()?;
        defined.mark_as_release_0_1_0();
        Ok(defined)
    }

    /// Sets the start and end tokens by the rules that stored data and checkpoints of release 0.1.0 rely on.
    fn mark_as_release_0_1_0(&mut self) {
        let settings = [CONFIG, SPECIAL_TOKENS_MAP].map(|name| self.files.json(name));
        let named = |key: &str| settings.iter().find_map(|json| content(&json[key])).map(String::from);
        let added_first = self.post_processor_start().first().and_then(|&(_, id)| self.inner.id_to_token(id));
        let start = match settings.iter().find_map(|json| json["add_bos_token"].as_bool()) {
            Some(false) => None,
            Some(true) => named("bos_token").or(added_first),
            None => added_first,
        };
        self.start_tokens = start.into_iter().collect();
        self.end_token = named("eos_token").or_else(|| self.usual_end());
    }

    /// Applies the class, the added tokens and the other settings, so that the ids are those of transformers.
    pub fn apply_settings(&mut self) -> Result<()> {
        let name = self.name.clone();
        let invalid = |cause: String| refused!("{name} has invalid settings: {cause}; save the tokenizer again");
        let config = self.files.json(CONFIG);
        let class_name = config["tokenizer_class"].as_str();
        let named = class_name.and_then(Class::named);
        let class = named.filter(|class| class.fits(&self.files.definition));
        if let (Some(class_name), None, true) = (class_name, class, self.files.is_vocab_and_merges) {
            return Err(refused!(
                "{name} has only a vocabulary and merges, and how its {class_name} splits a text is not known; give \
                 its {TOKENIZER}, which transformers' save_pretrained writes"
            ));
        }

        let of_class = class.and_then(|class| class.pipeline(&self.files.definition, &config));
        self.class = class.filter(|_| of_class.is_some());
        if let Some(pipeline) = of_class.or_else(|| overridden_pipeline(class_name?, &self.files.definition, &config)) {
            self.replace_pipeline(pipeline).map_err(|cause| invalid(cause.to_string()))?;
        }
        let settings = Settings::new(&self.files, class).map_err(invalid)?;
        let existing = self.inner.get_added_tokens_decoder().into_values().map(|token| token.content);
        self.inner.add_tokens(settings.tokens_to_add(existing)).map_err(|cause| invalid(cause.to_string()))?;
        self.inner.set_encode_special_tokens(settings.values["split_special_tokens"] == true);
        self.end_token = settings.token("eos_token").or_else(|| self.usual_end());

        // A tokenizer.json's post-processor overrides `add_bos_token`, except for these.
        let is_misnamed_llama = named == Some(Class::Llama) && class.is_none();
        let adds_bos = settings.values["add_bos_token"] == true;
        let bos =
            settings.token("bos_token").filter(|_| adds_bos && (self.files.is_vocab_and_merges || is_misnamed_llama));
        self.start_tokens = match bos {
            Some(bos) => vec![bos],
            None if class == Some(Class::GptNeoX) && !adds_bos => Vec::new(),
            None => self.post_processor_start().into_iter().map(|(token, _)| token).collect(),
        };
        if self.files.is_vocab_and_merges
            && let [bos] = &self.start_tokens[..]
            && let Some(id) = self.inner.token_to_id(bos)
        {
            // A copy of the files has a tokenizer.json, which must then say so itself.
            self.files.definition["post_processor"] = start_with(bos, id);
        }
        self.check_size()
    }

    fn replace_pipeline(&mut self, pipeline: Pipeline) -> tokenizers::Result<()> {
        self.inner.with_normalizer(from_value::<Option<NormalizerWrapper>>(pipeline.normalizer)?)?;
        self.inner.with_pre_tokenizer(from_value::<Option<PreTokenizerWrapper>>(pipeline.pre_tokenizer)?);
        self.inner.with_decoder(from_value::<Option<DecoderWrapper>>(pipeline.decoder)?);
        Ok(())
    }

    fn check_size(&self) -> Result<()> {
        match self.vocab_size() {
            1..=0x7fff_ffff => Ok(()),
            size => Err(refused!("{} has a vocabulary of {size}; use one of 1 to {} ids", self.name, i32::MAX)),
        }
    }

    /// One more than the largest id: some vocabularies have gaps.
    pub fn vocab_size(&self) -> usize {
        self.inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
    }

    /// The BPE merges in the order of their ranks, each as its two halves with a space between.
    pub fn merges(&self) -> impl Iterator<Item = String> {
        self.files.definition["model"]["merges"].as_array().into_iter().flatten().map(|merge| match merge {
            Value::Array(halves) => halves.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" "),
            whole => whole.as_str().unwrap_or_default().into(),
        })
    }

    /// The ids of `text` alone, with no start or end token.
    pub fn encode(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false)?.get_ids().to_vec())
    }

    /// The tokens that the post-processor puts before a text, each with the id that it gives them. In a retrained
    /// tokenizer that id is often still the old vocabulary's.
    pub fn post_processor_start(&self) -> Vec<(String, u32)> {
        let text = tokenizers::Encoding::from_tokens(vec![tokenizers::Token::new(0, String::new(), (0, 0))], 0);
        let marked = self.inner.post_process(text, None, true).unwrap_or_default();
        let added = marked.get_special_tokens_mask().iter().take_while(|&&is_special| is_special == 1).count();
        marked.get_tokens().iter().cloned().zip(marked.get_ids().iter().copied()).take(added).collect()
    }

    fn usual_end(&self) -> Option<String> {
        USUAL_ENDS.into_iter().find(|token| self.inner.token_to_id(token).is_some()).map(Into::into)
    }
}
