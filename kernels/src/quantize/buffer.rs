//! A matrix that ops write, each its own columns, and that FP8 GEMMs may then read.
//!
//! An op that takes an [`Output`] quantizes its columns itself. The quantize kernel takes the other columns, and all of
//! them while there is no amax history. The bytes are the same either way.

use std::ops::Range;

use super::{Fp8Matrix, Fp8Rows, Output, Packing, QuantizedTensor, Quantizer, Scaling, Sharing, Source};
use crate::{DType, Device, Error, Result, Tensor};

/// How FP8 GEMMs will read a matrix.
#[derive(Clone)]
pub struct Fp8Reader {
    quantizer: Quantizer,
    /// The number of columns, from the first on, that are read in FP8.
    width: usize,
    /// Whether those columns are read unquantized too.
    reads_plain: bool,
}

impl Fp8Reader {
    /// A reader of the first `width` columns of a matrix with this many `rows`. It is `None` where ops cannot write the
    /// operand: in MXFP8, where FP8 is simulated, and where a transposed copy would need padding.
    pub fn new(device: &Device, quantizer: Quantizer, [rows, width]: [usize; 2], reads_plain: bool) -> Option<Self> {
        (quantizer.can_gather(device) && Fp8Rows::can_have(rows)).then_some(Self { quantizer, width, reads_plain })
    }
}

/// A matrix that is being written. Each of its forms is allocated by the first op that writes it.
pub struct OutputBuffer {
    device: Device,
    dtype: DType,
    shape: [usize; 2],
    reader: Option<Fp8Reader>,
    plain: Option<Tensor>,
    bytes: Option<Fp8Matrix>,
    /// The columns of each op that can quantize.
    fused: Vec<Range<usize>>,
}

/// The forms in which an [`OutputBuffer`] was written.
pub struct Written {
    /// The unquantized matrix. It holds at least what the reader does not read only in FP8.
    plain: Option<Tensor>,
    /// The columns that are read in FP8, if an op took them as an [`Output`]. Otherwise the reader quantizes them.
    pub quantized: Option<QuantizedTensor>,
}

impl Written {
    /// The unquantized matrix. Columns that were to be read only in FP8 may be unwritten.
    pub fn plain(&self) -> Result<Tensor> {
        self.plain.clone().ok_or_else(|| Error::argument("output", "the matrix was not written unquantized"))
    }

    /// As [`Self::plain`], but gives up this reference to its memory.
    pub fn into_plain(self) -> Result<Tensor> {
        self.plain()
    }
}

impl OutputBuffer {
    /// An unwritten matrix, with its `reader` if that is in FP8.
    pub fn new(device: &Device, dtype: DType, shape: [usize; 2], reader: Option<Fp8Reader>) -> Self {
        Self { device: device.clone(), dtype, shape, reader, plain: None, bytes: None, fused: Vec::new() }
    }

    /// Takes the `whole` unquantized matrix, which is computed already.
    pub fn set(&mut self, whole: Tensor) {
        self.plain = Some(whole);
    }

    /// Some `columns` of the unquantized matrix, which the caller must overwrite.
    pub fn tensor(&mut self, columns: Range<usize>) -> Result<Tensor> {
        let [rows, cols] = self.shape;
        let whole = self.plain.take().map_or_else(|| Tensor::empty(&self.device, self.dtype, rows, cols), Ok)?;
        self.plain.insert(whole).columns(columns)
    }

    /// Some `columns` in the forms that the reader needs, and unquantized too if the caller `needs_plain`. An op must
    /// overwrite them.
    pub fn output(&mut self, columns: Range<usize>, needs_plain: bool) -> Result<Output> {
        let is_read = |reader: &Fp8Reader| !columns.is_empty() && columns.end <= reader.width;
        let Some(Fp8Reader { quantizer, width, reads_plain }) = self.reader.clone().filter(is_read) else {
            return Ok(Output::of(&self.tensor(columns)?));
        };
        self.fused.push(columns.clone());
        let element = Some(quantizer.element_on(&self.device));
        if matches!(quantizer.scaling, Scaling::Current) {
            return Ok(Output { plain: Some(self.tensor(columns)?), element, fp8: None });
        }
        let rows = self.shape[0];
        let plain = if needs_plain || reads_plain {
            Some(self.tensor(columns.clone())?)
        } else {
            // The CPU's ops write a tensor, and then quantize that.
            self.device.is_cpu().then(|| Tensor::empty(&self.device, self.dtype, rows, columns.len())).transpose()?
        };
        let whole =
            self.bytes.take().map_or_else(|| Fp8Matrix::allocate(&self.device, [rows, width], element, None), Ok)?;
        Ok(Output { plain, element, fp8: Some((self.bytes.insert(whole).columns(columns)?, quantizer)) })
    }

    /// Quantizes what the ops have left, and takes the matrix out of the buffer. They must have written every column.
    pub fn finish(&mut self) -> Result<Written> {
        let mut written = Written { plain: self.plain.take(), quantized: None };
        let Some(Fp8Reader { quantizer, width, .. }) = self.reader.take().filter(|_| !self.fused.is_empty()) else {
            return Ok(written);
        };
        let unquantized = |columns| written.plain()?.columns(columns).map(Source::from);
        let rowwise = match self.bytes.take() {
            Some(bytes) => {
                self.fused.sort_by_key(|columns| columns.start);
                let starts = [0].into_iter().chain(self.fused.iter().map(|columns| columns.end));
                let ends = self.fused.iter().map(|columns| columns.start).chain([width]);
                for gap in starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()) {
                    quantizer.fill(&unquantized(gap.clone())?, [Some(&bytes.columns(gap)?), None])?;
                }
                bytes
            }
            None => quantizer.copies(&unquantized(0..width)?, [false], true).map(|[rowwise]| rowwise)?,
        };
        let packing = Packing { shape: rowwise.values.shape(), sharing: Sharing::Whole };
        written.quantized = Some(QuantizedTensor::of_packed(packing, rowwise));
        Ok(written)
    }
}
