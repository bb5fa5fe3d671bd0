//! Which tokenizer goes with a model's weights.

use std::collections::HashMap;
use std::path::Path;

use tokenizers::{NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

use super::folder::{CHAT_TEMPLATE, SENTENCEPIECE, TOKENIZER, has_tokenizer};
use super::id::PROBE;
use super::pretrained::Pretrained;
use super::{Reading, Special, Tokenizer, TokenizerId, TokenizerSpec, bytes, sentencepiece};
use crate::error::refused;
use crate::{Error, Result};

/// The weights that a run starts from. A checkpoint's weights come with the identity of the tokenizer that it records.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StartingWeights {
    /// Weights that have learned no ids, or are meant to learn other ones.
    Random,
    /// Weights that need the tokenizer that they were trained with, or one that only adds tokens to it.
    Pretrained(Option<TokenizerId>),
    /// Weights of a run that goes on, whose cursor checks the tokenizer.
    Resumed(Option<TokenizerId>),
}

impl StartingWeights {
    /// Refuses a run's `tokenizer` if pretrained weights have learned other ids. The weights lie in `folder`, and their
    /// embedding has `rows` rows.
    pub(crate) fn check_tokenizer(
        &self,
        tokenizer: &Tokenizer,
        folder: Option<&Path>,
        rows: Option<usize>,
    ) -> Result<()> {
        self.difference(tokenizer, folder, rows)?.map_or(Ok(()), |difference| {
            let problem = format!("data.tokenizer = {:?} {difference}", tokenizer.id.name);
            Err(other_ids(&problem, "leave data.tokenizer out or name the model's own"))
        })
    }

    /// How `tokenizer` differs from the one that pretrained weights have learned, if it does.
    pub(super) fn difference(
        &self,
        tokenizer: &Tokenizer,
        folder: Option<&Path>,
        rows: Option<usize>,
    ) -> Result<Option<String>> {
        let Self::Pretrained(recorded) = self else { return Ok(None) };
        let is_own = folder.is_some_and(|folder| tokenizer.spec == TokenizerSpec::Path(folder.into()));
        if is_own || recorded.as_ref().is_some_and(|recorded| recorded.same_ids_as(&tokenizer.id)) {
            return Ok(None);
        }
        let rows = rows.unwrap_or(usize::MAX);
        Ok(match (folder, recorded) {
            (Some(folder), _) if has_tokenizer(folder) => {
                let mut own = Pretrained::define(&TokenizerSpec::Path(folder.into()))?;
                match own.apply_settings() {
                    Ok(()) => difference(&own, &tokenizer.pretrained, rows),
                    // Such a model needs a tokenizer.json from elsewhere, to say how a text is split.
                    Err(_) => moved_token(own.inner.get_vocab(true), &tokenizer.pretrained, rows),
                }
            }
            (Some(folder), _) if folder.join(SENTENCEPIECE).is_file() => {
                let path = folder.join(SENTENCEPIECE);
                let model = std::fs::read(&path).map_err(|cause| Error::reading(&path, cause))?;
                match sentencepiece::vocabulary(&model) {
                    Some(vocabulary) => moved_token(vocabulary, &tokenizer.pretrained, rows),
                    None => Some(format!("cannot be compared with {}", path.display())),
                }
            }
            (_, Some(recorded)) => match Tokenizer::find_recorded(recorded) {
                Ok(own) => difference(&own.pretrained, &tokenizer.pretrained, rows),
                Err(_) => Some(format!("is not {recorded}")),
            },
            (_, None) => None,
        })
    }

    /// As [`check_tokenizer`](Self::check_tokenizer), for a run that has only token files, which record `of_files`.
    pub(crate) fn check_token_files(
        &self,
        of_files: &TokenizerId,
        folder: Option<&Path>,
        rows: Option<usize>,
    ) -> Result<()> {
        let Self::Pretrained(recorded) = self else { return Ok(()) };
        let is_known = recorded.is_some() || folder.is_some_and(|folder| folder.join(SENTENCEPIECE).is_file());
        if !is_known || recorded.as_ref().is_some_and(|recorded| recorded.same_ids_as(of_files)) {
            return Ok(());
        }
        let checked = Tokenizer::find_recorded(of_files).and_then(|found| self.check_tokenizer(&found, folder, rows));
        checked.map_err(|_| {
            let problem = format!("the token files record {of_files}, which is not known to be the model's");
            other_ids(&problem, "prepare the text with the model's own tokenizer and name that in data.tokenizer")
        })
    }
}

fn other_ids(problem: &str, way_out: &str) -> Error {
    refused!(
        "{problem}, so the weights of model.from would get other ids than they have learned; {way_out}. To retrain \
         them for another tokenizer on purpose, set data.replace_tokenizer = true"
    )
}

impl Tokenizer {
    /// The tokenizer of a run that starts from `weights`.
    pub fn for_weights(spec: &TokenizerSpec, bos: &Special, eos: &Special, weights: &StartingWeights) -> Result<Self> {
        let reading = match weights {
            StartingWeights::Resumed(Some(recorded)) if recorded.ignores_settings() => Reading::DefinitionOnly,
            _ => Reading::WithSettings,
        };
        let is_tied_to_weights = *weights != StartingWeights::Random;
        let needs_settings = matches!(weights, StartingWeights::Pretrained(recorded)
            if !recorded.as_ref().is_some_and(TokenizerId::ignores_settings));
        let first_day = match weights {
            StartingWeights::Resumed(Some(TokenizerId { chat: Some(chat), .. })) => chat.date.as_deref(),
            _ => None,
        };
        let tokenizer = Self::read(spec, bos, eos, reading)?;
        let today = first_day.and_then(|date| date.parse().ok()).unwrap_or(tokenizer.today);
        Ok(Self { is_tied_to_weights, needs_settings, today, ..tokenizer })
    }

