//! Turns limits into a format for each tensor, and learns from what a finished file measured.

use std::collections::BTreeSet;

use hone_engine::EngineOptions;
use hone_eval::{SavedProfile, Workload};
use hone_graph::{Format, Graph, Shape, WeightInfo};
use hone_models::gguf::{self, Metadata};
use hone_models::{Checkpoint, stays_float, with_formats};
use hone_report::{Plot, Series, number};
use serde::{Deserialize, Serialize};

use super::knapsack::{Offer, Pick, Spend, fewest_bytes, least_loss};
use super::pace::Pace;
use super::{Budget, Figures};
use crate::blocks::tensor_list;
use crate::encode::formats_for;
use crate::survey::Findings;
use crate::{Error, Resources, Result};

/// Timings vary, so the choice aims this far within a limit on time, and less far only if it must.
const TIME_MARGINS: [f64; 3] = [0.88, 0.95, 1.0];
const KL_MARGIN: f64 = 0.92;
/// What a finished file's KL usually is beside the survey's estimate.
const USUAL_KL_RATIO: f64 = 1.15;
/// An estimate this many times a limit is beyond its own error.
const HOPELESS: f64 = 2.5;
/// An estimate that is named as a limit gets this much room, so that it holds when it is asked for.
const NAMED_KL_MARGIN: f64 = 1.3;
/// Below this, what is measured is the rounding of the cache, and says nothing of the estimates.
const NEGLIGIBLE_KL: f64 = 1e-5;
/// Formats without an integer kernel are several times slower, and must lower the loss by this much to be taken.
const SLOW_FORMAT_GAIN: f64 = 0.8;
const REHEARSALS: usize = 3;
/// What a server holds beyond this process: its runtime, routes and metrics. Both are rounded up to it.
const SERVER_BYTES: u64 = 16_000_000;
const USUAL_CONTEXT: usize = 4096;
const FRONTIER_POINTS: i32 = 24;

/// Saved with the work, since timings would not give it again.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Choice {
    /// For each of the graph's weights.
    formats: Vec<String>,
    /// The survey's estimate for it.
    pub kl: f64,
}

impl Choice {
    pub(crate) fn graph(&self, source: &Graph) -> Graph {
        let mut graph = source.clone();
        for (weight, name) in graph.weights.iter_mut().zip(&self.formats) {
            weight.format = Format::named(name).unwrap_or(weight.format);
        }
        graph
    }
}

pub(crate) struct Planner<'a> {
    source: &'a Checkpoint,
    metadata: &'a Metadata,
    pub limits: Figures,
    /// The context and the streams that memory is for, and the tokens of the prompt that latency is for.
    pub load: [usize; 2],
    pub prompt_tokens: usize,
    /// The other machine that speeds are estimated for.
    pub machine: Option<String>,
    pub pace: Pace,
    /// What a server holds before any weight.
    pub resident: u64,
    /// The source with each matrix in the most bits that are of any use.
    finest: Graph,
    kl_ratio: f64,
    resources: Resources<'a>,
}

/// Those that it may be given: its finest format, and each with fewer bits.
fn formats_of(finest: &WeightInfo) -> Vec<Format> {
    let fewer = formats_for(finest.shape.columns())
        .into_iter()
        .filter(|own| own.bits_per_value() < finest.format.bits_per_value());
    std::iter::once(finest.format).chain(fewer.filter(|_| !stays_float(finest))).collect()
}

impl<'a> Planner<'a> {
    /// Refuses a budget that no choice of formats meets.
    pub(crate) fn new(
        source: &'a Checkpoint,
        metadata: &'a Metadata,
        budget: &Budget,
        limits: Figures,
        resources: Resources<'a>,
    ) -> Result<Self> {
        let resident =
            hone_engine::memory_of(&**resources.device).resident.next_multiple_of(SERVER_BYTES) + SERVER_BYTES;
        let load = [budget.context.unwrap_or(USUAL_CONTEXT.min(source.context)), budget.streams.unwrap_or(1)];
        let prompt_tokens = budget.prompt_tokens.unwrap_or(Workload::PREFILL.depth.min(source.context));
        if let Some((option, _)) = [("--context", load[0]), ("--prompt-tokens", prompt_tokens)]
            .into_iter()
            .find(|(_, tokens)| *tokens > source.context)
        {
            return Err(Error::Usage(format!(
                "{option} is beyond the {} tokens that {} was trained for",
                source.context, source.name
            )));
        }
        let finest =
            with_formats(&source.graph, |weight| if weight.format.is_float() { Format::F16 } else { weight.format });
        let formats = Vec::from_iter(finest.weights.iter().flat_map(formats_of).collect::<BTreeSet<_>>());
        let profile = budget.profile.as_deref().map(SavedProfile::read).transpose()?;
        let (pace, machine) =
            (Pace::new(source, &formats, prompt_tokens, profile.as_ref(), resources)?, profile.map(|own| own.machine));
        let mut planner = Self {
            source,
            metadata,
            limits,
            load,
            prompt_tokens,
            machine,
            pace,
            resident,
            finest,
            kl_ratio: USUAL_KL_RATIO,
            resources,
        };
        planner.choose(None)?;
        Ok(planner)
    }

