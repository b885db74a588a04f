"""Samples replies under 20 schemas, validates them with `jsonschema[format-nongpl]`, and times free ones too.

python scripts/serving/schemas.py ORTQ MODEL [REPLIES_A_SCHEMA]
"""

import json
import sys
from typing import Any

import jsonschema

from client import serving

Schema = dict[str, Any]
FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER


def record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def of(kind: str, **keywords: Any) -> Schema:
    return {"type": kind, **keywords}


TEXT, WHOLE, FLAG = of("string"), of("integer"), of("boolean")
NODE = record(value=WHOLE, children=of("array", items={"$ref": "#/$defs/node"}, maxItems=2))
SCHEMAS: dict[str, Schema] = {
    "a person": record(name=TEXT, age=of("integer", minimum=0, maximum=120)),
    "a sentiment": {"enum": ["positive", "negative", "neutral"]},
    "five numbers": of("array", items=of("number"), minItems=5, maxItems=5),
    "an address": record(street=TEXT, city=TEXT, zip=of("string", pattern="^[0-9]{5}$")),
    "an order": record(id=WHOLE, items=of("array", items=record(name=TEXT, count=WHOLE), minItems=1, maxItems=3)),
    "a meeting": record(day=of("string", format="date"), start=of("string", format="time"), title=TEXT),
    "a contact": record(email=of("string", format="email"), id=of("string", format="uuid")),
    "a tree": {"$defs": {"node": NODE}, "$ref": "#/$defs/node"},
    "a result or an error": {"anyOf": [record(result=of("number")), record(error=TEXT)]},
    "a pet": {"oneOf": [record(kind={"const": "cat"}, lives=WHOLE), record(kind={"const": "dog"}, breed=TEXT)]},
    "a point": of("array", prefixItems=[of("number"), of("number"), TEXT], items=False, minItems=3),
    "word counts": of("object", additionalProperties=WHOLE),
    "a profile": {**record(name=TEXT, nickname={"type": ["string", "null"]}, admin=FLAG), "required": ["name"]},
    "a headline": record(headline=of("string", minLength=10, maxLength=60)),
    "a price": record(amount=of("number", exclusiveMinimum=0, maximum=99.5), currency={"enum": ["€", "¥", "$"]}),
    "a size": record(pixels=of("integer", multipleOf=8, minimum=64, maximum=4096)),
    "an employee": {"allOf": [record(name=TEXT), record(salary=WHOLE)]},
    "a recipe": record(title=TEXT, steps=of("array", items=TEXT, maxItems=4), vegan=FLAG),
    "a matrix": of("array", items=of("array", items=WHOLE, minItems=2, maxItems=2), minItems=2, maxItems=2),
    "a server's settings": record(
        host=of("string", format="ipv4"), tls=record(on=FLAG, ports=of("array", items=WHOLE))
    ),
}


def main(ortq: str, model: str, replies: str = "10") -> None:
    ended, invalid, tokens, seconds = 0, 0, [0, 0], [0.0, 0.0]
    with serving(ortq, "serve", model) as server:
        for subject, schema in SCHEMAS.items():
            prompt = f"Make up {subject}, as JSON."
            held = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
            server.chat(prompt, max_tokens=1)
            for seed in range(int(replies)):
                own = server.chat(prompt, temperature=1, seed=seed, max_tokens=160, response_format=held)
                free = server.chat(prompt, temperature=1, seed=seed, max_tokens=own.tokens, ignore_eos=True)
                # From the request on, so that compiling the schema counts.
                for side, reply in enumerate([own, free]):
                    tokens[side] += reply.tokens
                    seconds[side] += reply.times[-1] - reply.sent
                if own.finish_reason == "stop":
                    ended += 1
                    try:
                        jsonschema.validate(json.loads(own.text), schema, format_checker=FORMATS)
                    except (ValueError, jsonschema.ValidationError) as error:
                        invalid += 1
                        print(f"{subject}, seed {seed}: {own.text!r}: {str(error).splitlines()[0]}")
    held_rate, free_rate = (count / time for count, time in zip(tokens, seconds, strict=True))
    print(f"{ended} of {len(SCHEMAS) * int(replies)} ended by themselves, and {invalid} of those are invalid")
    print(f"{held_rate:.1f} tokens/s, against {free_rate:.1f} free: {held_rate / free_rate:.3f}")
    sys.exit(invalid > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
