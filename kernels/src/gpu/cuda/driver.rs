//! The CUDA driver: a context, its memory and its modules.

use std::ffi::{CStr, CString, c_int};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUfunction_attribute::*, CUresult};

use super::{Stream, TensorMap, call, library_has};
use crate::gpu::Limits;
use crate::{Error, Result};

/// Loads the driver. cudarc would panic without it, so everything else here comes after this.
fn load() -> Result<()> {
    if library_has!(cuInit, cuDeviceGetUuid_v2, cuDevicePrimaryCtxRelease_v2) {
        return Ok(());
    }
    Err(Error::MissingLibrary { library: "libcuda.so.1", fix: "install NVIDIA's driver, or run on a host with a GPU" })
}

pub fn version() -> Result<String> {
    load()?;
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { call!(cuDriverGetVersion(&mut version))? };
    Ok(format!("{}.{}", version / 1000, version % 1000 / 10))
}

/// The number of visible GPUs.
pub fn count() -> Result<usize> {
    load()?;
    // SAFETY: initialising has no preconditions, and may be repeated.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => return Ok(0),
        status => super::check("cuInit", status as u32, status)?,
    }
    let mut count = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { call!(cuDeviceGetCount(&mut count))? };
    Ok(count as usize)
}

/// A GPU's primary context, which NCCL and cuBLASLt share with us.
pub struct Context {
    device: sys::CUdevice,
    raw: sys::CUcontext,
}

// SAFETY: the driver's calls are thread-safe, and each of ours binds the context to its thread first.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let visible = count()?;
        if ordinal >= visible {
            let fault = format!("there is no GPU {ordinal}, as {visible} are visible: check CUDA_VISIBLE_DEVICES");
            return Err(Error::Unavailable(fault));
        }
        let (mut device, mut raw) = (0, null_mut());
        // SAFETY: the driver is initialised, and both pointers are to live values.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        Ok(Arc::new(Self { device, raw }))
    }

    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained until `drop`.
        unsafe { call!(cuCtxSetCurrent(self.raw)) }
    }

    pub fn name(&self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length given.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device))? };
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn uuid(&self) -> Result<[u8; 16]> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the pointer is to a live value.
        unsafe { call!(cuDeviceGetUuid_v2(&mut uuid, self.device))? };
        Ok(bytemuck::cast(uuid.bytes))
    }

    pub fn total_memory(&self) -> Result<u64> {
        let mut bytes = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(cuDeviceTotalMem_v2(&mut bytes, self.device))? };
        Ok(bytes as u64)
    }

    /// The compiler's name for this GPU, such as `sm_90a`.
    pub fn architecture(&self) -> Result<String> {
        let major = self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if major < 8 {
            let fault = format!("{} has no bf16 tensor cores: use an Ampere GPU or a later one", self.name()?);
            return Err(Error::Unavailable(fault));
        }
        Ok(format!("sm_{major}{minor}{}", if major >= 9 { "a" } else { "" }))
    }

    pub fn limits(&self) -> Result<Limits> {
        Ok(Limits {
            warp: 32,
            fnuz: false,
            processors: self.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: self.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            hopper: self.architecture()? == "sm_90a" && TensorMap::is_supported(),
            fp8: !["sm_80", "sm_86", "sm_87"].contains(&self.architecture()?.as_str()),
            mxfp8: self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? >= 10,
        })
    }

    fn attribute(&self, attribute: sys::CUdevice_attribute) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.device))? };
        Ok(value as usize)
    }

    /// The address of new device memory, or `None` if the card is full.
    pub fn allocate(&self, bytes: u64) -> Result<Option<u64>> {
        self.bind()?;
        let mut address = 0;
        // SAFETY: the pointer is to a live integer.
        match unsafe { sys::cuMemAlloc_v2(&mut address, bytes as usize) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(None),
            status => super::check("cuMemAlloc", status as u32, status).map(|()| Some(address)),
        }
    }

    /// Frees what `allocate` returned.
    pub fn free(&self, address: u64) -> Result<()> {
        self.bind()?;
        // SAFETY: the driver checks the address, and waits for the work that may still use it.
        unsafe { call!(cuMemFree_v2(address)) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes the retain in `open`; whatever lives in the context holds an `Arc` of it.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// Page-locked host memory, from which a copy does not block the host.
pub struct PinnedBuffer {
    context: Arc<Context>,
    start: *mut u8,
    len: usize,
}

// SAFETY: the buffer owns its memory, which any thread may use and free.
unsafe impl Send for PinnedBuffer {}

impl PinnedBuffer {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        context.bind()?;
        let mut start = null_mut();
        // SAFETY: on success `start` points to `len` writable bytes, which are then initialised.
        unsafe {
            call!(cuMemHostAlloc(&mut start, len.max(1), 0))?;
            start.cast::<u8>().write_bytes(0, len);
        }
        Ok(Self { context: context.clone(), start: start.cast(), len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the memory is initialised and ours until `drop`.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// Queues a copy from the device that fills the buffer.
    ///
    /// # Safety
    /// The buffer must be neither used nor dropped until the copy has run.
    pub unsafe fn fetch(&mut self, stream: &Stream, address: u64) -> Result<()> {
        if self.len == 0 {
            return Ok(());
        }
        self.context.bind()?;
        // SAFETY: the target is as long as the copy, and is left alone by this function's contract.
        unsafe { call!(cuMemcpyDtoHAsync_v2(self.start.cast(), address, self.len, stream.raw().cast())) }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // SAFETY: the memory came from `cuMemHostAlloc`, and its owner has waited for the copies that read it.
        let _ = self.context.bind().and_then(|()| unsafe { call!(cuMemFreeHost(self.start.cast())) });
    }
}

/// A loaded binary.
pub struct Module {
    context: Arc<Context>,
    raw: sys::CUmodule,
}

/// A kernel of a module that outlives it.
#[derive(Clone, Copy)]
pub struct Function(pub(super) sys::CUfunction);

// SAFETY: a module is a handle that the driver accepts from any thread.
unsafe impl Send for Module {}
// SAFETY: as for `Module`.
unsafe impl Send for Function {}

impl Module {
    pub fn load(context: &Arc<Context>, binary: &[u8]) -> Result<Self> {
        context.bind()?;
        let mut raw = null_mut();
        // SAFETY: `binary` is the compiler's whole output, and the driver copies it.
        unsafe { call!(cuModuleLoadData(&mut raw, binary.as_ptr().cast()))? };
        Ok(Self { context: context.clone(), raw })
    }

    /// The kernel `name`, allowed `shared_bytes` of dynamic shared memory.
    pub fn function(&self, name: &str, shared_bytes: usize) -> Result<Function> {
        self.context.bind()?;
        let (name, mut raw) = (CString::new(name).unwrap_or_default(), null_mut());
        // SAFETY: the module is loaded, the name ends in a nul, and `raw` is set before it is used.
        unsafe {
            call!(cuModuleGetFunction(&mut raw, self.raw, name.as_ptr()))?;
            call!(cuFuncSetAttribute(raw, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as c_int))?;
        }
        Ok(Function(raw))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is loaded, and its owner has waited for its kernels.
        let _ = self.context.bind().and_then(|()| unsafe { call!(cuModuleUnload(self.raw)) });
    }
}
