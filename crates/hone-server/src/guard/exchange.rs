//! One guarded request: input rails, retrieval, the model, and output rails.

use std::sync::Arc;
use std::time::Instant;

use hone_models::{Piece, ToolCall};
use hone_rag::{Answer, Citation, Grounder};
use hone_rails::{Action, Outflow, Script, Stage, Stop, Turn};
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::Guarding;
use super::outlet::Outlet;
use super::request::Request;
use super::upstream::Upstream;
use super::writer::{Local, Writer};
use crate::call::Call;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::generation::{Ending, Replies, Route};
use crate::models::{Backend, Served};

enum Halt {
    Stop(Stop),
    Error(ApiError),
}

impl From<Stop> for Halt {
    fn from(stop: Stop) -> Self {
        Self::Stop(stop)
    }
}

impl From<ApiError> for Halt {
    fn from(error: ApiError) -> Self {
        Self::Error(error)
    }
}

/// What is held of a reply.
#[derive(Default)]
struct Draft {
    thinking: String,
    answer: String,
    calls: Vec<ToolCall>,
}

struct Exchange<'a> {
    guard: &'a Guarding,
    call: &'a Arc<Call>,
    model: &'a Arc<Served>,
    runtime: Handle,
    request: Request,
    turn: Turn<'a>,
    outlet: Outlet,
    outflow: Outflow,
    script: Script,
    ending: Ending,
}

/// It gets a thread, since rails and stores wait. `start` gets its replies once the model has taken it, or an error.
pub(crate) fn begin(
    guard: Arc<Guarding>,
    (fields, route, is_streamed): (Fields, Route, bool),
    model: Arc<Served>,
    call: Arc<Call>,
    start: oneshot::Sender<Result<Replies>>,
) -> Result<()> {
    let (request, runtime) = (Request::read(fields, route, is_streamed, &model, &guard, &call)?, Handle::current());
    let outlet = Outlet::new(start, Replies::relayed(&call, &model));
    let work = move || {
        guard.with_turn(&call, Some(&model), |turn| {
            let (guard, call, model, (outflow, script, ending)) = (&*guard, &call, &model, Default::default());
            Exchange { guard, call, model, runtime, request, turn, outlet, outflow, script, ending }.conclude()
        })
    };
    std::thread::Builder::new().name("hone-guard".into()).spawn(work).map(drop).map_err(ApiError::overloaded)
}

