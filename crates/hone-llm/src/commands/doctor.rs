//! `hone doctor`.

use hone_cpu::Cpu;
use hone_cuda::health::{self, Finding, Verdict};
use hone_cuda::{Cuda, Options, check};
use hone_graph::Device;
use hone_io::bytes_text;
use hone_io::machine::{self, Memory};
use hone_kernels::Isa;
use serde_json::json;

use crate::Result;
use crate::results::Unmet;
use crate::terminal::{print, print_json};

/// Even the smallest chat models want this much.
const LEAST_BYTES: u64 = 1_000_000_000;

#[derive(clap::Args)]
pub struct Args {
    /// Hold every GPU kernel, forward and back, to the reference interpreter and the CPU
    #[arg(long)]
    kernels: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

fn look_at_host(host: &Cpu) -> [Finding; 3] {
    let (used, all) = (host.kernels().isa(), Isa::available());
    let (names, best) = (Vec::from_iter(all.iter().map(|isa| isa.name())), all[0]);
    let cpu = Finding::ok(
        "cpu",
        format!("{}; it can run {}, and uses {}", machine::cpu_name(), names.join(", "), used.name()),
    )
    .unless(
        used.name() != best.name(),
        Verdict::Warning,
        "unset HONE_ISA; if that is not set, the fastest failed its self-check",
    )
    .unless(
        all.len() == 1,
        Verdict::Warning,
        "hone is slow without AVX2 or NEON: give a virtual machine the host's CPU type",
    );
    let ([logical, allowed], threads) = (machine::logical_cores(), machine::default_threads());
    let limit =
        if allowed < logical { format!(", of which its cgroup or affinity allows {allowed}") } else { String::new() };
    let cores = Finding::ok("cores", format!("{logical} logical{limit}; threads by default: {threads}")).unless(
        allowed == 1 && logical > 1,
        Verdict::Warning,
        "raise the container's CPU limit, or widen its affinity",
    );
    let Memory { machine: free, cgroup, .. } = Memory::now();
    let parts = [(free, "available"), (cgroup, "left under its cgroup's limit")];
    let parts: Vec<_> =
        parts.into_iter().filter_map(|(bytes, what)| Some(format!("{} {what}", bytes_text(bytes?)))).collect();
    let memory = Finding::ok("memory", if parts.is_empty() { "not reported".into() } else { parts.join(", and ") })
        .unless(free.is_some_and(|bytes| bytes < LEAST_BYTES), Verdict::Warning, "end other programs")
        .unless(
            cgroup.is_some_and(|bytes| bytes < LEAST_BYTES),
            Verdict::Warning,
            "raise the container's memory limit",
        );
    [cpu, cores, memory]
}

fn check_card(index: usize, host: &Cpu, is_thorough: bool) -> Vec<Finding> {
    let subject = format!("cuda:{index} kernels");
    let cuda = match Cuda::open(Options::from_env(index, None)) {
        Ok(cuda) => cuda,
        Err(fault) => return vec![Finding::of_fault(&subject, fault)],
    };
    if !is_thorough {
        let passed = |()| Finding::ok(&subject, format!("{} passed its self-check", cuda.describe()));
        return vec![check::quick(&cuda, host).map_or_else(|fault| Finding::of_fault(&subject, fault), passed)];
    }
    let mut findings = Vec::new();
    check::all(&cuda, host, &mut |outcome| {
        let (failure, remedy) = (outcome.failure(), "use --device cpu, or try HONE_CUDA_PLAIN=1; and report this");
        let passed = || format!("{}: off by {:.1e}", outcome.name, outcome.error.as_ref().unwrap_or(&f64::NAN));
        let finding = Finding::ok(&subject, failure.clone().unwrap_or_else(passed));
        findings.push(finding.unless(failure.is_some(), Verdict::Fault, remedy));
    });
    findings
}

pub fn run(args: Args) -> Result {
    let (host, (of_gpus, usable)) = (Cpu::new(machine::default_threads())?, health::examine());
    let mut findings = [&look_at_host(&host)[..], &of_gpus].concat();
    findings.extend(usable.iter().flat_map(|&index| check_card(index, &host, args.kernels)));
    if args.kernels && usable.is_empty() {
        findings.push(Finding::ok("kernels", "there is no GPU to check").unless(
            true,
            Verdict::Fault,
            "mend what is named above",
        ));
    }
    let faults = findings.iter().filter(|finding| finding.verdict == Verdict::Fault).count();
    if args.json {
        let row = |own: &Finding| json!({"subject": own.subject, "status": own.verdict.name(), "found": own.found, "remedy": own.remedy});
        print_json(
            &json!({"format_version": 1, "faults": faults, "findings": Vec::from_iter(findings.iter().map(row))}),
        )?;
    } else {
        let width = findings.iter().map(|finding| finding.subject.len()).max().unwrap_or(0);
        for Finding { subject, verdict, found, remedy } in &findings {
            let remedy = remedy.as_ref().map_or(String::new(), |remedy| format!("\n{:9}{:width$}  → {remedy}", "", ""));
            print(format_args!("{:9}{subject:width$}  {found}{remedy}\n", verdict.name()))?;
        }
    }
    match faults {
        0 => Ok(()),
        _ => Err(Unmet(format!("{faults} of {} checks found a fault", findings.len())).into()),
    }
}
