//! `/v1/embeddings`, `/v1/rerank` and `/classify`.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use base64::prelude::{BASE64_STANDARD, Engine};
use hone_engine::{TextReader, cosine, entities};
use hone_models::{Marked, Task};
use serde_json::{Value, json};

use crate::call::{Call, Caller};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::generation::{one_or_many, token_ids};
use crate::models::{Reader, Served};
use crate::{new_id, unix_time};

const CLASSIFIERS: [Task; 2] = [Task::ClassifyText, Task::ClassifyTokens];
const DOCUMENT_ROLES: [&str; 3] = ["document", "passage", "corpus"];

/// Texts that are ready for a model.
struct Reading {
    model: Arc<Served>,
    texts: Vec<Marked>,
}

impl Reading {
    fn reader(&self) -> &Reader {
        self.model.reader(&[Task::Embed, Task::ClassifyText, Task::ClassifyTokens]).expect("it tokenized the texts")
    }

    async fn results(&self, call: &Call) -> Result<Vec<Vec<f32>>> {
        self.reader().read(&self.model, call, &self.texts).await
    }

    fn usage(&self) -> Value {
        let tokens: usize = self.texts.iter().map(|text| text.ids.len()).sum();
        json!({"prompt_tokens": tokens, "total_tokens": tokens})
    }

    fn list(&self, prefix: &str, data: Vec<Value>) -> Value {
        json!({"id": new_id(prefix), "object": "list", "created": unix_time(), "model": self.model.name, "data": data, "usage": self.usage()})
    }
}

/// How a request wants its texts tokenized.
struct Tokenizing {
    reader: TextReader,
    truncates: bool,
    field: &'static str,
}

impl Tokenizing {
    fn new(fields: &mut Fields, reader: &Reader, field: &'static str) -> Result<Self> {
        fields.refuse(&[
            ("add_special_tokens", &["true"]),
            ("priority", &["0"]),
            ("messages", &[]),
            ("max_tokens_per_doc", &[]),
        ])?;
        let (mut reader, name) = (reader.texts.clone(), "truncate_prompt_tokens");
        let most = fields.take::<i64>(name, "a whole number")?;
        match most.filter(|&most| most != -1) {
            Some(most) if (4..=reader.most_tokens as i64).contains(&most) => reader.most_tokens = most as usize,
            Some(_) => {
                return Err(ApiError::invalid(name, format!("{name} must be -1, or from 4 to {}", reader.most_tokens)));
            }
            None => {}
        }
        let truncates = match fields.text("truncate")?.as_deref() {
            None | Some("NONE") => most.is_some(),
            Some("END") => true,
            Some(_) => return Err(ApiError::invalid("truncate", "truncate must be NONE or END")),
        };
        Ok(Self { reader, truncates, field })
    }

    fn text(&self, text: &str, second: Option<&str>) -> Result<Marked> {
        self.reader.tokenize(text, second, self.truncates).map_err(|error| ApiError::from_engine(error, self.field))
    }

    fn ids(&self, list: Value) -> Result<Marked> {
        let mut ids = token_ids(list, self.field)?;
        ids.truncate(if self.truncates { self.reader.most_tokens } else { usize::MAX });
        self.reader.take_ids(ids).map_err(|error| ApiError::from_engine(error, self.field))
    }
}

/// A request counts once, however many texts it has.
fn note_first(call: &Call, model: &Served, texts: &Value) {
    call.note_input(&model.name, texts.get(0).unwrap_or(texts).as_str().unwrap_or_default());
}

pub(crate) async fn embeddings(call: Caller, body: Body) -> Result<Json<Value>> {
    let read = call.with_fields(body, "input", |call, fields| {
        let model = fields.model(call, |model| model.reader(&[Task::Embed]).is_some())?;
        let reader = model.reader(&[Task::Embed]).ok_or_else(|| model.cannot("embed"))?;
        note_first(call, &model, fields.get("input"));
        fields.refuse(&[
            ("embed_dtype", &["\"float32\""]),
            ("endianness", &["\"native\"", "\"little\""]),
            ("use_activation", if reader.embedding.normalizes { &["true"] } else { &["false"] }),
            ("normalize", if reader.embedding.normalizes { &["true"] } else { &["false"] }),
        ])?;
        let is_base64 = match fields.text("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(ApiError::invalid("encoding_format", "encoding_format must be float or base64")),
        };
        if fields.take::<usize>("dimensions", "a whole number")?.is_some_and(|asked| asked != reader.width) {
            return Err(ApiError::invalid(
                "dimensions",
                format!("dimensions must be {}, which is the model's own", reader.width),
            ));
        }
        let prompt = reader.embedding.prompt_for(match fields.text("input_type")?.as_deref() {
            None => &[],
            Some("query") => &["query"],
            Some("passage" | "document") => &DOCUMENT_ROLES,
            Some(_) => return Err(ApiError::invalid("input_type", "input_type must be query or passage")),
        });
        let (tokenizing, inputs) =
            (Tokenizing::new(fields, reader, "input")?, one_or_many(fields.require("input", "")?));
        Reader::check_count(inputs.len(), "input")?;
        let tokenize = |input| match input {
            Value::String(text) => tokenizing.text(&format!("{prompt}{text}"), None),
            ids => tokenizing.ids(ids),
        };
        let texts = inputs.into_iter().map(tokenize).collect::<Result<_>>()?;
        Ok((Reading { model, texts }, is_base64))
    });
    let (reading, is_base64) = read.await?;
    let entry = |(index, vector): (usize, Vec<f32>)| {
        let bytes = || vector.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
        let embedding = if is_base64 { BASE64_STANDARD.encode(bytes()).into() } else { json!(vector) };
        json!({"object": "embedding", "index": index, "embedding": embedding})
    };
    Ok(Json(reading.list("embd-", reading.results(&call).await?.into_iter().enumerate().map(entry).collect())))
}

