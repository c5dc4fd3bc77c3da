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
        ("BE68 5390 0754 7034 from me", "[IBAN_CODE] from me"),
        (&format!("id={key}; password: hunter22."), "id=[SECRET]; password: [SECRET]."),
        ("db://root:pw@db.example.com/x", "db://root:[SECRET]@db.example.com/x"),
        ("At 12 Elm Street, Apt 4, Ames, IA 50010 we met", "At [ADDRESS] we met"),
        ("send it to Dlouhá 12, Flat 3, Brno 60200 today", "send it to [ADDRESS] today"),
    ] {
        assert_eq!(mask(text), expected);
    }
    let plain = "Version 1.2.3.4 of 1.2.3.4.5 cost 1,250,000.50 in 1991 1992 1993 1994; the password is required, std::fmt, a[1::2].";
    assert_eq!(mask(plain), plain);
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