impl Exchange<'_> {
    fn conclude(mut self) {
        match self.run() {
            Ok(()) => {}
            Err(Halt::Error(error)) => return self.outlet.hand_over(Err(error)),
            Err(Halt::Stop(Stop { stage, rail, action, message })) => {
                let gap = if self.outlet.has_answered { "\n\n" } else { "" };
                self.outlet.send(Piece::Answer(format!("{gap}{message}")));
                let extras = [("guardrails".to_owned(), json!({"stage": stage, "rail": rail, "action": action}))]
                    .into_iter()
                    .collect();
                let Ending { tokens, savings, .. } = self.ending;
                self.ending =
                    Ending { is_blocked: action != Action::Reply, extras, tokens, savings, ..Ending::default() };
            }
        }
        self.outlet.end(self.ending);
    }

    fn run(&mut self) -> Result<(), Halt> {
        let began = Instant::now();
        let admitted = self.request.admit(&mut self.turn);
        self.call.record().phases.extend(self.guard.has_rails.then(|| ("rails", began..Instant::now())));
        self.script = admitted?;
        if let Some(grounder) = &self.guard.grounder {
            self.retrieve(grounder)?;
            if self.turn.evidence.hits.is_empty() {
                self.abstain();
                return Ok(());
            }
        }
        self.request.instruct(&self.script.instructions);
        if self.request.is_direct {
            self.outlet.hand_over(self.submit());
            return Ok(());
        }
        let (mut draft, mut retries) = (self.draft()?, 0);
        while let Some(correction) = self.turn.correction(&draft.answer, retries).filter(|_| !draft.only_calls()) {
            self.request.correct(&draft.answer, &correction);
            (draft, retries) = (self.draft()?, retries + 1);
        }
        self.deliver(draft)
    }

    fn retrieve(&mut self, grounder: &Grounder) -> Result<(), Halt> {
        self.outlet.require_client()?;
        let request = &self.request;
        let search = || grounder.find(request.question(), &request.scope, request.passages).map(|own| own.hits);
        let hits = self.guard.retrieve(self.call, request.route.prompt_field(), search)?;
        self.turn.evidence.hits = self.turn.screen_passages(hits)?;
        self.request.ground(&self.turn.evidence);
        Ok(())
    }

    fn abstain(&mut self) {
        let Answer { answer, citations, sentences, .. } = Answer::abstention();
        self.outlet.send(Piece::Answer(answer));
        self.ending.extras.extend(grounds(true, json!(citations), json!(sentences)));
        (self.ending.was_cut_off, self.ending.stop_string) = (false, None);
    }

    /// Prompts are tokenized one at a time, as the memory plan has it.
    fn submit(&self) -> Result<Replies> {
        self.outlet.require_client()?;
        let (mut fields, route, model) = (self.request.fields(), self.request.route, Arc::clone(self.model));
        self.runtime.block_on(
            self.call.aside(move |call| {
                fields.submit_unguarded(route, model, call).inspect(|_| fields.log_rest("", &call.app))
            }),
        )
    }

    /// Asks the model. What may go before the reply's end goes now, and the rest is given back.
    fn draft(&mut self) -> Result<Draft, Halt> {
        let mut writer: Box<dyn Writer> = match &self.model.backend {
            Backend::Remote(remote) => {
                self.outlet.require_client()?;
                Box::new(Upstream::ask(remote, self.request.fields(), self.request.route, self.model, self.call)?)
            }
            _ => Box::new(Local(self.submit()?, self.runtime.clone())),
        };
        self.outlet.open();
        let (draft, earlier) = (self.follow(&mut *writer), self.ending.tokens);
        self.ending = writer.ending();
        self.ending.tokens.iter_mut().zip(earlier).for_each(|(count, earlier)| *count += earlier);
        draft
    }

    fn follow(&mut self, writer: &mut dyn Writer) -> Result<Draft, Halt> {
        let (rails, mut draft) = (&self.guard.rails, Draft::default());
        let flows = self.request.is_streamed && self.guard.grounder.is_none() && rails.schema().is_none();
        while let Some(pieces) = writer.next(&self.outlet.relay)? {
            self.outlet.require_client()?;
            for piece in pieces {
                match piece {
                    Piece::Thinking(_) if flows && !rails.checks(Stage::Output) => self.outlet.send(piece),
                    Piece::Thinking(text) => draft.thinking += &text,
                    Piece::Answer(text) if flows => {
                        let going = self.outflow.push(&text, &self.turn)?;
                        if !going.is_empty() {
                            let thinking = self.screened(std::mem::take(&mut draft.thinking))?;
                            self.say(thinking, &going);
                        }
                    }
                    Piece::Answer(text) => draft.answer += &text,
                    Piece::Call(call) => draft.calls.push(call),
                }
            }
        }
        Ok(draft)
    }

    fn screened(&self, thinking: String) -> Result<String, Stop> {
        let mut value = Value::from(thinking);
        self.turn.screen(Stage::Output, &mut value)?;
        Ok(value.as_str().unwrap_or_default().to_owned())
    }

    fn say(&mut self, thinking: String, text: &str) {
        self.outlet.send(Piece::Thinking(thinking));
        self.outlet.send(Piece::Answer(std::mem::take(&mut self.script.before) + text));
    }

    /// None of what is held goes unless all of it may.
    fn deliver(&mut self, mut draft: Draft) -> Result<(), Halt> {
        let is_answer = !draft.only_calls();
        let cited =
            self.guard.grounder.as_ref().filter(|_| is_answer).map(|own| own.cite(&draft.answer, &self.turn.evidence));
        let cited = cited.transpose().map_err(ApiError::internal)?;
        if cited.as_ref().is_some_and(|own| own.abstained) {
            self.abstain();
            return Ok(());
        }
        if is_answer {
            self.turn.judge_answer(&draft.answer)?;
        }
        if let Some(Answer { answer, citations, sentences, .. }) = cited {
            let (citations, mut sentences) = (citations.iter().map(|own| self.quote(own)), json!(sentences));
            let citations = citations.collect::<Result<_, _>>()?;
            self.turn.screen_quotes(Stage::Output, &mut sentences)?;
            self.ending.extras.extend(grounds(false, citations, sentences));
            if !self.request.is_constrained {
                draft.answer = answer;
            }
        }
        let (rest, thinking) = (self.outflow.finish(&draft.answer, &self.turn)?, self.screened(draft.thinking)?);
        for call in &mut draft.calls {
            let mut value = json!([call.name, call.arguments]);
            self.turn.screen(Stage::Output, &mut value)?;
            (call.name, call.arguments) = serde_json::from_value(value).map_err(ApiError::internal)?;
        }
        self.say(thinking, &(rest + &self.script.after));
        draft.calls.into_iter().for_each(|call| self.outlet.send(Piece::Call(call)));
        Ok(())
    }

    /// A passage that may not be shown does not take the answer with it.
    fn quote(&self, citation: &Citation) -> Result<Value, Stop> {
        let mut shown = json!(citation);
        match self.turn.screen_quotes(Stage::Output, &mut shown) {
            Err(stop) if stop.action == Action::Fail => Err(stop),
            Err(_) => Ok(json!({"number": citation.number, "cited": citation.cited, "withheld": true})),
            Ok(()) => Ok(shown),
        }
    }
}

impl Draft {
    fn only_calls(&self) -> bool {
        !self.calls.is_empty() && self.answer.trim().is_empty()
    }
}

fn grounds(abstained: bool, citations: Value, sentences: Value) -> [(String, Value); 3] {
    [("abstained".into(), abstained.into()), ("citations".into(), citations), ("sentences".into(), sentences)]
}