    /// Without `findings`, bits stand in for the loss.
    fn menus(&self, findings: Option<&Findings>, has_slow: bool) -> Vec<Vec<Offer>> {
        let menu = |finest: &WeightInfo| {
            let offer = |format: Format| {
                let weight = WeightInfo { format, ..finest.clone() };
                let (bytes, [step, prompt]) = (weight.bytes().next_multiple_of(32) as f64, self.pace.of(&weight));
                let held = if let Shape::Mapped { .. } = weight.shape { 0.0 } else { bytes };
                let guess = weight.shape.values() as f64 * 0.25f64.powf(format.bits_per_value());
                Offer {
                    format,
                    kl: findings.map_or(guess, |own| own.cost(&weight.name, format)),
                    spend: [bytes, held, step, prompt],
                }
            };
            let is_allowed =
                |format: &Format| has_slow || !format.is_decoded_for_products() || *format == finest.format;
            formats_of(finest).into_iter().filter(is_allowed).map(offer).collect()
        };
        self.finest.weights.iter().map(menu).collect()
    }

    fn choice(menus: &[Vec<Offer>], pick: &Pick) -> Choice {
        Choice {
            formats: menus.iter().zip(&pick.offers).map(|(menu, &at)| menu[at].format.name().into()).collect(),
            kl: pick.kl,
        }
    }

    pub(crate) fn memory(&self, graph: &Graph) -> u64 {
        EngineOptions::default().memory_for(graph, &**self.resources.device, self.load, self.resident)
    }

    /// What a file, a server and a step take beside the weights and their products.
    fn overheads(&self) -> Result<Spend> {
        let graph = with_formats(&self.finest, |_| Format::Q8_0);
        let padded = graph.weights.iter().map(|weight| weight.bytes().next_multiple_of(32) as u64).sum::<u64>();
        let file = gguf::file_bytes(self.metadata, &tensor_list(self.source, &graph)?) - padded;
        // Formats differ a little in the buffers that they need.
        let server = self
            .limits
            .memory
            .map_or(0, |_| self.memory(&graph) - graph.resident_bytes() / 32 * 33 + SERVER_BYTES / 16);
        Ok([file as f64, server as f64, self.pace.rest()[0], self.pace.rest()[1]])
    }

    /// What the offers may spend, aiming at `margin` of each limit on time.
    fn allowance(&self, margin: f64) -> Result<Spend> {
        let (Figures { size, memory, speed, latency, .. }, overheads) = (self.limits, self.overheads()?);
        let limits = [
            size.map(|own| own as f64),
            memory.map(|own| own as f64),
            speed.map(|own| margin / own),
            latency.map(|own| margin * own),
        ];
        let scales = [1.0, 32.0 / 33.0, 1.0, 1.0];
        Ok(std::array::from_fn(|at| limits[at].map_or(f64::INFINITY, |limit| (limit - overheads[at]) * scales[at])))
    }

    fn figures(&self, pick: &Pick) -> Result<Figures> {
        let ([file, server, step, prompt], spend) = (self.overheads()?, pick.spend);
        Ok(Figures {
            size: Some((spend[0] + file) as u64),
            memory: Some((spend[1] * 33.0 / 32.0 + server).ceil() as u64),
            kl: None,
            speed: Some(1.0 / (spend[2] + step)),
            latency: Some(spend[3] + prompt),
        })
    }

    /// The error has what comes nearest.
    fn solve(&self, findings: Option<&Findings>) -> Result<Result<Choice, (Choice, Figures)>> {
        let (all, mut nearest) = ([false, true].map(|has_slow| self.menus(findings, has_slow)), None);
        if self.allowance(1.0)?.iter().all(|limit| limit.is_infinite()) {
            let kl = KL_MARGIN * self.limits.kl.unwrap_or(0.0) / self.kl_ratio;
            let picks = all.each_ref().map(|menus| fewest_bytes(menus, kl));
            let side = usize::from(picks[1].spend[0] < SLOW_FORMAT_GAIN.sqrt() * picks[0].spend[0]);
            return Ok(Ok(Self::choice(&all[side], &picks[side])));
        }
        for margin in TIME_MARGINS {
            let limits = self.allowance(margin)?;
            let (side, pick) = match all.each_ref().map(|menus| least_loss(menus, limits)) {
                [Ok(fast), Ok(any)] if any.kl < SLOW_FORMAT_GAIN * fast.kl => (1, any),
                [Ok(fast), _] => (0, fast),
                [_, Ok(any)] => (1, any),
                [_, Err(pick)] => {
                    nearest = Some((Self::choice(&all[1], &pick), self.figures(&pick)?));
                    continue;
                }
            };
            return Ok(Ok(Self::choice(&all[side], &pick)));
        }
        Ok(Err(nearest.expect("a margin was tried")))
    }

