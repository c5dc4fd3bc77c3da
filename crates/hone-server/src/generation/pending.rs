//! The one way from a route to a model that generates, so that none goes around the guard.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::{Replies, Route};
use crate::call::Call;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::models::{Backend, Served};

/// Dropping it cancels the request.
pub(crate) struct Pending(oneshot::Receiver<Result<Replies>>);

impl Pending {
    /// Once its model has taken it, or a rail has answered it.
    pub(crate) async fn replies(self) -> Result<Replies> {
        self.0.await.map_err(|_| ApiError::internal("guarding the request panicked, which is a bug in hone"))?
    }
}

impl Fields {
    pub(crate) fn submit(
        &mut self,
        route: Route,
        model: Arc<Served>,
        is_streamed: bool,
        call: &Arc<Call>,
    ) -> Result<Pending> {
        let ((start, started), guard) = (oneshot::channel(), call.app.guard()?);
        if guard.grounder.is_none() && self.take::<serde_json::Value>("retrieval", "")?.is_some() {
            return Err(ApiError::invalid("retrieval", "retrieval needs a server that was started with --index"));
        }
        match &model.backend {
            Backend::Generator(..) if guard.is_idle() => {
                drop(start.send(Ok(self.submit_unguarded(route, model, call)?)))
            }
            _ if !model.generates() => return Err(model.cannot("generate text")),
            _ => {
                crate::guard::begin(guard, (std::mem::take(self), route, is_streamed), model, Arc::clone(call), start)?
            }
        }
        Ok(Pending(started))
    }

    /// For the guard alone.
    pub(crate) fn submit_unguarded(&mut self, route: Route, model: Arc<Served>, call: &Arc<Call>) -> Result<Replies> {
        self.copy_to_shadow(route, call);
        self.submit_alone(route, model, call)
    }

    /// For a shadow, whose request has passed the rails and whose reply goes to nobody.
    pub(crate) fn submit_alone(&mut self, route: Route, model: Arc<Served>, call: &Arc<Call>) -> Result<Replies> {
        self.order(route, model, call)?.submit(call)
    }
}
