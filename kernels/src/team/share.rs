//! The tasks that are left to one thread.
//!
//! Its owner takes them from the front, and so reads memory as one stream. Another thread takes the
//! later half at once, which is a stream too. Taking is kept rare, since each time it waits for all
//! of a thread's stores, and often for another core.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The owner takes one in so many of what is left, which leaves others enough to even out the end.
const OWN_PART: u32 = 3;

/// The first task in the low half, and the end in the high.
#[derive(Default)]
pub(super) struct Share(AtomicU64);

impl Share {
    /// It must be empty.
    pub fn give(&self, tasks: Range<u32>) {
        self.0.store(packed(tasks), Release);
    }

    pub fn take_own(&self) -> Option<Range<u32>> {
        self.take(|Range { start, end }| {
            let cut = start + ((end - start) / OWN_PART).max(1);
            [start..cut, cut..end]
        })
    }

    pub fn steal(&self) -> Option<Range<u32>> {
        self.take(|Range { start, end }| {
            let cut = start + (end - start) / 2;
            [cut..end, start..cut]
        })
    }

    /// `split` gives what is taken, and what is left.
    fn take(&self, split: impl Fn(Range<u32>) -> [Range<u32>; 2]) -> Option<Range<u32>> {
        let parts = |both: u64| {
            let tasks = both as u32..(both >> 32) as u32;
            (!tasks.is_empty()).then(|| split(tasks))
        };
        let shorten = |both| parts(both).map(|[_, left]| packed(left));
        parts(self.0.try_update(Acquire, Relaxed, shorten).ok()?).map(|[taken, _]| taken)
    }
}

fn packed(tasks: Range<u32>) -> u64 {
    u64::from(tasks.end) << 32 | u64::from(tasks.start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_owner_takes_from_the_front_and_others_the_later_half() {
        let share = Share::default();
        share.give(10..22);
        assert_eq!(share.take_own(), Some(10..14));
        assert_eq!(share.steal(), Some(18..22));
        assert_eq!(share.take_own(), Some(14..15));
        assert_eq!(share.steal(), Some(16..18));
        assert_eq!(share.steal(), Some(15..16));
        assert_eq!([share.take_own(), share.steal()], [None, None]);
    }
}
