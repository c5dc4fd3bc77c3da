use super::*;

fn mask(text: &str) -> String {
    masked(text, &find_patterns(text))
}

#[test]
fn published_sample_numbers_are_found_and_their_neighbours_are_not() {
    let samples = [
        ("CREDIT_CARD", "4111 1111 1111 1111", "4111 1111 1111 1112"),
        ("CREDIT_CARD", "3782-822463-10005", "3782-822463-10006"),
        ("IBAN_CODE", "GB82 WEST 1234 5698 7654 32", "GB83 WEST 1234 5698 7654 32"),
        ("IBAN_CODE", "DE89370400440532013000", "DE88370400440532013000"),
        ("NATIONAL_ID", "219-09-9999", "666-09-9999"),
        ("NATIONAL_ID", "AB 12 34 56 C", "GB 12 34 56 C"),
        ("NATIONAL_ID", "12345678Z", "12345678A"),
        ("NATIONAL_ID", "X1234567L", "Y1234567L"),
        ("NATIONAL_ID", "111.444.777-35", "111.444.777-36"),
        ("NATIONAL_ID", "11010519491231002X", "110105194912310021"),
        ("NATIONAL_ID", "2 55 08 14 168 025 38", "2 55 08 14 168 025 39"),
        ("NATIONAL_ID", "811228-9874", "811228-9875"),
        ("IP_ADDRESS", "192.0.2.17", "192.0.2.317"),
        ("IP_ADDRESS", "2001:db8::8a2e:370:7334", "12:30:45"),
        ("PHONE_NUMBER", "+44 20 7946 0958", "+44 20"),
        ("PHONE_NUMBER", "(202) 555-0143 x12", "1990-1995"),
        ("EMAIL_ADDRESS", "zoë.o'a+x@mail.example.org", "user@host"),
    ];
    for (kind, good, bad) in samples {
        assert_eq!(mask(&format!("é {good}, then")), format!("é [{kind}], then"));
        assert!(!mask(&format!("é {bad}, then")).contains(kind), "{bad}");
    }
    assert_eq!([checks::verhoeff("2363"), checks::verhoeff("2364")], [true, false]);
}

#[test]
fn finds_end_where_they_should() {
    let key = ["AKIA", "IOSFODNN7EXAMPLE"].concat();
    for (text, expected) in [
        ("1234 4111 1111 1111 1111 123", "1234 [CREDIT_CARD] 123"),
        ("é\u{a0}4111\u{a0}1111\u{202f}1111\u{a0}1111\u{a0}é", "é\u{a0}[CREDIT_CARD]\u{a0}é"),
        (
            "zoe\u{308}@example.org, 202\u{2011}555–0143, ａ＠ｂ．ｏｒｇ。",
            "[EMAIL_ADDRESS], [PHONE_NUMBER], [EMAIL_ADDRESS]。",
        ),
        (
            "4111111111111111-123, 10.0.0.1-10.0.0.9, ip_10.0.0.2",
            "[CREDIT_CARD]-123, [IP_ADDRESS]-[IP_ADDRESS], ip_[IP_ADDRESS]",
        ),
        (
            "SECRET_KEY  =  'abc123xyz'\nDB_PASS=letmein\nPassword:\tsunshine",
            "SECRET_KEY  =  '[SECRET]'\nDB_PASS=[SECRET]\nPassword:\t[SECRET]",
        ),
        ("07911123456, иван@почта.рф, redis://:pw@db", "[PHONE_NUMBER], [EMAIL_ADDRESS], redis://:[SECRET]@db"),
        (
            r#"{"to": "Hi,\nzo\u00eb@example.org\ud83d\ude00", "phone":2025550143, "a@b.org": ["call", "555", 1]}"#,
            r#"{"to": "Hi,\n[EMAIL_ADDRESS]\ud83d\ude00", "phone":"[PHONE_NUMBER]", "[EMAIL_ADDRESS]": ["call", "555", 1]}"#,
        ),
        ("BE68 5390 0754 7034 from me", "[IBAN_CODE] from me"),
        (&format!("id={key}; password: hunter22."), "id=[SECRET]; password: [SECRET]."),
        ("db://root:pw@db.example.com/x", "db://root:[SECRET]@db.example.com/x"),
        ("At 12 Elm Street, Apt 4, Ames, IA 50010 we met", "At [ADDRESS] we met"),
        ("send it to Dlouhá 12, Flat 3, Brno 60200 today", "send it to [ADDRESS] today"),
    ] {
        assert_eq!(mask(text), expected);
    }
    let plain = "Version 1.2.3.4 of 1.2.3.4.5 cost 1,250,000.50 in 1991 1992 1993 1994; the password is required, std::fmt, a[1::2].";
    let others = "In 2019 Supreme Court staff turned 90 degrees. Box 3 has logo@2x.png. The call returned 1234567. password: string\nfirst_pass = result";
    assert_eq!([mask(plain), mask(others)], [plain, others]);
}

