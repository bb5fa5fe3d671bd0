//! Checks the arguments of each launch against its kernel's signature.
//!
//! The check is C++: `static_assert`s that follow the kernel's source. So the compiler resolves every macro and alias,
//! and a mismatch is a compile error that names the kernel and the argument.

use std::collections::BTreeSet;

use crate::device::gpu::argument::ArgumentKind;
use crate::device::gpu::vendor::Compiler;
use crate::device::gpu::{Argument, Grid, Limits, Program, Source, arguments, ragged_tensor_map};
use crate::device::meta::{Launch, Meta};
use crate::{DType, Device, Tensor, Vendor};

/// `program`, extended so that it compiles only if its kernels take the arguments that `launches` give them.
pub(super) fn with_signature_checks(program: &Program, launches: &[Launch]) -> Program {
    let own = launches.iter().filter(|launch| launch.program == *program);
    let assertions: BTreeSet<_> = own.flat_map(assertions).collect();
    let text = [program.source.text, include_str!("signature.cuh"), &String::from_iter(assertions)].concat();
    let source = Source { text: text.leak(), ..*program.source };
    Program::new(Box::leak(Box::new(source)), &program.defines)
}

fn assertions(Launch { kernel, arguments, .. }: &Launch) -> Vec<String> {
    let parameters = format!("decltype(signature::parameters({kernel}))");
    let count = arguments.len();
    let mut claims = vec![(format!("{parameters}::COUNT == {count}"), format!("{kernel} gets {count} arguments"))];
    for (index, argument) in arguments.iter().enumerate() {
        let parameter = format!("signature::Nth<{index}, {parameters}>::type");
        let (claim, given) = match argument.kind {
            ArgumentKind::Tensor { .. } => (format!("TENSOR<{parameter}>"), "a tensor".into()),
            ArgumentKind::TensorMap { .. } => (format!("TENSOR_MAP<{parameter}>"), "a tensor map".into()),
            ArgumentKind::Integer => (format!("INTEGER<{parameter}>"), "an integer".into()),
            ArgumentKind::Float => (format!("FLOAT<{parameter}>"), "a float".into()),
            ArgumentKind::Struct { size, alignment } => (
                format!("STRUCT<{parameter}, {size}, {alignment}>"),
                format!("a struct of {size} bytes, aligned to {alignment}"),
            ),
        };
        claims.push((format!("signature::TAKES_{claim}"), format!("argument {index} of {kernel} is {given}")));
    }
    let assertion = |(claim, given)| format!("static_assert({claim}, \"{given}, against its signature\");\n");
    claims.into_iter().map(assertion).collect()
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_refuses_arguments_that_differ_from_the_signature() {
    const SOURCE: Source = Source {
        name: "probe.cu",
        text: r#"#include "common.cuh"
                 struct Sizes { int rows, cols, heads, depth; };
                 KERNEL(32) probe(Matrix<float> x, const int* ids, i64 rows, float scale, Sizes sizes) {}"#,
        headers: &[],
    };
    let compiler = Compiler::new(Vendor::Nvidia, "sm_80").unwrap();
    let compile = |arguments: &[Argument]| {
        let meta = Meta::new(Limits::H100);
        let program = Program::new(&SOURCE, &[]);
        program.launch(&Device::Meta(meta.clone()), "probe", Grid::new(1, 32), arguments)?;
        compiler.compile(&with_signature_checks(&program, &meta.launches()))
    };
    let x = &Tensor::empty(&Device::meta(), DType::F32, 1, 16).unwrap();
    let map = ragged_tensor_map(x, 1).unwrap();
    let over_aligned = Argument::of_struct([0_u64; 2]);
    compile(arguments![x, None, 1, 1.0, [1; 4]]).unwrap();
    let mistakes: [(&[Argument], &str); _] = [
        (arguments![x, x, 1, 1.0], "probe gets 4 arguments"),
        (arguments![x, x, 1, 1.0, [1; 4], 1], "probe gets 6 arguments"),
        (arguments![map, x, 1, 1.0, [1; 4]], "argument 0 of probe is a tensor map"),
        (arguments![over_aligned, x, 1, 1.0, [1; 4]], "argument 0 of probe is a struct"),
        (arguments![x, 1, 1, 1.0, [1; 4]], "argument 1 of probe is an integer"),
        (arguments![x, x, x, 1.0, [1; 4]], "argument 2 of probe is a tensor"),
        (arguments![x, x, 1.0, 1.0, [1; 4]], "argument 2 of probe is a float"),
        (arguments![x, x, 1, 1, [1; 4]], "argument 3 of probe is an integer"),
        (arguments![x, x, 1, 1.0, [1; 3]], "argument 4 of probe is a struct of 12 bytes"),
        (arguments![x, x, 1, 1.0, over_aligned], "argument 4 of probe is a struct of 16 bytes, aligned to 8"),
    ];
    for (arguments, message) in mistakes {
        let error = compile(arguments).expect_err(message).to_string();
        assert!(error.contains(message), "{error}");
    }
}
