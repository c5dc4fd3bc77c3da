//! This process among the ranks that a launcher started. The leader speaks for all.

use std::sync::OnceLock;
use std::time::Duration;

use hone_graph::{Layout, Ranks};
use hone_io::machine;
use hone_mpi::World;

use crate::Result;
use crate::computing::Computer;
use crate::options::{Usage, within};
use crate::terminal::say_from_any_rank;

/// How long a rank that has failed waits for the others. The leader gives up first, so that its words are the ones shown.
const PATIENCE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(4)];
/// The others are done by the time that the leader is.
const PATIENCE_AT_END: Duration = Duration::from_secs(30);

struct Place {
    ranks: Ranks,
    /// Its number on its machine, and how many there may run on the same cores.
    neighbour: usize,
    on_same_cores: usize,
}

static PLACE: OnceLock<Place> = OnceLock::new();

pub fn all() -> &'static Ranks {
    PLACE.get().map_or(Ranks::alone(), |place| &place.ranks)
}

pub fn leads() -> bool {
    all().leads()
}

pub fn number_on_machine() -> usize {
    PLACE.get().map_or(0, |place| place.neighbour)
}

pub fn default_threads() -> usize {
    (machine::default_threads() / PLACE.get().map_or(1, |place| place.on_same_cores)).max(1)
}

pub fn join() -> Result<World> {
    let (world, cores) = (World::join()?, machine::allowed_cores());
    if world.neighbours.size() > 1 {
        machine::share_memory_among(world.neighbours.size());
    }
    let on_same_cores = world.neighbours.gather(cores.clone()).iter().filter(|other| **other == cores).count();
    PLACE.get_or_init(|| Place { ranks: world.ranks.clone(), neighbour: world.neighbours.rank(), on_same_cores });
    Ok(world)
}

/// Readies a rank for a job that they share. A server drains on a signal, and needs no more.
#[cfg_attr(not(unix), expect(unused_variables))]
pub fn prepare(is_server: bool) -> Result {
    if all().size() == 1 {
        return Ok(());
    }
    // MPICH's `mpiexec` passes a signal on, and then may take any exit but an abort for a success.
    #[cfg(unix)]
    if let Some(group) = all().group().filter(|_| !is_server) {
        use signal_hook::consts::{SIGINT, SIGTERM};
        let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
        std::thread::spawn(move || signals.forever().next().map(|signal| group.abort(128 + signal as u8)));
    }
    // Only one rank gets the launcher's input, and the others would wait for it for ever.
    #[cfg(unix)]
    for word in std::env::args_os().skip(1) {
        use std::os::unix::fs::FileTypeExt;
        let path =
            word.to_str().and_then(|own| own.strip_prefix("--")?.split_once('=')).map_or(&*word, |own| own.1.as_ref());
        if std::fs::metadata(path).is_ok_and(|own| own.file_type().is_fifo() || own.file_type().is_socket()) {
            return Err(Usage(format!("{} is a pipe, and several ranks need a file", path.display())).into());
        }
    }
    Ok(())
}

/// For a command that one process does alone.
pub fn refuse_several() -> Result {
    match all().size() {
        1 => Ok(()),
        size => Err(Usage(format!(
            "all {size} ranks would do the same work; those that share it are tune, distill, serve, optimize, prune, \
             export, data curate, and eval task, judge, perplexity and kl"
        ))
        .into()),
    }
}

/// Says what went wrong, once, and gives the code to exit with. If other ranks are still at work, it ends them.
pub fn leave(world: World, failure: Option<(u8, String)>) -> u8 {
    let (ranks, code) = (all(), failure.as_ref().map_or(0, |(code, _)| *code));
    let patience = match failure {
        Some(_) => Some(PATIENCE[usize::from(!leads())]),
        None => leads().then_some(PATIENCE_AT_END),
    };
    let report = |rank: usize, problem: &str| match rank {
        0 => say_from_any_rank(format_args!("error: {problem}")),
        _ => say_from_any_rank(format_args!("error: on rank {rank}: {problem}")),
    };
    if let Some(group) = ranks.group().filter(|_| !world.meet(patience)) {
        failure.iter().for_each(|(_, problem)| report(ranks.rank(), problem));
        group.abort(code);
    }
    let Some((rank, (code, problem))) =
        (0..).zip(world.ending.gather(failure)).find_map(|(rank, own)| Some((rank, own?)))
    else {
        return 0;
    };
    if leads() {
        report(rank, &problem);
    }
    code
}

/// Runs a job that shrinks a model on the leader, while the others take their share of its calibration text.
pub fn calibrating<T>(computer: &Computer, job: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    if !leads() {
        return Ok(hone_compress::help_calibrate(computer.resources()).map(|()| None)?);
    }
    job().inspect(|_| hone_compress::dismiss_helpers(all())).map(Some)
}

/// How one copy of a model is spread.
#[derive(clap::Args)]
#[command(next_help_heading = "Ranks, which mpiexec or srun starts")]
pub struct ModelRankArgs {
    /// Ranks that share out each layer's heads and neurons
    #[arg(long, visible_alias = "tensor-parallel-size", value_name = "N", default_value_t = 1, value_parser = within(1..=1 << 16))]
    tensor_parallel: usize,
    /// Ranks that share out the blocks
    #[arg(long, visible_alias = "pipeline-parallel-size", value_name = "N", default_value_t = 1, value_parser = within(1..=1 << 16))]
    pipeline_parallel: usize,
}

impl ModelRankArgs {
    pub fn layout(&self) -> Layout {
        Layout { tensor: self.tensor_parallel, pipeline: self.pipeline_parallel, ..Layout::default() }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Ranks, which mpiexec or srun starts")]
pub struct TrainingRankArgs {
    /// Shard the optimizer (1), gradients too (2) or weights too (3) over the data ranks, which are those that the options below leave
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = within(0..=3))]
    zero: usize,
    #[command(flatten)]
    model: ModelRankArgs,
    /// Have the tensor ranks also split the sequence between products
    #[arg(long)]
    sequence_parallel: bool,
    /// The runs of blocks that each pipeline rank has
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1..=1 << 16))]
    interleave: usize,
    /// Ranks that each take a part of every sequence
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1..=1 << 16))]
    context_parallel: usize,
    /// Data and context ranks that share out the experts
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1..=1 << 16))]
    expert_parallel: usize,
}

impl TrainingRankArgs {
    pub fn layout(&self) -> Layout {
        let Self {
            zero,
            sequence_parallel: sequence,
            interleave,
            context_parallel: context,
            expert_parallel: expert,
            ..
        } = *self;
        Layout { zero, sequence, interleave, context, expert, ..self.model.layout() }
    }
}
