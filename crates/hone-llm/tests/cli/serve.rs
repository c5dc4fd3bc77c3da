use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Stdio};

use serde_json::{Value, json};

use crate::Scratch;

pub struct Server {
    child: Child,
    url: String,
    /// What it printed before it began to serve.
    opening: String,
    log: std::io::Lines<BufReader<ChildStderr>>,
}

impl Server {
    pub fn start(scratch: &Scratch, arguments: &str) -> Self {
        let mut child = scratch.command(arguments).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        let mut opening = String::new();
        let mut lines = log.by_ref().map(Result::unwrap).inspect(|line| opening += line);
        let line = lines.find(|line| line.starts_with("Serving")).unwrap();
        Self { child, url: line.split(' ').nth(3).unwrap().replace("/v1", ""), opening, log }
    }

    pub fn send(&self, route: &str, body: Option<&str>) -> (u16, String) {
        let agent: ureq::Agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        let url = format!("{}{route}", self.url);
        let mut response = body.map_or_else(|| agent.get(&url).call(), |body| agent.post(&url).send(body)).unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    pub fn post(&self, route: &str, body: &Value) -> Value {
        let (status, text) = self.send(route, Some(&body.to_string()));
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

#[test]
fn optimize_goes_on_to_serve_and_a_port_in_use_is_refused_first() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "optimize model --method rtn --held-out text.txt --serve --port 0");
    assert_eq!(server.send("/health", None).0, 200);
    assert!(
        server.url.starts_with("http://127.0.0.1:") && server.send("/v1/models", None).1.contains("model-iq4_nl-rtn")
    );
    assert_eq!(server.post("/v1/completions", &json!({"model": "model", "prompt": "a"}))["model"], "model-iq4_nl-rtn");
    let port = server.url.rsplit(':').next().unwrap();
    scratch.assert_refused(&format!("serve model --port {port}"), 1, "already in use");
    scratch.assert_refused(&format!("optimize model -o new.gguf --serve --port {port}"), 1, "already in use");
}

#[test]
fn options_that_cannot_work_are_refused() {
    let scratch = Scratch::new();
    hone_testkit::TinyModel::named("bert").write(&scratch.path(""), "bert");
    for (arguments, code, cause) in [
        ("serve model --host 0.0.0.0", 2, "needs --api-key"),
        ("serve model bert --served-model-name one", 2, "a name for each"),
        ("serve model --allow-origin example.com", 2, "a scheme and a host"),
        ("serve model model", 1, "two models are called model"),
        ("serve bert --kv-type q8", 1, "--kv-type does nothing"),
        ("serve model --chat-template missing.jinja", 1, "missing.jinja"),
        ("serve model --chat-template {{nothing}}", 1, "leaves the messages out"),
        ("serve --repository missing", 1, "missing"),
        ("serve --repository .", 1, "cannot load bert: it has no version"),
        ("serve model bert --max-memory 40MB", 1, "--max-memory"),
        ("serve model --otlp-traces-endpoint localhost", 1, "must start with"),
    ] {
        scratch.assert_refused(&format!("{arguments} --port 0"), code, cause);
    }
    scratch.assert_refused("bench model --sweep", 2, "--url");
    scratch.assert_refused("bench --url localhost:1 --repeats 2", 2, "cannot be used with");
}

#[test]
fn a_stream_equals_the_whole_reply_even_when_tokens_split_characters() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "serve model --port 0");
    for seed in -3..10 {
        let mut body = json!({"prompt": [[5, 6]], "max_tokens": 100, "temperature": 3, "top_k": 250, "seed": seed});
        body["stop"] = json!(["e", "a stop string that never comes"]);
        let whole = server.post("/v1/completions", &body);
        body["stream"] = json!(true);
        let events = server.send("/v1/completions", Some(&body.to_string())).1;
        let events = events.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        let chunks: Vec<Value> = events.map(|event| serde_json::from_str(&event["data: ".len()..]).unwrap()).collect();
        let text: String = chunks.iter().map(|chunk| chunk["choices"][0]["text"].as_str().unwrap()).collect();
        assert!(whole["choices"][0]["text"] == text && !text.contains('e'));
        assert_eq!(whole["choices"][0]["finish_reason"], chunks.last().unwrap()["choices"][0]["finish_reason"]);
        assert!(chunks.iter().all(|chunk| chunk.get("usage").is_none()));
    }
}

