//! Jinja templates and expressions over a row's fields.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use hone_io::rows::Row;
use minijinja::value::{Enumerator, Object, ObjectRepr, Serde, ValueKind};
use minijinja::{Environment, UndefinedBehavior};
use serde_json::{Map, Value};

const FUEL: u64 = 1_000_000;

/// Each is known by its source.
pub struct Templates {
    environment: Environment<'static>,
    variables: HashMap<String, Vec<String>>,
}

/// Values that a template has beside the row's fields, which come first.
pub type Extras = Map<String, Value>;

/// A table's cell that spells a list or an object. It acts as that, but is written out as it was.
#[derive(Debug)]
struct Cell {
    inner: minijinja::Value,
    text: String,
}

impl Object for Cell {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if self.inner.kind() == ValueKind::Map { ObjectRepr::Map } else { ObjectRepr::Seq }
    }

    fn get_value(self: &Arc<Self>, key: &minijinja::Value) -> Option<minijinja::Value> {
        self.inner.get_item(key).ok().filter(|item| !item.is_undefined())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.inner.try_iter().into_iter().flatten().collect())
    }

    fn render(self: &Arc<Self>, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

fn as_template(expression: &str) -> String {
    format!("{{{{ ({expression}) | as_json }}}}")
}

impl Templates {
    pub fn new<'a>(
        templates: impl Iterator<Item = &'a String>,
        expressions: impl Iterator<Item = &'a String>,
    ) -> Result<Self, String> {
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_auto_escape_callback(|_| minijinja::AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(|state, value, method, arguments| match (method, arguments) {
            ("index", [wanted]) => {
                value.try_iter()?.position(|item| item == *wanted).map(Into::into).ok_or_else(|| {
                    minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, format!("{wanted} is not in {value}"))
                })
            }
            _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
        });
        environment.add_filter("as_json", |value: minijinja::Value| {
            let has_gap =
                value.is_undefined() || value.try_iter().is_ok_and(|mut items| items.any(|item| item.is_undefined()));
            let json = serde_json::to_string(&value).ok().filter(|_| !has_gap);
            json.ok_or(minijinja::Error::from(minijinja::ErrorKind::UndefinedError))
        });
        let mut variables = HashMap::new();
        for (shown, source) in
            templates.map(|text| (text, text.clone())).chain(expressions.map(|text| (text, as_template(text))))
        {
            let malformed = |error: minijinja::Error| {
                format!("{shown:.200?} is malformed: {}", error.detail().unwrap_or("a syntax error"))
            };
            // Jinja drops a last line break.
            environment.add_template_owned(source.clone(), format!("{source}\n")).map_err(malformed)?;
            let mut names =
                Vec::from_iter(environment.get_template(&source).map_err(malformed)?.undeclared_variables(false));
            names.sort();
            variables.insert(source, names);
        }
        Ok(Self { environment, variables })
    }

    /// All that any of them reads.
    pub fn variables(&self) -> Vec<String> {
        self.variables.values().flatten().cloned().collect()
    }

    pub fn render(&self, source: &str, row: &Row, extras: &Extras) -> Result<String, String> {
        // A prompt must not say "None".
        self.render_with(source, row, extras, false)
    }

    fn render_with(&self, source: &str, row: &Row, extras: &Extras, takes_null: bool) -> Result<String, String> {
        let value_of = |name: &String| {
            let whole = || (name == "row").then(|| row.fields.clone().into());
            let value = row
                .get(name)
                .or_else(|| extras.get(name).cloned())
                .or_else(whole)
                .filter(|value| takes_null || !value.is_null())?;
            Some(match (row.unpacked(value.clone()), value) {
                (inner, Value::String(text)) if !inner.is_string() => {
                    minijinja::Value::from_object(Cell { inner: Serde(inner).into(), text })
                }
                (_, value) => Serde(value).into(),
            })
        };
        let names = &self.variables[source];
        let context: BTreeMap<_, _> = names.iter().filter_map(|name| Some((name.clone(), value_of(name)?))).collect();
        let rendered = self
            .environment
            .get_template(source)
            .and_then(|template| template.render(minijinja::Value::from(context.clone())));
        rendered.map_err(|error| {
            match Vec::from_iter(
                names.iter().filter(|name| !context.contains_key(*name)).map(|name| format!("{name:?}")),
            ) {
                missing if !missing.is_empty() => {
                    format!("has no {}; its fields are: {}", missing.join(" or "), row.names())
                }
                _ => format!(
                    "does not suit {source:.100?}: {}",
                    error.detail().map_or(error.kind().to_string(), Into::into)
                ),
            }
        })
    }

    pub(super) fn evaluate(&self, expression: &str, row: &Row) -> Result<Value, String> {
        let json = self.render_with(&as_template(expression), row, &Extras::new(), true)?;
        serde_json::from_str(&json).map_err(|error| format!("does not suit {expression:.100?}: {error}"))
    }
}
