//! A profile as terminal text, and as a page with a roofline for each run.

use hone_report::{Page, Plot, Series, number, table};

use super::{Bound, OpProfile, Profile, Run};

const HEADINGS: [&str; 7] = ["op", "bound by", "calls", "ms", "of time", "operations/byte", "of ceiling"];
const METHOD: [&str; 3] = [
    "An op's bytes are its inputs, outputs, weights and cached positions, each counted once. A multiply-add is two operations.",
    "Its ceiling is the slower of moving those bytes and doing those operations. Data that stays in a cache can beat it.",
    "The integer ceiling is that of bare 4-bit products. Unpacking and scaling come on top, and wider types cost more.",
];
/// Ops with less of the time than this are left off the roofline.
const LEAST_PLOTTED_SHARE: f64 = 0.01;

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

impl Run {
    fn title(&self) -> String {
        let variant = if self.fusion { "" } else { " without fusion" };
        format!("{}{variant}: {} tokens/s", self.workload, number(self.tokens_per_second, 4))
    }

    fn rows(&self) -> Vec<[String; 7]> {
        let row = |op: &OpProfile| {
            [
                op.name.clone(),
                if op.bound == Bound::Memory { "memory" } else { "compute" }.to_owned(),
                op.calls.to_string(),
                format!("{:.2}", 1e3 * op.seconds),
                percent(op.seconds / self.total.seconds),
                number(op.arithmetic_intensity, 3),
                percent(op.share_of_ceiling),
            ]
        };
        self.ops.iter().chain([&self.total]).map(row).collect()
    }
}

impl Profile {
    fn title(&self) -> String {
        format!("{} on {}", self.model, self.machine)
    }

    fn findings(&self) -> Vec<String> {
        let rates = self.ceilings;
        let [bytes, floats, integers] =
            [rates.bytes_per_second, rates.float_operations_per_second, rates.integer_operations_per_second]
                .map(|rate| number(rate / 1e9, 3));
        let mut findings =
            vec![format!("Ceilings: {bytes} GB/s from memory, {floats} G f32 and {integers} G int8 operations/s.")];
        for unfused in self.runs.iter().filter(|run| !run.fusion) {
            let fused = self.runs.iter().filter(|run| run.fusion && run.workload == unfused.workload);
            findings.extend(fused.map(|fused| {
                let ratio = fused.tokens_per_second / unfused.tokens_per_second;
                let (calls, before) = (fused.total.calls, unfused.total.calls);
                format!("With fusion, {} runs {ratio:.2}× as fast, in {calls} ops instead of {before}.", fused.workload)
            }));
        }
        findings
    }

    pub fn to_text(&self) -> String {
        let runs: String =
            self.runs.iter().map(|run| format!("{}\n{}\n", run.title(), table(HEADINGS, 2, &run.rows()))).collect();
        format!("{}\n\n{runs}{}\n", self.title(), self.findings().join("\n"))
    }

    pub fn to_html(&self) -> String {
        let mut page = Page::new(&self.title());
        page.list("Findings", &self.findings());
        for run in &self.runs {
            page.logarithmic_plot(&self.roofline(run));
            page.table("figures", HEADINGS, run.rows());
        }
        page.list("Method", &METHOD);
        page.finish()
    }

    fn roofline(&self, run: &Run) -> Plot {
        let plotted =
            || run.ops.iter().filter(|op| op.operations > 0.0 && op.seconds >= LEAST_PLOTTED_SHARE * run.total.seconds);
        let bandwidth = self.ceilings.bytes_per_second;
        let peaks = [
            ("f32 ceiling", self.ceilings.float_operations_per_second),
            ("int8 ceiling", self.ceilings.integer_operations_per_second),
        ];
        let intensities = plotted().map(|op| op.arithmetic_intensity).chain(peaks.map(|(_, peak)| peak / bandwidth));
        let (low, high) = intensities.fold((f64::MAX, f64::MIN), |(low, high), x| (low.min(x), high.max(x)));
        let (left, right) = (10f64.powf(low.log10().floor()), 10f64.powf(high.log10().ceil()));
        let roofs = peaks.map(|(name, peak)| Series {
            name: name.into(),
            points: [left, peak / bandwidth, right].map(|x| (x, peak.min(x * bandwidth) / 1e9)).into(),
        });
        let point = |op: &OpProfile| (op.arithmetic_intensity, op.operations / op.seconds / 1e9);
        let ops = plotted().map(|op| Series { name: op.name.clone(), points: vec![point(op)] });
        Plot {
            title: run.title(),
            x_label: "operations for each byte".into(),
            y_label: "G operations/s".into(),
            series: roofs.into_iter().chain(ops).collect(),
        }
    }
}
