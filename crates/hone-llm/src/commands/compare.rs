use hone_eval::comparison::{Comparison, Side};

use crate::Result;
use crate::results::{ResultArgs, enforce};

#[derive(clap::Args)]
#[command(after_help = "Gates:
  'accuracy>=0.6'            B's own figure
  'change:accuracy>=-0.01'   B less A, at both ends of its interval
  better:accuracy            B is shown to be better
  not-worse:accuracy         B is not shown to be worse")]
pub struct Args {
    /// The baseline: a report of `hone eval`, with #NUMBER or #NAME if it has several runs
    a: String,
    /// The candidate
    b: String,
    /// Compare the rows that both have, in place of refusing when they differ
    #[arg(long)]
    common_rows: bool,
    #[command(flatten)]
    results: ResultArgs,
}

pub fn run(Args { a, b, common_rows, results }: Args) -> Result {
    let (a, b) = (Side::read(&a)?, Side::read(&b)?);
    let paths = results.paths(None, &[a.path(), b.path()])?;
    let mut comparison = Comparison::of(&a, &b, common_rows, results.seed)?;
    comparison.require(&results.require)?;
    results.deliver(paths.as_ref(), &comparison.to_json(), &comparison.sheet())?;
    enforce(comparison.verdicts())
}
