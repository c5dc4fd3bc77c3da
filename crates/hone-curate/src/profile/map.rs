//! A map of some rows by their meaning, with its clusters and outliers.

use hone_engine::Resources;
use hone_models::Checkpoint;
use hone_report::{Plot, Series};
use serde_json::json;

use crate::models::{self, Reader};
use crate::vectors::{Vectors, layout};
use crate::words::{Map, Set, each_word};
use crate::{Findings, Result, pii};

const LEAST_ROWS: usize = 10;
const NEIGHBOURS: usize = 60;
/// The page has one more colour, for the outliers.
const MOST_CLUSTERS: usize = 9;
const MOST_OUTLIERS: usize = 20;
/// An outlier's distance from its nearest neighbours is so many robust deviations above the median.
const OUTLIER_DEVIATIONS: f32 = 3.0;

pub(super) struct Sampled {
    pub source: String,
    pub text: String,
}

/// Of every number of clusters, the one whose rows are nearest to their own centres beside the next.
fn clusters(vectors: &Vectors<'_>, seed: u64) -> Vec<Vec<(usize, f32)>> {
    let silhouette = |homes: &Vec<Vec<(usize, f32)>>| {
        homes.iter().map(|own| (own[0].1 - own[1].1) / (1.0 - own[1].1).max(1e-6)).sum::<f32>()
    };
    let counts = 2..=MOST_CLUSTERS.min(vectors.rows.len() / 5);
    let tried = counts
        .flat_map(|count| (0..3).map(move |turn| vectors.assign(&vectors.centres(count, seed.wrapping_add(turn)), 2)));
    tried.max_by(|a, b| silhouette(a).total_cmp(&silhouette(b))).expect("there are rows enough for two")
}

fn outliers(neighbours: &[Vec<(usize, f32)>]) -> Vec<(usize, f32)> {
    let distances =
        Vec::from_iter(neighbours.iter().map(|own| 1.0 - own[..3].iter().map(|own| own.1).sum::<f32>() / 3.0));
    let median = |mut values: Vec<f32>| *values.select_nth_unstable_by(distances.len() / 2, f32::total_cmp).1;
    let middle = median(distances.clone());
    let deviation = 1.4826 * median(distances.iter().map(|own| (own - middle).abs()).collect());
    let mut far = Vec::from_iter(
        distances.iter().copied().enumerate().filter(|own| own.1 > middle + OUTLIER_DEVIATIONS * deviation.max(0.01)),
    );
    far.sort_by(|a, b| b.1.total_cmp(&a.1));
    far.truncate(MOST_OUTLIERS);
    far
}

fn rows_with_word<'a>(texts: impl Iterator<Item = &'a str>) -> Map<String, f64> {
    let mut counts = Map::default();
    for text in texts {
        let mut own = Set::default();
        let text = pii::replaced(text, &pii::find_patterns(text), |_, _| " ".into());
        each_word(&text, |word| own.extend(word.chars().all(char::is_alphabetic).then(|| word.to_owned())));
        own.into_iter().for_each(|word| *counts.entry(word).or_default() += 1.0);
    }
    counts
}

pub(super) fn add_map(
    findings: &mut Findings,
    rows: &[Sampled],
    model: &Checkpoint,
    seed: u64,
    resources: Resources<'_>,
) -> Result<()> {
    if rows.len() < LEAST_ROWS {
        findings.note(format!("There is no map, which needs {LEAST_ROWS} different rows."));
        return Ok(());
    }
    let (mut reader, texts, mut all) =
        (Reader::load(model, resources)?, Vec::from_iter(rows.iter().map(|own| &own.text[..])), Vec::new());
    resources.progress.begin("Embedding", texts.len() as u64);
    for batch in texts.chunks(models::BATCH_ROWS) {
        all.extend(reader.read(batch)?);
        resources.progress.advance(batch.len() as u64);
    }
    resources.progress.begin("Drawing the map", 1);
    let vectors = Vectors { rows: all.iter().map(Vec::as_slice).collect(), host: resources.host };
    let (neighbours, homes) = (vectors.neighbours(NEIGHBOURS), clusters(&vectors, seed));
    let (places, far, everywhere) =
        (layout(&vectors, &neighbours, seed), outliers(&neighbours), rows_with_word(texts.iter().copied()));
    resources.progress.end();

    let mut groups = Vec::from_iter(
        (0..MOST_CLUSTERS).map(|cluster| Vec::from_iter((0..rows.len()).filter(|&row| homes[row][0].0 == cluster))),
    );
    groups.retain(|own| !own.is_empty());
    groups.sort_by_key(|own| std::cmp::Reverse(own.len()));
    let place = |row: &usize| places[*row].map(|own| (f64::from(own) * 100.0).round() / 100.0).into();
    let (mut series, mut table, mut listed) = (Vec::new(), Vec::new(), Vec::new());
    for members in &groups {
        let weight = |(word, count): (String, f64)| {
            (count * (count * rows.len() as f64 / (members.len() as f64 * everywhere[&word])).ln(), word)
        };
        let mut words = Vec::from_iter(rows_with_word(members.iter().map(|&row| texts[row])).into_iter().map(weight));
        words.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| a.1.cmp(&b.1)));
        let name = Vec::from_iter(words.into_iter().take(3).map(|own| own.1)).join(", ");
        let typical =
            &rows[members.iter().copied().max_by(|&a, &b| homes[a][0].1.total_cmp(&homes[b][0].1)).unwrap_or(0)];
        table.push(vec![name.clone(), members.len().to_string(), pii::preview(&typical.text)]);
        let point = |row: &usize| json!({"source": rows[*row].source, "place": place(row)});
        listed.push(
            json!({"words": name, "typical": typical.source, "points": Vec::from_iter(members.iter().map(point))}),
        );
        series.push(Series { name, points: members.iter().map(place).collect() });
    }
    series.extend(
        (!far.is_empty())
            .then(|| Series { name: "outliers".into(), points: far.iter().map(|own| place(&own.0)).collect() }),
    );
    findings.sheet.scatter(Plot {
        title: format!("A map of {} rows", rows.len()),
        x_label: String::new(),
        y_label: String::new(),
        series,
    });
    findings.sheet.texts(["Cluster", "rows", "a typical one"].map(Into::into).into(), table);
    match far.is_empty() {
        true => findings.sheet.sentence("No row on the map stands far from all the others."),
        false => findings.sheet.texts(
            ["Outlier", "text"].map(Into::into).into(),
            far.iter().map(|own| vec![rows[own.0].source.clone(), pii::preview(texts[own.0])]).collect(),
        ),
    }
    let far =
        Vec::from_iter(far.iter().map(|&(row, distance)| json!({"source": rows[row].source, "distance": distance})));
    findings.facts(json!({"map": {"rows": rows.len(), "clusters": listed, "outliers": far}}));
    findings.method(format!(
        "The map is t-SNE of rows drawn at random, without duplicates: only nearness on it means anything. Clusters are by k-means, \
         and an outlier is unusually far from its three nearest rows. {}",
        models::EXCERPT_METHOD
    ));
    Ok(())
}
