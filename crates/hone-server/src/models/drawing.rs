//! Models that draw. Requests take turns with them.

use std::sync::{Arc, Weak};
use std::time::Instant;

use axum::http::StatusCode;
use hone_graph::Device;
use hone_media::drawing::{Marking, Order, Painter, Wishes};
use hone_media::images::Picture;
use hone_models::diffusion::Pipeline;
use hone_ops::{BatchPolicy, Batcher, Config, Statistics, Work};
use hone_rails::{Action, Stop, Turn};
use serde_json::Value;

use super::Served;
use super::sources::Failure;
use crate::call::Call;
use crate::error::{ApiError, Result};

/// A model has room for images half as large again as its own, or else for as large ones as this allows.
const LEAST_WORKING_BYTES: u64 = 600_000_000;

struct Drawing {
    order: Arc<Order>,
    seed: u64,
    count: usize,
    /// It is gone once the client has left.
    wanted: Weak<()>,
}

impl Work for Drawing {
    type Output = Vec<Picture>;
}

pub(crate) struct Artist {
    pub pipeline: Arc<Pipeline>,
    marking: Marking,
    device: Arc<dyn Device>,
    working_bytes: u64,
    batcher: Batcher<Drawing>,
}

pub(crate) struct Commission {
    pub wishes: Wishes,
    pub count: usize,
    /// Of the first image.
    pub seed: u64,
}

fn refusal(Stop { stage, rail, action, message }: Stop) -> ApiError {
    let message = format!("{message} (the {} rail `{rail}`)", stage.name());
    match action {
        Action::Fail => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message).with_code("rail_failed"),
        _ => ApiError::invalid("prompt", message).with_code("content_policy_violation"),
    }
}

fn with_rails<T>(call: &Call, work: impl FnOnce(Turn<'_>) -> Result<T, Stop>) -> Result<T> {
    let (guard, began) = (call.app.guard()?, Instant::now());
    let asked = guard.rails.needs_main_model().then(|| call.app.models.choose("", Served::generates).ok()).flatten();
    let outcome = guard.with_turn(call, asked.as_deref(), work);
    call.record().phases.extend(guard.has_rails.then(|| ("rails", began..Instant::now())));
    outcome.map_err(refusal)
}

impl Artist {
    /// What one instance takes for its weights, and to work in.
    pub(super) fn bytes(pipeline: &Pipeline, device: &dyn Device) -> hone_media::Result<[u64; 2]> {
        let [weights, working] = Painter::bytes(pipeline, pipeline.sides().map(|side| side + side / 2), false, device)?;
        Ok([weights, working.max(LEAST_WORKING_BYTES)])
    }

    pub(super) fn load(
        pipeline: Arc<Pipeline>,
        marking: Marking,
        config: &Config,
        device: &Arc<dyn Device>,
        statistics: Arc<Statistics>,
    ) -> Result<Self, Failure> {
        config.refuse(&super::speech::NOT_FOR_MEDIA, "a model that draws")?;
        let instance = |mut painter: Painter| {
            move |batch: &[Drawing]| {
                let mut draw = |Drawing { order, seed, count, wanted }: &Drawing| {
                    let runs = painter.runs(order, *count).take_while(|_| wanted.strong_count() > 0);
                    let all =
                        runs.map(|numbers| painter.paint(order, *seed, numbers, &mut || wanted.strong_count() > 0));
                    all.collect::<hone_media::Result<Vec<_>>>().map(|own| own.concat()).map_err(super::speech::failed)
                };
                batch.iter().map(&mut draw).collect()
            }
        };
        let painters =
            (0..config.instances()).map(|_| Painter::load(Arc::clone(&pipeline), false, device).map(instance));
        let batcher = Batcher::start(BatchPolicy::eager(1), statistics, painters.collect::<Result<_, _>>()?)?;
        Ok(Self {
            working_bytes: Self::bytes(&pipeline, &**device)?[1],
            pipeline,
            marking,
            device: Arc::clone(device),
            batcher,
        })
    }

    pub(super) fn activity(&self) -> (usize, usize) {
        self.batcher.activity()
    }

    fn order(&self, wishes: Wishes) -> Result<Order> {
        let order = Order::new(&self.pipeline, wishes).map_err(ApiError::bad_request)?;
        let [height, width] = self.pipeline.sides();
        match Painter::bytes(&self.pipeline, order.sides, false, &*self.device).map_err(ApiError::internal)? {
            [_, working] if working <= self.working_bytes => Ok(order),
            _ => Err(ApiError::invalid(
                "size",
                format!("this server has no room for images of that size; the model's own is {width}x{height}"),
            )),
        }
    }

    /// Each image's PNG file and settings. If a rail objects to the prompt or to any image, there are none.
    pub(crate) async fn draw(
        call: &Arc<Call>,
        model: Arc<Served>,
        Commission { wishes, count, seed }: Commission,
    ) -> Result<Vec<(Vec<u8>, Value)>> {
        let (began, own, wanted) = (Instant::now(), Arc::clone(&model), Arc::new(()));
        let ordered = call.on_thread(move |call, _| {
            // Rails should not have to read what the model could not.
            let mut order = own.artist()?.order(wishes.clone())?;
            let admit = |prompt| with_rails(call, |mut turn| turn.admit_prompt(prompt));
            let prompt = wishes.prompt.as_deref().map(admit).transpose()?;
            if prompt != wishes.prompt {
                order = own.artist()?.order(Wishes { prompt: prompt.clone(), ..wishes })?;
            }
            Ok((prompt.unwrap_or_default(), Arc::new(order)))
        });
        let (prompt, order) = ordered.await?;
        let drawing = Drawing { order: Arc::clone(&order), seed, count, wanted: Arc::downgrade(&wanted) };
        let done = model.artist()?.batcher.run(vec![drawing]).await?.swap_remove(0);
        call.on_thread(move |call, _| {
            with_rails(call, |turn| done.output.iter().try_for_each(|picture| turn.screen_image(picture, &prompt)))?;
            let (artist, mut files) = (model.artist()?, Vec::new());
            for (number, picture) in done.output.iter().enumerate() {
                let mut settings = order.settings(seed.wrapping_add(number as u64), number);
                settings["model"] = model.name.clone().into();
                files.push((
                    artist
                        .marking
                        .file(picture, artist.pipeline.is_grey(), &mut settings)
                        .map_err(ApiError::internal)?,
                    settings,
                ));
            }
            model.note_result(call, began, count, done.timing);
            Ok(files)
        })
        .await
    }
}
