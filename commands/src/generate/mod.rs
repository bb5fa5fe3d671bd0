//! `generate`: continues a prompt or replies to it, to see what a model has learned.

mod sampling;
mod transcript;

use std::path::Path;

use primus_rt_collectives::Mesh;
use primus_rt_data::Codec;
use primus_rt_kernels::Device;
use primus_rt_model::{Decoder, Model, ModelSpec, Purpose, Stage, StageOptions};
use primus_rt_runtime::config::{Init, ModelLocation, Precision};
use primus_rt_runtime::setup::Weights;
use primus_rt_runtime::setup::origin::Origin;
use primus_rt_runtime::{Error, Event, Observer, Registry, Result};

use self::transcript::Transcript;

const DEFAULT_TOKENS: usize = 200;
const MAX_TOKENS: usize = 1 << 17;

/// The options of [`generate`]. Start from [`GenerateOptions::new`] and set the rest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The text to continue. An empty one starts a new document.
    pub prompt: String,
    /// Whether the prompt is a user's message, which the model's chat template renders. The sample is then the reply.
    pub chat: bool,
    /// The most tokens to add; `None` for 200, or as many as the model has room for. An end token ends the sample
    /// sooner.
    pub tokens: Option<usize>,
    /// The divisor of the logits; 0 takes the likeliest token.
    pub temperature: f64,
    /// The seed for sampling. The same seed gives the same sample.
    pub seed: u64,
}

impl GenerateOptions {
    /// Options for up to 200 tokens at temperature 0.8.
    pub fn new(prompt: String) -> Self {
        Self { prompt, chat: false, tokens: None, temperature: 0.8, seed: 0 }
    }
}

/// The continuation that a model added to a prompt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sample {
    /// The added tokens, decoded.
    pub text: String,
    /// The added tokens' ids, without the end-of-text token.
    pub tokens: Vec<i32>,
}

/// Samples from `model`: a run, a checkpoint, a Hugging Face folder or a hub id. The observer gets the text as it
/// comes.
pub fn generate(
    model: &str,
    options: &GenerateOptions,
    registry: &Registry,
    device: &Device,
    observer: &mut dyn Observer,
) -> Result<Sample> {
    let &GenerateOptions { temperature, seed, .. } = options;
    if !(0.0..f64::INFINITY).contains(&temperature) {
        return Err(Error::refused(format!("--temperature {temperature}: use a number above 0, or 0 for greedy")));
    }
    let mesh = Mesh::single();
    let origin = Origin::open(&ModelLocation::new(model, Path::new("")), Init::Pretrained, mesh.world(), observer)?;
    let model = Model::new(&origin.spec().clone().bind(&registry.sublayers))?;
    let codec = Codec::open(origin.folder(), origin.spec().vocab_size(), origin.cursor())?;
    let (prompt, reply_ends) = encode(&codec, origin.spec(), options)?;
    let tokens = tokens_to_add(origin.spec(), prompt.len(), options.tokens)?;
    let ends = origin.generation_ends();
    let weights = Weights::of(origin, &model)?;
    let weights_alone = StageOptions::new(Precision::default_on(device).dtype(), Purpose::Evaluate);
    let mut stage = Stage::new(&model, device, &mesh, &weights_alone)?;
    weights.load(&mut stage, None)?;

    if !options.chat {
        observer.observe(Event::Text(&options.prompt));
    }
    let mut decoder = Decoder::new(prompt.len() + tokens);
    let mut transcript = Transcript::new(&codec, prompt.clone(), &reply_ends);
    let mut unseen = prompt;
    for index in 0..tokens {
        let logits = decoder.feed(&mut stage, &unseen)?;
        let token = sampling::choose(&logits, temperature, sampling::uniform(seed, index))?;
        if Some(token) == codec.eos() || ends.contains(&token.into()) {
            break;
        }
        observer.observe(Event::Text(transcript.push(token)?));
        if transcript.has_ended {
            break;
        }
        unseen = vec![token];
    }
    observer.observe(Event::Text(transcript.flush()?));
    Ok(transcript.into_sample())
}

/// The prompt's token ids, of which there is at least one, and the texts that end a reply.
fn encode(codec: &Codec, spec: &ModelSpec, options: &GenerateOptions) -> Result<(Vec<i32>, Vec<String>)> {
    let (mut prompt, reply_ends) =
        if options.chat { codec.encode_chat(&options.prompt)? } else { (codec.encode(&options.prompt)?, Vec::new()) };
    if prompt.is_empty() {
        let no_start = || Error::refused("--prompt is empty, and the tokenizer has no token to start from; give text");
        prompt.push(codec.eos().ok_or_else(no_start)?);
    }
    let vocab_size = spec.vocab_size();
    if let Some(id) = prompt.iter().find(|&&id| id as usize >= vocab_size) {
        let problem = format!("it has the token {id}, and the model's vocabulary is {vocab_size}");
        return Err(Error::refused(format!("--prompt: {problem}; is this the model's own tokenizer?")));
    }
    Ok((prompt, reply_ends))
}

/// The most tokens to add to a prompt of `given` tokens.
fn tokens_to_add(spec: &ModelSpec, given: usize, asked: Option<usize>) -> Result<usize> {
    let most = spec.max_length().unwrap_or(MAX_TOKENS);
    let problem = format!("the prompt has {given} tokens, and a sample of this model at most {most} in all");
    match (asked, most.saturating_sub(given)) {
        (_, 0) => Err(Error::refused(format!("--prompt: {problem}; shorten it"))),
        (Some(tokens), room) if tokens > room => {
            Err(Error::refused(format!("--tokens {tokens}: {problem}; ask for fewer, or shorten the prompt")))
        }
        (_, room) => Ok(asked.unwrap_or(DEFAULT_TOKENS.min(room))),
    }
}
