//! The gRPC service.

mod tensors;

use std::sync::Arc;

use axum::body::Body;
use axum::response::{IntoResponse, Response as HttpResponse};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use hone_ops::proto::grpc_inference_service_server::{GrpcInferenceService, GrpcInferenceServiceServer};
use hone_ops::proto::{
    self, ModelInferRequest, ModelInferResponse, ModelName, ModelStreamInferResponse, Nothing, RepositoryChange,
    Verdict,
};
use tokio::sync::mpsc;
use tonic::{Request, Response, Status, Streaming};
use tower::ServiceExt;

use super::control::{self, Change};
use crate::app::Phase;
use crate::call::{Call, Caller, Head};
use crate::error::{ApiError, Result};
use crate::routes::Kind;

pub(crate) const PREFIX: &str = "/inference.GRPCInferenceService/";
const STREAM: &str = "ModelStreamInfer";
/// A stream is not work itself: each of its messages is.
const METHODS: [(&str, Kind); 12] = [
    ("ServerLive", Kind::Public),
    ("ServerReady", Kind::Public),
    ("ServerMetadata", Kind::Lookup),
    ("ModelReady", Kind::Lookup),
    ("ModelMetadata", Kind::Lookup),
    ("ModelConfig", Kind::Lookup),
    ("ModelStatistics", Kind::Lookup),
    ("RepositoryIndex", Kind::Lookup),
    (STREAM, Kind::Lookup),
    ("ModelInfer", Kind::Work),
    ("RepositoryModelLoad", Kind::Work),
    ("RepositoryModelUnload", Kind::Work),
];

pub(crate) fn classify(method: &str) -> (&'static str, Kind) {
    METHODS.into_iter().find(|(name, _)| *name == method).unwrap_or(("other", Kind::Lookup))
}

pub(crate) async fn serve(call: Caller, request: axum::extract::Request) -> Result<HttpResponse> {
    let (head, mut body) = request.into_parts();
    let mut _share = None;
    // These come within the same limits of time and memory as any other body. Health checks need no budget.
    if !head.uri.path().ends_with(STREAM) && call.app.is_ready() {
        let mut held = call.app.bodies().read(body).await?;
        (body, _share) = (Body::from(std::mem::take(&mut held.bytes)), Some(held.into_share()));
    }
    let service = GrpcInferenceServiceServer::new(Service(Arc::clone(&call)))
        .max_decoding_message_size(call.app.options.max_body_bytes);
    Ok(service.oneshot(axum::extract::Request::from_parts(head, body)).await.into_response())
}

struct Service(Arc<Call>);

type Answer<T> = Result<Response<T>, Status>;

impl Service {
    fn answer<T>(&self, outcome: Result<T>) -> Answer<T> {
        outcome.map(Response::new).inspect_err(|error| self.0.note_error(error)).map_err(|error| error.to_status())
    }

    async fn change(&self, change: Change, request: RepositoryChange) -> Answer<Nothing> {
        self.answer(check_repository(&request.repository_name))?;
        let parameters = tensors::repository_parameters(request.parameters);
        self.answer(control::change(&self.0, change, request.model_name, parameters).await.map(|()| Nothing {}))
    }
}

fn check_repository(name: &str) -> Result<()> {
    if name.is_empty() { Ok(()) } else { Err(ApiError::unsupported("repository_name")) }
}

#[tonic::async_trait]
impl GrpcInferenceService for Service {
    async fn server_live(&self, _: Request<Nothing>) -> Answer<Verdict> {
        self.answer(Ok(Verdict { holds: !self.0.app.models.is_device_lost() }))
    }

    async fn server_ready(&self, _: Request<Nothing>) -> Answer<Verdict> {
        self.answer(Ok(Verdict { holds: self.0.app.is_ready() && !self.0.app.models.is_device_lost() }))
    }

    async fn server_metadata(&self, _: Request<Nothing>) -> Answer<proto::ServerMetadata> {
        self.answer(Ok(control::server()))
    }

    async fn model_ready(&self, request: Request<ModelName>) -> Answer<Verdict> {
        let ModelName { name, version } = request.get_ref();
        self.answer(Ok(Verdict { holds: self.0.app.models.find_ready(name, version).is_ok() }))
    }

    async fn model_metadata(&self, request: Request<ModelName>) -> Answer<proto::ModelMetadata> {
        self.answer(control::metadata(&self.0.app, &request.get_ref().name, &request.get_ref().version))
    }

