//! Checks our bindings against the vendors' own libraries and headers.

use std::ffi::c_void;
use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;

use crate::device::gpu::vendor::bindings::{BlasLt, CONSTANTS, Choice, Driver, EncodedMap, Properties, Rtc};
use crate::device::gpu::vendor::library::Opened;
use crate::device::gpu::vendor::{Vendor, amd, count, peak_flops};

/// A function as we call it.
pub struct Declaration {
    pub name: &'static str,
    /// The `InC::SHAPE` of the result, and then of each parameter.
    pub shapes: Vec<[usize; 2]>,
}

/// A type's size, and that of what it points to. The second is 0 where we never look at that.
pub trait InC: Sized {
    const SHAPE: [usize; 2] = [size_of::<Self>(), 0];
}

impl InC for u8 {}
impl InC for i32 {}
impl InC for u32 {}
impl InC for i64 {}
impl InC for u64 {}
impl InC for usize {}
impl InC for extern "C" fn(*mut c_void) {}

impl<T> InC for *const T {
    // `c_void` has one byte.
    const SHAPE: [usize; 2] = [size_of::<Self>(), if size_of::<T>() > 1 { size_of::<T>() } else { 0 }];
}

impl<T> InC for *mut T {
    const SHAPE: [usize; 2] = <*const T>::SHAPE;
}

/// `matches(function, shapes)` says whether a function has the shapes of a [`Declaration`].
const PRELUDE: &str = "
#include <cstddef>
#include <initializer_list>
#include <type_traits>
struct Shape { size_t size, target; };
template <class T> constexpr bool fits(Shape shape) {
    using Target = std::remove_pointer_t<T>;
    if (sizeof(T) != shape.size || !std::is_scalar_v<T> || std::is_floating_point_v<T>) return false;
    if constexpr (std::is_pointer_v<T> && requires { sizeof(Target); }) return !shape.target || sizeof(Target) == shape.target;
    return !shape.target;
}
template <class R, class... P> constexpr bool matches(R (*)(P...), std::initializer_list<Shape> shapes) {
    const Shape* next = shapes.begin();
    return shapes.size() == 1 + sizeof...(P) && (fits<R>(*next++) && ... && fits<P>(*next++));
}
";

/// C++ conditions that hold if our bindings of `vendor` are right.
fn claims(vendor: Vendor) -> Vec<String> {
    let tables = [Driver::declarations(vendor), Rtc::declarations(vendor), BlasLt::declarations(vendor)];
    let functions = tables.iter().flatten().map(|Declaration { name, shapes }| {
        format!("matches({name}, {})", format!("{shapes:?}").replace('[', "{").replace(']', "}"))
    });
    let constants = CONSTANTS[vendor].iter().map(|(name, value)| format!("{name} == {value}"));
    let choice = ["cublasLtMatmulHeuristicResult_t", "hipblasLtMatmulHeuristicResult_t"][vendor];
    let structs = [
        format!("sizeof({choice}) <= {} && offsetof({choice}, algo) == 0", size_of::<Choice>()),
        match vendor {
            Vendor::Nvidia => format!("alignof(CUtensorMap) <= {}", align_of::<EncodedMap>()),
            Vendor::Amd => {
                format!("offsetof(hipDeviceProp_t, gcnArchName) == {}", offset_of!(Properties, architecture))
            }
        },
    ];
    functions.chain(constants).chain(structs).collect()
}

/// The compiler's complaints about `claims`. It finds the headers by `CPATH`.
fn refuted(headers: &[&str], claims: &[String]) -> Option<String> {
    let mut text: String = headers.iter().map(|header| format!("#include <{header}>\n")).collect();
    text += PRELUDE;
    claims.iter().for_each(|claim| writeln!(text, "static_assert({claim});").unwrap());
    let file = tempfile::Builder::new().suffix(".cpp").tempfile().unwrap();
    std::fs::write(&file, text).unwrap();
    // Without the second macro, HIP's header adds templates of the same names.
    let options = ["-std=c++20", "-fsyntax-only", "-w", "-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__"];
    let output = Command::new("g++").args(options).arg(file.path()).output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

fn assert_agree(headers: &[&str], claims: &[String]) {
    println!("{} claims about {headers:?}", claims.len());
    assert!(claims.len() > 10);
    if let Some(complaints) = refuted(headers, claims) {
        panic!("{complaints}");
    }
}

#[test]
#[ignore = "needs g++, and CUDA's headers on CPATH"]
fn headers_agree_with_our_bindings_of_cuda() {
    assert_agree(&["cuda.h", "nvrtc.h", "cublasLt.h"], &claims(Vendor::Nvidia));
}

fn is_of_hipblaslt(claim: &str) -> bool {
    claim.to_lowercase().contains("hipblaslt")
}

#[test]
#[ignore = "needs g++, and HIP's headers on CPATH"]
fn headers_agree_with_our_bindings_of_hip() {
    let headers = ["hip/hip_runtime_api.h", "hip/library_types.h", "hip/hiprtc.h", "hipblas-common/hipblas-common.h"];
    let mut claims = claims(Vendor::Amd);
    claims.retain(|claim| !is_of_hipblaslt(claim));
    assert_agree(&headers, &claims);
    let wrong = ["matches(hipMalloc, {{4, 0}, {8, 8}, {4, 0}})", "matches(hipGetDeviceCount, {{4, 0}, {8, 8}})"];
    for claim in wrong {
        assert!(refuted(&headers, &[claim.into()]).is_some_and(|complaint| complaint.contains("static assertion")));
    }
}

#[test]
#[ignore = "needs g++, and ROCm 7's hipblaslt.h on CPATH"]
fn hipblaslt_agrees_with_our_bindings() {
    let mut claims = claims(Vendor::Amd);
    claims.retain(|claim| is_of_hipblaslt(claim));
    assert_agree(&["hipblaslt/hipblaslt.h"], &claims);
}

#[test]
#[ignore = "needs HIP and hipRTC"]
fn rocm_has_every_function_that_we_call() {
    let vendor = Vendor::Amd;
    for (search, declarations) in
        [(amd::DRIVER, Driver::declarations(vendor)), (amd::COMPILER, Rtc::declarations(vendor))]
    {
        let library = Opened::find(vendor, &search).unwrap();
        for Declaration { name, .. } in declarations {
            // SAFETY: the function is not called.
            assert!(unsafe { library.symbol::<*const c_void>(name) }.exists(), "{:?} lacks {name}", library.path);
        }
    }
    assert!(vendor.libraries().remove(0).version.unwrap().starts_with(['6', '7']));
    // Without a card, that is no error.
    count(vendor).unwrap();
}

#[test]
fn cards_are_known_by_the_names_that_their_drivers_give() {
    let teraflops = |name| peak_flops(name).map(|flops| (flops / 1e12).round());
    assert_eq!(teraflops("NVIDIA H100 80GB HBM3"), Some(989.0));
    assert_eq!(teraflops("AMD Instinct MI300X"), Some(1307.0));
    assert_eq!(teraflops("AMD Instinct MI325X"), Some(1307.0));
    assert_eq!(teraflops("AMD Instinct MI355X"), Some(2517.0));
    assert_eq!(teraflops("AMD Instinct MI308X"), None);
}
