//! The backward of LoRA's B, for a small rank: both of its GEMMs in one pass over the output's gradient.

use crate::device::gpu::{Grid, Program, Source, TILE, arguments, rows_bytes, source};
use crate::validate::Check;
use crate::{DType, Device, Result, Tensor};

const SOURCE: Source = source!("up_grad.cu");
/// The tokens and columns of the square of `dy` that a block holds at once, or half as many where those do not fit.
const SIDE: usize = 8 * TILE;
/// The number of squares across a block's strip of columns.
const ACROSS: usize = 4;
const BLOCKS_PER_SM: usize = 2;
/// The number of threads that share one sum over the bands.
const BAND_LANES: usize = 8;

/// The operands of the backward of `y += scale × projected upᵀ`, all of which may be column views.
pub struct UpGrad<'a> {
    /// The gradient of y, `[tokens, outputs]`.
    pub dy: &'a Tensor,
    /// LoRA's B, `[outputs, 16]`.
    pub up: &'a Tensor,
    /// The layer's input times Aᵀ, `[tokens, 16]`.
    pub projected: &'a Tensor,
    /// The factor on the update.
    pub scale: f32,
}

impl UpGrad<'_> {
    /// Whether `device` has the kernel for this padded `rank`. Elsewhere two GEMMs are at least as fast.
    pub fn is_available(device: &Device, rank: usize) -> bool {
        !device.is_cpu() && rank == TILE
    }

    /// Adds to the gradients of `projected`, in bf16, and of `up`, in f32.
    pub fn add_to(&self, dprojected: &Tensor, dup: &Tensor) -> Result<()> {
        let &Self { dy, up, projected, scale } = self;
        let [tokens, cols] = dy.shape();
        let device = dy.device();
        Check::new("up_grad", dy)
            .that(Self::is_available(device, up.width()), || format!("{up:?} has no fused kernel"))?
            .activation("dy", dy, [tokens, cols])?
            .activation("up", up, [cols, TILE])?
            .activations(&[("projected", Some(projected)), ("dprojected", Some(dprojected))], [tokens, TILE])?
            .floats("dup", dup, [cols, TILE])?
            .that(dup.dtype() == DType::F32 && dup.is_vectorized(), || format!("{dup:?} is not aligned f32"))?;
        if dy.is_empty() {
            return Ok(());
        }
        let side = if shared_bytes(SIDE) <= device.limits().shared_bytes { SIDE } else { SIDE / 2 };
        // As few bands as fill the card once, since each has partial sums of its own.
        let strips = cols.div_ceil(ACROSS * side);
        let wanted_bands = (BLOCKS_PER_SM * device.limits().sms / strips).max(1);
        let band_tokens = tokens.div_ceil(wanted_bands).next_multiple_of(side);
        let bands = tokens.div_ceil(band_tokens);
        let of_strips = &Tensor::empty(device, DType::F32, strips * tokens, TILE)?;
        let of_bands = &Tensor::empty(device, DType::F32, bands * cols, TILE)?;

        let sizes = [tokens, cols, strips, bands, band_tokens];
        let threads = side / TILE * device.limits().arch.warp();
        let grid = Grid { blocks: strips * bands, threads, shared_bytes: shared_bytes(side) };
        let defines =
            [("THREADS", threads), ("ACROSS", ACROSS), ("BAND_LANES", BAND_LANES), ("SHARED_BYTES", grid.shared_bytes)];
        let program = Program::new(&SOURCE, &defines);
        program.launch(device, "up_grad_parts", grid, arguments![dy, up, projected, of_strips, of_bands, sizes])?;
        let arguments = arguments![of_strips, of_bands, scale, dprojected, dup, sizes];
        program.launch(device, "up_grad_sums", Grid::covering((cols * BAND_LANES + tokens) * TILE / 4), arguments)
    }
}

/// Two stages, each of a square of `dy` and its rows of the two thin operands.
fn shared_bytes(side: usize) -> usize {
    2 * (rows_bytes(side, side) + 2 * rows_bytes(side, TILE))
}
