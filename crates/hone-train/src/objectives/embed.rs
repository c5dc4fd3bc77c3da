//! Contrastive learning: a text's vector is drawn to its positive's, and away from the rest of its batch and its negatives.

use std::cell::OnceCell;
use std::collections::HashMap;

use hone_engine::TextReader;
use hone_io::rows::{PlainText, Row};
use hone_kernels::{Kernels, Tiles, View, Writing};
use hone_models::Checkpoint;
use hone_report::Unit;

use super::classify::text_of;
use super::{Lesson, Objective, Pupil, Work};
use crate::data::{Census, Chat, Key, Split, Unusable};
use crate::figures::{Figure, Validation};
use crate::{Error, Learner, Method, Outputs, Resources, Result, Sequence, Settings, losses};

/// Not `sentence1` and `sentence2`, which as often hold pairs that do not belong together.
const ANCHORS: [&str; 4] = ["anchor", "query", "question", "text"];
const POSITIVES: [&str; 5] = ["positive", "pos", "positives", "passage", "answer"];
const NEGATIVES: [&str; 5] = ["negative", "neg", "negatives", "hard_negative", "hard_negatives"];
/// The most texts that are searched, for negatives and in validation.
const MOST_SEARCHED: usize = 16_384;
/// A mined negative is drawn from this many of the nearest wrong texts, and a positive from this many right ones.
const NEAREST_WRONG: usize = 8;
const NEAREST_RIGHT: usize = 4;
const QUERIES_AT_ONCE: usize = 256;

/// Texts of one class are never each other's negatives.
#[derive(Clone)]
struct Text {
    tokens: Sequence,
    class: usize,
}

struct Example {
    anchor: Text,
    /// Empty where any other text of its class is one.
    positives: Vec<Text>,
    negatives: Vec<Text>,
}

/// Which of the searched texts are nearest to an example.
struct Nearest {
    /// With labels, those of its class. Drawing it to any text of the class would erase the kinds within a class,
    /// which are what a nearest neighbour is found by.
    right: Vec<usize>,
    wrong: Vec<usize>,
}

pub(super) struct Contrasts<'a> {
    split: Split<Example>,
    /// With labels, the training examples of each class.
    members: Option<HashMap<usize, Vec<usize>>>,
    /// For each training example.
    nearest: OnceCell<Vec<Nearest>>,
    searched: Vec<Text>,
    mined: usize,
    temperature: f32,
    batch: usize,
    resources: Resources<'a>,
}

fn unit_vectors(learner: &mut Learner, texts: &[&Text]) -> Result<Vec<f32>> {
    let readings = learner.read(&Vec::from_iter(texts.iter().map(|text| &text.tokens)))?;
    let unit = |values: &Vec<f32>| {
        let length = values.iter().map(|x| x * x).sum::<f32>().sqrt().max(1e-12);
        Vec::from_iter(values.iter().map(|x| x / length))
    };
    Ok(readings.iter().flat_map(|reading| unit(&reading.values)).collect())
}

/// What `choose` makes of each query's number and its cosines with the texts.
fn search<T>(
    host: &Kernels,
    [queries, texts]: [&[f32]; 2],
    count: usize,
    choose: impl Fn(usize, &[f32]) -> T,
) -> Vec<T> {
    let (width, mut tiles, mut found) = (texts.len() / count, Tiles::default(), Vec::new());
    for queries in queries.chunks(QUERIES_AT_ONCE * width) {
        let mut cosines = vec![0.0; queries.len() / width * count];
        host.tile(View::new(queries, width), &mut tiles);
        host.product(&tiles, View::new(texts, width).turned(), Writing::Set, &mut cosines);
        cosines.chunks_exact(count).for_each(|cosines| found.push(choose(found.len(), cosines)));
    }
    found
}

