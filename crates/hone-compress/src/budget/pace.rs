//! How long a decode step and a prompt take in any mix of formats: the products at their measured rates, and the rest.

use std::collections::HashMap;

use hone_engine::{LoadOptions, Model};
use hone_eval::{KernelRates, Rates, SavedProfile, Workload, kernel_rates, median, stand_in};
use hone_graph::{Format, Graph, Op, Space, WeightInfo};
use hone_models::{Checkpoint, stays_float};

use crate::measure::workloads;
use crate::{Resources, Result};

const REPEATS: usize = 5;

/// For a decode step and for a prompt.
pub(crate) type Seconds = [f64; 2];

pub(crate) struct Pace {
    here: KernelRates,
    /// Of the machine that the limits are for.
    there: KernelRates,
    /// By name: the share of a matrix that a token is multiplied by, and whether only a prompt's last token is.
    uses: HashMap<String, (f64, bool)>,
    workloads: [Workload; 2],
    /// What the products' time is multiplied by, and what is added to it, for the whole to be as it was last measured.
    factor: Seconds,
    rest: Seconds,
}

impl Pace {
    pub(crate) fn new(
        source: &Checkpoint,
        formats: &[Format],
        prompt_tokens: usize,
        profile: Option<&SavedProfile>,
        resources: Resources<'_>,
    ) -> Result<Self> {
        let (graph, device, mut uses) = (&source.graph, resources.device, HashMap::new());
        resources.progress.begin("Timing the kernels", 1);
        let here = kernel_rates(device, formats, graph.values_held())?;
        let ceilings = profile.filter(|own| own.lacks_any(&here)).map(|_| Rates::measure(&**device)).transpose()?;
        let there = profile.map_or(here.clone(), |own| own.rates(&here, ceilings));
        resources.progress.end();
        for (node, id) in graph.nodes.iter().flat_map(|node| node.op.matrices().into_iter().map(move |id| (node, id))) {
            let (weight, output) = (graph.weight(id), graph.value(node.outputs[0]));
            let share = if let Op::ExpertLinear { .. } = node.op {
                output.width as f64 / weight.shape.rows() as f64
            } else {
                1.0
            };
            uses.insert(weight.name.clone(), (share, output.space == Space::Outputs));
        }
        let [prompt, decode] = workloads(source);
        let workloads = [decode, Workload { depth: prompt_tokens, ..prompt }];
        Ok(Self { here, there, uses, workloads, factor: [1.0; 2], rest: [0.0; 2] })
    }

    fn at(&self, rates: &KernelRates, weight: &WeightInfo) -> Seconds {
        let Some((&(share, is_last), rate)) = self.uses.get(&weight.name).zip(rates.get(weight.format.name())) else {
            return [0.0; 2];
        };
        let values = share * weight.shape.values() as f64;
        let (step, prompt) = (values / rate.decode, values * self.workloads[1].depth as f64 / rate.prefill);
        [step, if is_last { step } else { prompt.max(step) }]
    }

    fn products(&self, rates: &KernelRates, graph: &Graph) -> Seconds {
        [0, 1].map(|kind| graph.weights.iter().map(|weight| self.at(rates, weight)[kind]).sum())
    }

    pub(crate) fn of(&self, weight: &WeightInfo) -> Seconds {
        [0, 1].map(|kind| self.factor[kind] * self.at(&self.there, weight)[kind])
    }

    pub(crate) fn rest(&self) -> Seconds {
        self.rest
    }

    /// Takes in a time that was measured here, and gives what it would be on the machine that the limits are for.
    pub(crate) fn learn(&mut self, graph: &Graph, kind: usize, seconds: f64) -> f64 {
        let [here, there] = [&self.here, &self.there].map(|rates| self.products(rates, graph)[kind].max(1e-12));
        (self.factor[kind], self.rest[kind]) = ((seconds / here).min(1.0), (seconds - here).max(0.0) * there / here);
        seconds * there / here
    }

    /// Times a model in the ways that are `wanted`, and learns from it.
    pub(crate) fn time(&mut self, model: &mut Model, graph: &Graph, wanted: [bool; 2]) -> Result<[Option<f64>; 2]> {
        let mut found = [None; 2];
        for kind in (0..2).filter(|&kind| wanted[kind]) {
            let (workload, tokens) = (self.workloads[kind], [1, self.workloads[1].depth][kind] as f64);
            found[kind] = Some(self.learn(graph, kind, tokens / median(workload.measure(model, REPEATS, 0)?)));
        }
        Ok(found)
    }

    /// The same for a model that is not made yet: its speed depends on its formats, and not on its values.
    pub(crate) fn rehearse(
        &mut self,
        source: &Checkpoint,
        graph: &Graph,
        wanted: [bool; 2],
        resources: Resources<'_>,
    ) -> Result<()> {
        resources.progress.begin("Timing a model of those types", 1);
        let read = |weight: &WeightInfo| match stays_float(weight) {
            true => Ok(weight.format.encode(&source.tensors.floats(&weight.name)?)),
            false => Ok((self.uses.contains_key(&weight.name)
                || weight.format != source.tensors.info(&weight.name)?.format)
                .then(|| stand_in(weight))),
        };
        let mut model =
            Model::load_changed(graph.clone(), &source.tensors, resources.device, LoadOptions::default(), read)?;
        self.time(&mut model, graph, wanted)?;
        resources.progress.end();
        Ok(())
    }
}