    async fn model_config(&self, request: Request<ModelName>) -> Answer<proto::ModelConfigResponse> {
        let model = self.0.app.models.find(&request.get_ref().name, &request.get_ref().version);
        self.answer(model.map(|model| proto::ModelConfigResponse { config: Some(model.config.clone()) }))
    }

    async fn model_statistics(&self, request: Request<ModelName>) -> Answer<proto::ModelStatisticsResponse> {
        self.answer(control::statistics(&self.0.app, &request.get_ref().name, &request.get_ref().version))
    }

    async fn model_infer(&self, request: Request<ModelInferRequest>) -> Answer<ModelInferResponse> {
        let answered = async {
            let (inference, head) = tensors::read(request.into_inner(), &self.0, None)?;
            Ok(tensors::write(head, inference.answer(&self.0).await?, None))
        };
        self.answer(answered.await)
    }

    type ModelStreamInferStream = BoxStream<'static, Result<ModelStreamInferResponse, Status>>;

    async fn model_stream_infer(
        &self,
        request: Request<Streaming<ModelInferRequest>>,
    ) -> Answer<Self::ModelStreamInferStream> {
        let (sender, mut answers) = mpsc::channel(16);
        tokio::spawn(take_requests(Arc::clone(&self.0), request.into_inner(), sender));
        self.answer(Ok(stream::poll_fn(move |context| answers.poll_recv(context)).boxed()))
    }

    async fn repository_index(
        &self,
        request: Request<proto::RepositoryIndexRequest>,
    ) -> Answer<proto::RepositoryIndexResponse> {
        let index = check_repository(&request.get_ref().repository_name)
            .and_then(|()| self.0.app.models.index(request.get_ref().ready));
        self.answer(index.map(|models| proto::RepositoryIndexResponse { models }))
    }

    async fn repository_model_load(&self, request: Request<RepositoryChange>) -> Answer<Nothing> {
        self.change(Change::Load, request.into_inner()).await
    }

    async fn repository_model_unload(&self, request: Request<RepositoryChange>) -> Answer<Nothing> {
        self.change(Change::Unload, request.into_inner()).await
    }
}

type Sender = mpsc::Sender<Result<ModelStreamInferResponse, Status>>;

/// Requests run side by side. Each takes its place in its sequence before the next is read.
async fn take_requests(stream: Arc<Call>, mut requests: Streaming<ModelInferRequest>, sender: Sender) {
    for number in 0u64.. {
        let request = tokio::select! {
            request = requests.message() => request,
            () = sender.closed() => return,
            () = stream.app.reaches(Phase::Draining) => return,
        };
        let request = match request {
            Ok(Some(request)) => request,
            Ok(None) => return,
            Err(status) => return drop(sender.send(Err(status)).await),
        };
        let head = Head { id: format!("{}-{number}", stream.head.id), is_routine: false, ..stream.head.clone() };
        let (call, sender) = (Call::new(Arc::clone(&stream.app), head), sender.clone());
        let has_place =
            call.admit().and_then(|()| call.app.bodies().take(request.raw_input_contents.iter().map(Vec::len).sum()));
        let is_refused = has_place.is_err();
        let mut work = async move {
            tokio::select! {
                () = answer_in_stream(&call, request, has_place, &sender) => call.record().status = Some(200),
                () = sender.closed() => {}
            }
        }
        .boxed();
        // A client that does not read its refusals must not make them pile up.
        if is_refused {
            work.await;
        } else if (&mut work).now_or_never().is_none() {
            tokio::spawn(work);
        }
    }
}

async fn answer_in_stream<T>(call: &Arc<Call>, request: ModelInferRequest, has_place: Result<T>, sender: &Sender) {
    let named =
        ModelInferResponse { id: request.id.clone(), model_name: request.model_name.clone(), ..Default::default() };
    let answered = async {
        let (_share, (inference, head)) = (has_place?, tensors::read(request, call, Some(false))?);
        let mut answers = inference.start(call).await?;
        while let Some((outputs, is_last)) = answers.next().await.transpose()? {
            let infer_response = Some(tensors::write(head.clone(), outputs, Some(is_last)));
            sender.send(Ok(ModelStreamInferResponse { error_message: String::new(), infer_response })).await.ok();
        }
        Ok::<_, ApiError>(())
    };
    if let Err(error) = answered.await {
        call.note_error(&error);
        let infer_response = Some(tensors::write(named, Vec::new(), Some(true)));
        sender.send(Ok(ModelStreamInferResponse { error_message: error.message, infer_response })).await.ok();
    }
}