impl<'a> Contrasts<'a> {
    pub(super) fn read(model: &Checkpoint, settings: &Settings, resources: Resources<'a>) -> Result<Self> {
        let Method::Embed { ref label_field, ref positive_field, ref negative_field, hard_negatives, temperature } =
            settings.method
        else {
            unreachable!("it is for embedding")
        };
        let embedder = model.clone().into_embedder(None)?;
        let (reader, mut classes) = (TextReader::of(&embedder), HashMap::<Key, usize>::new());
        let chat = Chat::new(model, &settings.data, reader.most_tokens)?;
        let mut class_of = |name: &str| {
            let next = classes.len();
            *classes.entry(Key::of(name)).or_insert(next)
        };
        let read_text = |text: &str, roles: &[&str], class| {
            let tokens = reader.tokenize(&format!("{}{text}", embedder.embedding.prompt_for(roles)), None, false)?;
            Ok::<_, Unusable>(Text { tokens: chat.fitting(tokens.into())?, class })
        };
        let mut options = chat.read_options(PlainText::Structured);
        options.wanted.extend([&ANCHORS[..], &POSITIVES, &NEGATIVES].concat().into_iter().map(String::from));
        options.wanted.extend([label_field, positive_field, negative_field].into_iter().flatten().cloned());
        let split = Split::read(settings, &options, chat.max_length, |row: &Row| {
            let anchor =
                text_of(&chat, row, settings.data.text_field.as_deref().or(row.first_of(&ANCHORS)).unwrap_or("text"))?;
            let listed = |named: &Option<String>, usual: &[&str]| {
                named.as_deref().or(row.first_of(usual)).map(|name| row.texts(name)).transpose()
            };
            let (class, positives, roles) = match label_field {
                Some(field) => (Some(row.label(field)?), Vec::new(), [&[][..]; 2]),
                None => {
                    let missing = || {
                        format!(
                            "has no positive; name one of these with --positive-field, or with --label-field: {}",
                            row.names()
                        )
                    };
                    let positives = listed(positive_field, &POSITIVES)?.ok_or_else(missing)?;
                    (positives.first().cloned(), positives, [&["query"][..], &["document", "passage"]])
                }
            };
            let class = class_of(&class.filter(|name| !name.is_empty()).ok_or(Unusable::Empty)?);
            let positives = positives.iter().map(|text| read_text(text, roles[1], class)).collect::<Result<_, _>>()?;
            let negatives = listed(negative_field, &NEGATIVES)?.unwrap_or_default();
            let negatives =
                negatives.iter().map(|text| read_text(text, roles[1], class_of(text))).collect::<Result<_, _>>()?;
            Ok(vec![(Key::of(&anchor), Example { anchor: read_text(&anchor, roles[0], class)?, positives, negatives })])
        })?;
        let mut members = HashMap::<_, Vec<_>>::new();
        split
            .training
            .iter()
            .enumerate()
            .for_each(|(at, example)| members.entry(example.anchor.class).or_default().push(at));
        let mined = hard_negatives.unwrap_or(usize::from(label_field.is_some()));
        if split.training.iter().all(|example| example.negatives.is_empty())
            && (members.len() < 2 || (settings.batch() < 2 && mined == 0))
        {
            return Err(Error::Usage(
                "no text has anything to be told apart from: it takes negatives, or a --batch of different rows".into(),
            ));
        }
        let own_texts = |example: &'_ Example| {
            if label_field.is_some() { vec![example.anchor.clone()] } else { example.positives.clone() }
        };
        let searched =
            split.training.iter().step_by(split.training.len().div_ceil(MOST_SEARCHED)).flat_map(own_texts).collect();
        let members = label_field.as_ref().map(|_| members);
        Ok(Self {
            split,
            members,
            nearest: OnceCell::new(),
            searched,
            mined,
            temperature,
            batch: settings.batch(),
            resources,
        })
    }

    /// A text that is alone in its class is its own positive.
    fn positive<'e>(&'e self, example: &'e Example, rng: &mut fastrand::Rng) -> &'e Text {
        let Some(members) = &self.members else { return &example.positives[rng.usize(..example.positives.len())] };
        let members = members.get(&example.anchor.class).map_or(&[][..], Vec::as_slice);
        let from = rng.usize(..members.len().max(1));
        let mut others = members[from..].iter().chain(&members[..from]).map(|&at| &self.split.training[at].anchor);
        others.find(|other| !std::ptr::eq(*other, &example.anchor)).unwrap_or(&example.anchor)
    }

    fn lesson_of(&self, examples: &[&Example], nearest: &[&Nearest], rng: &mut fastrand::Rng) -> Lesson<'static> {
        let positive = |(at, example): (usize, &&'_ Example)| {
            let near = nearest.get(at).and_then(|own| rng.choice(&own.right));
            near.map_or_else(|| self.positive(example, rng), |&at| &self.searched[at]).clone()
        };
        let positives: Vec<_> = examples.iter().enumerate().map(positive).collect();
        let mined = nearest.iter().flat_map(|own| rng.choose_multiple(&own.wrong, self.mined));
        let mined = mined.map(|&at| &self.searched[at]);
        let negatives = examples.iter().flat_map(|example| &example.negatives).chain(mined);
        let texts = examples.iter().map(|example| &example.anchor).chain(&positives).chain(negatives);
        let (sequences, classes): (Vec<_>, Vec<_>) = texts.map(|text| (text.tokens.clone(), text.class)).unzip();
        let (anchors, temperature) = (examples.len(), self.temperature);
        Lesson::new(sequences, classes.len(), move |_, own| losses::contrast(own, anchors, &classes, temperature))
    }

    /// What a held-out text's nearest neighbour is sought among.
    fn neighbours(&self) -> Vec<&Text> {
        let own = self.split.held_out.iter().flat_map(|example| example.positives.iter().chain(&example.negatives));
        own.chain(&self.searched).collect()
    }
}