fn reranker(model: &Served) -> Option<&Reader> {
    model.reader(&[Task::ClassifyText]).filter(|reader| reader.width == 1)
}

/// A cross-encoder scores each pair; an embedder ranks by cosine.
pub(crate) async fn rerank(call: Caller, body: Body) -> Result<Json<Value>> {
    let read = call.with_fields(body, "documents", |call, fields| {
        let model = fields.model(call, |model| reranker(model).is_some())?;
        let reader = reranker(&model).or(model.reader(&[Task::Embed])).ok_or_else(|| model.cannot("rerank"))?;
        note_first(call, &model, fields.get("query"));
        let (query, documents): (String, Vec<Value>) =
            (fields.require("query", "a string")?, fields.require("documents", "a list")?);
        let documents =
            documents.iter().map(|document| document.get("text").unwrap_or(document).as_str().map(str::to_owned));
        let documents: Vec<_> = documents
            .collect::<Option<_>>()
            .ok_or_else(|| ApiError::invalid("documents", "documents must be texts"))?;
        Reader::check_count(documents.len(), "documents")?;
        fields.refuse(&[("use_activation", &["true"]), ("activation", &["true"])])?;
        let tokenizing = Tokenizing::new(fields, reader, "documents")?;
        let alone = |roles: &[&str], text: &str| {
            tokenizing.text(&format!("{}{text}", reader.embedding.prompt_for(roles)), None)
        };
        let texts = match reader.task {
            Task::Embed => documents
                .iter()
                .map(|text| alone(&DOCUMENT_ROLES, text))
                .chain([alone(&["query"], &query)])
                .collect::<Result<_>>(),
            _ => documents.iter().map(|text| tokenizing.text(&query, Some(text))).collect(),
        }?;
        let most = fields.take("top_n", "a whole number")?.filter(|&most| most > 0).unwrap_or(usize::MAX);
        Ok((Reading { model, texts }, documents, most, fields.flag("return_documents")?.unwrap_or(true)))
    });
    let (reading, documents, most, has_documents) = read.await?;
    let (results, reader) = (reading.results(&call).await?, reading.reader());
    let score = |index: usize| match reader.task {
        Task::Embed => cosine(&results[documents.len()], &results[index]),
        _ => reader.labels.scores(&results[index])[0],
    };
    // A sigmoid rounds the best to the same score, which their logits still tell apart.
    let mut ranked: Vec<_> = (0..documents.len()).map(|index| (index, score(index))).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1).then(results[b.0][0].total_cmp(&results[a.0][0])));
    let entry = |(index, score): (usize, f32)| json!({"index": index, "document": has_documents.then(|| json!({"text": documents[index]})), "relevance_score": score});
    let results: Value = ranked.into_iter().take(most).map(entry).collect();
    Ok(Json(
        json!({"id": new_id("rerank-"), "model": reading.model.name, "usage": reading.usage(), "results": results}),
    ))
}

pub(crate) async fn classify(call: Caller, body: Body) -> Result<Json<Value>> {
    let read = call.with_fields(body, "input", |call, fields| {
        let model = fields.model(call, |model| model.reader(&CLASSIFIERS).is_some())?;
        let reader = model.reader(&CLASSIFIERS).ok_or_else(|| model.cannot("classify"))?;
        note_first(call, &model, fields.get("input"));
        let (tokenizing, inputs) = (Tokenizing::new(fields, reader, "input")?, fields.texts("input")?);
        Reader::check_count(inputs.len(), "input")?;
        let texts = inputs.iter().map(|text| tokenizing.text(text, None)).collect::<Result<_>>()?;
        let is_scored = reader.task == Task::ClassifyTokens
            || fields.flag("use_activation")?.or(fields.flag("activation")?).unwrap_or(true);
        Ok((Reading { model, texts }, inputs, is_scored))
    });
    let (reading, inputs, is_scored) = read.await?;
    let Reader { task, labels, .. } = reading.reader();
    let entry = |(index, logits): (usize, Vec<f32>)| match task {
        Task::ClassifyTokens => {
            let found = entities(&reading.texts[index], &logits, labels);
            json!({"index": index, "entities": found.iter().map(|entity| entity.to_json(&inputs[index])).collect::<Value>()})
        }
        _ => {
            let probs = if is_scored { labels.scores(&logits) } else { logits.clone() };
            json!({"index": index, "label": labels.best(&logits).0, "probs": probs, "num_classes": logits.len()})
        }
    };
    Ok(Json(reading.list("classify-", reading.results(&call).await?.into_iter().enumerate().map(entry).collect())))
}
