"""Replies of a model that writes noise, under schemas, judged by `jsonschema`."""

import json

import jsonschema
import pytest

NODE = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}}}
SCHEMAS = [
    {"type": "number", "multipleOf": 0.5, "minimum": -1, "exclusiveMaximum": 3},
    {"type": "string", "pattern": "^[a-c]{2}-\\d$"},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "format": "ipv4"},
    {"type": "array", "prefixItems": [{"type": "null"}], "additionalItems": {"const": 1}, "minItems": 1, "maxItems": 1},
    {"type": "array", "items": {"enum": ["é\n", 1.5, {"a": []}]}, "maxItems": 1, "uniqueItems": True},
    {"oneOf": [{"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 9}]},
    {
        "type": "object",
        "minProperties": 1,
        "patternProperties": {"^[ab]$": {"type": "null"}},
        "additionalProperties": False,
    },
    NODE | {"required": ["children"], "additionalProperties": False},
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_reply_that_finishes_is_valid(schema, hone, tiny_models):
    options = ["--json-schema", json.dumps(schema), "-n", 32, "--temperature", 3, "--top-p", 1, "--max-tokens", 200]
    replies = hone("chat", tiny_models / "smol", "hello", *options, "--seed", 1)["replies"]
    finished = [json.loads(reply["text"]) for reply in replies if reply["finish_reason"] == "stop"]
    assert len(finished) > 16
    for value in finished:
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
