use std::io::Write;
use std::path::Path;

use hone_io::rows::*;
use serde_json::{Value, json};

fn read_path(path: &Path, skips_bad_rows: bool) -> Result<Vec<Row>, String> {
    let options = ReadOptions { wanted: vec!["text".into()], plain: PlainText::Structured, skips_bad_rows };
    Rows::open(path, options)
        .and_then(|mut rows| rows.collect(|row| row.text("text").map(|_| row.clone())))
        .map_err(|e| e.to_string())
}

fn read(name: &str, contents: impl AsRef<[u8]>, skips_bad_rows: bool) -> Result<Vec<(u64, String)>, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), contents).unwrap();
    let rows = read_path(&folder.path().join(name), skips_bad_rows)?;
    Ok(rows.iter().map(|row| (row.place.number, row.text("text").unwrap())).collect())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(bytes).unwrap();
    packer.finish().unwrap()
}

#[test]
fn the_same_rows_come_from_every_format_encoding_and_packing() {
    let mut rng = fastrand::Rng::with_seed(1);
    // The last is many chunks long, and has its first accent far from its start.
    for (count, plain_rows) in [(1, 0), (40, 0), (14_000, 12_000)] {
        let pieces = ["word", "a b", ",", ";", "\"", "\n", "\t", "[", "}", "\\", "é ", "€ "];
        let mut text = |row| {
            (0..rng.usize(0..6))
                .fold(format!("r{row}"), |text, _| text + pieces[rng.usize(..if row < plain_rows { 10 } else { 12 })])
        };
        let texts: Vec<_> = (0..count).map(&mut text).collect();
        let rows: Vec<_> = texts.iter().map(|text| json!({"id": 7, "Text": text})).collect();
        let table = |gap: &str| {
            texts.iter().fold(format!("ID{gap} TEXT \n"), |all, text| {
                all + &format!("7{gap}\"{}\"\n", text.replace('"', "\"\""))
            })
        };
        for (name, contents) in [
            ("a.jsonl", rows.iter().map(|row| format!("{row}\n\n")).collect()),
            ("a.json", rows.iter().map(|row| format!("{row:#}\n")).collect()),
            ("a.jsonl", json!(rows).to_string()),
            ("a.JSON", format!("{:#}", json!({"version": 1, "data": rows}))),
            ("a.csv", table(",")),
            ("a.csv", format!("Survey, spring;\n;\n{};\n", table(";"))),
            ("a.csv", format!("sep=|\n{}", table("|"))),
            ("a.csv", table(", ")),
            ("a.txt", table("\t")),
        ] {
            let windows = contents.replace('\n', "\r\n");
            let half = contents.len() / 2;
            for bytes in [
                format!("\u{feff}{windows}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
                encoding_rs::WINDOWS_1252.encode(&windows).0.into_owned(),
                [gzip(&contents.as_bytes()[..half]), gzip(&contents.as_bytes()[half..])].concat(),
                zstd::encode_all(format!("\u{feff}{contents}").as_bytes(), 1).unwrap(),
            ] {
                let found: Vec<_> = read(name, bytes, false).unwrap().into_iter().map(|row| row.1).collect();
                assert!(found == texts, "{name} with {count} rows: {contents:.80?}");
            }
        }
    }
}

#[test]
fn a_bad_row_is_named_by_its_line_and_skipped_only_on_request() {
    for (name, contents, cause, good_lines) in [
        (
            "a.jsonl",
            &b"{\"text\": \"a\"}\n\n{\"text\": \n{\"text\": \"b\", \"x\": NaN}"[..],
            "a.jsonl: line 3 is not JSON",
            [1, 4],
        ),
        (
            "a.jsonl",
            b"{\"text\": \"\xc3\xa9\"}\n{\"text\": \"\xe6\x97\"}\n{\"text\": \"b\"}",
            "line 2 is not valid UTF-8",
            [1, 3],
        ),
        ("a.json", b"[\n{\"text\": \"a\"},\n7,\n{\"text\":\n\"b\"}]", "line 3 has 7 in place of an object", [2, 4]),
        ("a.csv", b"id,text\n1,\"a\nb\"\n\n2,c,d\nid,text\n3,e", "line 5 has more cells", [2, 7]),
        ("a.tsv", b"id\ttext\n1\t\"Hi,\" she said\n2\n3\t5\" nail", "line 3 has no \"text\"", [2, 4]),
    ] {
        let error = read(name, contents, false).unwrap_err();
        assert!(error.contains(cause), "{error}");
        assert_eq!(Vec::from_iter(read(name, contents, true).unwrap().into_iter().map(|row| row.0)), good_lines);
    }
}

#[test]
fn damage_that_could_lose_rows_is_never_skipped() {
    let packed = gzip("{\"text\": \"a\"}\n".repeat(999).as_bytes());
    for (name, contents, cause) in [
        ("a.csv", &b"text\n\"open\nb\nc\n"[..], "line 2 opens a quote"),
        ("a.csv", b"text,Text\na,b\n", "two columns named"),
        ("a.json", b"[{\"text\": \"a\"},", "cut off"),
        ("a.json", b"[{\"text\": \"a\"}, {\"text\": \"b", "ends inside"),
        ("a.jsonl.gz", &packed[..packed.len() - 9], "a.jsonl.gz: "),
        ("a.parquet", b"PAR1 and no more", "cannot be read as Parquet"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.jsonl", b"{\"other\": 1}", "all its 1 rows are bad"),
        ("a.csv", b"", "is empty"),
    ] {
        let error = read(name, contents, true).unwrap_err();
        assert!(error.contains(cause), "{name}: {error}");
    }
}

#[test]
fn no_bytes_make_a_reader_panic_or_loop() {
    let (mut rng, pieces) = (
        fastrand::Rng::with_seed(2),
        ["text", "\"text\"", "\"", "\n", "\r", ",", ";", "\t", "[", "]", "{", "}", ":", "\\", " ", "é", "1"],
    );
    let mut readable = 0;
    for case in 0..3000 {
        let mut bytes = [b"text,b\n".as_slice(), b"[\"a\",", b""][case % 3].to_vec();
        (0..rng.usize(..12))
            .for_each(|_| bytes.extend(pieces[rng.usize(..pieces.len())].bytes().take(rng.usize(1..9))));
        readable += usize::from(read(["a.csv", "a.json", "a.jsonl", "a.tsv"][case % 4], bytes, true).is_ok());
    }
    assert!(readable > 50, "{readable}");
}

#[test]
fn a_folder_gives_its_data_files_in_order() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(folder.path().join("b/.cache")).unwrap();
    for (name, contents) in [
        ("b/1.csv", "text\nsecond"),
        ("a.jsonl", "{\"text\": \"first\"}"),
        ("README.md", "no"),
        ("b/.cache/x.csv", "no"),
        ("c.png", "no"),
    ] {
        std::fs::write(folder.path().join(name), contents).unwrap();
    }
    let places: Vec<_> = read_path(folder.path(), false)
        .unwrap()
        .iter()
        .map(|row| row.place.within(folder.path()).replace('\\', "/"))
        .collect();
    assert_eq!(places, ["a.jsonl, line 1", "b/1.csv, line 2"]);
}

fn row(fields: Value, separator: Option<u8>) -> Row {
    Row {
        place: Place { file: Path::new("a").into(), unit: "line", number: 1 },
        fields: fields.as_object().unwrap().clone(),
        separator,
    }
}

#[test]
fn the_usual_shapes_of_a_conversation_give_the_same_example() {
    let (user, reply) =
        (json!({"role": "user", "content": "Add\n\n1 and 2"}), |text| json!({"role": "assistant", "content": text}));
    let expected = |rejected: Option<&str>| {
        Ok(Example::Exchange {
            prompt: vec![user.clone()],
            response: Some("3".into()),
            rejected: rejected.map(Into::into),
        })
    };
    let usual = FieldNames::default();
    for fields in [
        json!({"messages": [{"role": "user", "content": [{"type": "text", "text": "Add\n\n1 and 2"}]}, reply("3")]}),
        json!({"conversations": [{"from": "human", "value": "Add\n\n1 and 2"}, {"from": "gpt", "value": "3"}]}),
        json!({"instruction": "Add", "input": "1 and 2", "output": 3, "text": "both, in a template"}),
        json!({"Prompt": "Add\n\n1 and 2", "Completion": "3"}),
        json!({"prompt": [user], "completion": [reply("3")]}),
        json!({"messages": "[{'role': 'user', 'content': 'Add\\n\\n1 and 2'}, {'role': 'assistant', 'content': '3'}]"}),
    ] {
        assert_eq!(row(fields.clone(), Some(b',')).example(&usual), expected(None), "{fields}");
    }
    for fields in [
        json!({"prompt": "Add\n\n1 and 2", "chosen": "3", "rejected": "4"}),
        json!({"chosen": [user, reply("3")], "rejected": [user, reply("4")]}),
    ] {
        assert_eq!(row(fields, None).example(&usual), expected(Some("4")));
    }
    let odd = row(json!({"q": "Add\n\n1 and 2", "a": {"texts": ["3"]}}), None);
    assert_eq!(
        odd.example(&FieldNames { text: None, prompt: Some("q".into()), response: Some("a.texts.0".into()) }),
        expected(None)
    );
    assert!(odd.example(&usual).unwrap_err().contains("--prompt-field and --response-field: q, a"));
}

#[test]
fn numbers_and_labels_read_as_people_write_them() {
    let (cells, fields) =
        (row(json!({"a": "0,25", "b": " 25 %", "c": "1,250", "d": "TRUE", "e": "2.0"}), Some(b',')), ["a", "b", "c"]);
    assert_eq!(fields.map(|name| cells.number(name).ok()), [Some(0.25), Some(0.25), None]);
    assert_eq!(["d", "e"].map(|name| cells.label(name).unwrap()), ["true", "2"]);
}

#[test]
fn each_line_of_json_is_one_record_however_it_is_spoilt() {
    let (mut rng, folder) = (fastrand::Rng::with_seed(5), tempfile::tempdir().unwrap());
    let (path, good) = (folder.path().join("a.jsonl"), r#"{"text": "a \"b\" é", "n": [1.0, {"m": 1e2}]}"#.to_owned());
    for _ in 0..300 {
        let mut lines = vec![good.clone(); 8];
        for _ in 0..3 {
            let at = good.floor_char_boundary(rng.usize(1..good.len()));
            lines[rng.usize(..8)] = format!("{}{}", &good[..at], ["", "\"", "[", "}}", "\0", "\\"][rng.usize(..6)]);
        }
        std::fs::write(&path, lines.join("\n")).unwrap();
        let options = ReadOptions { wanted: vec!["text".into()], plain: PlainText::Lines, skips_bad_rows: false };
        let mut records = Records::open(std::slice::from_ref(&path), options).unwrap();
        let read = std::iter::from_fn(|| records.next_unparsed().unwrap());
        let texts = read.map(|row| row.parse().map_or_else(|spoilt| spoilt.text.unwrap(), Record::into_json));
        assert_eq!(
            Vec::from_iter(texts.map(|own| own.trim().to_owned())),
            Vec::from_iter(lines.iter().map(|own| own.trim().replace('\0', "\u{fffd}")))
        );
    }
}
