//! Threads that stay together through a whole pass.
//!
//! A token's MatMuls take some ten microseconds each, so a pool's hand-over would cost a good part
//! of them. A pass therefore enters the pool once. The first thread to arrive leads, and the others
//! spin until it has tasks to share. The leader waits only for tasks that were begun, so a thread
//! that the pool starts late, or never, holds nothing up.

#![allow(unsafe_code)]

mod share;

use std::hint::black_box;
use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use ndarray::{ArrayViewMut2, Axis, Ix2, RawArrayViewMut};

use self::share::Share;
use crate::prefetch::{CACHE_LINE, Caching};

/// After this many idle turns a thread lets others have its core, in case there are too few.
const SPINS: u32 = 1 << 11;
/// What an idle thread fetches of its next weights: well within any core's own cache.
const MOST_FETCHED: usize = 192 << 10;
/// How much of that it reads between two looks for work.
const FETCHED_AT_ONCE: usize = 16 * CACHE_LINE;

/// The thread pool that a MatMul's work is shared out on.
pub trait Parallel {
    /// How many tasks can run at once.
    fn threads(&self) -> usize;
    /// Calls `task` with each number below `count`, and returns when all are done.
    fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> io::Result<()>;
}

/// A pool that is only the calling thread.
#[derive(Clone, Copy, Debug)]
pub struct OneThread;

impl Parallel for OneThread {
    fn threads(&self) -> usize {
        1
    }

    fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> io::Result<()> {
        (0..count).for_each(task);
        Ok(())
    }
}

type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// Keeps what one thread writes out of the cache lines that another reads.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
struct Shared<'a> {
    weights: &'a [u8],
    caching: Caching,
    shares: Vec<Apart<Share>>,
    /// Points to the current [`Task`], on the leader's stack.
    task: AtomicPtr<()>,
    finished_tasks: Apart<AtomicUsize>,
    /// The start and length of the weights that the next tasks will read.
    expected: Apart<(AtomicUsize, AtomicUsize)>,
    is_over: AtomicBool,
    has_panicked: AtomicBool,
}

/// The leader's hold on the threads.
pub(crate) struct Team<'a>(&'a Shared<'a>);

impl Team<'_> {
    /// Runs `lead` on one of the pool's threads, with the others at its call. `weights` are all
    /// that the model has.
    pub fn gather(
        pool: &dyn Parallel,
        weights: &[u8],
        lead: impl FnOnce(&mut Team) -> io::Result<()> + Send,
    ) -> io::Result<()> {
        let shares: Vec<_> = (0..pool.threads().max(1)).map(|_| Apart::default()).collect();
        let caching = Caching::of_stream(weights.len() / shares.len());
        let shared = Shared { weights, caching, shares, ..Shared::default() };
        let (lead, result, seats) = (Mutex::new(Some(lead)), OnceLock::new(), AtomicUsize::new(0));
        pool.run(shared.shares.len(), &|_| match seats.fetch_add(1, Relaxed) {
            0 => {
                let lead = lead.lock().ok().and_then(|mut lead| lead.take());
                shared.guard(|| drop(lead.map(|lead| result.set(lead(&mut Team(&shared))))));
                shared.is_over.store(true, Release);
            }
            seat => shared.help(seat % shared.shares.len()),
        })?;
        let result = result.into_inner().filter(|_| !shared.has_panicked.load(Relaxed));
        result.unwrap_or_else(|| Err(io::Error::other("a kernel did not finish")))
    }

    pub fn threads(&self) -> usize {
        self.0.shares.len()
    }

    pub fn caching(&self) -> Caching {
        self.0.caching
    }

    /// Lets idle threads fetch the start of their shares of these bytes of the weights.
    pub fn expect(&self, bytes: Range<usize>) {
        let (start, length) = &self.0.expected.0;
        length.store(bytes.len(), Relaxed);
        start.store(bytes.start, Release);
    }

    /// Calls `task` once with each number below `count`, and returns when all are done.
    pub fn run(&mut self, count: usize, task: Task) {
        let (shared, threads) = (self.0, self.threads());
        if count < 2 || threads < 2 || u32::try_from(count).is_err() {
            return (0..count).for_each(task);
        }
        shared.task.store((&raw const task).cast_mut().cast(), Relaxed);
        shared.finished_tasks.0.store(0, Relaxed);
        for (seat, share) in shared.shares.iter().enumerate().rev() {
            let [start, end] = [seat, seat + 1].map(|seat| (count * seat / threads) as u32);
            share.0.give(start..end);
        }
        shared.work(0, shared.shares[0].0.take_own());
        let mut turns = 0;
        while shared.finished_tasks.0.load(Acquire) < count {
            idle(&mut turns);
        }
    }

    /// Cuts `array` into chunks of `size` along `axis`, and calls `task` with each and its number.
    pub fn share(
        &mut self,
        mut array: ArrayViewMut2<f32>,
        axis: Axis,
        size: usize,
        task: &(dyn Fn(usize, ArrayViewMut2<f32>) + Sync),
    ) {
        struct Whole(RawArrayViewMut<f32, Ix2>);
        // SAFETY: threads only cut their own chunks from it.
        unsafe impl Sync for Whole {}

        let (length, whole) = (array.len_of(axis), &Whole(array.raw_view_mut()));
        self.run(length.div_ceil(size), &move |index| {
            let (_, rest) = { whole }.0.split_at(axis, index * size);
            let (chunk, _) = rest.split_at(axis, size.min(length - index * size));
            // SAFETY: `array` is borrowed until all tasks are done, and each chunk is given out once.
            task(index, unsafe { chunk.deref_into_view_mut() });
        });
    }
}

