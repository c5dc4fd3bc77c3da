//! One thread's turn on the card. What it records runs in order, when it next needs a result or when its turn ends.

use bytemuck::Pod;
use hone_graph::{DeviceError, DeviceMemory};
use hone_io::bytes_text;

use crate::launch::{Launch, launch};
use crate::memory::{Address, Lifetime, Memory, Pool};
use crate::nvidia::driver::Grid;
use crate::stream::{Command, Stream};
use crate::{Gpu, Result};

/// Room for cuBLASLt's own needs, graphs, panels of decoded weights and sampling.
const RESERVED_BYTES: u64 = 384 << 20;

pub(crate) struct Lane<'a> {
    pub gpu: &'a Gpu,
    pub stream: &'a mut Stream,
    commands: Vec<Command>,
}

impl<'a> Lane<'a> {
    pub(crate) fn new(gpu: &'a Gpu, stream: &'a mut Stream) -> Result<Self> {
        stream.context.enter()?;
        let mut lane = Self { gpu, stream, commands: Vec::new() };
        lane.give_back(false).map(|()| lane)
    }

    pub(crate) fn record(&mut self, command: Command) {
        self.commands.push(command);
    }

    /// The driver refuses a grid with no block.
    pub(crate) fn launch(&mut self, launch: Launch) {
        if !launch.grid.blocks.contains(&0) {
            self.record(Command::Launch(launch));
        }
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.stream.run(&std::mem::take(&mut self.commands))
    }

    /// The same, for commands that will probably come again.
    pub(crate) fn flush_repeating(&mut self) -> Result<()> {
        if self.gpu.options.is_plain {
            self.flush()
        } else {
            self.stream.run_repeating(std::mem::take(&mut self.commands))
        }
    }

    /// The seconds from the first mark to each.
    pub(crate) fn times(&mut self) -> Result<Vec<f64>> {
        self.flush()?;
        self.stream.context.times(std::mem::take(&mut self.stream.events))
    }

    fn give_back(&mut self, idle_too: bool) -> Result<()> {
        let blocks = self.gpu.pool.blocks().drain(idle_too);
        if !blocks.is_empty() {
            self.flush()?;
            self.stream.context.wait()?;
        }
        blocks.into_iter().try_for_each(|address| self.stream.context.free(address))
    }

    pub(crate) fn memory(&self) -> Result<DeviceMemory> {
        let (free, blocks) = (self.stream.context.free_bytes()?, self.gpu.pool.blocks());
        let free = (free + blocks.idle_bytes()) as u64;
        Ok(DeviceMemory { held: blocks.bytes_in_use as u64, free: free.saturating_sub(RESERVED_BYTES) })
    }

    pub(crate) fn allocate_for(&mut self, bytes: usize, lifetime: Lifetime) -> Result<Memory> {
        if bytes == 0 {
            return Ok(Memory::default());
        }
        let is_exact = lifetime == Lifetime::Lasting || self.gpu.is_checking();
        let bytes = if is_exact { bytes.next_multiple_of(16) } else { Pool::rounded(bytes) };
        let most = if is_exact { bytes } else { 2 * bytes };
        let memory = match (lifetime == Lifetime::Passing).then(|| self.gpu.pool.reuse(bytes, most)).flatten() {
            Some(memory) => memory,
            None => self.gpu.pool.adopt(self.fresh(bytes)?, bytes, lifetime),
        };
        if self.gpu.is_checking() {
            self.fill(u32::MAX, memory.address, bytes / 4);
        }
        Ok(memory)
    }

    fn fresh(&mut self, bytes: usize) -> Result<Address> {
        // Idle blocks must not take the room that the driver needs for modules and graphs.
        let has_room = self.stream.context.free_bytes()? as u64 > bytes as u64 + RESERVED_BYTES / 2;
        if has_room && let Some(address) = self.stream.context.allocate(bytes)? {
            return Ok(address);
        }
        self.give_back(true)?;
        self.stream.context.allocate(bytes)?.ok_or_else(|| {
            let [needed, held] = [bytes, self.gpu.pool.blocks().bytes_in_use].map(|bytes| bytes_text(bytes as u64));
            DeviceError(format!(
                "the GPU has no room for {needed} beside the {held} that hone holds there; use a smaller or a quantized \
                 model, lower --max-memory or --activation-memory, or use --device cpu"
            ))
        })
    }

    /// With anything in it.
    pub(crate) fn allocate(&mut self, bytes: usize) -> Result<Memory> {
        self.allocate_for(bytes, Lifetime::Passing)
    }

    pub(crate) fn floats(&mut self, len: usize) -> Result<Memory> {
        self.allocate(4 * len)
    }

    pub(crate) fn zeros(&mut self, len: usize) -> Result<Memory> {
        self.floats(len).inspect(|memory| self.fill(0, memory.address, len))
    }

    pub(crate) fn fill(&mut self, word: u32, out: Address, count: usize) {
        launch!(self, Rows::fill, Grid::threads(count); word, out, count);
    }

    pub(crate) fn write<T: Pod>(&mut self, values: &[T], to: Address) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        self.flush()?;
        self.stream.context.upload(bytemuck::cast_slice(values), to)
    }

    pub(crate) fn upload<T: Pod>(&mut self, values: &[T]) -> Result<Memory> {
        let memory = self.allocate(size_of_val(values))?;
        self.write(values, memory.address).map(|()| memory)
    }

    pub(crate) fn download<T: Pod>(&mut self, from: Address, len: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); len];
        if len > 0 {
            self.flush()?;
            self.stream.context.download(from, bytemuck::cast_slice_mut(&mut values))?;
        }
        Ok(values)
    }
}
