use hone_testkit::TinyModel;
use serde_json::{Value, json};

use crate::Scratch;

#[test]
fn embed_reads_the_same_texts_from_arguments_and_from_any_kind_of_file() {
    let scratch = Scratch::with(&TinyModel::named("bert"));
    let expected = scratch.json("embed model the,cat ran");
    let vectors: Vec<Vec<f64>> = serde_json::from_value(expected["embeddings"].clone()).unwrap();
    let cosine: f64 = vectors[0].iter().zip(&vectors[1]).map(|(a, b)| a * b).sum();
    assert!((expected["similarities"][0][1].as_f64().unwrap() - cosine).abs() < 1e-6 && expected["dimensions"] == 24);
    assert_eq!(
        scratch.json("embed model the,cat --query ran")["query_similarities"][0],
        expected["similarities"][1][0]
    );
    for (name, contents, field) in [
        ("lines.txt", "\u{feff}the,cat\r\n\r\nran", ""),
        ("rows.jsonl", "{\"q\": \"the,cat\"}\n\n{\"n\": 1, \"q\": \"ran\"}\n", " --text-field q"),
        ("list.json", "[\"the,cat\", {\"text\": \"ran\"}]", ""),
        ("plain.csv", "id,text\n1,\"the,cat\"\n,\n2,ran\n", ""),
        ("excel.CSV", "Our questions\r\n\r\nId; Text\r\n1;the,cat\r\n2;ran\r\n", ""),
        ("tabs.tsv", "text\tid\nthe,cat\t1\nran\t2\n", ""),
    ] {
        scratch.write(name, contents);
        assert_eq!(
            scratch.json(&format!("embed model --file {name}{field}"))["embeddings"],
            expected["embeddings"],
            "{name}"
        );
    }
    scratch.run("embed model --file lines.txt -o out.jsonl");
    let last: Value =
        serde_json::from_str(String::from_utf8(scratch.read("out.jsonl")).unwrap().lines().last().unwrap()).unwrap();
    assert!(last["text"] == "ran" && (last["embedding"][5].as_f64().unwrap() - vectors[1][5]).abs() < 1e-7);
    assert_ne!(scratch.json("embed model the,cat ran --int8")["embeddings"], expected["embeddings"]);
}

#[test]
fn bad_rows_long_texts_and_the_wrong_kind_of_model_are_refused() {
    let scratch = Scratch::with(&TinyModel::named("bert"));
    ["bert_pairs", "smol", "t5"].iter().for_each(|name| drop(TinyModel::named(name).write(&scratch.path(""), name)));
    for (name, contents, cause) in [
        (
            "a.jsonl",
            "{\"text\": \"a\"}\n{\"body\": \"b\"}".to_owned(),
            "line 2 has no \"text\"; name one of these with --text-field: body",
        ),
        ("b.jsonl", "{\"text\": null}".into(), "line 1 has null"),
        ("c.csv", "text,id\n\na,b,c\n".into(), "line 3 has more cells"),
        ("d.csv", "text\nfine\n\"open\nlost\n".into(), "line 3 opens a quote"),
        ("e.txt", "\n \n".into(), "no texts"),
        (
            "f.txt",
            format!("fine\n{}", "cat ".repeat(300)),
            "line 2: it has 302 tokens, but the model reads at most 200",
        ),
    ] {
        scratch.write(name, contents);
        scratch.assert_refused(&format!("embed model --file {name} -o out.npy"), 1, cause);
    }
    assert_eq!(scratch.json("embed model --file f.txt --truncate")["truncated"], 1);
    scratch.assert_refused("embed model --file f.txt -o f.txt", 2, "never overwritten");
    scratch.assert_refused("embed bert_pairs a", 1, "use `hone classify`");
    scratch.assert_refused("classify smol a", 1, "use `hone chat`");
    scratch.assert_refused("chat model a", 1, "use `hone embed`");
    scratch.assert_refused("optimize t5", 1, "optimizing an encoder-decoder");
    scratch.assert_refused("bench model", 1, "is not supported");
    assert_eq!(
        [&scratch.json("embed smol a")["pooling"], &scratch.json("embed t5 a")["pooling"]],
        ["lasttoken", "mean"]
    );
}

#[test]
fn classify_ranks_pairs_and_places_entities_by_characters() {
    let scratch = Scratch::with(&TinyModel::named("bert_pairs"));
    let logits = |arguments: &str| {
        scratch.json(arguments)["results"]
            .as_array()
            .unwrap()
            .iter()
            .map(|r| r["logits"][0].as_f64().unwrap())
            .collect::<Vec<_>>()
    };
    let ranked = logits("classify model cat ran --query the");
    assert_ne!(ranked, logits("classify model cat ran"));
    assert!(
        scratch
            .run("classify model cat ran --query the")
            .0
            .lines()
            .nth(1)
            .unwrap()
            .contains(if ranked[0] > ranked[1] { "cat" } else { "ran" })
    );

    let mut tagger = TinyModel::named("bert_tokens");
    tagger.tensor("classifier.bias")[1] = 99.0;
    tagger.write(&scratch.path(""), "tagger");
    let found = scratch.json("classify tagger 日Café")["results"][0]["entities"][1].take();
    assert_eq!(found, json!({"label": "CAT", "score": 1.0, "text": "Café", "start": 1, "end": 5}));
}
