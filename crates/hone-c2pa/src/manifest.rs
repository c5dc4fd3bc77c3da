//! Signs and verifies, and asks no server: there is no time stamp, and no check for revocation.

use std::io::Cursor;

use c2pa::{BoxedSigner, Builder, Context, Reader, SigningAlg, ValidationState};
use serde_json::{Value, json};

use crate::{Error, GENERATED};

const PNG: &str = "image/png";
const PROFILE: &str = "C2PA wants a current certificate from an authority, with CA:FALSE, the key usage \
    digitalSignature, and an extended one such as emailProtection";
/// One grey pixel, to try a key on.
const TRIAL: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0\0\x01\x08\0\0\0\0\x3a\x7e\x9b\x55\
    \0\0\0\nIDAT\x78\x9c\x63\x60\0\0\0\x02\0\x01\x48\xaf\xa4\x71\0\0\0\0IEND\xae\x42\x60\x82";

pub struct Signer {
    inner: BoxedSigner,
    chain: Vec<u8>,
}

/// Only the blocks of a PEM file that have this label.
fn blocks(file: &[u8], label: &str) -> Option<Vec<u8>> {
    let (text, [begin, end]) =
        (String::from_utf8_lossy(file), ["BEGIN", "END"].map(|own| format!("-----{own} {label}-----")));
    let bodies = text.split(&begin).skip(1).filter_map(|rest| Some(rest.split_once(&end)?.0));
    let tidy = |body: &str| format!("{begin}\n{}\n{end}\n", Vec::from_iter(body.split_whitespace()).join("\n"));
    Some(String::from_iter(bodies.map(tidy)).into_bytes()).filter(|all| !all.is_empty())
}

impl Signer {
    /// Both are PEM, and may be the same file. The algorithm is the one with which the pair makes a valid manifest.
    pub fn new(chain: &[u8], key: &[u8]) -> Result<Self, Error> {
        let refusal = |problem: &str| Error::Signing(problem.into());
        // `c2pa` takes every block for a certificate, and so would publish a key in each image.
        let chain = &blocks(chain, "CERTIFICATE").ok_or_else(|| refusal("the chain has no certificate in PEM"))?;
        let key = &blocks(key, "PRIVATE KEY").ok_or_else(|| {
            refusal("the key is not unencrypted PKCS #8 in PEM; convert it with `openssl pkey -in KEY`")
        })?;
        let mut problem = "the key must be for ECDSA, Ed25519 or RSA".to_owned();
        for algorithm in
            [SigningAlg::Es256, SigningAlg::Es384, SigningAlg::Es512, SigningAlg::Ed25519, SigningAlg::Ps256]
        {
            let Ok(inner) = c2pa::create_signer::from_keys(chain, key, algorithm, None) else { continue };
            let signer = Self { inner, chain: chain.clone() };
            match signer.sign(TRIAL, &json!({})).and_then(|signed| verify(&signed, PNG)) {
                Ok(found) if found["state"] != "invalid" => return Ok(signer),
                Ok(found) if found["problems"].to_string().contains("claimSignature.mismatch") => {
                    problem = "the key is not the first certificate's, or that names no organization (O=)".into()
                }
                Ok(found) => problem = found["problems"].to_string(),
                Err(Error::Signing(own)) => problem = format!("{own}; {PROFILE}"),
                Err(other) => problem = other.to_string(),
            }
        }
        Err(Error::Signing(problem))
    }

    pub fn chain(&self) -> &[u8] {
        &self.chain
    }

    pub fn sign(&self, png: &[u8], settings: &Value) -> Result<Vec<u8>, Error> {
        let hone = json!({"name": "hone", "version": env!("CARGO_PKG_VERSION")});
        let made = json!({"action": "c2pa.created", "digitalSourceType": GENERATED, "softwareAgent": hone});
        let assertions = json!([{"label": "c2pa.actions", "data": {"actions": [made]}}]);
        let (definition, mut signed) =
            (json!({"claim_generator_info": [hone], "assertions": assertions}), Cursor::new(Vec::new()));
        Builder::from_context(Context::new())
            .with_definition(definition.to_string())
            .and_then(|mut builder| {
                // As CBOR, `c2pa` would refuse a seed of 2^63 or more.
                builder.add_assertion_json("hone.settings", settings)?;
                builder.sign(&*self.inner, PNG, &mut Cursor::new(png), &mut signed)
            })
            .map_err(|error| Error::Signing(error.to_string()))?;
        Ok(signed.into_inner())
    }
}

/// Null for a file without a manifest. `valid` says that the file is as it was signed, and nothing of who signed it.
pub fn verify(file: &[u8], media_type: &str) -> Result<Value, Error> {
    let reader = match Reader::from_context(Context::new()).with_stream(media_type, Cursor::new(file)) {
        Err(c2pa::Error::JumbfNotFound | c2pa::Error::UnsupportedType) => return Ok(Value::Null),
        other => other.map_err(|error| Error::Reading(error.to_string()))?,
    };
    let (manifest, problems) = (reader.active_manifest(), reader.validation_status().unwrap_or_default());
    let signature = manifest.and_then(|own| own.signature_info());
    let says_generated = |own: &c2pa::ManifestAssertion| {
        let actions = own
            .value()
            .ok()
            .filter(|_| own.label().starts_with("c2pa.actions"))
            .and_then(|own| own["actions"].as_array());
        actions.is_some_and(|all| all.iter().any(|action| action["digitalSourceType"] == GENERATED))
    };
    Ok(json!({
        "state": if reader.validation_state() == ValidationState::Invalid { "invalid" } else { "valid" },
        "signer": signature.and_then(|own| own.common_name.as_ref().or(own.issuer.as_ref())),
        "generated": manifest.is_some_and(|own| own.assertions().iter().any(says_generated)),
        "problems": Vec::from_iter(problems.iter().map(|own| own.code())),
    }))
}
