//! Lines, scattered points, bars and intervals, drawn as inline SVG.

use serde::{Deserialize, Serialize};

use crate::page::escape;

const WIDTH: f64 = 720.0;
const HEIGHT: f64 = 320.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 16.0;
const BOTTOM: f64 = HEIGHT - 48.0;
/// More would hide their line.
const MOST_MARKED_POINTS: usize = 128;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plot {
    pub title: String,
    pub x_label: String,
    pub y_label: String,
    pub series: Vec<Series>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

/// A figure with its uncertainty.
#[derive(Clone, Debug, PartialEq)]
pub struct Range {
    pub name: String,
    pub value: f64,
    pub interval: Option<[f64; 2]>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scale {
    Linear,
    Logarithmic,
}

/// A range that ends on round numbers, counted in steps. A linear one includes zero.
struct Axis {
    scale: Scale,
    first: i64,
    last: i64,
    step: f64,
}

impl Axis {
    fn around(scale: Scale, values: impl Iterator<Item = f64>) -> Self {
        if scale == Scale::Logarithmic {
            let exponents =
                values.map(f64::log10).filter(|x| x.is_finite()).map(|x| (x.floor() as i64, x.ceil() as i64));
            let (first, last) = exponents.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default();
            return Self { scale, first, last: last.max(first + 1), step: 1.0 };
        }
        let (low, high) = values.filter(|x| x.is_finite()).fold((0.0, 0.0), |(low, high), x| (x.min(low), x.max(high)));
        let rough = if high > low { (high - low) / 6.0 } else { 1.0 };
        let power = 10f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0].map(|m| m * power).into_iter().find(|&step| step >= rough).unwrap_or(10.0 * power);
        let first = (low / step).floor() as i64;
        Self { scale, first, last: ((high / step).ceil() as i64).max(first + 1), step }
    }

    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        let steps = if self.scale == Scale::Linear { value / self.step } else { value.log10() };
        from + (to - from) * (steps - self.first as f64) / (self.last - self.first) as f64
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        (self.first..=self.last).map(|i| {
            let value = if self.scale == Scale::Linear { i as f64 * self.step } else { 10f64.powi(i as i32) };
            let finest = if self.scale == Scale::Linear { self.step.log10().floor() } else { i as f64 };
            (value, format!("{value:.*}", (-finest).max(0.0) as usize))
        })
    }
}

impl Plot {
    pub(crate) fn to_html(&self, scale: Scale, is_joined: bool) -> String {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let (xs, ys) =
            (Axis::around(scale, points().map(|point| point.0)), Axis::around(scale, points().map(|point| point.1)));
        let (x_of, y_of) = (|x| xs.place(x, LEFT, RIGHT), |y| ys.place(y, BOTTOM, TOP));
        let (title, mut svg, mut legend) = (escape(&self.title), String::new(), String::new());
        for (value, label) in ys.ticks() {
            let (x, y) = (LEFT - 8.0, y_of(value));
            svg += &format!(r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/>"#);
            svg += &format!(r#"<text x="{x}" y="{y:.1}" dy="4" text-anchor="end">{label}</text>"#);
        }
        let centred = |x: f64, y: f64, turn: i32, text: &str| {
            format!(
                r#"<text transform="translate({x:.1} {y:.1}) rotate({turn})" text-anchor="middle">{}</text>"#,
                escape(text)
            )
        };
        xs.ticks().for_each(|(value, label)| svg += &centred(x_of(value), BOTTOM + 18.0, 0, &label));
        svg += &centred((LEFT + RIGHT) / 2.0, HEIGHT - 8.0, 0, &self.x_label);
        svg += &centred(16.0, (TOP + BOTTOM) / 2.0, -90, &self.y_label);
        for (index, series) in self.series.iter().enumerate() {
            let (class, name) = (format!("series-{}", index % 10), escape(&series.name));
            let line: Vec<_> = series.points.iter().map(|&(x, y)| format!("{:.1},{:.1}", x_of(x), y_of(y))).collect();
            svg += &format!(r#"<g class="{class}">"#);
            if is_joined {
                svg += &format!(r#"<polyline points="{}"/>"#, line.join(" "));
            }
            for &(x, y) in series.points.iter().filter(|_| !is_joined || series.points.len() <= MOST_MARKED_POINTS) {
                let (cx, cy, x, y) = (x_of(x), y_of(y), (x * 100.0).round() / 100.0, crate::number(y, 3));
                svg +=
                    &format!(r#"<circle cx="{cx:.1}" cy="{cy:.1}" r="3"><title>{name}: {y} at {x}</title></circle>"#);
            }
            svg += "</g>";
            legend += &format!(r#"<span class="{class}">● {name}</span>"#);
        }
        format!(
            "<h2>{title}</h2>\n<p class=\"legend\">{legend}</p>\n\
             <svg viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"{title}\">{svg}</svg>\n"
        )
    }
}

/// A row for each, with a dot on a line, or else with a bar from zero.
pub(crate) fn ranges_to_html(ranges: &[Range], as_bars: bool) -> String {
    const NAMES: f64 = 220.0;
    let ends = ranges.iter().flat_map(|range| range.interval.into_iter().flatten().chain([range.value]));
    let (axis, bottom) = (Axis::around(Scale::Linear, ends), 24.0 * ranges.len() as f64 + 8.0);
    let (x_of, mut svg) = (|x| axis.place(x, NAMES, RIGHT), String::new());
    for (value, label) in axis.ticks() {
        let (x, y) = (x_of(value), bottom + 16.0);
        svg += &format!(
            r#"<path class="grid" d="M{x:.1} 0V{bottom}"/><text x="{x:.1}" y="{y}" text-anchor="middle">{label}</text>"#
        );
    }
    for (row, Range { name, value, interval }) in ranges.iter().enumerate() {
        let (y, [low, high], x) = (16 + 24 * row, interval.unwrap_or([*value; 2]).map(x_of), x_of(*value));
        // The ends of long names differ more often than their starts.
        let cut = name.char_indices().rev().nth(32).map_or(name.clone(), |(at, _)| format!("…{}", &name[at..]));
        svg += &format!(r#"<text x="{}" y="{y}" dy="4" text-anchor="end">{}</text>"#, NAMES - 12.0, escape(&cut));
        let shape = match as_bars {
            true => format!(
                r#"<rect x="{NAMES}" y="{}" width="{:.1}" height="16"><title>{value}</title></rect>"#,
                y - 8,
                x - NAMES
            ),
            false => format!(r#"<polyline points="{low:.1},{y} {high:.1},{y}"/><circle cx="{x:.1}" cy="{y}" r="4"/>"#),
        };
        svg += &format!(r#"<g class="series-0">{shape}</g>"#);
    }
    format!("<svg viewBox=\"0 0 {WIDTH} {}\" role=\"img\" aria-label=\"The table above\">{svg}</svg>\n", bottom + 24.0)
}
