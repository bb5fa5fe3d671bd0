//! `[data]`, and the intervals of `[eval]` and `[checkpoint]`.

use primus_rt_runtime::Result;
use serde::Serialize;

use super::Translator;
use super::Type::Whole;
use super::flags::real;

const DEFAULT_SPLIT: [f64; 3] = [969.0, 30.0, 1.0];
const BLEND: &str = "paths, with a weight before each or before none";

#[derive(Serialize)]
struct BlendEntry {
    path: String,
    weight: Option<f64>,
}

impl Translator {
    pub(super) fn seq_len(&mut self) -> Result<Option<i64>> {
        self.flags.count("seq-length|encoder-seq-length")
    }

    /// Writes `[data]`, and returns whether the run has validation data.
    pub(super) fn data(&mut self) -> Result<bool> {
        let evaluates = self.flags.whole("eval-iters")? != Some(0);
        let has_validation = self.sources(evaluates)?;
        if evaluates && !has_validation {
            self.flags.leave("eval-iters", "this run has no validation");
        }
        let seq_len = self.seq_len()?;
        self.config.set("data.seq_len", seq_len);
        if self.flags.switch("reset-attention-mask")? {
            self.config.set("data.packed", true);
            for name in ["reset-position-ids", "eod-mask-loss"] {
                if !self.flags.switch(name)? {
                    self.flags.note(&format!("--reset-attention-mask without --{name}"), "data.packed implies it");
                }
            }
        }
        self.tokenizer().map(|()| has_validation)
    }

    /// Writes the sources or their split, and returns whether there is validation data.
    fn sources(&mut self, evaluates: bool) -> Result<bool> {
        if let Some(train) = self.flags.list("train-data-path", BLEND, blend)? {
            self.set_sources("data.train", &train);
            let valid = if evaluates { self.flags.list("valid-data-path", BLEND, blend)? } else { None };
            let Some(mut valid) = valid else { return Ok(false) };
            if valid.iter_mut().filter_map(|source| source.weight.take()).count() > 1 {
                self.flags.leave("valid-data-path", "its sources count by their sizes, not by these weights");
            }
            self.set_sources("data.valid", &valid);
            return Ok(true);
        }
        let mut sources = self.flags.list("data-path", BLEND, blend)?;
        if let (None, Some(text)) = (&sources, self.flags.file("data-args-path")?) {
            sources = blend(&Vec::from_iter(text.split_whitespace().map(String::from)));
            if sources.is_none() {
                self.flags.leave("data-args-path", &format!("the file must hold {BLEND}"));
            }
        } else {
            self.flags.leave("data-args-path", "--data-path overrides it");
        }
        match &sources {
            Some(sources) => self.set_sources("data.train", sources),
            None => self.config.set("data.train", "mock"),
        }
        if sources.is_none() && !self.flags.switch("mock-data")? {
            self.flags.note("no --data-path", "data.train is \"mock\" until you name the data");
        }
        self.split(sources.is_some().then_some(DEFAULT_SPLIT), evaluates)
    }

    fn set_sources(&mut self, key: &str, sources: &[BlendEntry]) {
        match sources {
            [source] => self.config.set(key, &source.path),
            _ => self.config.set(key, sources),
        }
    }

    fn split(&mut self, default: Option<[f64; 3]>, evaluates: bool) -> Result<bool> {
        let given = self.flags.one("split", "up to three shares, such as 949,50,1", |text| {
            let words = text.trim_matches(['\'', '"', '[', ']']).split([',', '/', ' ']).filter(|word| !word.is_empty());
            let shares: Vec<_> = words.map(real).collect::<Option<_>>()?;
            (1..=3).contains(&shares.len()).then(|| [0, 1, 2].map(|at| shares.get(at).copied().unwrap_or(0.0)))
        })?;
        let Some([train, valid, test]) = given.or(default) else { return Ok(false) };
        if test > 0.0 && evaluates {
            self.flags.note("Megatron's last evaluation, on the split's third share", "that share is only held back");
        }
        // No `eval.batches` turns evaluation off, but data that is held back stays so.
        let shares = if evaluates { [train, valid, test] } else { [train, 0.0, valid + test] };
        self.config.set("data.split", (valid + test > 0.0).then_some(shares));
        Ok(shares[1] > 0.0)
    }

    fn tokenizer(&mut self) -> Result<()> {
        let Self { flags, config } = self;
        let kind = flags.text("tokenizer-type")?.map(|kind| kind.to_ascii_lowercase());
        let unreadable = "only GPT-2's and Hugging Face's tokenizers are read; name a tokenizer.json in data.tokenizer";
        let has_tokenizer = match kind.as_deref() {
            None | Some("gpt2bpetokenizer") => {
                let files = flags.text("vocab-file")?.zip(flags.text("merge-file")?);
                config.set("data.tokenizer.vocab", files.as_ref().map(|(vocab, _)| vocab));
                config.set("data.tokenizer.merges", files.as_ref().map(|(_, merges)| merges));
                if files.is_none() {
                    flags.leave("tokenizer-type|vocab-file|merge-file", "it takes both --vocab-file and --merge-file");
                }
                files.is_some()
            }
            Some("huggingfacetokenizer" | "hftokenizer" | "sfttokenizer") => {
                let model = flags.text("tokenizer-model")?;
                config.set("data.tokenizer", &model);
                model.is_some()
            }
            Some("nulltokenizer") => false,
            Some(_) => {
                flags.text("tokenizer-model")?;
                flags.leave("tokenizer-type|tokenizer-model", unreadable);
                false
            }
        };
        if !has_tokenizer && config.get::<i64>("model.vocab_size").is_none() {
            flags.note("no tokenizer or --vocab-size", "the model has 257 ids until you set model.vocab_size");
        }
        Ok(())
    }

    pub(super) fn intervals(&mut self, has_validation: bool) -> Result<()> {
        if has_validation {
            // Without an interval Megatron evaluates once, at the end, as a run here does.
            self.carry(&[("eval-interval", "eval.every", Whole(None))])?;
            self.carry(&[("eval-iters", "eval.batches", Whole(Some(100)))])?;
            if self.flags.switch("full-validation")? {
                self.config.set("eval.batches", 0);
                self.flags.leave("eval-iters", "--full-validation overrides it");
            }
        }
        let Self { flags, config } = self;
        let every = flags.whole("save-interval|persistent-save-interval")?;
        config.set("checkpoint.every", every);
        // Megatron removes no checkpoint unless it is told to.
        config.set("checkpoint.keep_every", flags.whole("save-retain-interval")?.or(every));
        let save = flags.text("save")?;
        let load = flags.text("load")?;
        config.set("output.dir", &save);
        let why = match load == save {
            true => "a run resumes from its own checkpoints in output.dir, but not from Megatron's",
            false => "Megatron's checkpoints are not read; convert one to a Hugging Face folder, and set model.from",
        };
        flags.leave("load", why);
        Ok(())
    }
}

/// Parses a data blend. Megatron reads the words as pairs of a weight and a path if every first one is a number.
fn blend(words: &[String]) -> Option<Vec<BlendEntry>> {
    let source = |path: &str, weight| BlendEntry { path: if path == "mock" { "./mock" } else { path }.into(), weight };
    let (pairs, rest) = words.as_chunks::<2>();
    if !rest.is_empty() || pairs.iter().all(|[first, _]| first.parse::<f64>().is_err()) {
        return (!words.is_empty()).then(|| words.iter().map(|path| source(path, None)).collect());
    }
    pairs.iter().map(|[weight, path]| Some(source(path, Some(real(weight)?)))).collect()
}