#[test]
fn json_stays_json_whatever_is_found_in_it() {
    let parts = [
        "\n",
        "\"",
        "\\",
        "é",
        "\u{1}",
        "a@b.org",
        " phone ",
        "555 0143",
        "http://x",
        "pwd=abc123",
        "12 Elm",
        " Street",
    ];
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..1000 {
        let [a, b] = [(); 2].map(|()| String::from_iter((0..rng.usize(..5)).map(|_| parts[rng.usize(..parts.len())])));
        let text = serde_json::json!({&a[..]: [a, b, -2025550143, 4111111111111111u64], "z": b}).to_string();
        let other = replaced(&text, &find_patterns(&text), |kind, value| substitute(kind, value, ""));
        let read: serde_json::Value = serde_json::from_str(&other).expect(&other);
        assert!(read["z"].is_string() && !other.contains("4111111111111111") && !other.contains("a@b.org"), "{other}");
    }
}

#[test]
fn a_field_is_known_by_the_end_of_its_name() {
    for (path, value, kind) in [
        ("user.homePhoneNumber", "5550143", Some("PHONE_NUMBER")),
        ("ZIP Code", "02134", Some("POSTCODE")),
        ("phones.0.last_name", "li", Some("PERSON")),
        ("has_password", "TRUE", None),
        ("phone_model", "X100", None),
        ("hotel", "Room 5", None),
    ] {
        assert_eq!(type_of_field(path, value), kind, "{path}");
    }
}

#[test]
fn any_finds_give_spans_in_order_and_apart() {
    let parts = [
        "4111",
        " ",
        "-",
        "é",
        "\n",
        "Elm",
        " Street",
        "12",
        "a@b.org",
        "+1 202 555 0143",
        ".",
        "東",
        "www.",
        ", ",
        "Box 7",
    ];
    let mut rng = fastrand::Rng::with_seed(4);
    for _ in 0..3000 {
        let text: String = (0..rng.usize(1..14)).map(|_| parts[rng.usize(..parts.len())]).collect();
        let mut name = || {
            let [a, b] = [(); 2].map(|()| text.floor_char_boundary(rng.usize(..=text.len())));
            (["PERSON", "LOCATION"][a % 2].to_owned(), a.min(b)..a.max(b))
        };
        let found = spans([&text; 2], vec![name(), name()], &[]);
        assert!(found.iter().all(|own| text.get(own.bytes.clone()).is_some_and(|own| !own.is_empty())), "{text:?}");
        assert!(found.is_sorted_by(|a, b| a.bytes.end <= b.bytes.start), "{text:?} {found:?}");
    }
}

#[test]
fn a_substitute_depends_on_the_value_and_the_key_alone() {
    let person = |name, key| substitute("PERSON", name, key);
    assert!(person("Dr. Ab Cd", "").starts_with("Dr. ") && person("Ab Cd", "").ends_with(&person("Cd", "")));
    assert!(person("Cd", "") != person("Ce", "") && person("Cd", "") != person("Cd", "k"));
    let phone = |number| substitute("PHONE_NUMBER", number, "");
    assert_eq!(phone("202-555-0143").replace('-', ""), phone("2025550143"));
}
