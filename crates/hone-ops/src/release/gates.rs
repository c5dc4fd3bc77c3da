//! What a version must show beside the live one: before a promotion, and again and again on a server during a trial.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hone_engine::Engine;
use hone_eval::task::Task;
use hone_eval::{Bench, Data, Gate, Subject, Verdict, corpus};
use hone_io::{IoContext, Progress, WorkFolder};
use hone_models::{Checkpoint, Hub};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const USUAL_LOSS_RISE: f64 = 0.05;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gates {
    pub task: Option<PathBuf>,
    /// On the task's figures.
    pub require: Vec<String>,
    pub text: Option<PathBuf>,
    /// The share by which the bits per byte on the text may rise.
    pub max_loss_rise: Option<f64>,
}

#[derive(Clone, Copy)]
pub struct Judging<'a> {
    pub device: &'a Arc<dyn hone_graph::Device>,
    pub progress: &'a dyn Progress,
}

impl Gates {
    pub fn is_empty(&self) -> bool {
        self.task.is_none() && self.text.is_none()
    }

    /// With paths that hold from any folder, once all that they name can be read.
    pub(super) fn checked(self) -> Result<Self> {
        let absolute = |path: PathBuf| path.canonicalize().doing("open", &path);
        let this =
            Self { task: self.task.map(absolute).transpose()?, text: self.text.map(absolute).transpose()?, ..self };
        this.task()?.iter().try_for_each(|(task, gates)| task.check_gates(true, gates))?;
        Ok(this)
    }

    fn task(&self) -> Result<Option<(Task, Vec<Gate>)>> {
        let Some(path) = &self.task else { return Ok(None) };
        let mut task = Task::read(path)?;
        task.choose_prompts(&[])?;
        task.use_files(None, None)?;
        let gates = self.require.iter().map(|own| own.parse().map_err(Error::Request)).collect::<Result<_>>()?;
        Ok(Some((task, gates)))
    }

    /// `versions` are the live one and the candidate: each one's number, its model, and the engine that serves it.
    pub fn judge(
        &self,
        versions: [(u64, &Path, Option<Arc<Engine>>); 2],
        judging: Judging<'_>,
    ) -> Result<Vec<Verdict>> {
        let Judging { device, progress } = judging;
        let [live, candidate] = versions.map(|(number, path, engine)| {
            let mut subject = Subject::local(move || Checkpoint::open(path, &Hub::from_env(), progress))?;
            subject.name = format!("version {number}");
            Ok::<_, Error>(engine.into_iter().fold(subject, Subject::running_on))
        });
        let (subjects, scratch) = ([live?, candidate?], tempfile::tempdir().doing("write in", &std::env::temp_dir())?);
        let work = WorkFolder::open(&scratch.path().join("gates"), "")?;
        let engine = hone_engine::EngineOptions::default().chunked(None, &**device);
        let (bench, mut verdicts) = (Bench { device, engine, concurrency: None, work: &work, progress }, Vec::new());
        if let Some(path) = self.text.clone() {
            let most_rise = self.max_loss_rise.unwrap_or(USUAL_LOSS_RISE);
            verdicts.push(corpus::gate(&Data { path, ..Data::default() }, &subjects, most_rise, bench)?);
        }
        if let Some((task, gates)) = self.task()? {
            verdicts.extend(task.gate(&subjects, bench, &gates, 0)?.verdicts);
        }
        Ok(verdicts)
    }
}
