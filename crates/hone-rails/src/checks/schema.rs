//! An answer that must be JSON of a given shape.

use std::sync::Arc;

use jsonschema::Validator;
use serde_json::Value;

use super::{Check, Finding, Text};
use crate::rails::Library;
use crate::{Result, Turn};

const USUAL_RETRIES: usize = 2;
const MAX_RETRIES: usize = 10;
const MAX_FILE_BYTES: u64 = 1_000_000;

pub(crate) struct Schema {
    pub source: Value,
    pub retries: usize,
    validator: Validator,
}

impl Library<'_> {
    pub(super) fn schema(&mut self) -> Result<Arc<dyn Check>> {
        let folder = self.folder;
        let keys = self.section("schema_validation")?;
        let source = match keys.take("schema", "")?.ok_or_else(|| keys.wrong("schema", "is missing"))? {
            Value::String(file) => hone_io::read_json(&folder.join(file), MAX_FILE_BYTES)?,
            inline => inline,
        };
        let validator = jsonschema::options().should_validate_formats(true).build(&source);
        let validator =
            validator.map_err(|error| keys.wrong("schema", format!("is no JSON Schema that can be used: {error}")))?;
        let retries = keys.count("retries")?.unwrap_or(USUAL_RETRIES);
        if retries > MAX_RETRIES {
            return Err(keys.wrong("retries", format!("must be at most {MAX_RETRIES}")));
        }
        Ok(self.schema.insert(Arc::new(Schema { source, retries, validator })).clone())
    }
}

impl Schema {
    /// What is wrong, without any of the answer's words, and then with them.
    pub(crate) fn fault(&self, answer: &str) -> Option<[String; 2]> {
        match serde_json::from_str(answer) {
            Err(error) => Some(["it is not JSON".into(), format!("it is not JSON alone: {error}")]),
            Ok(value) => self.validator.validate(&value).err().map(|error| {
                [
                    format!("it breaks the schema at {}", error.schema_path()),
                    format!("at \"{}\", {:.300}", error.instance_path(), error.to_string()),
                ]
            }),
        }
    }
}

impl Check for Schema {
    fn inspect(&self, text: Text<'_>, _: &Turn<'_>) -> Result<Finding> {
        Ok(Finding::of(self.fault(text.whole).map(|[plain, _]| plain)))
    }
}