    /// This tokenizer as release 0.1.0 read it, if that made all the `recorded` token files and gives other ids. New
    /// weights learn those ids, so the run's text, its samples and its export must have them too.
    pub(crate) fn for_token_files(self, recorded: &[TokenizerId], bos: &Special, eos: &Special) -> Self {
        let differs = |id: &TokenizerId| {
            id.ignores_settings() && (id.hash != self.id.hash || id.mark_ids() != self.id.mark_ids())
        };
        if self.is_tied_to_weights || recorded.is_empty() || !recorded.iter().all(differs) {
            return self;
        }
        let former = Self::read(&self.spec, bos, eos, Reading::DefinitionOnly).ok();
        former.filter(|former| recorded.iter().all(|id| former.id.same_as(id))).unwrap_or(self)
    }

    /// The tokenizer in a checkpoint's or Hugging Face `folder`. Without one it is the tokenizer that a checkpoint has
    /// `recorded`, or else bytes if they fit the model's vocabulary.
    pub fn of_model(folder: &Path, vocab_size: usize, recorded: Option<&TokenizerId>) -> Result<Self> {
        // `bytes` has no file but its chat template.
        let template = Some(folder.join(CHAT_TEMPLATE)).filter(|path| path.is_file() && !has_tokenizer(folder));
        Self::of_folder(folder, vocab_size, recorded)?.with_chat_template(template.as_deref())
    }

    fn of_folder(folder: &Path, vocab_size: usize, recorded: Option<&TokenizerId>) -> Result<Self> {
        let own = has_tokenizer(folder).then(|| TokenizerSpec::Path(folder.into()));
        let folder = folder.display();
        let Some(recorded) = recorded else {
            let spec = own.or((vocab_size == bytes::VOCAB_SIZE).then_some(TokenizerSpec::Bytes));
            let spec =
                spec.ok_or_else(|| refused!("{folder} holds no tokenizer; put the model's {TOKENIZER} there"))?;
            return Self::load(&spec, &Special::Default, &Special::Default);
        };
        own.map_or_else(|| Self::find_recorded(recorded), |spec| Self::load_recorded(&spec, recorded)).map_err(
            |cause| refused!("the model was trained with {recorded}, but {cause}; put its {TOKENIZER} in {folder}"),
        )
    }

    /// The `recorded` tokenizer, from where it was when it was recorded.
    pub(super) fn find_recorded(recorded: &TokenizerId) -> Result<Self> {
        let name = if recorded.is_bytes() { "bytes" } else { &recorded.name };
        Self::load_recorded(&TokenizerSpec::new(name, Path::new("")), recorded)
    }

    /// The tokenizer at `spec`, with the `recorded` start and end tokens, if it is the recorded one.
    fn load_recorded(spec: &TokenizerSpec, recorded: &TokenizerId) -> Result<Self> {
        let [bos, eos] =
            recorded.mark_tokens().map(|token| token.map_or(Special::Off, |token| Special::Token(token.into())));
        let unreadable = |cause| refused!("it cannot be read ({cause})");
        let mut loaded = Self::load(spec, &bos, &eos);
        if recorded.ignores_settings()
            && let Ok(former) = Self::read(spec, &bos, &eos, Reading::DefinitionOnly)
            && former.id.same_as(recorded)
        {
            // Tokens that the settings add do the weights no harm, but another way to split a text would.
            let is_harmless = |new: &Self| difference(&former.pretrained, &new.pretrained, usize::MAX).is_none();
            loaded = Ok(loaded.ok().filter(is_harmless).unwrap_or(former));
        }
        let loaded = loaded.map_err(unreadable)?;
        if loaded.id.same_as(recorded) { Ok(loaded) } else { Err(refused!("{spec} is another one")) }
    }
}

/// How `other` differs from a model's `own` tokenizer by more than added tokens and their merges, if it does.
fn difference(own: &Pretrained, other: &Pretrained, rows: usize) -> Option<String> {
    let mut other_merges = other.merges();
    let keeps_merges = own.merges().all(|merge| other_merges.any(|other| other == merge));
    moved_token(own.inner.get_vocab(true), other, rows)
        .or_else(|| (!keeps_merges).then(|| "has other merges than the model's".into()))
        .or_else(|| (split_probe(own) != split_probe(other)).then(|| "splits a text otherwise than the model's".into()))
}

/// Describes the first token of a model's `vocabulary` with an embedding whose id `other` does not keep.
fn moved_token(vocabulary: HashMap<String, u32>, other: &Pretrained, rows: usize) -> Option<String> {
    let is_moved = |(token, id): &(String, u32)| (*id as usize) < rows && other.inner.token_to_id(token) != Some(*id);
    let (token, id) = vocabulary.into_iter().filter(is_moved).min_by_key(|&(_, id)| id)?;
    Some(format!("does not give {token:?} the id {id}, as the model's tokenizer does"))
}

/// The words of [`PROBE`] after the normalizer and the pre-tokenizer, on which added tokens have no effect.
fn split_probe(pretrained: &Pretrained) -> Option<Vec<String>> {
    let mut text = NormalizedString::from(PROBE);
    pretrained.inner.get_normalizer().map_or(Ok(()), |normalizer| normalizer.normalize(&mut text)).ok()?;
    let mut words = PreTokenizedString::from(text);
    pretrained.inner.get_pre_tokenizer().map_or(Ok(()), |splitter| splitter.pre_tokenize(&mut words)).ok()?;
    Some(words.get_splits(OffsetReferential::Original, OffsetType::Byte).iter().map(|split| split.0.into()).collect())
}