    /// Which of the two times have a limit.
    pub(crate) fn timed(&self) -> [bool; 2] {
        [self.limits.speed.is_some(), self.limits.latency.is_some()]
    }

    /// Under a limit on time, each choice is timed, and made again with what that showed.
    pub(crate) fn choose(&mut self, findings: Option<&Findings>) -> Result<Choice> {
        let (mut solved, timed) = (self.solve(findings)?, self.timed());
        for _ in 0..if timed.contains(&true) { REHEARSALS - usize::from(findings.is_none()) } else { 0 } {
            let (Ok(choice) | Err((choice, _))) = solved;
            self.pace.rehearse(self.source, &choice.graph(&self.source.graph), timed, self.resources)?;
            solved = self.solve(findings)?;
        }
        let unmet = |nearest: Figures| {
            let [asked, nearest] = [self.limits, self.limits.eased_to(nearest)].map(Figures::as_options);
            Error::Unmet(format!("no model can have {asked}; the nearest that can be met is {nearest}"))
        };
        let choice = solved.map_err(|(_, nearest)| {
            // What is named should hold when it is asked for, in spite of the noise in timing.
            let (speed, latency) =
                (nearest.speed.map(|own| own * TIME_MARGINS[0]), nearest.latency.map(|own| own / TIME_MARGINS[0]));
            let is_timely =
                self.limits.check(Figures { size: None, memory: None, ..nearest }).iter().all(|check| check.met);
            unmet(if is_timely { nearest } else { Figures { speed, latency, ..nearest } })
        })?;
        match self.limits.kl.filter(|limit| findings.is_some() && self.kl_ratio * choice.kl > HOPELESS * limit) {
            Some(_) => Err(Error::Unmet(format!(
                "{}, by an estimate",
                unmet(Figures { kl: Some(NAMED_KL_MARGIN * self.kl_ratio * choice.kl), ..Figures::default() })
            ))),
            None => Ok(choice),
        }
    }

    pub(crate) fn learn_kl(&mut self, choice: &Choice, found: f64) {
        self.kl_ratio = if choice.kl > NEGLIGIBLE_KL && found > 0.0 { found / choice.kl } else { self.kl_ratio };
    }

    /// The least KL for each size, and the speed there, drawn through what the finished file measured. With them comes a
    /// sentence on what a tenth more or less would do.
    pub(crate) fn frontier(&self, findings: &Findings, choice: &Choice, found: Figures) -> Result<([Plot; 2], String)> {
        let has_slow =
            choice.formats.iter().filter_map(|name| Format::named(name)).any(Format::is_decoded_for_products);
        let (menus, header) = (self.menus(Some(findings), has_slow), self.overheads()?[0]);
        let (size, kl, speed) = (found.size.unwrap_or(0) as f64, found.kl.unwrap_or(0.0), found.speed.unwrap_or(0.0));
        let at = |share: f64| {
            let pick = least_loss(&menus, [share * size - header, f64::INFINITY, f64::INFINITY, f64::INFINITY]).ok()?;
            Some(((pick.spend[0] + header) / 1e6, self.kl_ratio * pick.kl, self.figures(&pick).ok()?.speed?))
        };
        let mut points =
            Vec::from_iter((-FRONTIER_POINTS / 2..=FRONTIER_POINTS / 2).filter_map(|step| at(1.05f64.powi(step))));
        // A few very poor points would flatten the rest.
        points.retain(|point| point.1 <= 8.0 * kl || kl < 1e-3);
        points.dedup();
        let plot = |title: &str, y_label: &str, pick: fn(&(f64, f64, f64)) -> f64| Plot {
            title: title.into(),
            x_label: "size (MB)".into(),
            y_label: y_label.into(),
            series: vec![
                Series {
                    name: "the best for each size, estimated".into(),
                    points: points.iter().map(|own| (own.0, pick(own))).collect(),
                },
                Series { name: "this file".into(), points: vec![(size / 1e6, pick(&(0.0, kl, speed)))] },
            ],
        };
        let plots = [
            plot("Size against loss", "KL divergence (nats)", |own| own.1),
            plot("Size against speed", "decode (tokens/s)", |own| own.2),
        ];
        let [less, more] = [0.9, 1.1].map(|share| {
            at(share).map_or("cannot be had".into(), |own| format!("would have a KL of about {}", number(own.1, 2)))
        });
        let more = if choice.kl > NEGLIGIBLE_KL { format!(", and a tenth larger {more}") } else { String::new() };
        Ok((plots, format!("The best file a tenth smaller {less}{more}.")))
    }
}
