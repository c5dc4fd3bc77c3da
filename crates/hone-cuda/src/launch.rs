//! One launch of a kernel, as a value that can be compared with another.

use crate::arithmetic::Element;
use crate::memory::{Address, Memory};
use crate::modules::Module;
use crate::nvidia::driver::Grid;

const THREADS: usize = 256;

#[derive(Clone, PartialEq)]
pub(crate) struct Launch {
    pub module: Module,
    pub name: &'static str,
    pub grid: Grid,
    pub words: Vec<u64>,
    /// Of each parameter, in bytes.
    pub sizes: Vec<usize>,
    /// Whether a count is past what the kernels' 32-bit indices reach.
    pub is_too_large: bool,
}

impl Launch {
    pub(crate) fn new(module: Module, name: &'static str, grid: Grid, arguments: &[&dyn Argument]) -> Self {
        let (words, sizes) = (Vec::with_capacity(32), Vec::with_capacity(arguments.len()));
        let mut launch = Self { module, name, grid, words, sizes, is_too_large: false };
        arguments.iter().for_each(|argument| argument.add_to(&mut launch));
        launch
    }

    fn push(&mut self, words: &[u64], bytes: usize) {
        self.words.extend(words);
        self.sizes.push(bytes);
    }
}

impl Grid {
    pub(crate) fn blocks(count: usize, threads: usize) -> Self {
        Self { blocks: [count, 1, 1], threads, shared_bytes: 0 }
    }

    pub(crate) fn threads(count: usize) -> Self {
        Self::blocks(count.div_ceil(THREADS), THREADS)
    }

    pub(crate) fn warps(count: usize) -> Self {
        Self::threads(32 * count)
    }

    /// A block for each, with about a thread for four values.
    pub(crate) fn rows(count: usize, width: usize) -> Self {
        Self::blocks(count, width.div_ceil(4).next_multiple_of(32).min(1024))
    }
}

/// A `usize` or a `bool` is an `int`, and an array of words is a structure.
pub(crate) trait Argument {
    fn add_to(&self, launch: &mut Launch);
}

macro_rules! arguments {
    ($($kind:ty, $bytes:literal, |$own:ident| $word:expr;)*) => {
        $(impl Argument for $kind {
            fn add_to(&self, launch: &mut Launch) {
                let $own = self;
                launch.push(&[$word], $bytes);
            }
        })*
    };
}

arguments! {
    i32, 4, |own| own.cast_unsigned().into();
    u32, 4, |own| (*own).into();
    f32, 4, |own| own.to_bits().into();
    bool, 4, |own| (*own).into();
    Element, 4, |own| *own as u64;
    Address, 8, |own| own.0;
    Memory, 8, |own| own.address.0;
}

impl Argument for usize {
    fn add_to(&self, launch: &mut Launch) {
        // The threads of the last block count past the end.
        launch.is_too_large |= *self > i32::MAX as usize - (1 << 16);
        launch.push(&[*self as u64], 4);
    }
}

impl<const N: usize> Argument for [u64; N] {
    fn add_to(&self, launch: &mut Launch) {
        launch.push(self, 8 * N);
    }
}

/// A field of a structure.
pub(crate) trait Word {
    fn word(&self) -> u64;
}

impl Word for usize {
    fn word(&self) -> u64 {
        *self as u64
    }
}

impl Word for i32 {
    fn word(&self) -> u64 {
        i64::from(*self).cast_unsigned()
    }
}

impl Word for f64 {
    fn word(&self) -> u64 {
        self.to_bits()
    }
}

impl Word for Address {
    fn word(&self) -> u64 {
        self.0
    }
}

impl Word for Memory {
    fn word(&self) -> u64 {
        self.address.0
    }
}

/// A structure of the kernels, field by field.
macro_rules! fields {
    ($($field:expr),* $(,)?) => { [$($crate::launch::Word::word(&$field)),*] };
}

/// Records a launch: `launch!(lane, Rows::fill, grid; arguments…)`, or `(module).name` for a module with settings.
macro_rules! launch {
    ($lane:expr, $module:ident :: $name:ident, $($rest:tt)*) => {
        $crate::launch::launch!($lane, ($crate::modules::Module::$module).$name, $($rest)*)
    };
    ($lane:expr, ($module:expr) . $name:ident, $grid:expr; $($argument:expr),*) => {{
        let launch = $crate::launch::Launch::new($module, stringify!($name), $grid, &[$(&$argument),*]);
        $lane.launch(launch)
    }};
}

pub(crate) use {fields, launch};
