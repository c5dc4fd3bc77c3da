//! A thread pool for jobs that last microseconds: workers spin between jobs and sleep when idle.

use std::any::Any;
use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::Error;

/// Long enough to span the sampling between two decode steps.
const SPIN_BEFORE_SLEEP: Duration = Duration::from_millis(2);
/// Spinning this many times takes some microseconds; after it, a thread lets others have its core.
const SPINS_BEFORE_YIELD: u32 = 512;

type Task<'a> = dyn Fn(usize) + Sync + 'a;

struct Shared {
    /// Tasks not yet claimed. Whoever lowers it from a positive number owns one task of the current job.
    unclaimed: AtomicIsize,
    unfinished: AtomicUsize,
    job: UnsafeCell<(*const Task<'static>, usize)>,
    sleepers: AtomicUsize,
    closing: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `job` is written only while no task is claimed or claimable, and points to a `Sync` closure.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

impl Shared {
    fn run_claimable_tasks(&self) {
        loop {
            let left = self.unclaimed.fetch_sub(1, AcqRel);
            if left <= 0 {
                return;
            }
            // SAFETY: `Pool::run` neither returns nor starts another job until this task is counted as finished.
            let (task, count) = unsafe { (&*(*self.job.get()).0, (*self.job.get()).1) };
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| task(count - left as usize))) {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
            }
            self.unfinished.fetch_sub(1, Release);
        }
    }

    fn work(&self) {
        let has_news = || self.unclaimed.load(SeqCst) > 0 || self.closing.load(SeqCst);
        while !self.closing.load(SeqCst) {
            self.run_claimable_tasks();
            if !spin_until(has_news, SPIN_BEFORE_SLEEP) {
                self.sleepers.fetch_add(1, SeqCst);
                if !has_news() {
                    std::thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }
}

fn spin_until(ready: impl Fn() -> bool, limit: Duration) -> bool {
    let mut since = None;
    loop {
        for _ in 0..SPINS_BEFORE_YIELD {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() > limit {
            return false;
        }
        std::thread::yield_now();
    }
}

/// The calling thread and its helpers. A job ends when its tasks do, so a helper that gets no core delays nothing.
pub struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    busy: AtomicBool,
}

impl Pool {
    pub fn new(threads: usize) -> Result<Self, Error> {
        let shared = Arc::new(Shared {
            unclaimed: AtomicIsize::new(0),
            unfinished: AtomicUsize::new(0),
            job: UnsafeCell::new((&|_| (), 0)),
            sleepers: AtomicUsize::new(0),
            closing: AtomicBool::new(false),
            panic: Mutex::new(None),
        });
        let mut pool = Self { shared, helpers: Vec::new(), busy: AtomicBool::new(false) };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let helper = std::thread::Builder::new().name(format!("hone-{index}")).spawn(move || shared.work());
            pool.helpers.push(helper.map_err(|source| Error::Threads { threads, source })?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Calls `task` once with each index below `count`. While the pool has another job, the caller works alone.
    pub fn run(&self, count: usize, task: impl Fn(usize) + Sync) {
        if count <= 1 || self.helpers.is_empty() || self.busy.swap(true, Acquire) {
            return (0..count).for_each(task);
        }
        let shared = &*self.shared;
        // SAFETY: `busy` excludes other writers, and the last job's tasks are all finished. The lifetime is erased
        // only until this job's are, below.
        unsafe { *shared.job.get() = (std::mem::transmute::<&Task<'_>, &Task<'static>>(&task), count) };
        shared.unfinished.store(count, Relaxed);
        shared.unclaimed.store(count as isize, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.helpers.iter().for_each(|helper| helper.thread().unpark());
        }
        shared.run_claimable_tasks();
        spin_until(|| shared.unfinished.load(Acquire) == 0, Duration::MAX);
        let panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.busy.store(false, Release);
        if let Some(payload) = panic {
            resume_unwind(payload);
        }
    }

    /// Applies `task` to every item and keeps their order. Items may hold disjoint mutable borrows.
    pub fn map<T: Send, R: Send>(&self, items: impl IntoIterator<Item = T>, task: impl Fn(T) -> R + Sync) -> Vec<R> {
        let slots: Vec<_> = items.into_iter().map(|item| Mutex::new((Some(item), None))).collect();
        self.run(slots.len(), |index| {
            let mut slot = slots[index].lock().expect("a slot has one user");
            slot.1 = slot.0.take().map(&task);
        });
        slots.into_iter().filter_map(|slot| slot.into_inner().ok()?.1).collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            helper.join().ok();
        }
    }
}

/// An output that tasks write in interleaved parts, which `chunks_mut` cannot express.
pub(crate) struct SharedOutput<'a> {
    start: *mut f32,
    len: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the only access is through `part` and `span`, whose callers keep their parts disjoint.
unsafe impl Sync for SharedOutput<'_> {}

impl<'a> SharedOutput<'a> {
    pub(crate) fn new(values: &'a mut [f32]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// Where some values start, for a task that touches only its own among them.
    #[inline(always)]
    pub(crate) fn span(&self, start: usize, len: usize) -> *mut f32 {
        assert!(start <= self.len && len <= self.len - start);
        self.start.wrapping_add(start)
    }

    /// # Safety
    /// No other part that overlaps this one may be in use.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn part(&self, start: usize, len: usize) -> &mut [f32] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