#[test]
fn sampling_fields_take_effect_and_unknown_ones_are_logged() {
    let scratch = Scratch::new();
    let mut server = Server::start(&scratch, "serve model --port 0");
    let reply = |mut body: Value| {
        body["messages"] = json!([{"role": "user", "content": [{"type": "text", "text": "hello"}]}]);
        body["max_tokens"] = json!(30);
        server.post("/v1/chat/completions", &body)["choices"][0]["message"]["content"].clone()
    };
    let greedy = reply(json!({"temperature": 0, "n": 1, "presence_penalty": 0.0, "logprobs": null, "colour": "red"}));
    assert_eq!(reply(json!({"top_k": 1})), greedy);
    assert_eq!(reply(json!({"top_p": 0})), greedy);
    assert_ne!(reply(json!({"seed": 1})), greedy);
    assert_ne!(reply(json!({"temperature": 2})), reply(json!({"temperature": 2})));
    assert!(server.log.next().unwrap().unwrap().contains("\"colour\""));
}

#[test]
fn the_models_own_settings_apply_until_a_request_gives_others() {
    let mut model = hone_testkit::TinyModel::named("smol");
    let (plain, config) =
        (Scratch::with(&model), json!({"do_sample": false, "num_beams": 3, "repetition_penalty": 1.5}));
    model.files.insert("generation_config.json".into(), config);
    let opinionated = Scratch::with(&model);
    let [plain, server] = [&plain, &opinionated].map(|scratch| Server::start(scratch, "serve model --port 0"));
    let reply = |server: &Server, mut body: Value| {
        (body["prompt"], body["seed"]) = (json!("the cat"), json!(1));
        server.post("/v1/completions", &body)["choices"][0]["text"].take()
    };
    let searched = reply(&plain, json!({"use_beam_search": true, "best_of": 3, "repetition_penalty": 1.5}));
    assert!(reply(&server, json!({})) == searched && searched != reply(&plain, json!({"temperature": 0})));
    assert_eq!(reply(&server, json!({"temperature": 1, "repetition_penalty": 1})), reply(&plain, json!({})));
    assert_eq!(
        opinionated.json("chat model the\u{a0}cat --raw --max-tokens 9")["text"],
        opinionated.json("chat model the\u{a0}cat --raw --max-tokens 9 --beams 3")["text"]
    );
}

