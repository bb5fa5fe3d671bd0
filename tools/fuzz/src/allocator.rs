//! The system's allocator, with a count of each thread's bytes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local! {
    /// The bytes held, and their peak. Freeing what was allocated before the count began makes them negative.
    static BYTES: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

/// What `work` returns, and the most bytes that this thread held meanwhile beyond those before.
pub(crate) fn peak_during<T>(work: impl FnOnce() -> T) -> (T, usize) {
    BYTES.set((0, 0));
    (work(), BYTES.get().1 as usize)
}

fn count(change: isize) {
    let (held, peak) = BYTES.get();
    let held = held.wrapping_add(change);
    BYTES.set((held, peak.max(held)));
}

struct Counting;

// SAFETY: every call goes unchanged to the system's allocator, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are those that this call needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: as in `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(start, layout) }
    }
}
