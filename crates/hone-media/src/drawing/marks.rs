//! What an image's file says of its making, and reading that back.

use std::io::Cursor;
use std::path::Path;
use std::sync::Arc;

use hone_c2pa::{GENERATED, Signer};
use hone_io::{Sha256, warn_once};
use image::{ImageDecoder, ImageReader};
use serde_json::{Value, json};

use super::watermark;
use crate::Result;
use crate::images::Picture;

/// The keywords of a PNG file's texts.
const SETTINGS: &str = "hone";
const XMP: &str = "XML:com.adobe.xmp";

#[derive(Clone, Default)]
pub struct Marking {
    pub skips_watermark: bool,
    pub signer: Option<Arc<Signer>>,
}

impl std::fmt::Debug for Marking {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Marking")
            .field("skips_watermark", &self.skips_watermark)
            .field("signer", &self.signer.as_ref().map(|own| Sha256::of(own.chain())))
            .finish()
    }
}

impl Marking {
    /// A PNG file with the `settings`, to which this adds whether there is a watermark.
    pub fn file(&self, picture: &Picture, is_grey: bool, settings: &mut Value) -> Result<Vec<u8>> {
        let marked = (!self.skips_watermark).then(|| watermark::marked(picture)).flatten();
        if marked.is_none() && !self.skips_watermark {
            warn_once!("an image of {}x{} is too small for a watermark, and has none", picture.width, picture.height);
        }
        settings["watermark"] = marked.is_some().into();
        let xmp = format!(
            r#"<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/" xmp:CreatorTool="hone" Iptc4xmpExt:DigitalSourceType="{GENERATED}"/></rdf:RDF></x:xmpmeta>"#
        );
        let file = marked.as_ref().unwrap_or(picture).to_png(is_grey, &[(XMP, xmp), (SETTINGS, settings.to_string())]);
        Ok(self.signer.as_ref().map(|signer| signer.sign(&file, settings)).transpose()?.unwrap_or(file))
    }
}

/// Null unless it is a PNG file with hone's.
pub fn noted_settings(file: &[u8]) -> Value {
    let Ok(reader) = png::Decoder::new(Cursor::new(file)).read_info() else { return Value::Null };
    let text = reader
        .info()
        .utf8_text
        .iter()
        .find(|own| own.keyword == SETTINGS && !own.compressed)
        .and_then(|own| own.get_text().ok());
    text.and_then(|own| serde_json::from_str(&own).ok()).filter(Value::is_object).unwrap_or_default()
}

/// Whether a PNG file has a chunk for C2PA's manifests, or a JPEG file a segment.
fn has_manifest(file: &[u8]) -> bool {
    file.windows(8).any(|own| own == b"jumdc2pa")
}

/// Every mark that an image has.
pub fn inspect(path: &Path) -> Result<Value> {
    let (file, name) = (Picture::read_bytes(path)?, path.display().to_string());
    let picture = Picture::decode(&file, &name)?;
    let read_xmp =
        || ImageReader::new(Cursor::new(&file)).with_guessed_format().ok()?.into_decoder().ok()?.xmp_metadata().ok()?;
    let xmp = crate::guarded(&name, || Ok(read_xmp()))?.unwrap_or_default();
    let (says_generated, score) = (String::from_utf8_lossy(&xmp).contains(GENERATED), watermark::score(&picture));
    let media_type = image::guess_format(&file).map_or("", |own| own.to_mime_type());
    let manifest = has_manifest(&file).then(|| {
        hone_c2pa::verify(&file, media_type)
            .unwrap_or_else(|error| json!({"state": "unchecked", "problems": [error.to_string()]}))
    });
    let (manifest, is_found) = (manifest.unwrap_or_default(), score >= watermark::THRESHOLD);
    Ok(json!({
        "width": picture.width,
        "height": picture.height,
        "generated": says_generated || is_found || (manifest["generated"] == true && manifest["state"] == "valid"),
        "digital_source_type": says_generated.then_some(GENERATED),
        "watermark": is_found,
        "watermark_score": (f64::from(score) * 10.0).round() / 10.0,
        "settings": noted_settings(&file),
        "c2pa": manifest,
    }))
}
