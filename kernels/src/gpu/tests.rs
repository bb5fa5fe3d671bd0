//! Every kernel compiles for every architecture that runs it, which needs NVRTC but no GPU.

use std::collections::HashSet;
use std::path::Path;

use rayon::prelude::*;

use super::Limits;
use super::vendor::{Compiler, Vendor};
use crate::meta::Meta;
use crate::{Device, cases};

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_kernel() {
    let a100 = Limits { processors: 108, shared_bytes: 163 << 10, hopper: false, fp8: false, ..Limits::H100 };
    let b200 = Limits { processors: 148, hopper: false, mxfp8: true, ..Limits::H100 };
    let mut compiled = HashSet::new();
    for (architecture, limits) in [("sm_80", a100), ("sm_90a", Limits::H100), ("sm_100a", b200)] {
        let meta = Meta::new(limits);
        let device = Device::Meta(meta.clone());
        for (_, case) in cases::ALL {
            case(&device).unwrap();
        }
        if limits.hopper {
            // These have tilings of their own, which fill shared memory.
            cases::attention(&device, 192, 128).unwrap();
            cases::attention(&device, 256, 256).unwrap();
        }
        let (compiler, programs) = (Compiler::new(Vendor::Nvidia, architecture).unwrap(), meta.programs());
        programs.par_iter().for_each(|program| match compiler.compile(program) {
            Ok(binary) => assert!(binary.starts_with(b"\x7fELF"), "{program} gave no cubin"),
            Err(error) => panic!("{error}"),
        });
        compiled.extend(programs.iter().map(|program| program.source.name));
    }
    let sources = sources_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/ops"));
    assert!(!sources.is_empty());
    for source in sources {
        assert!(compiled.contains(source.as_str()), "no case runs {source}");
    }
}

fn sources_in(path: &Path) -> Vec<String> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources_in(&entry.unwrap().path())).collect(),
        Err(_) if path.extension() == Some("cu".as_ref()) => vec![path.file_name().unwrap().to_string_lossy().into()],
        Err(_) => Vec::new(),
    }
}
