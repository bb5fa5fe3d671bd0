//! A tensor in a file of weights, and its values: plain floats, or FP8 with a scale for each block as DeepSeek has it.

use std::ops::Range;
use std::path::PathBuf;

use half::{bf16, f16};
use memmap2::Mmap;
use primus_rt_kernels::quantize::Element;
use safetensors::Dtype;
use serde_json::json;

use super::config::Config;
use crate::error::Result;

pub(super) const QUANTIZATION: &str = "quantization_config";

pub(super) type Files = [(PathBuf, Mmap)];
/// The rows and columns of a block of FP8 elements that share a scale.
pub(super) type ScaleBlock = [usize; 2];

/// A tensor's place among the mapped files, with its type and shape.
#[derive(Debug)]
pub(super) struct Stored {
    pub name: String,
    pub file: usize,
    pub bytes: Range<usize>,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Each axis's stride in elements, unless the tensor is contiguous and row-major.
    pub strides: Option<Vec<usize>>,
    /// For FP8: the factor on each block of the last two axes.
    pub scales: Option<(Box<Self>, ScaleBlock)>,
}

/// The size of a scale's block, if the config says that weights are in FP8. Other kinds of quantization are refused.
pub(super) fn read_scale_block(config: &Config) -> Result<Option<ScaleBlock>> {
    let Some(keys) = config.object(QUANTIZATION)? else {
        return Ok(None);
    };
    if keys.keys.get("quant_method") != Some(&json!("fp8")) {
        return Err(config.refuse(QUANTIZATION, "not implemented; only quant_method = \"fp8\" can be read"));
    }
    keys.require("fmt", &[json!("e4m3")])?;
    keys.require("activation_scheme", &[json!("dynamic")])?;
    match keys.get_or::<Vec<usize>>("weight_block_size", vec![128, 128])?[..] {
        [rows, columns] if rows > 0 && columns > 0 => Ok(Some([rows, columns])),
        _ => Err(keys.refuse("weight_block_size", "give the rows and columns of a block, such as [128, 128]")),
    }
}

impl Stored {
    pub fn bytes<'a>(&self, files: &'a Files) -> &'a [u8] {
        &files[self.file].1[self.bytes.clone()]
    }

    /// Whether its bytes are just its values, in row-major order.
    pub fn is_plain(&self) -> bool {
        self.strides.is_none() && self.scales.is_none()
    }

    /// The reason why the tensor's values cannot be read, if there is one.
    pub fn fault(&self) -> Option<String> {
        let Self { name, dtype, shape, .. } = self;
        match (dtype, &self.scales, &shape[..]) {
            (Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::BF16, None, _) => None,
            (Dtype::F8_E4M3, Some((scales, block)), [leading @ .., rows, columns]) => {
                let grid = [leading, &[rows.div_ceil(block[0]), columns.div_ceil(block[1])]].concat();
                let Self { name, shape, .. } = &**scales;
                let misfit =
                    || format!("{name} has shape {shape:?}, but weight_block_size = {block:?} implies {grid:?}");
                (*shape != grid).then(misfit).or_else(|| scales.fault())
            }
            (Dtype::F8_E4M3, None, _) => {
                Some(format!("{name} is {dtype}, which needs {name}_scale_inv and a {QUANTIZATION} in config.json"))
            }
            (_, Some((scales, _)), _) => {
                Some(format!("{name} has the scales {} but is no F8_E4M3 matrix; remove them", scales.name))
            }
            _ => Some(format!("{name} is {dtype}; save it as F32, F16 or BF16")),
        }
    }

    /// Fills `values` with the elements at `positions`. The tensor must have no [`fault`](Self::fault).
    pub fn read(&self, files: &Files, positions: impl Iterator<Item = usize>, values: &mut [f32]) {
        let bytes = self.bytes(files);
        let pairs = values.iter_mut().zip(positions);
        let Some((scales, block)) = &self.scales else {
            return pairs.for_each(|(value, position)| *value = float(self.dtype, bytes, self.offset(position)));
        };
        let factors = scales.bytes(files);
        pairs.for_each(|(value, position)| {
            let scale = float(scales.dtype, factors, scales.offset(self.block_of(position, *block)));
            *value = Element::E4M3.decode(bytes[self.offset(position)], scale);
        });
    }

    /// All values of the tensor, which must have no fault.
    pub fn values(&self, files: &Files) -> Vec<f32> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.read(files, 0.., &mut values);
        values
    }

    /// Whether both tensors can be read and hold the same values.
    pub fn equals(&self, other: &Self, files: &Files) -> bool {
        if self.shape != other.shape || self.fault().or(other.fault()).is_some() {
            return false;
        }
        if self.dtype == other.dtype && self.is_plain() && other.is_plain() {
            return self.bytes(files) == other.bytes(files);
        }
        self.values(files) == other.values(files)
    }

    /// How many elements into its bytes the element at a row-major `position` is.
    fn offset(&self, mut position: usize) -> usize {
        let Some(strides) = &self.strides else { return position };
        let mut offset = 0;
        for (size, stride) in self.shape.iter().zip(strides).rev() {
            offset += position % size * stride;
            position /= size;
        }
        offset
    }

    fn block_of(&self, position: usize, [block_rows, block_columns]: ScaleBlock) -> usize {
        let [.., rows, columns] = self.shape[..] else { return 0 };
        let matrix = position / columns / rows;
        let row = position / columns % rows;
        let column = position % columns;
        let grid_row = matrix * rows.div_ceil(block_rows) + row / block_rows;
        grid_row * columns.div_ceil(block_columns) + column / block_columns
    }
}

fn float(dtype: Dtype, bytes: &[u8], position: usize) -> f32 {
    match dtype {
        Dtype::BF16 => bf16::from_le_bytes(bytes.as_chunks().0[position]).to_f32(),
        Dtype::F16 => f16::from_le_bytes(bytes.as_chunks().0[position]).to_f32(),
        Dtype::F64 => f64::from_le_bytes(bytes.as_chunks().0[position]) as f32,
        _ => f32::from_le_bytes(bytes.as_chunks().0[position]),
    }
}