#[test]
fn bad_requests_get_errors_that_name_the_cause() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "serve model --port 0");
    let assert_error = |route: &str, body: Option<&str>, status: u16, cause: &str| {
        let (found, text) = server.send(route, body);
        let error: Value = serde_json::from_str(&text).unwrap();
        assert!(found == status && error["error"]["message"].as_str().unwrap().contains(cause), "{found} {text}");
    };
    for (field, value, cause) in [
        ("prompt", json!(""), "empty"),
        ("prompt", json!(null), "required"),
        ("prompt", json!([300]), "token id 300"),
        ("prompt", json!([-1]), "token ids"),
        ("prompt", json!(vec!["a"; 257]), "at most 256"),
        ("prompt", json!(["a", ""]), "empty"),
        ("prompt", json!(vec![5; 700]), "has 700 tokens, but the context holds 640"),
        ("prompt", json!("1".repeat(1_900_000)), "more than 16384 tokens, but the context holds 640"),
        ("max_tokens", json!(u64::MAX), "context holds 640"),
        ("max_tokens", json!(0), "max_tokens"),
        ("max_tokens", json!(-1), "max_tokens"),
        ("temperature", json!(-1), "temperature"),
        ("temperature", json!(1e300), "temperature"),
        ("top_p", json!(1.5), "top_p"),
        ("top_k", json!(-2), "top_k"),
        ("seed", json!(0.5), "seed"),
        ("stop", json!([""]), "stop"),
        ("n", json!(0), "n must be from 1 to 128"),
        ("n", json!(u64::MAX), "n must be from 1 to 128"),
        ("logprobs", json!(21), "logprobs must be at most 20"),
        ("min_p", json!(2), "min_p"),
        ("repetition_penalty", json!(0), "repetition_penalty"),
        ("logit_bias", json!({"300": 1}), "logit_bias"),
        ("logit_bias", json!({"cat": 1}), "logit_bias"),
        ("best_of", json!(2), "best_of needs use_beam_search"),
        ("response_format", json!({"type": "json_schema", "json_schema": {"schema": {"contains": {}}}}), "contains"),
        ("structured_outputs", json!({"regex": "a", "choice": ["a"]}), "one constraint"),
        ("structured_outputs", json!({"structural_tag": "a"}), "structural_tag"),
        ("min_tokens", json!(1), "min_tokens is not supported"),
    ] {
        let mut body = json!({"prompt": "a", "stream": true});
        body[field] = value;
        assert_error("/v1/completions", Some(&body.to_string()), 400, cause);
    }
    for (messages, cause) in [
        (json!([]), "at least one"),
        (json!([{"role": "wizard", "content": "a"}]), "role"),
        (json!([{"role": "user", "content": [{"type": "image_url"}]}]), "text parts"),
    ] {
        assert_error("/v1/chat/completions", Some(&json!({"messages": messages}).to_string()), 400, cause);
    }
    assert_error("/v1/completions", Some("{"), 400, "JSON");
    assert_error("/v1/completions", Some(&format!("{{\"prompt\": {}", "[".repeat(9999))), 400, "recursion limit");
    assert_error("/v1/completions", Some(&" ".repeat(2_000_001)), 413, "over 2000000 bytes");
    assert_error("/v1/completions", Some(r#"{"model": "other", "prompt": "a"}"#), 404, "\"other\"");
    assert_error("/v1/completions", None, 405, "GET");
    assert_error("/v3", None, 404, "/v3");
    server.post("/v1/completions", &json!({"prompt": "still here"}));
}

#[test]
fn the_server_says_what_fits_and_reports_cached_and_guessed_tokens() {
    let scratch = Scratch::new();
    let body = json!({"prompt": (0..100).map(|i| i % 7).collect::<Vec<_>>(), "max_tokens": 500, "temperature": 0, "ignore_eos": true});
    let twice = |options: &str| {
        let server = Server::start(&scratch, &format!("serve model --port 0 {options}"));
        server.post("/v1/completions", &body);
        server.post("/v1/completions", &body)
    };
    let (plain, helped) = (twice("--no-prefix-cache --no-speculation --prefill-chunk 5"), twice("--draft model"));
    assert_eq!(plain["choices"], helped["choices"]);
    assert_eq!(
        [&plain, &helped].map(|reply| reply["usage"]["prompt_tokens_details"]["cached_tokens"].clone()),
        [0, 96]
    );
    let [none, some] = [&plain, &helped].map(|reply| &reply["usage"]["completion_tokens_details"]);
    assert!(none["acceptance_rate"].is_null() && none["accepted_prediction_tokens"] == 0);
    assert!(some["acceptance_rate"].as_f64() > Some(0.0), "{some}");

    let server = Server::start(&scratch, "serve model --port 0 --context 100 --max-memory 0.2GB --kv-type Q8");
    assert!(
        server.opening.contains("at most 200.0 MB") && server.opening.contains("tokens as q8"),
        "{}",
        server.opening
    );
    assert!(server.send("/v1/completions", Some(&body.to_string())).1.contains("the context holds 100"));
    let text = server.send("/v1/completions", Some(&json!({"prompt": " ".repeat(100_000)}).to_string())).1;
    assert!(text.contains("the context holds 100;"), "{text}");
}

#[test]
fn a_body_of_too_many_values_or_too_many_bodies_at_once_are_refused_and_the_server_goes_on() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "serve model --port 0");
    let (status, text) = server.send("/v1/completions", Some(&json!({"prompt": vec![1; 900_000]}).to_string()));
    assert!(status == 400 && text.contains("context_length_exceeded") && text.contains("JSON values"), "{text}");
    server.post("/v1/completions", &json!({"prompt": "a", "max_tokens": 1, "user": "\",[".repeat(100_000)}));

    // Nine of these exceed the budget, so one is refused though none is complete.
    let (sender, answers) = std::sync::mpsc::channel();
    let unfinished = [(); 9].map(|()| {
        let mut connection = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
        let (mut lines, sender) = (BufReader::new(connection.try_clone().unwrap()).lines(), sender.clone());
        std::thread::spawn(move || sender.send(lines.next().and_then(Result::ok)));
        let head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2000000\r\n\r\n";
        connection.write_all((head.to_owned() + &" ".repeat(1_999_999)).as_bytes()).ok();
        connection
    });
    assert_eq!(answers.recv().unwrap().as_deref(), Some("HTTP/1.1 429 Too Many Requests"));
    server.post("/v1/completions", &json!({"prompt": "a small body still gets through", "max_tokens": 1}));
    unfinished.iter().for_each(|connection| _ = connection.shutdown(std::net::Shutdown::Write));
    answers.iter().take(8).for_each(drop);
    server.post("/v1/completions", &json!({"prompt": "a", "max_tokens": 1, "user": "a".repeat(1_900_000)}));
}
