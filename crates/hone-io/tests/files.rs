use std::fs;
use std::path::Path;

use hone_io::*;

fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    let clean = "Café “naïve”\nsecond line\n";
    let windows = clean.replace('\n', "\r\n");
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    for saved in [
        format!("\u{feff}{windows}").into_bytes(),
        clean.replace('\n', "\r").into_bytes(),
        format!("{windows}\x1a").into_bytes(),
        utf16(&format!("\u{feff}{windows}"), u16::to_le_bytes),
        utf16(&format!("\u{feff}{clean}"), u16::to_be_bytes),
        utf16(clean, u16::to_le_bytes),
        utf16(clean, u16::to_be_bytes),
        b"Caf\xe9 \x93na\xefve\x94\r\nsecond line\r\n".to_vec(),
    ] {
        assert_eq!(decode_text(&saved).as_deref(), Ok(clean), "{saved:?}");
    }
}

#[test]
fn damaged_binary_and_oversized_files_are_refused() {
    let damaged = ["é日本\nsecond ".as_bytes(), b"\xe6\x97 end"].concat();
    assert!(decode_text(&damaged).unwrap_err().contains("line 2 is not valid UTF-8"));
    assert!(decode_text(b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03abc").unwrap_err().contains("not plain text"));
    for (encoding, text) in
        [(encoding_rs::WINDOWS_1251, "Добрый день, мир"), (encoding_rs::SHIFT_JIS, "これは日本語の文章です")]
    {
        assert!(decode_text(&encoding.encode(text).0).unwrap_err().contains("save the file as UTF-8"));
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "12345").unwrap();
    assert_eq!(read_text(file.path(), 5).unwrap(), "12345");
    assert!(read_text(file.path(), 4).unwrap_err().to_string().contains("over the limit of 4 B"));
}

#[test]
fn an_atomic_file_replaces_the_old_one_only_on_commit() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out");
    write_atomically(&path, b"abc").unwrap();
    let mut abandoned = AtomicFile::create(&path).unwrap();
    abandoned.write(&[7; 100_000]).unwrap();
    drop(abandoned);
    assert_eq!(names(folder.path()), ["out"]);
    assert_eq!(sha256_file(&path).unwrap(), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

#[test]
fn a_work_folder_keeps_only_whole_pieces_of_the_same_job() {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("out");
    drop(WorkFolder::open(&output, "job").unwrap());
    assert!(names(folder.path()).is_empty());

    let work = WorkFolder::open(&output, "job").unwrap();
    assert!(matches!(WorkFolder::open(&output, "job"), Err(Error::Busy(_))));
    ["good", "torn"].iter().for_each(|name| work.save(name, b"contents").unwrap());
    let torn = work.path().join("torn.piece");
    fs::write(&torn, &fs::read(&torn).unwrap()[1..]).unwrap();
    fs::write(work.path().join("left.123.partial"), "half").unwrap();
    drop(work);

    let work = WorkFolder::open(&output, "job").unwrap();
    assert_eq!((work.load("good"), work.load("torn")), (Some(b"contents".to_vec()), None));
    assert_eq!(names(work.path()), ["good.piece", "hone.lock", "job.json", "torn.piece"]);
    drop(work);

    let work = WorkFolder::open(&output, "another job").unwrap();
    assert!(work.replaced_other_job() && work.load("good").is_none());
}

#[test]
fn someone_elses_folder_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let theirs = folder.path().join("out.work");
    fs::create_dir(&theirs).unwrap();
    fs::write(theirs.join("notes.txt"), "mine").unwrap();
    assert!(WorkFolder::open(&folder.path().join("out"), "job").is_err());
    assert_eq!(names(&theirs), ["notes.txt"]);
}

#[test]
fn a_job_too_large_for_the_machine_is_refused_with_both_sizes() {
    let error = machine::require_disk_space(Path::new("."), 10u64.pow(18)).unwrap_err().to_string();
    assert!(error.contains("not enough disk space") && error.contains("1000000000.00 GB is needed"), "{error}");
    assert!(matches!(machine::require_memory("it", u64::MAX, ""), Err(Error::Memory { .. })));
    assert!(machine::require_memory("it", 1, "").is_ok() && machine::require_disk_space(Path::new("."), 1).is_ok());
}

#[test]
fn no_row_of_a_table_is_lost_to_a_false_header_or_an_open_quote() {
    let folder = tempfile::tempdir().unwrap();
    let read = |contents: &str| {
        std::fs::write(folder.path().join("rows.csv"), contents).unwrap();
        let rows = hone_io::read_text_rows(&folder.path().join("rows.csv"), None).map_err(|error| error.to_string())?;
        Ok::<Vec<_>, String>(rows.into_iter().map(|row| row.text).collect())
    };
    assert_eq!(read("A title\r\n\r\ntext\r\na\r\n").unwrap(), ["a"]);
    assert_eq!(read("A title,\nid,text\n5\" nail,\"a\n\"\"b\"\"\"\n2,c").unwrap(), ["a\n\"b\"", "c"]);
    for (contents, cause) in [
        ("id,sentence\n1,foo\n2,text\n3,bar\n", "has no \"text\""),
        ("sentence\nfoo\ntext\nbar\n", "has no \"text\""),
        ("id,text\n1,\"abc\n2,def\n3,\"x y\"\n4,z\n", "line 2 opens a quote"),
        ("id,text\n1,a\n2,\"def\n3,z\n", "line 3 opens a quote"),
        ("text,label\na,1\n,2\n", "line 3 has an empty text"),
    ] {
        assert!(read(contents).unwrap_err().contains(cause), "{contents:?}");
    }
}
