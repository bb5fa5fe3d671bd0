//! Every kernel compiles for every architecture, which needs NVRTC but no GPU.

use rayon::prelude::*;

use super::Limits;
use super::cuda::Compiler;
use crate::meta::Meta;
use crate::{Device, cases};

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_kernel() {
    let a100 = Limits { processors: 108, shared_bytes: 163 << 10 };
    for (architecture, limits) in [("sm_80", a100), ("sm_90a", Limits::H100), ("sm_100a", Limits::H100)] {
        let meta = Meta::new(limits);
        for (_, case) in cases::ALL {
            case(&Device::Meta(meta.clone())).unwrap();
        }
        let (compiler, programs) = (Compiler::new(architecture.into()).unwrap(), meta.programs());
        for source in sources_on_disk() {
            assert!(programs.iter().any(|program| program.source.name == source), "no case runs {source}");
        }
        programs.par_iter().for_each(|program| match compiler.compile(program) {
            Ok(binary) => assert!(binary.starts_with(b"\x7fELF"), "{program} gave no cubin"),
            Err(error) => panic!("{error}"),
        });
    }
}

fn sources_on_disk() -> Vec<String> {
    let entries = |folder| std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let files = entries(std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src/ops")).flat_map(entries);
    let names = files.map(|path| path.file_name().unwrap().to_string_lossy().into_owned());
    let sources: Vec<_> = names.filter(|name| name.ends_with(".cu")).collect();
    assert!(!sources.is_empty());
    sources
}
