//! `fetch`, `export`, `convert` and `generate`, which are one process each.

use primus_rt_commands::{ConvertOptions, ExportOptions, GenerateOptions};
use primus_rt_runtime::{Config, DeviceChoice, Event, Registry};
use tracing::info;

use super::args::{ConvertArgs, DeviceArg, ExportArgs, GenerateArgs};
use crate::console;
use crate::device::open_device;
use crate::failure::{Classified, Result};
use crate::progress::log;

pub(crate) fn fetch(config: &Config) -> Result<()> {
    info!("{}", primus_rt_commands::fetch(config, &mut log).classified()?);
    Ok(())
}

pub(crate) fn export(args: ExportArgs) -> Result<()> {
    let mut options = ExportOptions::new(args.out);
    options.step = args.step;
    options.average = args.average;
    options.base = args.base;
    options.family = args.family;
    options.adapter = args.adapter;
    options.dtype = args.dtype.unwrap_or(options.dtype);
    options.shard_bytes = args.shard_size.unwrap_or(options.shard_bytes);
    info!("{}", primus_rt_commands::export(&args.run, &options, &mut log).classified()?);
    Ok(())
}

pub(crate) fn convert(args: ConvertArgs) -> Result<()> {
    let mut options = ConvertOptions::new(args.pattern, args.out);
    options.sizes = args.set;
    options.random_mixers = args.random_mixers;
    info!("{}", primus_rt_commands::convert(&args.source, &options, &mut log).classified()?);
    Ok(())
}

pub(crate) fn generate(args: GenerateArgs, registry: &Registry) -> Result<()> {
    let mut options = GenerateOptions::new(args.prompt);
    options.chat = args.chat;
    options.tokens = args.tokens;
    options.temperature = args.temperature.unwrap_or(options.temperature);
    options.seed = args.seed.unwrap_or(options.seed);
    let choice = match args.device {
        DeviceArg::Auto => DeviceChoice::Auto,
        DeviceArg::Cpu => DeviceChoice::Cpu,
        DeviceArg::Cuda => DeviceChoice::Cuda,
        DeviceArg::Rocm => DeviceChoice::Rocm,
    };
    let device = open_device(choice, |device| format!("--device {device}")).classified()?;

    // Absent until there is a line to end.
    let mut written: Option<Result<()>> = None;
    let mut show = |event: Event<'_>| match event {
        Event::Text(text) => written = Some(written.take().unwrap_or(Ok(())).and_then(|()| console::write(text))),
        _ => log(event),
    };
    let sample = primus_rt_commands::generate(&args.model, &options, registry, &device, &mut show).classified();
    let ended = written.map_or(Ok(()), |written| written.and_then(|()| console::print("")));
    sample.and(ended)
}
