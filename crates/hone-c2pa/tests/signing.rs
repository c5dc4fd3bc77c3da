//! With certificates that the `openssl` command makes.

use std::path::Path;
use std::process::Command;

use hone_c2pa::{Signer, verify};
use serde_json::json;

const PNG: &[u8] = include_bytes!("../../../docs/page.png");

/// The chain and the key of a signer under a new root.
fn credentials(name: &str, key: &str) -> [Vec<u8>; 2] {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::create_dir_all(&folder).unwrap();
    let root = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout root.key -out root.pem -subj /O=Root/CN=Root";
    let own = format!(
        "-newkey {key} -keyout own.key -out own.pem -subj /O=Studio/CN=Studio -CA root.pem -CAkey root.key \
         -addext basicConstraints=critical,CA:FALSE -addext keyUsage=critical,digitalSignature -addext extendedKeyUsage=emailProtection"
    );
    for words in [root, &own] {
        let done = Command::new("openssl")
            .args(["req", "-x509", "-nodes"])
            .args(words.split_whitespace())
            .current_dir(&folder)
            .output();
        assert!(done.as_ref().expect("these tests need openssl").status.success(), "{done:?}");
    }
    ["own.pem", "own.key"].map(|file| std::fs::read(folder.join(file)).unwrap())
}

#[test]
fn a_signed_image_is_valid_until_a_byte_of_it_changes() {
    assert!(verify(PNG, "image/png").unwrap().is_null());
    for (name, key) in [("p256", "ec -pkeyopt ec_paramgen_curve:P-256"), ("ed25519", "ed25519")] {
        let [chain, key] = credentials(name, key);
        let mut signed = Signer::new(&chain, &key).unwrap().sign(PNG, &json!({"seed": u64::MAX})).unwrap();
        let found = verify(&signed, "image/png").unwrap();
        assert_eq!(
            [&found["state"], &found["signer"], &found["generated"]],
            [&json!("valid"), &json!("Studio"), &json!(true)],
            "{found}"
        );
        let pixel = signed.len() - 100;
        signed[pixel] ^= 1;
        assert_eq!(verify(&signed, "image/png").unwrap()["state"], "invalid");
    }
}

#[test]
fn a_key_that_is_not_the_certificates_is_refused() {
    let [[chain, _], [_, key]] =
        ["first", "second"].map(|name| credentials(name, "ec -pkeyopt ec_paramgen_curve:P-256"));
    let refusal = |chain: &[u8], key: &[u8]| Signer::new(chain, key).err().unwrap().to_string();
    assert!(refusal(&chain, &key).contains("not the first certificate's"));
    assert!(refusal(&chain, b"no key").contains("PKCS #8") && refusal(&key, &chain).contains("no certificate"));
}

#[test]
fn a_key_in_the_file_of_certificates_stays_out_of_the_image() {
    let [chain, key] = credentials("both", "ed25519");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("both");
    let der = Command::new("openssl").args(["pkey", "-in", "own.key", "-outform", "der"]).current_dir(folder).output();
    let (secret, both) = (der.unwrap().stdout, [&chain[..], &key].concat());
    let padded = String::from_utf8_lossy(&both).replace('\n', "  \n ").into_bytes();
    for (chain, key) in [(&both, &key), (&both, &both), (&padded, &padded)] {
        let signed = Signer::new(chain, key).unwrap().sign(PNG, &json!({})).unwrap();
        assert_eq!(verify(&signed, "image/png").unwrap()["state"], "valid");
        assert!(!signed.windows(secret.len()).any(|own| own == secret));
    }
}