impl Shared<'_> {
    /// A panic must not leave other threads spinning, or working on what it has freed.
    fn guard(&self, work: impl FnOnce()) {
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            self.has_panicked.store(true, Relaxed);
        }
    }

    /// Does the tasks that were taken, the rest of its own share, and then what others have left.
    fn work(&self, seat: usize, mut taken: Option<Range<u32>>) {
        let (own, mut finished) = (&self.shares[seat].0, 0);
        let steal = || {
            let mut others = (seat + 1..self.shares.len()).chain(0..seat);
            let stolen = others.find_map(|owner| self.shares[owner].0.steal())?;
            own.give(stolen.start + 1..stolen.end);
            Some(stolen.start..stolen.start + 1)
        };
        while let Some(tasks) = taken.take().or_else(|| own.take_own()).or_else(steal) {
            // SAFETY: the leader stores the task before it gives out shares, and does not leave
            // `run` until those that were just taken are counted as finished.
            let task = unsafe { *self.task.load(Relaxed).cast::<Task>() };
            finished += tasks.len();
            self.guard(|| tasks.for_each(|index| task(index as usize)));
        }
        self.finished_tasks.0.fetch_add(finished, Release);
    }

    fn help(&self, seat: usize) {
        let (mut turns, mut expected, mut unfetched) = (0, 0..0, [].chunks(FETCHED_AT_ONCE));
        while !self.is_over.load(Acquire) {
            if let Some(tasks) = self.shares[seat].0.take_own() {
                self.work(seat, Some(tasks));
                turns = 0;
                continue;
            }
            let (start, length) = &self.expected.0;
            let (start, share) = (start.load(Acquire), length.load(Relaxed) / self.shares.len());
            let own = start + seat * share..start + seat * share + share.min(MOST_FETCHED);
            if own != expected {
                expected = own.clone();
                unfetched = self.weights.get(own).unwrap_or_default().chunks(FETCHED_AT_ONCE);
            }
            let Some(bytes) = unfetched.next() else {
                idle(&mut turns);
                continue;
            };
            for line in bytes.iter().step_by(CACHE_LINE) {
                self.caching.fetch_ahead(line);
                black_box(*line);
            }
        }
    }
}

fn idle(turns: &mut u32) {
    *turns = turns.saturating_add(1);
    if *turns < SPINS { std::hint::spin_loop() } else { std::thread::yield_now() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::Threads;

    /// Has many threads, and starts each only when the last is done.
    struct Late;

    impl Parallel for Late {
        fn threads(&self) -> usize {
            5
        }

        fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> io::Result<()> {
            OneThread.run(count, task)
        }
    }

    #[test]
    fn every_task_is_done_once_whether_or_not_the_others_come() {
        for pool in [&Threads as &dyn Parallel, &Late] {
            let calls = [const { AtomicUsize::new(0) }; 20];
            let lead = |team: &mut Team| {
                for count in (0..=20).cycle().take(21 * 500) {
                    team.run(count, &|index| _ = calls[index].fetch_add(1, Relaxed));
                }
                Ok(())
            };
            Team::gather(pool, &[], lead).unwrap();
            assert!(
                calls.iter().map(|count| count.load(Relaxed)).eq((1..=20).rev().map(|n| n * 500))
            );
        }
    }

    #[test]
    fn a_task_that_panics_is_an_error_and_leaves_no_thread_waiting() {
        let lead = |team: &mut Team| {
            team.run(8, &|index| assert_ne!(index, 6));
            Ok(())
        };
        assert!(Team::gather(&Threads, &[], lead).is_err());
    }
}
