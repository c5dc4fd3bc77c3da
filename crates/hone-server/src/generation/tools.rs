//! The fields that offer tools.

use hone_engine::CallRule;
use hone_models::Tool;
use serde_json::{Map, Value, json};

use crate::call::Call;
use crate::error::{ApiError, Result};
use crate::fields::Fields;

const MAX_TOOLS: usize = 128;

pub(super) struct Tools {
    /// What the prompt tells of.
    pub offered: Vec<Value>,
    pub callable: Vec<Tool>,
    pub rule: CallRule,
}

impl Fields {
    pub(super) fn tools(&mut self, call: &Call) -> Result<Tools> {
        let (mut offered, mut all) = (Vec::new(), Vec::<Tool>::new());
        for (index, fields) in self.list("tools")?.into_iter().enumerate() {
            let wrong = |problem: &str| ApiError::invalid("tools", format!("tools[{index}]: {problem}"));
            let (shown, tool) = fields.tool(call).map_err(|error| wrong(&error.message))?;
            if index == MAX_TOOLS || all.iter().any(|earlier| earlier.name == tool.name) {
                return Err(wrong(&format!("there may be {MAX_TOOLS} tools, each with its own name")));
            }
            offered.push(shown);
            all.push(tool);
        }
        let wrong = |problem: &str| ApiError::invalid("tool_choice", format!("tool_choice {problem}"));
        let named = |choice: &Value| {
            let tool = all.iter().find(|tool| choice["function"]["name"] == tool.name[..]);
            tool.cloned().ok_or_else(|| wrong("must name a function that is among the tools"))
        };
        let mut rule = CallRule { is_required: false, is_single: self.flag("parallel_tool_calls")? == Some(false) };
        let choice = self.take("tool_choice", "")?.unwrap_or(json!("auto"));
        let (mode, callable) = match (choice.as_str(), choice["type"].as_str(), &choice["allowed_tools"]) {
            (Some(mode), ..) => (Some(mode), all.clone()),
            (_, Some("allowed_tools"), allowed) => (
                allowed["mode"].as_str(),
                allowed["tools"].as_array().into_iter().flatten().map(named).collect::<Result<_>>()?,
            ),
            _ => {
                rule.is_single = true;
                (Some("required"), vec![named(&choice)?])
            }
        };
        match mode {
            Some("none") => Ok(Tools { offered: Vec::new(), callable: Vec::new(), rule }),
            Some("auto") => Ok(Tools { offered, callable, rule }),
            Some("required") if callable.is_empty() => Err(wrong("asks for a call, but there are no tools")),
            Some("required") => Ok(Tools { offered, callable, rule: CallRule { is_required: true, ..rule } }),
            _ => Err(wrong("must be none, auto, required or a function")),
        }
    }

    /// As the template is given it, and as a reply is held to it.
    fn tool(mut self, call: &Call) -> Result<(Value, Tool)> {
        if self.text("type")?.is_some_and(|kind| kind != "function") {
            return Err(ApiError::bad_request("only tools of the type function are supported"));
        }
        let mut function = self.part("function")?;
        let name: String = function.require("name", "a string")?;
        if !(1..=128).contains(&name.len()) || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)) {
            return Err(ApiError::bad_request("a name must be up to 128 letters, digits, dots, dashes or underscores"));
        }
        let mut parameters: Map<_, _> = function.take("parameters", "a JSON Schema")?.unwrap_or_default();
        if parameters.is_empty() {
            parameters.extend([("type".into(), json!("object")), ("properties".into(), json!({}))]);
        }
        if parameters.get("type").is_some_and(|kind| kind != "object") {
            return Err(ApiError::bad_request("parameters must be the schema of an object"));
        }
        let description = function.text("description")?.unwrap_or_default();
        let shown = json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}});
        let tool = Tool { name, parameters: parameters.into(), is_strict: function.flag("strict")?.unwrap_or(false) };
        function.log_rest("tools.function.", &call.app);
        self.log_rest("tools.", &call.app);
        Ok((shown, tool))
    }
}