impl Objective for Contrasts<'_> {
    fn census(&self) -> &Census {
        &self.split.census
    }

    fn sequences(&self, example: usize) -> Vec<Sequence> {
        self.lesson_of(&[&self.split.training[example]], &[], &mut fastrand::Rng::with_seed(0)).sequences
    }

    fn lesson(&self, _: &mut Pupil, examples: &[usize], seed: u64) -> Result<Lesson<'_>> {
        let nearest = self.nearest.get().into_iter().flat_map(|nearest| examples.iter().map(|&at| &nearest[at]));
        let examples = Vec::from_iter(examples.iter().map(|&at| &self.split.training[at]));
        Ok(self.lesson_of(&examples, &Vec::from_iter(nearest), &mut fastrand::Rng::with_seed(seed)))
    }

    fn validate(&self, pupil: &mut Pupil, is_thorough: bool) -> Result<Validation> {
        let (held_out, mut rng, mut loss) = (Vec::from_iter(&self.split.held_out), fastrand::Rng::with_seed(0), 0.0);
        for batch in held_out.chunks(self.batch.max(2)) {
            loss += self.lesson_of(batch, &[], &mut rng).measure(&mut pupil.learner)? * batch.len() as f64
                / held_out.len() as f64;
        }
        if !is_thorough {
            return Ok(Validation::by_loss(loss, []));
        }
        let (queries, texts) = (Vec::from_iter(held_out.iter().map(|example| &example.anchor)), self.neighbours());
        let vectors = [unit_vectors(&mut pupil.learner, &queries)?, unit_vectors(&mut pupil.learner, &texts)?];
        let hits = search(self.resources.host, [&vectors[0], &vectors[1]], texts.len(), |query, cosines| {
            let nearest = (0..texts.len()).max_by(|&a, &b| cosines[a].total_cmp(&cosines[b]));
            f64::from(nearest.is_some_and(|at| texts[at].class == queries[query].class))
        });
        Ok(Validation::by_loss(
            loss,
            [Figure::mean("nearest_neighbour_accuracy", "Nearest-neighbour accuracy", Unit::Share, &hits)],
        ))
    }

    fn method(&self) -> Vec<String> {
        let (count, right) =
            (self.neighbours().len(), if self.members.is_some() { "has its label" } else { "is its positive" });
        vec![format!("A held-out text counts as right if the nearest of {count} texts, by cosine, {right}.")]
    }

    fn outputs(&self) -> Outputs {
        Outputs::Pooled
    }

    fn with_head(&self, model: Checkpoint, _: u64) -> Result<Checkpoint> {
        Ok(model.into_embedder(None)?)
    }

    fn begin(&self, pupil: &mut Pupil) -> Result<()> {
        if (self.mined == 0 && self.members.is_none()) || self.nearest.get().is_some() {
            return Ok(());
        }
        self.resources.progress.begin("Finding each text's neighbours", 2);
        let (anchors, count) =
            (Vec::from_iter(self.split.training.iter().map(|example| &example.anchor)), self.searched.len());
        let texts = unit_vectors(&mut pupil.learner, &Vec::from_iter(&self.searched))?;
        self.resources.progress.advance(1);
        let are_the_same = self.members.is_some() && count == anchors.len();
        let queries = if are_the_same { texts.clone() } else { unit_vectors(&mut pupil.learner, &anchors)? };
        let nearest = search(self.resources.host, [&queries, &texts], count, |query, cosines| {
            let nearest = |mut among: Vec<usize>, kept: usize| {
                if kept < among.len() {
                    among.select_nth_unstable_by(kept, |&a, &b| cosines[b].total_cmp(&cosines[a]));
                }
                among[..kept.min(among.len())].to_vec()
            };
            let others = (0..count).filter(|&at| self.searched[at].tokens.tokens != anchors[query].tokens.tokens);
            let (right, wrong) = others.partition(|&at| self.searched[at].class == anchors[query].class);
            Nearest {
                right: nearest(right, if self.members.is_some() { NEAREST_RIGHT } else { 0 }),
                wrong: nearest(wrong, NEAREST_WRONG * self.mined),
            }
        });
        self.nearest.get_or_init(|| nearest);
        self.resources.progress.end();
        Ok(())
    }

    fn work(&self, rows: f64, _: usize) -> Work {
        let rows = rows * (1.0 + self.mined as f64 / 2.0);
        Work { read: rows, learnt: rows }
    }

    fn describe_target(&self, _: usize) -> Option<String> {
        Some("The first is the anchor, the second its positive, and any others its negatives.".into())
    }
}
