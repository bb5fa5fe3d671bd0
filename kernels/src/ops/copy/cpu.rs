use super::Mode;
use crate::device::cpu::{fill_rows, read};
use crate::{Result, Tensor};

pub(super) fn apply(mode: Mode, source: &Tensor, target: &Tensor) -> Result<()> {
    let source = if source.shares_buffer_with(target) { read(source)?.detach()? } else { read(source)? };
    fill_rows(
        [target],
        #[inline(always)]
        |row, [target]| {
            let source = source.row(if mode == Mode::AddRow { 0 } else { row });
            match mode {
                Mode::Overwrite => target.copy_from_slice(source),
                Mode::Add | Mode::AddRow => {
                    target.iter_mut().zip(source).for_each(|(target, source)| *target += source)
                }
            }
        },
    )
}
